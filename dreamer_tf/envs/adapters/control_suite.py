"""The DeepMind Control Suite. Call `rendering.load_dm_control` before importing it."""

from collections.abc import Mapping
from typing import Any

from dm_control import suite

from dreamer_tf.envs.adapters.foreign import DeepMindEnv
from dreamer_tf.envs.rendering import View


def tasks() -> dict[str, tuple[str, str]]:
    """Domain and task for each name. `cup` is the original's short form of `ball_in_cup`."""
    named = {f"dmc_{domain}_{task}": (domain, task) for domain, task in suite.ALL_TASKS}
    return named | {name.replace("ball_in_cup", "cup"): pair for name, pair in named.items()}


def load(domain: str, task: str, seed: int, options: Mapping[str, Any], view: View) -> DeepMindEnv:
    """One task, observed through its state.

    Args:
        seed: Fixes what the suite draws once, such as the `lqr` systems. `reset` seeds episodes.
        options: The task's keyword arguments.
        view: Without a camera, it is number 0, or 2 for the quadruped.
    """
    env = suite.load(domain, task, task_kwargs={"random": seed, **options})
    is_followed = view.camera is None and domain == "quadruped"
    return DeepMindEnv(env, view._replace(camera=2) if is_followed else view)
