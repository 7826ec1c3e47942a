"""The original's three environments, built from Gymnasium's, and any other shared task."""

import functools
import importlib.resources
import itertools
import os
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from dreamer_tf import seeds
from dreamer_tf.consent import Code
from dreamer_tf.envs import rendering, simulators
from dreamer_tf.envs.adapters import foreign
from dreamer_tf.envs.pool import EnvironmentPool
from dreamer_tf.envs.simulators import PREFIXES, Env, Simulator, find_simulator
from dreamer_tf.envs.spec import ObservationSpec, describe_observations
from dreamer_tf.envs.tasks import DEFAULT_TIME_LIMIT, Task
from dreamer_tf.envs.wrappers import VectorActions
from dreamer_tf.errors import UsageError, suggestion
from softlearning_tf.exploration.buffer import STATE, state_spec
from softlearning_tf.exploration.config import ANT, CAR, CHEETAH, MaxConfig

OPEN_CELLS = ((0, 0), (2, 0), (4, 0), (4, 2), (4, 4), (2, 4), (0, 4))  # Centres, 2 apart.
WALLS = tuple(c for c in itertools.product(range(-2, 7, 2), repeat=2) if c not in OPEN_CELLS)

_BASES = {  # Each with its time limit.
    CHEETAH: ("HalfCheetah-v5", 100),
    ANT: ("Ant-v5", 300),
    CAR: ("MountainCarContinuous-v0", 500),
}
_VIDEO_SIDE = 480
_DISPLAYS = {"DISPLAY", "WAYLAND_DISPLAY"}
_READING = "reading"  # The key in `metadata` of the sentence on how observations are read.


# From an action and the state that followed, to a task's reward and whether the episode ends.
Score = Callable[[np.ndarray, np.ndarray], tuple[float, bool]]
PresentTask = Callable[[], Score | None]


class MaxEnvironment(EnvironmentPool):
    """One environment behind the guard's checks. For `exploration`, it prints how keys are read.

    Attributes:
        task: Computes the rewards. Without one, they are 0.
    """

    def __init__(self, config: MaxConfig, role: str, warn: Callable[[str], None]) -> None:
        shown = config.render and role == "exploration"
        mode = "human" if shown else "rgb_array" if config.record else None
        if shown and config.record:
            raise UsageError("Give render or record, not both.")
        if shown and sys.platform == "linux" and not _DISPLAYS & set(os.environ):
            raise UsageError("render needs a display. record=True saves videos instead.")
        self.task: Score | None = None
        super().__init__(
            lambda: open_environment(config, mode, lambda: self.task),
            role,
            size=1,
            warn=warn,
            has_rewards=False,
            **config.pool_options,
        )
        self.state_space = self.observation_spaces[STATE]
        self.spec = state_spec(self.state_space.shape[0], self.actions)
        for key, size in {"d_state": self.spec.state_size, "d_action": self.actions.size}.items():
            if getattr(config, key) not in (None, size):
                self.close()
                raise UsageError(f"{config.env_name} has {key}={size}, not {getattr(config, key)}.")
        if role == "exploration" and config.env_name not in _BASES:
            print(self.metadata[_READING])


def code_of(env_name: str, env_kwargs: Mapping[str, Any] | None = None) -> Code:
    return Code.of_task(_task_name(env_name), {"env_name": env_name, "env_kwargs": env_kwargs})


def open_environment(
    config: MaxConfig, render_mode: str | None = None, score: PresentTask = lambda: None
) -> Env:
    """Opens an environment that takes actions in [-1, 1] and gives flat float32 states."""
    name, squash = config.env_name, np.tanh if config.squash_actions else np.asarray

    def finish(env: Env) -> Env:
        if not isinstance(space := env.action_space, gym.spaces.Box):
            raise UsageError(f"MAX needs a Box of actions, but {name} has {space}.")
        if render_mode == "rgb_array":
            rendering.first_frame(env)
        if not foreign.own_time_limit(env):
            env = gym.wrappers.TimeLimit(env, DEFAULT_TIME_LIMIT)
        env = gym.wrappers.TransformAction(
            VectorActions(env), lambda a: squash(a.clip(-1, 1)), space
        )
        return _StatesAndRewards(env, score, config.env_noise_stdev, exact_end=name == CAR)

    task = Task(
        _simulator(name, config.seed or 0, rendering.View(render_mode, _VIDEO_SIDE, _VIDEO_SIDE)),
        observation=None,
        keys=config.observation_keys,
        options=config.env_kwargs,
        name=name,
        seed=config.seed or 0,
        finish=finish,
    )
    return task.open()


def _task_name(env_name: str) -> str:
    """Adds `gym_` to a Gymnasium id, even if its module's name begins like another prefix."""
    module = env_name.rpartition(":")[0]
    is_id = env_name in gym.registry or (module and simulators.find_module(module))
    return env_name if env_name.startswith(PREFIXES) and not is_id else f"gym_{env_name}"


