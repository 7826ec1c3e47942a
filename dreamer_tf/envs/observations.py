"""TEMPORARY."""

from dreamer_tf.envs.rendering import first_frame as first_frame
