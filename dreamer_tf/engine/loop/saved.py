from dreamer_tf.engine.loop.changes import require_same
from dreamer_tf.engine.loop.checkpoint import AgentCheckpoint as Saved

__all__ = ["Saved", "require_same"]
