"""Turns any observation into one flat dictionary, and chooses among its keys."""

from collections.abc import Iterator, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from dreamer_tf.envs.config import ObservationKind
from dreamer_tf.envs.sensors import height_axis, is_supported
from dreamer_tf.errors import UsageError, suggestion

RENDERED = "image"

_Path = tuple[str | int, ...]


class FlatObservations(gym.ObservationWrapper[Any, Any, Any]):
    """Nested keys are joined by `/`. A bare array is called `image` or `state`.

    If an image is asked for and there is none, a rendered frame is added. Outside `ActionRepeat`,
    only the frames that are used are rendered. With `image` the state stays, for the record.
    """

    def __init__(
        self, env: gym.Env[Any, Any], wanted: ObservationKind | None, keys: Sequence[str] | None
    ) -> None:
        super().__init__(env)
        self._paths: dict[str, _Path] = {}
        spaces = {}
        for path, space in _leaves(env.observation_space, ()):
            key = "/".join(map(str, path)) if path else RENDERED if _is_image(space) else "state"
            if key in spaces:
                raise UsageError(f"Two observations have the key {key}. Rename one.")
            self._paths[key], spaces[key] = path, space
        for key in keys or ():
            if key not in (*spaces, RENDERED):
                hint = suggestion(key, spaces) or f" There are: {', '.join(spaces)}."
                raise UsageError(f"--observation_keys names {key}, which is not given.{hint}")
        asked_by_key = RENDERED in (keys or ()) and RENDERED not in spaces
        spaces = {key: space for key, space in spaces.items() if not keys or key in keys}

        has_image = any(map(_is_image, spaces.values()))
        self._rendered = None
        if wanted != "state" and (asked_by_key or (wanted and not has_image)):
            self._rendered = RENDERED if RENDERED not in spaces else f"{RENDERED}/rendered"
            spaces[self._rendered] = gym.spaces.Box(0, 255, first_frame(env).shape, np.uint8)
        if wanted == "state":
            spaces = {key: space for key, space in spaces.items() if not _is_image(space)}
        elif wanted == "image":
            spaces = {key: space for key, space in spaces.items() if is_supported(space)}
        if not spaces or (wanted == "both" and all(map(_is_image, spaces.values()))):
            raise UsageError(f"--observation {wanted or 'state'} needs a state, but there is none.")
        self._spaces = spaces
        self.observation_space = gym.spaces.Dict(list(spaces.items()))

    def observation(self, observation: Any) -> dict[str, np.ndarray]:
        return {
            key: self.env.render() if key == self._rendered else self._entry(observation, key)  # type: ignore[misc]
            for key in self._spaces
        }

    def _entry(self, observation: Any, key: str) -> np.ndarray:
        shape = self._spaces[key].shape or ()
        try:
            for step in self._paths[key]:
                observation = observation[step]
            values = np.asarray(observation)
            if values.dtype.kind in "biuf" and values.squeeze().shape == _squeezed(shape):
                return values.reshape(shape)
            found = f"has the shape {values.shape} and the type {values.dtype}"
        except (LookupError, TypeError, ValueError):
            found = "is missing"
        raise UsageError(f"The observation {key} {found}, but its space has the shape {shape}.")


def first_frame(env: gym.Env[Any, Any]) -> np.ndarray:
    """Switches rendering on, and tries it."""
    frame: Any = None
    if env.render_mode is None and "rgb_array" in env.metadata.get("render_modes", ()):
        env.unwrapped.render_mode = "rgb_array"
    env.reset(seed=0)
    try:
        frame = env.render()
    except NotImplementedError:
        pass
    except gym.error.DependencyNotInstalled as error:
        raise UsageError(f"The environment cannot render: {error}") from None
    if not isinstance(frame, np.ndarray) or frame.dtype != np.uint8 or frame.ndim not in (2, 3):
        raise UsageError(
            "The environment gives no image, and its render() returns no array of bytes. It needs "
            "the render mode rgb_array for --observation image and for videos."
        )
    return frame


def _leaves(space: gym.Space[Any], path: _Path) -> Iterator[tuple[_Path, gym.Space[Any]]]:
    if isinstance(space, gym.spaces.Dict):
        for key, part in space.spaces.items():
            yield from _leaves(part, (*path, key))
    elif isinstance(space, gym.spaces.Tuple):
        for index, part in enumerate(space.spaces):
            yield from _leaves(part, (*path, index))
    else:
        yield path, space


def _is_image(space: gym.Space[Any]) -> bool:
    return height_axis(space) is not None


def _squeezed(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(length for length in shape if length != 1)
