"""Turns an environment's observations into flat dictionaries of arrays, and checks them."""

from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from dreamer_tf.envs.config import ObservationKind
from dreamer_tf.envs.images import is_image
from dreamer_tf.envs.spaces import ArraySpace, KeyPath, at, leaves, squeezed
from dreamer_tf.envs.spec import MASK, ObservationSpec
from dreamer_tf.errors import UsageError, suggestion

RENDERED = "image"
PATHS = "observation_paths"  # In `metadata`: for each key that the task gives, its nested keys.
LEFT_OUT = "left_out"  # In `metadata`: "", or a sentence that names the unused cameras.
_OVERSHOOT = 0.01  # Of white. Filters and rounding take float images a little out of range.


class FlatObservations:
    """Flattens and checks observations, and keeps those that are asked for.

    Nested keys are joined by `/`. A bare array is called `bare_key`, `image` or `state`.
    If an image is asked for and there is none, a rendered frame is added. With `image` the state
    is still stored. Every observation's shape, and an image's type and range, must be those
    of its space.

    Args:
        choices: The length of the action mask, which is kept whatever is asked for; 0 for none.
        first_frame: Switches rendering on, and returns a frame.

    Attributes:
        space: The space of the flat observations, with the mask.
        rendered: The key of the rendered frame, if there is one.
        metadata: Entries to add to the environment's `metadata`.
    """

    def __init__(
        self,
        space: gym.Space[Any],
        wanted: ObservationKind | None,
        keys: Sequence[str] | None,
        bare_key: str | None,
        choices: int,
        first_frame: Callable[[], np.ndarray],
    ) -> None:
        paths, spaces = dict[str, KeyPath](), dict[str, gym.Space[Any]]()
        for path, leaf in leaves(space):
            key = flat_key(path, leaf, bare_key)
            if key in spaces:
                raise UsageError(f"Two observations have the key {key}. Rename one.")
            paths[key], spaces[key] = path, leaf
        mask = {MASK: gym.spaces.Box(0, 1, (choices,))} if choices else {}
        for key in keys or ():
            if key not in (*spaces, *mask, RENDERED):
                hint = suggestion(key, spaces) or f" There are: {', '.join(spaces)}."
                raise UsageError(f"The environment has no observation {key}.{hint}")
        asked_by_key = RENDERED in (keys or ()) and RENDERED not in spaces
        spaces |= {key: x for key, x in mask.items() if key in spaces}
        cameras = [key for key, leaf in spaces.items() if is_image(leaf)]
        spaces = {key: leaf for key, leaf in spaces.items() if not keys or key in keys}

        has_image = any(map(is_image, spaces.values()))
        self.rendered = None
        if wanted != "state" and (asked_by_key or (wanted and not has_image)):
            self.rendered = RENDERED if RENDERED not in spaces else f"{RENDERED}/rendered"
            spaces[self.rendered] = gym.spaces.Box(0, 255, first_frame().shape, np.uint8)
            paths.pop(self.rendered, None)
        if wanted == "state":
            spaces = {key: leaf for key, leaf in spaces.items() if not is_image(leaf)}
        elif wanted == "image":
            spaces = {key: leaf for key, leaf in spaces.items() if isinstance(leaf, ArraySpace)}
        if not spaces or (wanted == "both" and all(map(is_image, spaces.values()))):
            raise UsageError(f"--observation {wanted or 'state'} needs a state, but there is none.")
        self.space = gym.spaces.Dict(list((spaces | mask).items()))
        unseen = " and ".join(key for key in cameras if key not in spaces)
        way = "give --observation both" if wanted == "state" else "add it to the observation keys"
        self.metadata = {
            PATHS: {key: path for key, path in paths.items() if key in spaces},
            LEFT_OUT: unseen and f" It leaves out the camera {unseen}; to learn from that, {way}.",
        }
        self._whites = {
            key: ObservationSpec.from_gym(key, s).white for key, s in spaces.items() if is_image(s)
        }
        self._entries = [(k, paths.get(k, ()), s.shape) for k, s in spaces.items() if k not in mask]

    def __call__(
        self, observation: Any, frame: Any = None, rows: tuple[int, ...] = ()
    ) -> dict[str, np.ndarray]:
        """Returns the flat observation, without the mask. A batch has the leading axes `rows`."""
        flat = {}
        for key, path, shape in self._entries:
            value = frame if key == self.rendered else observation
            try:
                value = at(value, path) if path else value
            except (LookupError, TypeError):
                raise self._mismatch(key, "is missing") from None
            is_plain = type(value) is np.ndarray and value.dtype.kind in "biuf"
            if rows or not (is_plain and value.shape == shape):
                value = self._array(value, key, rows)
            flat[key] = self._image(value, key) if key in self._whites else value
        return flat

    def _array(self, value: Any, key: str, rows: tuple[int, ...]) -> Any:
        if not isinstance(space := self.space[key], ArraySpace):
            return value  # `Spec` refuses it if it is to be learnt from.
        try:
            values = np.asarray(value)
        except ValueError:
            raise self._mismatch(key, "has parts of unequal shapes") from None
        shape = rows + (space.shape or ())
        fits = values.shape == shape or squeezed(values.shape) == squeezed(shape)
        if not fits or values.dtype.kind not in "biuf":
            raise self._mismatch(key, f"has the shape {values.shape} and the type {values.dtype}")
        return values.reshape(shape)

    def _image(self, values: np.ndarray, key: str) -> np.ndarray:
        dtype, white = np.dtype(self.space[key].dtype), self._whites[key]
        if values.dtype == np.uint8 and white == 255:
            return values
        low, high = values.min(), values.max()
        slack = _OVERSHOOT * white if dtype.kind == "f" else 0
        is_outside = np.isfinite([low, high]).all() and (low < -slack or high > white + slack)
        if is_outside or (dtype.kind != "f" and values.dtype.kind == "f"):
            raise self._mismatch(key, f"is {values.dtype} from {low:.4g} to {high:.4g}")
        return values.astype(dtype) if dtype.kind != "f" else values

    def _mismatch(self, key: str, finding: str) -> UsageError:
        space = self.space[key]
        kind = f" and is {space.dtype} from 0 to {self._whites[key]}" if key in self._whites else ""
        return UsageError(
            f"The observation {key} {finding}, but its space has the shape {space.shape}{kind}."
        )


def flat_key(path: KeyPath, space: gym.Space[Any], bare_key: str | None = None) -> str:
    """Returns the flat key of the array at `path`."""
    return "/".join(map(str, path)) or bare_key or (RENDERED if is_image(space) else "state")
