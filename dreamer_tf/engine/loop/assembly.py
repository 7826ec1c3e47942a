from dreamer_tf.engine.loop.session import task_of

__all__ = ["task_of"]
