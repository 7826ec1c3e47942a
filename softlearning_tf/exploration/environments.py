"""The original's three environments, built from Gymnasium's, and any other with Box spaces."""

import functools
import importlib.resources
import itertools
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from dreamer_tf import seeds
from dreamer_tf.consent import Code
from dreamer_tf.envs import registry, rendering
from dreamer_tf.envs.actions import VectorActions
from dreamer_tf.envs.pool import EnvironmentPool
from dreamer_tf.errors import UsageError, suggestion
from softlearning_tf.exploration.config import ANT, CAR, CHEETAH, MaxConfig

Env = gym.Env[Any, Any]

STATE = "state"  # The one key of an observation.
OPEN_CELLS = ((0, 0), (2, 0), (4, 0), (4, 2), (4, 4), (2, 4), (0, 4))  # Centres, 2 apart.
WALLS = tuple(c for c in itertools.product(range(-2, 7, 2), repeat=2) if c not in OPEN_CELLS)

_BASES = {  # Each with its time limit.
    CHEETAH: ("HalfCheetah-v5", 100),
    ANT: ("Ant-v5", 300),
    CAR: ("MountainCarContinuous-v0", 500),
}
_LONGEST = 1000  # Steps, for an environment without a time limit.


def start_environment(config: MaxConfig, role: str, warn: Callable[[str], None]) -> EnvironmentPool:
    """One environment behind the guard's checks."""
    shown = config.render and role == "exploration"
    mode = "human" if shown else "rgb_array" if config.record else None
    if shown and config.record:
        raise UsageError("render and record exclude each other.")
    if shown and sys.platform == "linux" and not {"DISPLAY", "WAYLAND_DISPLAY"} & set(os.environ):
        raise UsageError("render needs a display. record=True saves videos instead.")
    pool = EnvironmentPool(
        functools.partial(open_environment, config, mode),
        role,
        size=1,
        parallel="none",
        timeout=config.env_timeout,
        warn=warn,
        max_faults=config.max_env_faults,
        checked=config.check_numerics != "off",
    )
    sizes = {"d_state": pool.observation_spaces[STATE].shape[0], "d_action": pool.actions.size}
    for key, size in sizes.items():
        if getattr(config, key) not in (None, size):
            pool.close()
            raise UsageError(f"{config.env_name} has {key}={size}, not {getattr(config, key)}.")
    return pool


def code_of(env_name: str) -> Code:
    return Code.of_gym_id(env_name, {"env_name": env_name})


def open_environment(config: MaxConfig, render_mode: str | None = None) -> Env:
    """It takes actions in [-1, 1], and gives flat float32 states."""
    with registry.plain_refusals(config.env_name):
        env = _open_simulator(config.env_name, render_mode)
    for kind, space in (("observations", env.observation_space), ("actions", env.action_space)):
        if not isinstance(space, gym.spaces.Box):
            raise UsageError(f"MAX needs a Box of {kind}, but {config.env_name} has {space}.")
    squash = np.tanh if config.squash_actions else np.asarray
    env = gym.wrappers.TransformAction(
        VectorActions(env), lambda action: squash(action.clip(-1, 1)), env.action_space
    )
    return _NoisyStates(env, config.env_noise_stdev, exact_end=config.env_name == CAR)


def _open_simulator(name: str, render_mode: str | None) -> Env:
    base, limit = _BASES.get(name) or _registered(name)
    options: dict[str, Any] = {"max_episode_steps": limit}
    if render_mode:
        options["render_mode"] = render_mode
    if render_mode == "rgb_array":
        rendering.hide_windows()
        if registry.is_mujoco(base):
            rendering.choose_backend()
    if name == CHEETAH:
        return _Body(registry.make(base, options), _cheetah_state)
    if name != ANT:
        return registry.make(base, options)
    with tempfile.TemporaryDirectory() as folder:
        maze = Path(folder, "maze.xml")
        maze.write_text(_maze_xml())
        options |= {"xml_file": str(maze), "terminate_when_unhealthy": False}
        return _Body(registry.make(base, options), _ant_state)


def _registered(name: str) -> tuple[str, int]:
    module, _, name = name.rpartition(":")
    if module:
        registry.import_module(module)
    if name not in (usable := registry.usable_ids()):
        raise UsageError(f"Unknown environment {name}.{suggestion(name, [*_BASES, *usable])}")
    return name, gym.spec(name).max_episode_steps or _LONGEST


def _maze_xml() -> str:
    import mujoco

    ant = importlib.resources.files("gymnasium") / "envs/mujoco/assets/ant.xml"
    spec = mujoco.MjSpec.from_file(str(ant))
    for x, y in WALLS:
        box = {"type": mujoco.mjtGeom.mjGEOM_BOX, "size": [1, 1, 3], "pos": [x, y, 3]}
        spec.worldbody.add_geom(**box, contype=1, conaffinity=1, rgba=[0.5, 0.5, 0.5, 0.4])
    return spec.to_xml()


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


class _NoisyStates(gym.Wrapper[Any, Any, Any, Any]):
    """The noise goes into a copy, so it never moves the simulator. Rewards are not passed on.

    Args:
        exact_end: Whether the state at a real end has no noise, which could hide that it pays.
    """

    def __init__(self, env: Env, deviation: float, exact_end: bool) -> None:
        super().__init__(env)
        space: Any = env.observation_space
        low, high = (np.ravel(bound).astype(np.float32) for bound in (space.low, space.high))
        self.observation_space = gym.spaces.Dict({STATE: gym.spaces.Box(low, high)})
        self._deviation, self._exact_end = deviation, exact_end

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        self._rng = seeds.generator(options["seed"], "observation noise")
        return self._noisy(self.env.reset(**options)[0]), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, _, terminated, truncated, _ = self.env.step(action)
        if terminated and self._exact_end:
            return {STATE: np.ravel(observation).astype(np.float32)}, 0.0, True, truncated, {}
        return self._noisy(observation), 0.0, terminated, truncated, {}

    def _noisy(self, observation: Any) -> dict[str, np.ndarray]:
        with np.errstate(over="ignore"):  # The guard names what float32 cannot hold.
            state = self._rng.normal(np.ravel(observation), self._deviation)
            return {STATE: state.astype(np.float32)}
