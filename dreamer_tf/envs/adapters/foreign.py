"""Adapts environments of the old Gym and of `dm_env` to Gymnasium, and imports neither."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.utils.step_api_compatibility import convert_to_terminated_truncated_step_api

from dreamer_tf.envs.rendering import View, coarsen, require_camera
from dreamer_tf.errors import UsageError

_UNBOUNDED = 1e10  # MuJoCo's stand-in for "no limit".
_INNER_NAMES = ("_env", "env", "_environment", "gym_env")  # Where wrappers keep what they wrap.

Step = tuple[Any, float, bool, bool, dict[str, Any]]


class AnyGym(gym.Wrapper[Any, Any, Any, Any]):
    """Adapts any object with the interface of any version of Gym or Gymnasium.

    Args:
        origin: The name of the task that returned `env`, for messages.
    """

    def __init__(self, env: Any, origin: str) -> None:
        needed = "observation_space", "action_space", "reset", "step"
        if not all(hasattr(env, name) for name in needed):
            raise UsageError(f"{origin} returned {type(env).__name__}, not an environment.")
        if hasattr(env, "num_envs") and not isinstance(env, gym.Env):
            kind = (
                "Stable-Baselines3's VecEnv" if hasattr(env, "env_method") else "this kind of batch"
            )
            raise UsageError(
                f"{origin} returned {type(env).__name__}, but {kind} is not supported. Return one "
                f"environment and give --envs {env.num_envs}, or let a factory return "
                "gymnasium.make_vec(...)."
            )
        if callable(env.observation_space):
            raise UsageError(
                f"{origin} returned an environment with several agents, as in PettingZoo. Return "
                "a Gymnasium environment for one agent, whose step plays the others."
            )
        super().__init__(env if isinstance(env, gym.Env) else gym.Env())
        self._env = env
        self.observation_space = _space(env.observation_space)
        self.action_space = _space(env.action_space)
        self.metadata = dict(getattr(env, "metadata", None) or {})
        self._max_episode_steps = own_time_limit(env)
        parameters = parameters_of(env.reset).values()
        self._takes_seed = any(p.name == "seed" or p.kind == p.VAR_KEYWORD for p in parameters)

    @property
    def spec(self) -> Any:  # type: ignore[override]
        """The spec without this wrapper, which `gym.make` would miss among the registered ones."""
        return self.env.spec

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        takes_seed = self._takes_seed
        if callable(old_seed := getattr(self._env, "seed", None)):
            old_seed(seed)
            # The old wrappers pass any keyword on to a `reset` that takes none.
            takes_seed &= isinstance(self._env, gym.Env)
        elif not takes_seed:
            gym.Env.reset(self.unwrapped, seed=seed)  # Seeds its `np_random`.
        result = self._env.reset(seed=seed) if takes_seed else self._env.reset()
        is_pair = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)
        if is_pair and isinstance(self.observation_space, gym.spaces.Tuple):
            is_pair = isinstance(result[0], tuple | list)
        return result if is_pair else (result, {})

    def step(self, action: Any) -> Step:
        result: Any = self._env.step(action)
        if len(result) == 5 and result[4] is not None:
            return result
        result = (*result[:-1], result[-1] or {})
        result = convert_to_terminated_truncated_step_api(result)
        return result

    def render(self) -> Any:
        env = self._env
        if not hasattr(env, "render"):
            return None
        if "mode" in parameters_of(env.render):
            return env.render(mode=self.render_mode or "rgb_array")
        if self.render_mode and getattr(env, "render_mode", None) is None:
            getattr(env, "unwrapped", env).render_mode = self.render_mode
        return env.render()

    def close(self) -> None:
        getattr(self._env, "close", lambda: None)()


class DeepMindEnv(gym.Env[Any, Any]):
    """Adapts a `dm_env`. Floats are observed as float32, and `render` needs its `physics`."""

    render_mode = "rgb_array"

    def __init__(self, env: Any, view: View) -> None:
        self._env, self._view, self._drawn = env, view, None
        self.metadata = {"render_modes": ["rgb_array"]}
        if hasattr(env, "control_timestep"):
            self.metadata["render_fps"] = round(1 / env.control_timestep())
        if math.isfinite(limit := getattr(env, "_step_limit", math.inf)):  # The Control Suite's.
            self._max_episode_steps = math.ceil(limit)
        self.observation_space = _spec_space(env.observation_spec(), np.float32)
        self.action_space = _spec_space(env.action_spec(), None)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        if seed is not None and hasattr(getattr(self._env, "task", None), "random"):
            self._env.task.random.seed(seed)
        return _narrowed(self._env.reset().observation), {}

    def step(self, action: Any) -> Step:
        result = self._env.step(action)
        terminated = result.last() and result.discount == 0  # A time limit reports 1.
        truncated = result.last() and not terminated
        info = {"discount": result.discount}
        return _narrowed(result.observation), float(result.reward), terminated, truncated, info

    def render(self) -> Any:
        if not hasattr(self._env, "physics"):
            return None
        physics, view = self._env.physics, self._view
        if physics.model is not self._drawn:  # Some tasks build a new model for each episode.
            from dm_control.mujoco import Camera

            require_camera(camera := view.camera or 0, physics.model.ptr)
            coarsen(physics.model.ptr, view.quality)
            # `physics.render` would make one for each frame, which can take longer than drawing.
            self._camera = Camera(physics, view.height, view.width, camera)
            self._drawn = physics.model
        return self._camera.render().copy()

    def close(self) -> None:
        if hasattr(self._env, "physics"):
            self._env.physics.free()  # OSMesa throws at exit unless its context has been freed.
        getattr(self._env, "close", lambda: None)()


def parameters_of(function: Any) -> Mapping[str, inspect.Parameter]:
    """Returns a function's parameters, or none for native code that has no signature."""
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):
        return {}


