"""The one description of an environment's observations and actions, in a form that can be stored.

To an agent, every action is one flat float32 vector: the continuous entries, in [-1, 1], and then a
one-hot for each branch. A branch is one choice among several, as a `Discrete` is.
"""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, Self

import gymnasium as gym
import numpy as np
import pydantic
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from dreamer_tf.envs.config import Bounds, ObservationKind
from dreamer_tf.envs.images import DEFAULT_SIDES, Sides, height_axis, resized
from dreamer_tf.errors import UsageError

KeyPath = tuple[str | int, ...]  # The keys and indices that lead into a nested Dict or Tuple.
ArraySpace = Box | Discrete | MultiDiscrete | MultiBinary

_UNBOUNDED = 1e38  # Some write the largest float32 where they mean no bound.


@dataclasses.dataclass(frozen=True)
class ObservationSpec:
    """One array of an observation. `shape` and `dtype` are those that the environment gives.

    Attributes:
        height_axis: Of an image. Its width comes next, and all other axes count as channels.
        white: The value of an image's brightest pixel.
        counts: Of categories: how many there are for each entry, and `starts` the first.
        sides: The height and width to which an image is resized. With None it stays as it comes.
        bounds: Flat, and kept only where the observation is rescaled by them.
        is_goal: Whether a policy is conditioned on it as a goal.
    """

    kind: Literal["image", "numbers", "categories"]
    shape: tuple[int, ...]
    dtype: str = "float32"
    height_axis: int = 0
    white: int = 255
    counts: tuple[int, ...] = ()
    starts: tuple[int, ...] = ()
    sides: Sides | None = None
    bounds: Bounds | None = None
    is_goal: bool = False

    @classmethod
    def from_gym(cls, key: str, space: gym.Space[Any], sides: Sides | None = DEFAULT_SIDES) -> Self:
        if not isinstance(space, ArraySpace):
            raise UsageError(
                f"The observation {key} is a {type(space).__name__}, but only Box, Discrete, "
                "MultiDiscrete, MultiBinary, Dict and Tuple are supported. Leave it out with "
                "--observation_keys."
            )
        shape, dtype = _array_type(space)
        if isinstance(space, Discrete | MultiDiscrete):
            counts, starts = _choices(space)
            return cls("categories", shape, dtype, counts=counts, starts=starts)
        if isinstance(space, Box) and (axis := height_axis(space)) is not None:
            return cls("image", shape, dtype, axis, max(1, int(space.high.max())), sides=sides)
        return cls("numbers", shape, dtype)

    @property
    def is_image(self) -> bool:
        return self.kind == "image"

    @property
    def raw_sides(self) -> Sides:
        return self.shape[self.height_axis], self.shape[self.height_axis + 1]

    @property
    def size(self) -> int:
        """Channels of an image, and otherwise features, with one for each category."""
        if self.is_image:
            return math.prod(self.shape) // math.prod(self.raw_sides)
        return sum(self.counts) or math.prod(self.shape)

    @property
    def prepared_shape(self) -> tuple[int, ...]:
        return (*self.sides, self.size) if self.sides else self.shape

    @property
    def prepared_bytes(self) -> int:
        return math.prod(self.prepared_shape) * (1 if self.is_image else 4)

    def __str__(self) -> str:
        shape = "×".join(map(str, self.shape))
        return f"a {shape} image" if self.is_image else f"{self.size} features"

    def features(self, raw: Any) -> np.ndarray:
        """Flattens `[..., *shape]` to `[..., features]`, in which categories are one-hot."""
        raw = np.asarray(raw)
        flat = raw.reshape(*raw.shape[: raw.ndim - len(self.shape)], math.prod(self.shape))
        return _one_hots(flat - self.starts, self.counts) if self.counts else flat

    def channels_last(self, raw: Any, xp: Any = np) -> Any:
        """A batch of images, flat or not, as `[N, H, W, C]` with their own sides and values."""
        sides, channels = self._axes
        images = xp.transpose(xp.reshape(raw, [-1, *self.shape]), [0, *sides, *channels])
        return xp.reshape(images, [-1, *self.raw_sides, self.size])

    def prepared(self, raw: Any, xp: Any = np) -> Any:
        """A batch as episodes store it: images as uint8 `[N, *sides, C]`, all else as float32.

        Args:
            xp: NumPy, or its TensorFlow counterpart. Both give the same bits.
        """
        if not self.is_image:
            return xp.asarray(raw, dtype=np.float32)
        is_ready = (self.shape, self.dtype, self.white) == (self.prepared_shape, "uint8", 255)
        if is_ready or not self.sides:
            return raw
        sides, channels = self._axes
        pixels = xp.asarray(raw, dtype=np.float32) * (255 / self.white)
        pixels = resized(xp.transpose(pixels, [0, *channels, *sides]), self.sides, xp)
        pixels = xp.reshape(pixels, [-1, self.size, *self.sides])
        return xp.asarray(xp.transpose(pixels, [0, 2, 3, 1]), dtype=np.uint8)

    @property
    def _axes(self) -> tuple[list[int], list[int]]:
        """The axes of height and width in a batch of images, and those of the channels."""
        sides = [self.height_axis + 1, self.height_axis + 2]
        return sides, [axis for axis in range(1, len(self.shape) + 1) if axis not in sides]


