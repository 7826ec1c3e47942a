"""Opens an environment by softlearning's names and options, its own `MultiGoal` included."""

import copy
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from PIL import Image

from dreamer_tf.consent import Code
from dreamer_tf.envs import rendering, simulators
from dreamer_tf.envs.actions import Actions
from dreamer_tf.envs.observations import LEFT_OUT
from dreamer_tf.envs.pool import EnvironmentPool
from dreamer_tf.envs.simulators import PREFIXES, Env, Simulator, find_simulator, suite_names
from dreamer_tf.envs.spec import ObservationSpec, Spec, describe_observations
from dreamer_tf.envs.tasks import Task
from dreamer_tf.envs.wrappers import VectorActions
from dreamer_tf.errors import UsageError, suggestion
from softlearning_tf.algorithms.config import is_bytes
from softlearning_tf.experiments.variant import (
    LONGEST_PATH,
    NOT_PORTED,
    EnvironmentConfig,
    EnvironmentOptions,
    RunParams,
    View,
    not_ported,
)

PIXELS = "pixels"
_RAW = "raw_observations"  # In `metadata`: the `ObservationSpec` of each key that is kept.
GOALS = np.array([[5, 0], [-5, 0], [0, 5], [0, -5]], np.float32)
EDGE = 7.0
REACH = 1.0


def start_environment(
    config: EnvironmentConfig,
    role: str,
    max_path_length: int | None,
    run: RunParams,
    warn: Callable[[str], None],
    view: View | None = None,
) -> EnvironmentPool:
    """Opens one environment behind the guard's checks. With a `view`, it can render.

    For the role `training`, it prints how each key of a user's task is read.
    """
    task = _task(config, max_path_length, run, view)
    pool = EnvironmentPool(task.open, role, size=1, warn=warn, **run.pool_options)
    if role == "training" and config.universe != "dm_control" and config.domain != "MultiGoal":
        print(describe_observations(pool.metadata[_RAW]) + pool.metadata[LEFT_OUT])
    return pool


def spec_of(pool: EnvironmentPool) -> Spec:
    """Describes the raw observations that `start_environment` keeps. Categories are one-hot."""
    return Spec(pool.metadata[_RAW], pool.actions)


def _task(config: EnvironmentConfig, length: int | None, run: RunParams, view: View | None) -> Task:
    """Builds the `Task`. Its time limit holds, unless `length` or an option lifts it."""
    options = config.kwargs
    is_asked = bool(length) or "unwrap_time_limit" in options.model_fields_set
    pixels, shown = options.pixel_wrapper_kwargs, rendering.View()
    if drawn := pixels.render_kwargs.model_copy(update={"mode": None}) if pixels else view:
        camera = drawn.camera_id or (0 if config.universe == "dm_control" else drawn.camera_id)
        shown = rendering.View(drawn.mode or "rgb_array", drawn.height, drawn.width, camera, False)
    keys = None
    if options.observation_keys and config.universe != "dm_control":  # Its others go into `info`.
        keys = [*options.observation_keys, *(options.goal_keys or ())]
        keys = [key for key in keys if not (pixels and key == PIXELS)]

    def finish(env: Env) -> Env:
        if shown.mode == "rgb_array":
            rendering.first_frame(env)
        env = _with_unit_actions(_Observations(env, config, view, run.find_images), config)
        return gym.wrappers.TimeLimit(env, length or LONGEST_PATH)

    return Task(
        _simulator(config, shown, run.seed, unwrap=is_asked and options.unwrap_time_limit),
        observation=None,
        keys=keys,
        options=options.model_extra or {},
        name=config.domain,
        seed=run.seed,
        bare_key="observations",
        finish=finish,
    )


def _with_unit_actions(env: Env, config: EnvironmentConfig) -> Env:
    space = env.action_space
    if not isinstance(space, gym.spaces.Box):
        raise UsageError(f"SAC and SQL need continuous actions, but {config.domain} has {space}.")
    if config.kwargs.rescale_action_range is None:
        return gym.wrappers.TransformAction(
            env, lambda action: np.clip(action.reshape(space.shape), space.low, space.high), space
        )
    if None in (*(actions := Actions.from_gym(space)).low, *actions.high):
        raise UsageError(
            f"{config.domain} has infinite action bounds, to which [-1, 1] cannot be mapped. Bound "
            "them, or set its kwargs.rescale_action_range to null to send actions as they are."
        )
    return gym.wrappers.TransformAction(VectorActions(env), lambda a: a.clip(-1, 1), space)


