"""Turns any observation into one flat dictionary, and chooses among its keys."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from dreamer_tf.envs.config import ObservationKind
from dreamer_tf.envs.images import is_image
from dreamer_tf.envs.spec import ArraySpace, KeyPath, ObservationSpec, at, leaves
from dreamer_tf.errors import UsageError, suggestion

RENDERED = "image"
PATHS = "observation_paths"  # In `metadata`: for each key but a rendered one, its nested keys.
_OVERSHOOT = 0.01  # Of white. Filters and rounding take float images a little out of range.


class FlatObservations(gym.ObservationWrapper[Any, Any, Any]):
    """Flattens and checks observations, and keeps those that are asked for.

    Nested keys are joined by `/`. A bare array is called `bare_key`, `image` or `state`.
    If an image is asked for and there is none, a rendered frame is added. Outside `ActionRepeat`,
    only the frames that are used are rendered. With `image` the state stays, for the record.
    Every observation's shape, and an image's type and range, must be those of its space.
    """

    def __init__(
        self,
        env: gym.Env[Any, Any],
        wanted: ObservationKind | None,
        keys: Sequence[str] | None,
        bare_key: str | None = None,
    ) -> None:
        super().__init__(env)
        self._paths: dict[str, KeyPath] = {}
        spaces = {}
        for path, space in leaves(env.observation_space):
            key = flat_key(path, space, bare_key)
            if key in spaces:
                raise UsageError(f"Two observations have the key {key}. Rename one.")
            self._paths[key], spaces[key] = path, space
        for key in keys or ():
            if key not in (*spaces, RENDERED):
                hint = suggestion(key, spaces) or f" There are: {', '.join(spaces)}."
                raise UsageError(f"The environment has no observation {key}.{hint}")
        asked_by_key = RENDERED in (keys or ()) and RENDERED not in spaces
        spaces = {key: space for key, space in spaces.items() if not keys or key in keys}

        has_image = any(map(is_image, spaces.values()))
        self._rendered = None
        if wanted != "state" and (asked_by_key or (wanted and not has_image)):
            self._rendered = RENDERED if RENDERED not in spaces else f"{RENDERED}/rendered"
            spaces[self._rendered] = gym.spaces.Box(0, 255, first_frame(env).shape, np.uint8)
        if wanted == "state":
            spaces = {key: space for key, space in spaces.items() if not is_image(space)}
        elif wanted == "image":
            spaces = {key: space for key, space in spaces.items() if isinstance(space, ArraySpace)}
        if not spaces or (wanted == "both" and all(map(is_image, spaces.values()))):
            raise UsageError(f"--observation {wanted or 'state'} needs a state, but there is none.")
        self._spaces = spaces
        self._whites = {
            key: ObservationSpec.from_gym(key, s).white for key, s in spaces.items() if is_image(s)
        }
        self.observation_space = gym.spaces.Dict(list(spaces.items()))
        self.metadata = {**env.metadata, PATHS: self._paths}

    def observation(self, observation: Any) -> dict[str, np.ndarray]:
        return {key: self._entry(observation, key) for key in self._spaces}

    def _entry(self, observation: Any, key: str) -> Any:
        value: Any = self.env.render() if key == self._rendered else observation
        space = self._spaces[key]
        try:
            value = at(value, self._paths.get(key, ()))
        except (LookupError, TypeError):
            raise self._mismatch(key, "is missing") from None
        if not isinstance(space, ArraySpace):  # Whoever would learn from it refuses it by name.
            return value
        try:
            values = np.asarray(value)
        except ValueError:
            raise self._mismatch(key, "has parts of unequal shapes") from None
        shape = space.shape or ()
        fits = values.shape == shape or squeezed(values.shape) == squeezed(shape)
        if not fits or values.dtype.kind not in "biuf":
            raise self._mismatch(key, f"has the shape {values.shape} and the type {values.dtype}")
        values = values.reshape(shape)
        return self._image(values, key) if key in self._whites else values

    def _image(self, values: np.ndarray, key: str) -> np.ndarray:
        dtype, white = np.dtype(self._spaces[key].dtype), self._whites[key]
        if values.dtype == np.uint8 and white == 255:
            return values
        low, high = values.min(), values.max()
        slack = _OVERSHOOT * white if dtype.kind == "f" else 0
        is_outside = np.isfinite([low, high]).all() and (low < -slack or high > white + slack)
        if is_outside or (dtype.kind != "f" and values.dtype.kind == "f"):
            raise self._mismatch(key, f"is {values.dtype} from {low:.4g} to {high:.4g}")
        return values.astype(dtype) if dtype.kind != "f" else values

    def _mismatch(self, key: str, finding: str) -> UsageError:
        space = self._spaces[key]
        kind = f" and is {space.dtype} from 0 to {self._whites[key]}" if key in self._whites else ""
        return UsageError(
            f"The observation {key} {finding}, but its space has the shape {space.shape}{kind}."
        )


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
            "The environment cannot render: its render() returns no array of bytes. It needs "
            "the render mode rgb_array to be learnt from as an image, and for videos."
        )
    return frame


def flat_key(path: KeyPath, space: gym.Space[Any], bare_key: str | None = None) -> str:
    """The key of one of `leaves`."""
    return "/".join(map(str, path)) or bare_key or (RENDERED if is_image(space) else "state")


def squeezed(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(length for length in shape if length != 1)
