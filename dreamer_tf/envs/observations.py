"""TEMPORARY."""

from dreamer_tf.envs.rendering import first_frame as first_frame
from dreamer_tf.envs.wrappers import PATHS as PATHS
from dreamer_tf.envs.wrappers import flat_key as flat_key
