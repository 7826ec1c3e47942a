"""The settings that both Dreamers have."""

from dreamer_tf.engine.loop.config import LoopConfig
from dreamer_tf.settings.schema import ObjectName


class WorldModelConfig(LoopConfig):
    HAS_WORLD_MODEL = True

    encoder: ObjectName | None = None
    """<module>:<function> that returns a Keras model, to take the place of the encoders."""
    extra_loss: ObjectName | None = None
    """<module>:<function or layer> for a further loss term, from the latents and their batch."""
