"""Finds the simulator for the original's universe, domain and task. It holds `MultiGoal` too."""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from dreamer_tf.consent import Code
from dreamer_tf.envs import rendering, simulators
from dreamer_tf.envs.simulators import PREFIXES, Simulator, find_simulator, suite_names
from dreamer_tf.errors import UsageError
from softlearning_tf.experiments.variant import NOT_PORTED, EnvironmentConfig, not_ported

GOALS = np.array([[5, 0], [-5, 0], [0, 5], [0, -5]], np.float32)
EDGE = 7.0
REACH = 1.0


class MultiGoal(gym.Env[np.ndarray, np.ndarray]):
    """A point in a plane with four goals, which shows whether a policy keeps several modes.

    The observation is the position, and the action its change.
    """

    def __init__(
        self,
        goal_reward: float = 10,
        actuation_cost_coeff: float = 30,
        distance_cost_coeff: float = 1,
        init_sigma: float = 0.1,
    ) -> None:
        self.observation_space = gym.spaces.Box(-EDGE, EDGE, (2,), np.float32)
        self.action_space = gym.spaces.Box(-1, 1, (2,), np.float32)
        self._goal_reward, self._init_sigma = goal_reward, init_sigma
        self._actuation_cost, self._distance_cost = actuation_cost_coeff, distance_cost_coeff

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        return self._move_to(self.np_random.normal(0, self._init_sigma, 2)), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        action = np.clip(action, -1, 1)
        position = self._move_to(self._position + action)
        distance = float(np.linalg.norm(GOALS - position, axis=1).min())
        cost = self._actuation_cost * float(action @ action) + self._distance_cost * distance**2
        reached = distance < REACH
        return position, self._goal_reward * reached - cost, reached, False, {"pos": position}

    def _move_to(self, position: np.ndarray) -> np.ndarray:
        self._position = np.clip(position, -EDGE, EDGE).astype(np.float32)
        return self._position


def original_names(universe: str, domain: str, task: str) -> tuple[str, str, str]:
    """Returns universe, domain and task, into which it splits a name like `dmc_walker_walk`."""
    if not task.startswith(PREFIXES):
        return universe, domain, task
    kind, _, name = task.partition("_")
    if kind == "atari":
        raise UsageError(f"SAC and SQL need continuous actions, which {task} lacks.")
    if kind == "dmc":
        return "dm_control", *suite_names(task, rendering.View())
    if kind == "py":
        module, _, function = name.rpartition(":")
        return kind, module, function
    stem, _, version = name.rpartition("-v")
    return (kind, stem, f"v{version}") if stem and version.isdecimal() else (kind, name, "")


def simulator_of(
    config: EnvironmentConfig, view: rendering.View, seed: int, unwrap: bool
) -> Simulator:
    """The task's opener. With `unwrap`, a registered or Control Suite task has no time limit."""
    factory: Callable[..., Any] | None = MultiGoal if config.domain == "MultiGoal" else None
    if (own := config.kwargs.env) is not None:
        factory = lambda **_: copy.deepcopy(own)  # noqa: E731  Each pool needs its own.
    task = config.domain if factory else _installed_task(config)
    simulator = find_simulator(task, seed, view, -1 if unwrap else None, factory)
    is_suite = config.universe == "dm_control" and not factory
    return functools.partial(simulator, time_limit=math.inf) if unwrap and is_suite else simulator


def check_name(config: EnvironmentConfig, say: Callable[[str], None]) -> None:
    """Refuses an unknown environment, and says so if a retired one is replaced."""
    if config.domain in NOT_PORTED:
        raise not_ported(config.domain)
    if isinstance(config.kwargs.env, str):
        raise UsageError(
            "kwargs.env is only the text of an environment object. Register the environment with "
            "Gymnasium, and name it by domain and task."
        )
    if config.kwargs.env is None and config.domain != "MultiGoal":
        find_simulator(_installed_task(config, say), 0, rendering.View())


def code_of(config: EnvironmentConfig) -> Code:
    """The code that opening the environment runs. Options such as `goal_keys` never reach it."""
    name = task_name(config) if config.universe == "py" else f"{config.domain}-{config.task}"
    settings = {"environment": name, "kwargs": config.kwargs.model_extra}
    if config.domain == "MultiGoal":
        return Code(settings, is_built_in=True)
    code = Code.of_task(task_name(config), settings)
    if config.universe == "gym" and code.is_built_in:
        return Code(settings, is_built_in=simulators.is_built_in(config.domain + config.task))
    return code


def task_name(config: EnvironmentConfig) -> str:
    """The environment as `--task` names it, such as `dmc_walker_walk`."""
    if config.universe == "dm_control":
        return f"dmc_{config.domain}_{config.task}"
    if config.universe == "py":
        return f"py_{config.domain}:{config.task}"
    name = f"{config.domain}-{config.task}" if config.task else config.domain
    return "gym_" + name.replace("-Parameterizable-", "-")


def _installed_task(config: EnvironmentConfig, say: Callable[[str], None] = lambda _: None) -> str:
    """The installed task's name. The original's ids may lack the hyphen before the task."""
    if config.universe != "gym":
        return task_name(config)
    module, _, identifier = task_name(config).removeprefix("gym_").rpartition(":")
    if module:
        simulators.import_module(module)
    domain, usable = config.domain.rpartition(":")[2], simulators.usable_ids()
    asked = f"{domain}-{config.task}" if config.task else domain
    found = next((name for name in (asked, domain + config.task) if name in usable), None)
    if not found:
        found = simulators.installed_id(identifier)
        say(f"{asked} is not in this Gymnasium, so {found} takes its place.")
    return f"gym_{module}:{found}"
