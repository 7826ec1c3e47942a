from softlearning_tf.algorithms.archive import *  # noqa: F403
