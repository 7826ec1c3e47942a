from softlearning_tf.algorithms.temperature import *  # noqa: F403
