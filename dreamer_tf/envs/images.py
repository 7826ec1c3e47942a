"""Recognises images among observations, and resizes them alike in NumPy and TensorFlow."""

import functools
from typing import Any

import gymnasium as gym
import numpy as np
from PIL import Image

Sides = tuple[int, int]

IMAGE_SIDE = 64
DEFAULT_SIDES = (IMAGE_SIDE, IMAGE_SIDE)
_WEIGHT_LEVELS = 2**10


def height_axis(space: gym.Space[Any]) -> int | None:
    """Returns the axis of an image's height, or None if the space is not an image.

    An image has two long axes, and holds bytes, or floats from 0 to 1 or 255.
    """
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


def is_image(space: gym.Space[Any]) -> bool:
    return height_axis(space) is not None


def viewable(images: np.ndarray) -> np.ndarray:
    """Converts images to RGB: the last frame of a stack, in colour if the channels allow it."""
    return images[..., -3:] if images.shape[-1] % 3 == 0 else images[..., [-1] * 3]


def resized(pixels: Any, sides: Sides, xp: Any) -> Any:
    """Resizes float32 `[..., H, W]`, in which white is 255, to whole numbers `[M, *sides]`."""
    height, width = pixels.shape[-2:]
    pixels = _within_a_byte(xp.floor(pixels + 0.5), xp)
    # Each pass resizes the last axis, then swaps it with the other.
    for before, after, other in ((width, sides[1], height), (height, *sides)):
        rows = xp.floor(xp.reshape(pixels, [-1, before]) @ _bilinear(before, after) + 0.5)
        pixels = xp.transpose(xp.reshape(rows, [-1, other, after]), [0, 2, 1])
    return _within_a_byte(pixels, xp)


def _within_a_byte(pixels: Any, xp: Any) -> Any:
    return xp.minimum(xp.maximum(pixels, np.float32(0)), np.float32(255))


@functools.cache
def _bilinear(length: int, wanted: int) -> np.ndarray:
    """Returns Pillow's filter as a matrix `[length, wanted]`.

    Its entries are rounded so that products with bytes sum exactly in float32, in any order. It is
    the running sums that are rounded, which keeps each column's total at 1.
    """
    identity = Image.fromarray(np.eye(length, dtype=np.float32))
    weights = np.asarray(identity.resize((wanted, length), Image.Resampling.BILINEAR))
    totals = np.round(weights.cumsum(axis=0) * _WEIGHT_LEVELS) / _WEIGHT_LEVELS
    return np.diff(totals, axis=0, prepend=0).astype(np.float32)
