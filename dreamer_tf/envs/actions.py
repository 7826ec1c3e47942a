"""An environment's actions, and their conversion from and to an agent's vectors.

To an agent, every action is one flat float32 vector: the continuous entries, in [-1, 1], and then a
one-hot for each branch. A branch is one choice among several, as a `Discrete` is.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from dreamer_tf.envs.config import Bounds
from dreamer_tf.envs.spaces import KeyPath, array_type, at, choices, leaves, one_hots
from dreamer_tf.envs.steps import has_any
from dreamer_tf.errors import UsageError

_UNBOUNDED = 1e38  # Some write the largest float32 where they mean no bound.


@dataclasses.dataclass(frozen=True)
class ActionPart:
    """One array of a `Dict` or `Tuple` action, whose entries begin at `column`."""

    path: KeyPath
    shape: tuple[int, ...]
    dtype: str
    column: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def columns(self) -> slice:
        return slice(self.column, self.column + self.size)


@dataclasses.dataclass(frozen=True)
class Actions:
    """An action space, and the conversion between its actions and an agent's flat vectors.

    The environment's action has one column for each continuous entry, and then one for each
    branch. Each entry of a `MultiBinary` is a branch of two choices.

    Attributes:
        shape, dtype: Of the environment's own action. If it has `parts`, of all columns joined.
        low, high: For each column; None where there is no bound.
        counts: The number of choices in each branch.
        parts: The arrays of a `Dict` or `Tuple`, in its order.
    """

    shape: tuple[int, ...]
    dtype: str
    low: tuple[float | None, ...]
    high: tuple[float | None, ...]
    counts: tuple[int, ...] = ()
    parts: tuple[ActionPart, ...] = ()

    @classmethod
    def from_gym(cls, space: gym.Space[Any]) -> Self:
        if isinstance(space, Box):
            low, high = (
                tuple(bound if abs(bound) < _UNBOUNDED else None for bound in side.ravel().tolist())
                for side in (space.low, space.high)
            )
            return cls(*array_type(space), low, high)
        if isinstance(space, Discrete | MultiDiscrete | MultiBinary):
            counts, starts = choices(space)
            ends = tuple(start + count - 1 for start, count in zip(starts, counts, strict=True))
            return cls(*array_type(space), starts, ends, counts)
        if not isinstance(space, Dict | Tuple) or not _can_be_rebuilt(space):
            raise UsageError(
                f"The action space {space} is not supported. Use Box, Discrete, MultiDiscrete or "
                "MultiBinary, or a Tuple or a Dict of those with string keys."
            )
        arrays = {path: cls.from_gym(leaf) for path, leaf in leaves(space)}
        low, high, counts, parts = (), (), (), {}
        for path, array in sorted(arrays.items(), key=lambda item: item[1].discrete):
            parts[path] = ActionPart(path, array.shape, array.dtype, len(low))
            low, high, counts = low + array.low, high + array.high, counts + array.counts
        return cls((len(low),), "float64", low, high, counts, tuple(map(parts.__getitem__, arrays)))

    @classmethod
    def from_sizes(cls, continuous: int, counts: Sequence[int] = ()) -> Self:
        """Describes one array that holds entries in [-1, 1], and then each branch's index."""
        low = (-1,) * continuous + (0,) * len(counts)
        high = (1,) * continuous + tuple(count - 1 for count in counts)
        return cls((len(low),), "float32" if continuous else "int32", low, high, tuple(counts))

    @property
    def continuous(self) -> int:
        """The number of continuous entries."""
        return len(self.low) - len(self.counts)

    @property
    def discrete(self) -> bool:
        """Whether there are branches and nothing else."""
        return bool(self.counts) and not self.continuous

    @property
    def size(self) -> int:
        """The length of an agent's vector."""
        return self.continuous + sum(self.counts)

    @property
    def bounds(self) -> Bounds | None:
        """`low` and `high`, if all entries are continuous and bounded, and otherwise None."""
        low, high = (tuple(x for x in side if x is not None) for side in (self.low, self.high))
        return (low, high) if not self.counts and len(low) == len(high) == self.size else None

    def __str__(self) -> str:
        sizes = [f"[{self.continuous}]"] * (not self.discrete)
        return " and ".join(sizes + [f"discrete {list(self.counts)}"] * bool(self.counts))

    def branches(self, vectors: np.ndarray) -> list[np.ndarray]:
        """Splits vectors `[..., size]` or masks `[..., sum(counts)]` into their branches."""
        return [vectors[..., columns] for columns in self._branch_columns]

    @functools.cached_property
    def _branch_columns(self) -> list[slice]:
        """Each branch's columns, counted from the end so that they fit vectors and masks."""
        edges = itertools.accumulate(self.counts, initial=-sum(self.counts))
        return [slice(start, stop or None) for start, stop in itertools.pairwise(edges)]

    def random(
        self, count: int, rng: np.random.Generator, masks: np.ndarray | None = None
    ) -> np.ndarray:
        """Draws vectors `[count, size]` uniformly, among the choices that `masks` allow."""
        parts: list[np.ndarray] = [rng.uniform(-1, 1, (count, self.continuous))]
        for branch, n in enumerate(self.counts):
            if masks is None:
                chosen = rng.integers(n, size=count)
            else:
                is_allowed = self.branches(masks)[branch]
                chosen = np.where(is_allowed, rng.random((count, n)), -1).argmax(axis=1)
            parts.append(np.arange(n) == chosen[:, None])
        return np.concatenate(parts, axis=1, dtype=np.float32)

    def flat_mask(self, given: Any, rows: tuple[int, ...] = ()) -> np.ndarray:
        """Converts an environment's mask to float32 `[*rows, sum(counts)]`, in which 1 allows.

        It may be flat, or nested as for `space.sample`. None allows every action.
        """
        if given is None:
            return np.ones((*rows, sum(self.counts)), np.float32)
        try:
            if self.parts and isinstance(given, Mapping | tuple):
                given = [at(given, p.path) for p in self.parts if p.column >= self.continuous]
            mask = _flattened(given, rows).astype(np.float32)
        except (LookupError, TypeError, ValueError):
            raise UsageError(f"The action mask does not fit the actions, {self}.") from None
        if (size := mask.shape[-1]) != sum(self.counts):
            raise UsageError(f"The action mask has {size} entries, not {sum(self.counts)}.")
        if has_any(is_other := mask != mask.astype(bool)):
            raise UsageError(f"The action mask holds {mask[is_other][0]:g}, but takes only 0 or 1.")
        return mask

    def within(self, bounds: Bounds) -> Self:
        """Returns these actions with narrower bounds. A single pair applies to all entries."""
        if self.counts or len(bounds[0]) not in (1, self.size):
            kind = "discrete" if self.counts else f"of size {self.size}"
            raise UsageError(f"--action_bounds do not fit the actions, which are {kind}.")
        low, high = (np.broadcast_to(side, self.size).astype(self.dtype) for side in bounds)
        *_, lowest, highest = self._scaling
        slack = 1e-6 * np.maximum(np.abs(low), np.abs(high))  # They may have been float32.
        if (is_beyond := (low + slack < lowest) | (high - slack > highest)).any():
            entry = int(np.argmax(is_beyond))
            raise UsageError(
                f"--action_bounds let entry {entry} go from {low[entry]:g} to {high[entry]:g}, but "
                f"the environment takes only {lowest[entry]:g} to {highest[entry]:g}."
            )
        low, high = (side.clip(lowest, highest).astype(self.dtype) for side in (low, high))
        return dataclasses.replace(self, low=tuple(low.tolist()), high=tuple(high.tolist()))

    def columns(self, vectors: np.ndarray) -> np.ndarray:
        """Converts vectors `[N, size]` to the environment's units, as one array `[N, *shape]`."""
        centre, radius, low, high = self._scaling
        if self.counts:
            chosen = [branch.argmax(axis=1, keepdims=True) for branch in self.branches(vectors)]
            vectors = np.concatenate([vectors[:, : self.continuous], *chosen], axis=1)
        return _as_array(np.minimum(np.maximum(centre + radius * vectors, low), high), self)

    def in_units(self, vectors: np.ndarray) -> Any:
        """Converts vectors `[N, size]` to the environment's actions, batched as in Gymnasium.

        That is one array `[N, *shape]`, or dictionaries and tuples of such arrays.
        """
        columns = self.columns(vectors)
        if not self.parts:
            return columns
        return _nested({p.path: _as_array(columns[:, p.columns], p) for p in self.parts})

    def as_vectors(self, values: Any) -> np.ndarray:
        """Inverts `in_units` or `columns`, for actions within the bounds.

        A single action gives one row.
        """
        centre, radius, *_ = self._scaling
        if self.parts and isinstance(values, Mapping | tuple):
            parts = sorted(self.parts, key=lambda part: part.column)
            values = np.hstack([np.reshape(at(values, p.path), (-1, p.size)) for p in parts])
        offsets = (np.reshape(values, (-1, len(centre))) - centre) / np.where(radius, radius, 1)
        scaled, chosen = np.hsplit(offsets, [self.continuous])
        return np.hstack([scaled.clip(-1, 1), one_hots(chosen, self.counts)], dtype=np.float32)

    def scaling(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Returns each column's centre, radius, lower and upper bound, as float64.

        A column is centre + radius × (its continuous entry, or its branch's index). An entry that
        lacks a bound keeps the radius 1, and moves only if it would cross the other.
        """
        low = np.array([-np.inf if bound is None else bound for bound in self.low], float)
        high = np.array([np.inf if bound is None else bound for bound in self.high], float)
        bounded = np.isfinite(low) & np.isfinite(high)
        free = np.clip(0, low + 1, high - 1)
        start, end = np.where(bounded, low, free - 1), np.where(bounded, high, free + 1)
        centre, radius = (end + start) / 2, (end - start) / 2
        centre[self.continuous :], radius[self.continuous :] = low[self.continuous :], 1
        return centre, radius, low, high

    _scaling = functools.cached_property(scaling)


def _can_be_rebuilt(space: gym.Space[Any]) -> bool:
    """Whether a space can be rebuilt from its arrays' paths: none is empty, and keys are text."""
    if isinstance(space, Dict):
        return all(isinstance(key, str) for key in space) and _can_be_rebuilt(Tuple(space.values()))
    return not isinstance(space, Tuple) or (bool(space) and all(map(_can_be_rebuilt, space)))


def _nested(arrays: Mapping[KeyPath, np.ndarray]) -> Any:
    """Puts each array at its path, in which a name means a dictionary and an index a tuple."""
    if () in arrays:
        return arrays[()]
    heads = dict.fromkeys(path[0] for path in arrays)
    inner = {k: _nested({p[1:]: x for p, x in arrays.items() if p[0] == k}) for k in heads}
    return tuple(inner.values()) if 0 in inner else inner


def _flattened(mask: Any, rows: tuple[int, ...]) -> np.ndarray:
    if isinstance(mask, list | tuple) and not all(map(np.isscalar, mask)):
        return np.concatenate([_flattened(part, rows) for part in mask], axis=-1)
    return np.asarray(mask).reshape(*rows, -1)


def _as_array(columns: np.ndarray, like: Actions | ActionPart) -> np.ndarray:
    values = columns if like.dtype.startswith("float") else columns.round()
    return values.astype(like.dtype).reshape(-1, *like.shape)
