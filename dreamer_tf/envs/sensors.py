"""TEMPORARY."""

from dreamer_tf.envs.images import DEFAULT_SIDES as DEFAULT_SIDES
from dreamer_tf.envs.images import IMAGE_SIDE as IMAGE_SIDE
from dreamer_tf.envs.images import Sides as Sides
from dreamer_tf.envs.images import height_axis as height_axis
from dreamer_tf.envs.images import viewable as viewable
from dreamer_tf.envs.spec import ObservationSpec as ObservationSpec
from dreamer_tf.envs.spec import describe_observations

reading = describe_observations
