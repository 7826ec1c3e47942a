"""Gymnasium-Robotics' FetchReach on this MuJoCo, for `scripts/learn fetch_reach`."""

import types
from typing import Any

import gymnasium as gym


def reach() -> gym.Env[Any, Any]:
    """Version 1.4.2 looks for a NumPy integer among MuJoCo's enums, which no longer equal one."""
    import mujoco
    from gymnasium_robotics.utils import mujoco_utils

    joints = {name: int(kind) for name, kind in mujoco.mjtJoint.__members__.items()}
    mended = vars(mujoco) | {"mjtJoint": types.SimpleNamespace(**joints)}
    mujoco_utils.mujoco = types.SimpleNamespace(**mended)
    return gym.make("FetchReach-v4")