def own_time_limit(env: Any) -> int | None:
    """Returns the environment's time limit, if the `TimeLimit` of either Gym declares one."""
    if 0 < (limit := getattr(env, "__dict__", {}).get("_max_episode_steps") or 0) < math.inf:
        return int(limit)
    return own_time_limit(env.env) if is_wrapper(env) and hasattr(env, "env") else None


def is_wrapper(env: Any) -> bool:
    """Whether `env` is a wrapper of either Gym, or our adapter of `dm_env`."""
    return isinstance(env, DeepMindEnv) or any(k.__name__ == "Wrapper" for k in type(env).__mro__)


def layers(env: Any) -> list[Any]:
    """Returns `env` and each environment within it, outermost first, whatever their classes."""
    found = [env]
    for layer in found:
        inner = map(getattr(layer, "__dict__", {}).get, _INNER_NAMES)
        envs = [e for e in inner if hasattr(e, "reset") and hasattr(e, "step")]
        found += [e for e in envs if not any(e is known for known in found)][:1]
    return found


def _space(space: Any) -> gym.Space[Any]:
    """Converts any object with the attributes of a Gym space to a Gymnasium space."""
    if isinstance(space, gym.Space):
        return space
    if isinstance(parts := getattr(space, "spaces", space), Mapping):
        return gym.spaces.Dict({key: _space(part) for key, part in parts.items()})
    if hasattr(space, "spaces"):
        return gym.spaces.Tuple(map(_space, parts))
    if hasattr(space, "nvec"):
        return gym.spaces.MultiDiscrete(space.nvec)
    shape = getattr(space, "shape", None)
    if hasattr(space, "low") and hasattr(space, "high"):
        dtype = getattr(space, "dtype", np.float32)
        return gym.spaces.Box(space.low, space.high, shape, dtype)
    if hasattr(space, "n") and shape:
        return gym.spaces.MultiBinary(space.n)
    if hasattr(space, "n"):
        return gym.spaces.Discrete(space.n, start=getattr(space, "start", 0))
    raise UsageError(f"The space {type(space).__name__} is not supported.")


def _spec_space(spec: Any, floats: Any) -> gym.Space[Any]:
    if isinstance(spec, Mapping):
        return gym.spaces.Dict({key: _spec_space(part, floats) for key, part in spec.items()})
    if isinstance(spec, tuple | list):
        return gym.spaces.Tuple(_spec_space(part, floats) for part in spec)
    if hasattr(spec, "num_values"):
        return gym.spaces.Discrete(spec.num_values)
    dtype = np.dtype(spec.dtype)
    if dtype.kind == "b":
        return gym.spaces.Box(0, 1, spec.shape, np.int8)
    if dtype.kind not in "iuf":
        return gym.spaces.Text(1)  # Refused by name, unless it is left out.
    limits = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    low, high = (
        np.broadcast_to(getattr(spec, name, limit), spec.shape)
        for name, limit in zip(("minimum", "maximum"), limits, strict=True)
    )
    if dtype.kind == "f":
        dtype = np.dtype(floats or dtype)
        low = np.where(low <= -_UNBOUNDED, -np.inf, low)
        high = np.where(high >= _UNBOUNDED, np.inf, high)
    return gym.spaces.Box(low.astype(dtype), high.astype(dtype), spec.shape, dtype.type)


def _narrowed(observation: Any) -> Any:
    if isinstance(observation, Mapping):
        return {key: _narrowed(part) for key, part in observation.items()}
    if isinstance(observation, tuple):
        return tuple(map(_narrowed, observation))
    values = np.asarray(observation)
    return values.astype(np.float32) if values.dtype.kind == "f" else values
