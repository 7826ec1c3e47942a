from dreamer_tf.engine.stored_run import smoke_tests

__all__ = ["smoke_tests"]