def _simulator(name: str, seed: int, view: rendering.View) -> Simulator:
    if name in _BASES:
        base, limit = _BASES[name]
        simulator = find_simulator(f"gym_{base}", seed, view, limit)
        if name == CHEETAH:
            return lambda **options: _Body(simulator(**options), _cheetah_state)
        return functools.partial(_open_maze, simulator) if name == ANT else simulator
    usable = simulators.usable_ids()
    if not (name.startswith(PREFIXES) or ":" in name or name in usable):
        raise UsageError(f"Unknown environment {name}.{suggestion(name, [*_BASES, *usable])}")
    return find_simulator(_task_name(name), seed, view)


def _open_maze(ant: Simulator, /, **options: Any) -> Env:
    import mujoco

    bare = importlib.resources.files("gymnasium") / "envs/mujoco/assets/ant.xml"
    spec = mujoco.MjSpec.from_file(str(bare))
    for x, y in WALLS:
        box = {"type": mujoco.mjtGeom.mjGEOM_BOX, "size": [1, 1, 3], "pos": [x, y, 3]}
        spec.worldbody.add_geom(**box, contype=1, conaffinity=1, rgba=[0.5, 0.5, 0.5, 0.4])
    with tempfile.TemporaryDirectory() as folder:
        (maze := Path(folder, "maze.xml")).write_text(spec.to_xml())
        own = {"xml_file": str(maze), "terminate_when_unhealthy": False}
        return _Body(ant(**own | options), _ant_state)


def _cheetah_state(velocity: np.ndarray, qpos: np.ndarray, qvel: np.ndarray) -> np.ndarray:
    pitch = qpos[2]
    return np.concatenate([[velocity[0], qpos[1], np.sin(pitch), np.cos(pitch)], qpos[3:], qvel])


def _ant_state(velocity: np.ndarray, qpos: np.ndarray, qvel: np.ndarray) -> np.ndarray:
    return np.concatenate([velocity[:2], qpos, qvel])


class _Body(gym.Wrapper[Any, Any, Any, Any]):
    """A MuJoCo body whose state is made of its torso's velocity, `qpos` and `qvel`."""

    def __init__(self, env: Env, describe: Callable[..., np.ndarray]) -> None:
        super().__init__(env)
        self._simulator: Any = env.unwrapped
        self._describe = describe
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, self._state(np.zeros(3)).shape)

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        self.env.reset(**options)
        return self._state(np.zeros(3)), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        torso = self._simulator.data.body("torso").xpos
        before = torso.copy()
        _, _, terminated, truncated, _ = self.env.step(action)
        return self._state((torso - before) / self._simulator.dt), 0.0, terminated, truncated, {}

    def _state(self, velocity: np.ndarray) -> np.ndarray:
        return self._describe(velocity, self._simulator.data.qpos, self._simulator.data.qvel)


class _StatesAndRewards(gym.Wrapper[Any, Any, Any, Any]):
    """Joins the observations into one state, with images only if there is nothing else.

    The noise goes into a copy, so it never moves the simulator. Rewards are not passed on.

    Args:
        task: The present task, if any, computes the reward and may end the episode.
        exact_end: Whether a terminal state gets no noise, which could hide its reward.
    """

    def __init__(self, env: Env, task: PresentTask, deviation: float, exact_end: bool) -> None:
        super().__init__(env)
        spaces: Any = env.observation_space
        given = {key: ObservationSpec.from_gym(key, spaces[key]) for key in sorted(spaces)}
        self._parts = {key: part for key, part in given.items() if part.kind != "image"} or {
            key: ObservationSpec("numbers", part.shape, part.dtype) for key, part in given.items()
        }
        left_out = ", ".join(key for key in given if key not in self._parts)
        notice = f" MAX has no convnet, so it leaves out {left_out}." if left_out else ""
        self.metadata = {**env.metadata, _READING: describe_observations(self._parts) + notice}
        space: Any = gym.spaces.flatten_space(gym.spaces.Tuple(spaces[k] for k in self._parts))
        low, high = (bound.astype(np.float32) for bound in (space.low, space.high))
        self.observation_space = gym.spaces.Dict({STATE: gym.spaces.Box(low, high)})
        self._task, self._deviation, self._exact_end = task, deviation, exact_end

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        self._rng = seeds.generator(options["seed"], "observation noise")
        return {STATE: self._state(self.env.reset(**options)[0])}, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, _, terminated, truncated, _ = self.env.step(action)
        state = self._state(observation, is_exact=terminated and self._exact_end)
        reward, ends = task(action, state) if (task := self._task()) else (0.0, False)
        return {STATE: state}, reward, terminated or ends, truncated, {}

    def _state(self, observation: Any, is_exact: bool = False) -> np.ndarray:
        with np.errstate(over="ignore"):  # The guard names what float32 cannot hold.
            state = np.concatenate([s.features(observation[k]) for k, s in self._parts.items()])
            seen = state if is_exact else self._rng.normal(state, self._deviation)
            return seen.astype(np.float32)
