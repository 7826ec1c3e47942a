"""From a task's name to a way of opening its environment, in this process or another."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import gymnasium as gym

from dreamer_tf.envs import rendering
from dreamer_tf.envs.wrappers import ActionRepeat, RenderedImage, VectorActions
from dreamer_tf.errors import UsageError, suggestion


@dataclasses.dataclass(frozen=True)
class Task:
    """A recipe for an environment. It is pickled for worker processes.

    Attributes:
        simulator: Opens the bare environment, whose observations are dictionaries of arrays.
        renderer: The OpenGL backend that adds `image` to them, unless they have one of their own.
    """

    simulator: Callable[[], gym.Env[Any, Any]]
    action_repeat: int
    time_limit: int
    renderer: str | None = None

    def open(self) -> gym.Env[Any, Any]:
        env: gym.Env[Any, Any] = ActionRepeat(self.simulator(), self.action_repeat)
        if self.renderer:
            env = RenderedImage(env, side=64)
        env = gym.wrappers.TimeLimit(env, math.ceil(self.time_limit / self.action_repeat))
        return VectorActions(env)


def find_task(name: str, seed: int, action_repeat: int, time_limit: int) -> Task:
    """Raises a `UsageError` with the nearest match if there is no such task."""
    if name.startswith("atari_"):
        raise UsageError(f"Cannot run {name}: only Control Suite tasks (dmc_…) are supported.")
    renderer = rendering.choose_backend()
    from dreamer_tf.envs import control_suite

    known = control_suite.tasks()
    if name not in known:
        hint = suggestion(name, known) or " Tasks are named dmc_<domain>_<task>."
        raise UsageError(f"Unknown task {name}.{hint}")
    simulator = functools.partial(control_suite.ControlSuite, *known[name], seed % 2**32)
    return Task(simulator, action_repeat, time_limit, renderer)