@dataclasses.dataclass(frozen=True)
class ActionPart:
    """One array of a `Dict` or `Tuple` action, whose entries begin at `column`."""

    path: KeyPath
    shape: tuple[int, ...]
    dtype: str
    column: int

    @property
    def columns(self) -> slice:
        return slice(self.column, self.column + math.prod(self.shape))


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
            return cls(*_array_type(space), low, high)
        if isinstance(space, Discrete | MultiDiscrete | MultiBinary):
            counts, starts = _choices(space)
            ends = tuple(start + count - 1 for start, count in zip(starts, counts, strict=True))
            return cls(*_array_type(space), starts, ends, counts)
        if not isinstance(space, Dict | Tuple) or not _can_be_rebuilt(space):
            raise UsageError(
                f"The actions {space} cannot be described. That takes Box, Discrete, MultiDiscrete "
                "or MultiBinary, or those in a Tuple or under names in a Dict."
            )
        arrays = {path: cls.from_gym(leaf) for path, leaf in leaves(space)}
        low, high, counts, parts = (), (), (), {}
        for path, array in sorted(arrays.items(), key=lambda item: item[1].discrete):
            parts[path] = ActionPart(path, array.shape, array.dtype, len(low))
            low, high, counts = low + array.low, high + array.high, counts + array.counts
        return cls((len(low),), "float64", low, high, counts, tuple(map(parts.__getitem__, arrays)))

    @classmethod
    def from_sizes(cls, continuous: int, counts: Sequence[int] = ()) -> Self:
        """Actions that are one array: entries in [-1, 1], and then each branch's index."""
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
        """Each branch's `[..., count]`, of vectors `[..., size]` or masks `[..., sum(counts)]`."""
        return [vectors[..., columns] for columns in self._branch_columns]

    @functools.cached_property
    def _branch_columns(self) -> list[slice]:
        """Counted from the end, so that they fit both vectors and masks."""
        edges = itertools.accumulate(self.counts, initial=-sum(self.counts))
        return [slice(start, stop or None) for start, stop in itertools.pairwise(edges)]

    def random(
        self, count: int, rng: np.random.Generator, masks: np.ndarray | None = None
    ) -> np.ndarray:
        """Uniform vectors `[count, size]`, among the choices that `masks` allow."""
        parts: list[np.ndarray] = [rng.uniform(-1, 1, (count, self.continuous))]
        for branch, n in enumerate(self.counts):
            if masks is None:
                chosen = rng.integers(n, size=count)
            else:
                is_allowed = self.branches(masks)[branch]
                chosen = np.where(is_allowed, rng.random((count, n)), -1).argmax(axis=1)
            parts.append(np.arange(n) == chosen[:, None])
        return np.concatenate(parts, axis=1, dtype=np.float32)

    def flat_mask(self, given: Any) -> np.ndarray:
        """An environment's mask as bool `[sum(counts)]`, in which True allows a choice.

        It may be flat, or nested as for `space.sample`, with an array for each branch.
        """
        if self.parts and isinstance(given, Mapping | tuple):
            given = [at(given, part.path) for part in self.parts if part.column >= self.continuous]
        mask = _flattened(given).astype(bool)
        if len(mask) != sum(self.counts):
            raise UsageError(f"The action mask has {len(mask)} entries, not {sum(self.counts)}.")
        return mask

    def within(self, bounds: Bounds) -> Self:
        """These actions with narrower bounds, of which one pair may stand for all entries."""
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

    def in_units(self, vectors: np.ndarray) -> Any:
        """Vectors `[N, size]` as the environment's own actions, batched as Gymnasium does it.

        That is one array `[N, *shape]`, or dictionaries and tuples of such arrays.
        """
        centre, radius, low, high = self._scaling
        if self.counts:
            chosen = [branch.argmax(axis=1, keepdims=True) for branch in self.branches(vectors)]
            vectors = np.concatenate([vectors[:, : self.continuous], *chosen], axis=1)
        columns = np.minimum(np.maximum(centre + radius * vectors, low), high)
        if not self.parts:
            return _as_array(columns, self)
        return _nested({p.path: _as_array(columns[:, p.columns], p) for p in self.parts})

    def as_vectors(self, values: Any) -> np.ndarray:
        """The inverse of `in_units`, for actions within the bounds."""
        centre, radius, *_ = self._scaling
        arrays = [at(values, p.path) for p in sorted(self.parts, key=lambda part: part.column)]
        columns = np.hstack([np.reshape(array, (len(array), -1)) for array in arrays or [values]])
        offsets = (columns - centre) / np.where(radius, radius, 1)
        scaled, chosen = np.hsplit(offsets, [self.continuous])
        return np.hstack([scaled.clip(-1, 1), _one_hots(chosen, self.counts)], dtype=np.float32)

    def scaling(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Each column's centre, radius, lower and upper bound, as float64.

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


@dataclasses.dataclass(frozen=True)
class Spec:
    """All that an agent needs to know of its environment.

    Attributes:
        observations: Those that are learnt from, by key. Their order is kept.
        has_mask: Whether the environment may forbid choices, so that a policy needs its mask.
    """

    observations: dict[str, ObservationSpec]
    actions: Actions
    has_mask: bool = False

    @classmethod
    def from_gym(
        cls,
        observations: Mapping[str, gym.Space[Any]],
        actions: gym.Space[Any] | Actions,
        wanted: ObservationKind | None = None,
        sides: Sides | None = DEFAULT_SIDES,
        has_mask: bool = False,
    ) -> Self:
        """Describes flat observations, sorted by key; only the images, if those are `wanted`."""
        keys = sorted(observations)
        given = ((key, ObservationSpec.from_gym(key, observations[key], sides)) for key in keys)
        kept = {key: each for key, each in given if each.is_image or wanted != "image"}
        described = actions if isinstance(actions, Actions) else Actions.from_gym(actions)
        return cls(kept, described, has_mask)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return pydantic.TypeAdapter(cls).validate_python(stored)

    def to_json(self) -> dict[str, Any]:
        return pydantic.TypeAdapter(Spec).dump_python(self, mode="json")

    @property
    def images(self) -> dict[str, ObservationSpec]:
        return {key: each for key, each in self.observations.items() if each.is_image}

    @property
    def image_sides(self) -> Sides:
        """The height and width at which the agent sees its images."""
        return next((each.sides or each.raw_sides for each in self.images.values()), DEFAULT_SIDES)

    @property
    def state_size(self) -> int:
        """The number of features in all observations but the images."""
        return sum(each.size for each in self.observations.values() if not each.is_image)

    @property
    def outline(self) -> str:
        """In words, all that one set of weights depends on."""
        items = sorted(self.observations.items())
        shapes = ", ".join(f"{k} {list(each.counts or each.prepared_shape)}" for k, each in items)
        return f"the observations {shapes} and the actions {self.actions}"

    def require_compatible(self, other: "Spec", theirs: str) -> None:
        """Refuses what one set of weights cannot serve.

        Bounds, types, masks and the raw size of a resized image may differ.

        Args:
            theirs: Introduces `other` in the message, as in `the weights are for`.
        """
        if self.outline != other.outline:
            raise UsageError(f"The environment has {self.outline}, but {theirs} {other.outline}.")


def describe_observations(observations: Mapping[str, ObservationSpec]) -> str:
    """The line with which a run says how it reads each key."""
    return f"Observing {', '.join(f'{key} as {each}' for key, each in observations.items())}."


def require_simple_actions(space: gym.Space[Any]) -> None:
    """Refuses binary and nested actions, for an agent that cannot learn them."""
    if not isinstance(space, Box | Discrete | MultiDiscrete):
        raise UsageError(
            f"The action space is a {type(space).__name__}, but only Box, Discrete and "
            "MultiDiscrete are supported."
        )


def leaves(space: gym.Space[Any], path: KeyPath = ()) -> Iterator[tuple[KeyPath, gym.Space[Any]]]:
    """Yields the spaces within any Dict and Tuple, each with the keys that lead to it."""
    if isinstance(space, Dict | Tuple):
        for key, part in space.spaces.items() if isinstance(space, Dict) else enumerate(space):
            yield from leaves(part, (*path, key))
    else:
        yield path, space


def at(nested: Any, path: KeyPath) -> Any:
    """The part of a nested value to which `path` leads."""
    return functools.reduce(operator.getitem, path, nested)


def squeezed(shape: Sequence[int]) -> tuple[int, ...]:
    """The shape without its axes of length 1."""
    return tuple(length for length in shape if length != 1)


def _can_be_rebuilt(space: gym.Space[Any]) -> bool:
    """Whether the paths of its arrays tell all of a space: nothing is empty, and keys are names."""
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


def _flattened(mask: Any) -> np.ndarray:
    if isinstance(mask, list | tuple) and not all(map(np.isscalar, mask)):
        return np.concatenate([_flattened(part) for part in mask])
    return np.ravel(mask)


def _array_type(space: ArraySpace) -> tuple[tuple[int, ...], str]:
    return tuple(map(int, space.shape or ())), np.dtype(space.dtype).name


def _choices(space: Discrete | MultiDiscrete | MultiBinary) -> tuple[tuple[int, ...], ...]:
    """The number of choices for each entry of the space, and the first choice of each."""
    if isinstance(space, MultiBinary):
        return (2,) * math.prod(space.shape), (0,) * math.prod(space.shape)
    counts = space.n if isinstance(space, Discrete) else space.nvec
    return tuple(tuple(np.ravel(part).tolist()) for part in (counts, space.start))


def _one_hots(indices: np.ndarray, counts: tuple[int, ...]) -> np.ndarray:
    """Indices `[..., len(counts)]` as float32 `[..., sum(counts)]`."""
    return (np.repeat(indices, counts, axis=-1) == _all_choices(counts)).astype(np.float32)


@functools.cache
def _all_choices(counts: tuple[int, ...]) -> np.ndarray:
    return np.array([choice for count in counts for choice in range(count)])


def _as_array(columns: np.ndarray, like: Actions | ActionPart) -> np.ndarray:
    values = columns if like.dtype.startswith("float") else columns.round()
    return values.astype(like.dtype).reshape(-1, *like.shape)
