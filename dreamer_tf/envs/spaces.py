"""Reads Gymnasium's spaces: the arrays within nested ones, and the choices of discrete ones."""

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

KeyPath = tuple[str | int, ...]  # The keys and indices that lead into a nested Dict or Tuple.
ArraySpace = Box | Discrete | MultiDiscrete | MultiBinary


def leaves(space: gym.Space[Any], path: KeyPath = ()) -> Iterator[tuple[KeyPath, gym.Space[Any]]]:
    """Yields the spaces within any Dict and Tuple, each with the keys that lead to it."""
    if isinstance(space, Dict | Tuple):
        for key, part in space.spaces.items() if isinstance(space, Dict) else enumerate(space):
            yield from leaves(part, (*path, key))
    else:
        yield path, space


def at(nested: Any, path: KeyPath) -> Any:
    """Returns the part of a nested value at `path`."""
    return functools.reduce(operator.getitem, path, nested)


def squeezed(shape: Sequence[int]) -> tuple[int, ...]:
    """Returns the shape without its axes of length 1."""
    return tuple(length for length in shape if length != 1)


def array_type(space: ArraySpace) -> tuple[tuple[int, ...], str]:
    """Returns the shape and the name of the type, in a form that can be stored."""
    return tuple(map(int, space.shape or ())), np.dtype(space.dtype).name


def choices(space: Discrete | MultiDiscrete | MultiBinary) -> tuple[tuple[int, ...], ...]:
    """Returns the number of choices for each entry of the space, and the first choice of each."""
    if isinstance(space, MultiBinary):
        return (2,) * math.prod(space.shape), (0,) * math.prod(space.shape)
    counts = space.n if isinstance(space, Discrete) else space.nvec
    return tuple(tuple(np.ravel(part).tolist()) for part in (counts, space.start))


def one_hots(indices: np.ndarray, counts: tuple[int, ...]) -> np.ndarray:
    """Converts indices `[..., len(counts)]` to float32 one-hots `[..., sum(counts)]`."""
    return (np.repeat(indices, counts, axis=-1) == _all_choices(counts)).astype(np.float32)


@functools.cache
def _all_choices(counts: tuple[int, ...]) -> np.ndarray:
    return np.array([choice for count in counts for choice in range(count)])
