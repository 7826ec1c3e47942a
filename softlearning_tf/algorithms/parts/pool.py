from softlearning_tf.algorithms.pool import *  # noqa: F403
