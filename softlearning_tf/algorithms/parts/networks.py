from softlearning_tf.algorithms.networks import *  # noqa: F403