class _Observations(gym.ObservationWrapper[Any, Any, Any]):
    """Keeps the chosen observations: uint8 `[H, W, C]` as it is, and others as flat float32."""

    def __init__(
        self, env: Env, config: EnvironmentConfig, view: View | None, finds_images: bool
    ) -> None:
        super().__init__(env)
        self._options, self._view = config.kwargs, view
        self._suite = config.universe == "dm_control"
        assert isinstance(env.observation_space, gym.spaces.Dict)
        given = dict(env.observation_space.spaces)
        if pixels := self._options.pixel_wrapper_kwargs:
            shape = (pixels.render_kwargs.height, pixels.render_kwargs.width, 3)
            given = {} if pixels.pixels_only else given
            given[PIXELS] = gym.spaces.Box(0, 255, shape, np.uint8)
        self._given: dict[str, ObservationSpec] = {}
        self._kept: dict[str, ObservationSpec] = {}
        observed: dict[str, gym.Space[Any]] = {}
        for key in (*(self._options.observation_keys or given), *(self._options.goal_keys or ())):
            if key not in given:
                raise UsageError(
                    f"{config.domain} has no observation {key}.{suggestion(key, given)}"
                )
            self._given[key] = ObservationSpec.from_gym(key, given[key])
            if not isinstance(box := given[key], gym.spaces.Box):  # The networks get it one-hot.
                box = gym.spaces.Box(0, 1, (self._given[key].size,))
            self._kept[key] = _described(key, box, self._options, finds_images)
            flat = gym.spaces.Box(-np.inf, np.inf, (box.low.size,))
            observed[key] = box if is_bytes(self._kept[key]) else flat
        self.metadata = {**env.metadata, _RAW: self._kept}
        self._dropped = [key for key in given if key not in self._kept]
        self.observation_space = gym.spaces.Dict(observed)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if self._suite:
            info = {key: observation[key] for key in self._dropped if key != PIXELS}
        return self.observation(observation), float(reward), terminated, truncated, info

    def render(self) -> Any:
        assert self._view
        return self._frame(self._view)

    def _frame(self, view: View) -> np.ndarray:
        frame = Image.fromarray(np.asarray(self.env.render())).convert("RGB")
        return np.asarray(frame.resize((view.width, view.height)))

    def observation(self, values: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        if (pixels := self._options.pixel_wrapper_kwargs) and PIXELS in self._kept:
            values = {**values, PIXELS: self._frame(pixels.render_kwargs)}
        return {
            key: np.asarray(values[key], np.uint8)
            if is_bytes(each)
            else self._vector(self._given[key].features(values[key]), each)
            for key, each in self._kept.items()
        }

    def _vector(self, value: Any, spec: ObservationSpec) -> np.ndarray:
        with np.errstate(over="ignore"):  # The guard names what float32 cannot hold.
            vector = np.asarray(value, np.float32)
        changed = adjusted(vector, spec, self._options, np.clip)
        if changed is vector:
            return vector
        return np.where(np.isfinite(vector), changed, vector).astype(np.float32)  # Hide no inf.


def adjusted(
    vectors: Any, spec: ObservationSpec, options: EnvironmentOptions, clip: Callable[..., Any]
) -> Any:
    """Rescales and clips flat float32 arrays or tensors, with the `clip` of their library."""
    if wanted := options.rescale_observation_range:
        low, high = np.array(spec.bounds, np.float32)
        vectors = wanted[0] + (wanted[1] - wanted[0]) * clip((vectors - low) / (high - low), 0, 1)
    if limit := options.observation_clip:
        vectors = clip(vectors, -limit, limit)
    return vectors


def _described(
    key: str, box: gym.spaces.Box, options: EnvironmentOptions, finds_images: bool
) -> ObservationSpec:
    """Describes a raw observation. One that is rescaled or clipped is an image only if uint8."""
    spec = ObservationSpec.from_gym(key, box, sides=None)
    is_adjusted = options.rescale_observation_range or options.observation_clip
    if not finds_images or (is_adjusted and not is_bytes(spec)):
        spec = ObservationSpec("numbers", spec.shape, spec.dtype)
    if not options.rescale_observation_range:
        return spec
    if not box.is_bounded():
        raise UsageError(f"rescale_observation_range needs finite bounds, which {key} lacks.")
    low, high = (tuple(side.ravel().tolist()) for side in (box.low, box.high))
    return dataclasses.replace(spec, bounds=(low, high))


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


def _simulator(
    config: EnvironmentConfig, view: rendering.View, seed: int, unwrap: bool
) -> Simulator:
    """Finds the simulator. With `unwrap`, a Gymnasium or Control Suite task has no time limit."""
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
            "kwargs.env is a string, not an environment object. Register the environment with "
            "Gymnasium, and name it by domain and task."
        )
    if config.kwargs.env is None and config.domain != "MultiGoal":
        find_simulator(_installed_task(config, say), 0, rendering.View())


def code_of(config: EnvironmentConfig) -> Code:
    """Describes the code that opening the environment runs, and the arguments that it gets."""
    name = task_name(config) if config.universe == "py" else f"{config.domain}-{config.task}"
    settings = {"environment": name, "kwargs": config.kwargs.model_extra}
    if config.domain == "MultiGoal":
        return Code(settings, is_built_in=True)
    code = Code.of_task(task_name(config), settings)
    if config.universe == "gym" and code.is_built_in:
        return Code(settings, is_built_in=simulators.is_built_in(config.domain + config.task))
    return code


def task_name(config: EnvironmentConfig) -> str:
    """Returns the environment's name for `--task`, such as `dmc_walker_walk`."""
    if config.universe == "dm_control":
        return f"dmc_{config.domain}_{config.task}"
    if config.universe == "py":
        return f"py_{config.domain}:{config.task}"
    name = f"{config.domain}-{config.task}" if config.task else config.domain
    return "gym_" + name.replace("-Parameterizable-", "-")


def _installed_task(config: EnvironmentConfig, say: Callable[[str], None] = lambda _: None) -> str:
    """Returns the installed task's name. The original's ids may lack the hyphen before the task."""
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
