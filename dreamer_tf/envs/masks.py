"""TEMPORARY."""

from dreamer_tf.envs.wrappers import MASK as MASK
