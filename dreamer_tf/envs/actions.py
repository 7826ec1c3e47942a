"""TEMPORARY."""

from dreamer_tf.envs.spec import Actions as Actions
from dreamer_tf.envs.wrappers import VectorActions as VectorActions
