"""Older names of `pool` and `faults.streaks`."""

from dreamer_tf.envs.faults.streaks import USEFUL_STEPS, FaultStreaks
from dreamer_tf.envs.pool import EnvironmentPool as Arena
from dreamer_tf.envs.pool import KeepInfo, SeedFor

__all__ = ["USEFUL_STEPS", "Arena", "FaultStreaks", "KeepInfo", "SeedFor"]
