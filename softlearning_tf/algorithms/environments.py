"""Gives every environment dictionary observations, and actions in [-1, 1]."""

import functools
import random
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from PIL import Image

from dreamer_tf.envs.actions import VectorActions
from dreamer_tf.envs.pool import EnvironmentPool
from dreamer_tf.errors import UsageError, suggestion
from softlearning_tf.algorithms.config import (
    LONGEST_PATH,
    EnvironmentConfig,
    EnvironmentOptions,
    RunParams,
    View,
)
from softlearning_tf.algorithms.simulators import Env, open_simulator

PIXELS = "pixels"
RAW_SPACES = "raw_observation_spaces"  # In `metadata`.


def start_environment(
    config: EnvironmentConfig,
    role: str,
    max_path_length: int | None,
    run: RunParams,
    warn: Callable[[str], None],
    view: View | None = None,
) -> EnvironmentPool:
    """One environment behind the guard's checks. With a `view`, it can render."""
    return EnvironmentPool(
        functools.partial(open_environment, config, max_path_length, run.seed, view),
        role,
        size=1,
        parallel="none",
        timeout=run.env_timeout,
        warn=warn,
        max_faults=run.max_env_faults,
        checked=run.check_numerics != "off",
    )


def open_environment(
    config: EnvironmentConfig, max_path_length: int | None, seed: int = 0, view: View | None = None
) -> Env:
    """The environment keeps its own limit unless a length, or `unwrap_time_limit`, is given."""
    if not (max_path_length or "unwrap_time_limit" in config.kwargs.model_fields_set):
        kept = config.kwargs.model_copy(update={"unwrap_time_limit": False})
        config = config.model_copy(update={"kwargs": kept})
    pixels = config.kwargs.pixel_wrapper_kwargs
    drawn = pixels.render_kwargs.model_copy(update={"mode": None}) if pixels else view
    _seed_globals(seed)
    env = open_simulator(config, drawn, seed)
    if drawn and env.render_mode is None:
        raise UsageError(f"{config.domain} cannot render, which pixels and videos need.")
    env = _Observations(env, config, view)
    return gym.wrappers.TimeLimit(_with_unit_actions(env, config), max_path_length or LONGEST_PATH)


def _seed_globals(seed: int) -> None:
    """Environments written for the old gym draw from these."""
    random.seed(seed)
    np.random.seed(seed % 2**32)


def _with_unit_actions(env: Env, config: EnvironmentConfig) -> Env:
    space = env.action_space
    if not isinstance(space, gym.spaces.Box):
        raise UsageError(f"SAC and SQL need continuous actions, but {config.domain} has {space}.")
    if config.kwargs.rescale_action_range is None:
        return gym.wrappers.TransformAction(
            env, lambda action: np.clip(action.reshape(space.shape), space.low, space.high), space
        )
    if not space.is_bounded():
        raise UsageError(
            f"{config.domain} has infinite action bounds, to which [-1, 1] cannot be mapped. Bound "
            "them, or set its kwargs.rescale_action_range to null to send actions as they are."
        )
    return gym.wrappers.TransformAction(VectorActions(env), lambda a: a.clip(-1, 1), space)


class _Observations(gym.Wrapper[Any, Any, Any, Any]):
    """Images stay uint8 `[H, W, C]`, and all else becomes flat float32."""

    def __init__(self, env: Env, config: EnvironmentConfig, view: View | None) -> None:
        super().__init__(env)
        self._options, self._view = config.kwargs, view
        self._suite = config.universe == "dm_control"
        space = env.observation_space
        self._is_dict = isinstance(space, gym.spaces.Dict)
        given = (
            dict(space.spaces) if isinstance(space, gym.spaces.Dict) else {"observations": space}
        )
        if pixels := self._options.pixel_wrapper_kwargs:
            shape = (pixels.render_kwargs.height, pixels.render_kwargs.width, 3)
            given = {} if pixels.pixels_only else given
            given[PIXELS] = gym.spaces.Box(0, 255, shape, np.uint8)
        self._spaces: dict[str, gym.spaces.Box] = {}
        for key in (*(self._options.observation_keys or given), *(self._options.goal_keys or ())):
            if key not in given:
                raise UsageError(
                    f"{config.domain} has no observation {key}.{suggestion(key, given)}"
                )
            if not isinstance(part := given[key], gym.spaces.Box):
                raise UsageError(f"The observation {key} is a {part}, but only Box is supported.")
            if self._options.rescale_observation_range and not part.is_bounded():
                raise UsageError(
                    f"rescale_observation_range needs finite bounds, which {key} lacks."
                )
            self._spaces[key] = part
        self.metadata = {**env.metadata, RAW_SPACES: self._spaces}
        self._dropped = [key for key in given if key not in self._spaces]
        self.observation_space = gym.spaces.Dict(
            {key: as_observed(part) for key, part in self._spaces.items()}
        )

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        _seed_globals(options["seed"])
        observation, info = self.env.reset(**options)
        return self._converted(observation), info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if self._suite:
            info = {key: observation[key] for key in self._dropped if key != PIXELS}
        return self._converted(observation), float(reward), terminated, truncated, info

    def render(self) -> Any:
        assert self._view
        return self._frame(self._view)

    def _frame(self, view: View) -> np.ndarray:
        frame = Image.fromarray(np.asarray(self.env.render()))
        return np.asarray(frame.resize((view.width, view.height)))

    def _converted(self, observation: Any) -> dict[str, np.ndarray]:
        values = observation if self._is_dict else {"observations": observation}
        if (pixels := self._options.pixel_wrapper_kwargs) and PIXELS in self._spaces:
            values = {**values, PIXELS: self._frame(pixels.render_kwargs)}
        return {
            key: np.asarray(values[key], np.uint8)
            if is_image(space)
            else self._vector(values[key], space)
            for key, space in self._spaces.items()
        }

    def _vector(self, value: Any, space: gym.spaces.Box) -> np.ndarray:
        with np.errstate(over="ignore"):  # The guard names what float32 cannot hold.
            vector = np.asarray(value, np.float32).ravel()
        changed = adjusted(vector, space, self._options, np.clip)
        if changed is vector:
            return vector
        return np.where(np.isfinite(vector), changed, vector).astype(np.float32)  # Hide no inf.


def adjusted(
    vectors: Any, space: gym.spaces.Box, options: EnvironmentOptions, clip: Callable[..., Any]
) -> Any:
    """Rescales and clips flat float32 arrays or tensors, with the `clip` of their library."""
    if wanted := options.rescale_observation_range:
        low, high = (bound.ravel().astype(np.float32) for bound in (space.low, space.high))
        vectors = wanted[0] + (wanted[1] - wanted[0]) * clip((vectors - low) / (high - low), 0, 1)
    if limit := options.observation_clip:
        vectors = clip(vectors, -limit, limit)
    return vectors


def as_observed(raw: gym.spaces.Box) -> gym.spaces.Box:
    """The space in which the networks get an observation."""
    return raw if is_image(raw) else gym.spaces.Box(-np.inf, np.inf, (raw.low.size,))


def is_image(space: gym.spaces.Box) -> bool:
    return space.dtype == np.uint8 and len(space.shape) == 3
