"""One array of an observation, and its way from the environment to a world model."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, Literal, Self

import gymnasium as gym
import numpy as np
from PIL import Image

from dreamer_tf.errors import UsageError

Sides = tuple[int, int]

IMAGE_SIDE = 64
DEFAULT_SIDES = (IMAGE_SIDE, IMAGE_SIDE)
_WEIGHT_LEVELS = 2**10


@dataclasses.dataclass(frozen=True)
class ObservationSpec:
    """`shape` and `dtype` are those of the raw array.

    Attributes:
        height_axis: Of an image. Its width comes next, and all other axes count as channels.
        white: The value of an image's brightest pixel.
        counts: Of categories: how many there are for each entry, and `starts` the first.
        sides: The height and width to which an image is resized.
    """

    kind: Literal["image", "numbers", "categories"]
    shape: tuple[int, ...]
    dtype: str
    height_axis: int = 0
    white: int = 255
    counts: tuple[int, ...] = ()
    starts: tuple[int, ...] = ()
    sides: Sides = DEFAULT_SIDES

    @classmethod
    def of(cls, key: str, space: gym.Space[Any], sides: Sides = DEFAULT_SIDES) -> Self:
        if not is_supported(space):
            raise UsageError(
                f"The observation {key} is a {type(space).__name__}, but only Box, Discrete, "
                "MultiDiscrete, MultiBinary, Dict and Tuple are supported. Leave it out with "
                "--observation_keys."
            )
        shape, dtype = tuple(map(int, space.shape or ())), np.dtype(space.dtype).name
        if isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete):
            sizes = space.n if isinstance(space, gym.spaces.Discrete) else space.nvec
            counts, starts = (tuple(np.ravel(part).tolist()) for part in (sizes, space.start))
            return cls("categories", shape, dtype, counts=counts, starts=starts)
        if (axis := height_axis(space)) is not None:
            assert isinstance(space, gym.spaces.Box)
            return cls("image", shape, dtype, axis, max(1, int(space.high.max())), sides=sides)
        return cls("numbers", shape, dtype)

    @property
    def size(self) -> int:
        """Channels of an image, and otherwise features, with one for each category."""
        if self.kind == "image":
            return math.prod(self.shape) // math.prod(self.raw_sides)
        return sum(self.counts) or math.prod(self.shape)

    @property
    def prepared_shape(self) -> tuple[int, ...]:
        return (*self.sides, self.size) if self.kind == "image" else self.shape

    @property
    def prepared_bytes(self) -> int:
        return math.prod(self.prepared_shape) * (1 if self.kind == "image" else 4)

    def __str__(self) -> str:
        shape = "×".join(map(str, self.shape))
        return f"a {shape} image" if self.kind == "image" else f"{self.size} features"

    def features(self, raw: np.ndarray) -> np.ndarray:
        """One observation as a flat vector, in which categories are one-hot."""
        if self.kind != "categories":
            return np.ravel(raw)
        entries = zip(np.ravel(raw), self.starts, self.counts, strict=True)
        parts = [np.arange(start, start + count) == value for value, start, count in entries]
        return np.concatenate(parts, dtype=np.float32)

    def channels_last(self, raw: Any, xp: Any = np) -> Any:
        """A batch of images, flat or not, as `[N, H, W, C]` with their own sides and values."""
        axis = self.height_axis + 1
        others = [i for i in range(1, len(self.shape) + 1) if i not in (axis, axis + 1)]
        images = xp.transpose(xp.reshape(raw, [-1, *self.shape]), [0, axis, axis + 1, *others])
        return xp.reshape(images, [-1, *self.raw_sides, self.size])

    def prepared(self, raw: Any, xp: Any = np) -> Any:
        """A batch as episodes store it: images as uint8 `[N, *sides, C]`, all else as float32.

        Args:
            xp: NumPy, or its TensorFlow counterpart. Both give the same bits.
        """
        if self.kind != "image":
            return xp.asarray(raw, dtype=np.float32)
        if (self.shape, self.dtype, self.white) == (self.prepared_shape, "uint8", 255):
            return raw
        (height, width), axis = self.raw_sides, self.height_axis + 1
        pixels = xp.floor(xp.asarray(raw, dtype=np.float32) * (255 / self.white) + 0.5)
        others = [i for i in range(1, len(self.shape) + 1) if i not in (axis, axis + 1)]
        pixels = xp.transpose(_within_a_byte(pixels, xp), [0, *others, axis, axis + 1])
        # Each pass resizes the last axis, then swaps it with the other.
        for before, after, other in ((width, self.sides[1], height), (height, *self.sides)):
            rows = xp.floor(xp.reshape(pixels, [-1, before]) @ _bilinear(before, after) + 0.5)
            pixels = xp.transpose(xp.reshape(rows, [-1, other, after]), [0, 2, 1])
        pixels = xp.reshape(_within_a_byte(pixels, xp), [-1, self.size, *self.sides])
        return xp.asarray(xp.transpose(pixels, [0, 2, 3, 1]), dtype=np.uint8)

    @property
    def raw_sides(self) -> Sides:
        return self.shape[self.height_axis], self.shape[self.height_axis + 1]


def reading(sensors: Mapping[str, ObservationSpec]) -> str:
    """The line with which a run says how it reads each key."""
    return f"Observing {', '.join(f'{key} as {sensor}' for key, sensor in sensors.items())}."


def is_supported(space: gym.Space[Any]) -> bool:
    spaces = gym.spaces
    return isinstance(
        space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
    )


def height_axis(space: gym.Space[Any]) -> int | None:
    """The height's axis of an image (bytes, or floats to 1 or 255, with two long axes), or None."""
    if not isinstance(space, gym.spaces.Box) or not 2 <= len(space.shape) <= 4:
        return None
    if space.dtype == np.uint8:
        shortest = 8
    elif (space.low == 0).all() and any((space.high == white).all() for white in (1, 255)):
        shortest = 16
    else:
        return None
    shape = space.shape
    axis = max(range(len(shape) - 1), key=lambda i: min(shape[i : i + 2]))
    return axis if min(shape[axis : axis + 2]) >= shortest else None


def viewable(images: np.ndarray) -> np.ndarray:
    """Prepared images as RGB: the last frame of a stack, in colour if the channels allow it."""
    return images[..., -3:] if images.shape[-1] % 3 == 0 else images[..., [-1] * 3]


def _within_a_byte(pixels: Any, xp: Any) -> Any:
    return xp.minimum(xp.maximum(pixels, np.float32(0)), np.float32(255))


@functools.cache
def _bilinear(length: int, wanted: int) -> np.ndarray:
    """Pillow's filter as a matrix `[length, wanted]`.

    Its entries are rounded so that products with bytes sum exactly in float32, in any order. It is
    the running sums that are rounded, which keeps each column's total at 1.
    """
    identity = Image.fromarray(np.eye(length, dtype=np.float32))
    weights = np.asarray(identity.resize((wanted, length), Image.Resampling.BILINEAR))
    totals = np.round(weights.cumsum(axis=0) * _WEIGHT_LEVELS) / _WEIGHT_LEVELS
    return np.diff(totals, axis=0, prepend=0).astype(np.float32)
