"""The DeepMind Control Suite. Call `rendering.load_dm_control` before importing it."""

from collections.abc import Mapping
from typing import Any

from dm_control import suite

from dreamer_tf.envs.foreign import DeepMindEnv


def tasks() -> dict[str, tuple[str, str]]:
    """Domain and task for each name. `cup` is the original's short form of `ball_in_cup`."""
    named = {f"dmc_{domain}_{task}": (domain, task) for domain, task in suite.ALL_TASKS}
    return named | {name.replace("ball_in_cup", "cup"): pair for name, pair in named.items()}


def load(
    domain: str, task: str, seed: int, options: Mapping[str, Any], view: Mapping[str, Any]
) -> DeepMindEnv:
    """One task, observed through its state.

    Args:
        seed: Fixes what the suite draws once, such as the `lqr` systems. `reset` seeds episodes.
        options: The task's keyword arguments.
        view: Replaces `height`, `width` (64) and `camera_id` (0; quadruped: 2).
    """
    env = suite.load(domain, task, task_kwargs={"random": seed, **options})
    return DeepMindEnv(env, {"camera_id": 2 if domain == "quadruped" else 0, **view})
