"""Between an environment's action space and the float vectors that agents choose."""

import dataclasses
import functools
import math
from typing import Any, Self

import gymnasium as gym
import numpy as np

from dreamer_tf.envs.config import Bounds
from dreamer_tf.errors import UsageError

UNBOUNDED = 1e38  # Some write the largest float32 where they mean no bound.


@dataclasses.dataclass(frozen=True)
class Actions:
    """Vectors in [-1, 1] for a `Box`, and otherwise one one-hot part for each of `counts`.

    Attributes:
        shape: Of the environment's own action, as are `dtype`, and `low` and `high`, which are flat
            and None where there is no bound.
    """

    shape: tuple[int, ...]
    dtype: str
    low: tuple[float | None, ...]
    high: tuple[float | None, ...]
    counts: tuple[int, ...] = ()

    @classmethod
    def of(cls, space: gym.Space[Any]) -> Self:
        counts: Any = ()
        low: Any
        high: Any
        if isinstance(space, gym.spaces.Box):
            low, high = space.low, space.high
        elif isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete):
            counts = space.n if isinstance(space, gym.spaces.Discrete) else space.nvec
            low, high = space.start, space.start + counts - 1
        else:
            raise UsageError(
                f"The action space is a {type(space).__name__}, but only Box, Discrete and "
                "MultiDiscrete are supported."
            )
        low, high = (
            tuple(bound if abs(bound) < UNBOUNDED else None for bound in np.ravel(bounds).tolist())
            for bounds in (low, high)
        )
        shape, dtype = tuple(space.shape or ()), np.dtype(space.dtype).name
        return cls(shape, dtype, low, high, tuple(np.ravel(counts).tolist()))

    @property
    def discrete(self) -> bool:
        return bool(self.counts)

    @property
    def size(self) -> int:
        return sum(self.counts) or math.prod(self.shape)

    @property
    def bounds(self) -> Bounds | None:
        """None unless the actions are continuous, with every entry bounded."""
        low, high = (tuple(x for x in side if x is not None) for side in (self.low, self.high))
        return (low, high) if not self.discrete and len(low) == len(high) == self.size else None

    def random(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Uniform actions, `[count, size]`."""
        if self.discrete:
            parts = [np.arange(n) == rng.integers(n, size=count)[:, None] for n in self.counts]
            return np.concatenate(parts, axis=1).astype(np.float32)
        return rng.uniform(-1, 1, (count, self.size)).astype(np.float32)

    def within(self, bounds: Bounds) -> Self:
        """These actions with narrower bounds, of which one pair may stand for all entries."""
        if self.discrete or len(bounds[0]) not in (1, self.size):
            kind = "discrete" if self.discrete else f"of size {self.size}"
            raise UsageError(f"--action_bounds do not fit the actions, which are {kind}.")
        low, high = (np.broadcast_to(side, self.size).astype(self.dtype) for side in bounds)
        *_, lowest, highest = self.scaling()
        slack = 1e-6 * np.maximum(np.abs(low), np.abs(high))  # They may have been float32.
        if (is_beyond := (low + slack < lowest) | (high - slack > highest)).any():
            entry = int(np.argmax(is_beyond))
            raise UsageError(
                f"--action_bounds let entry {entry} go from {low[entry]:g} to {high[entry]:g}, but "
                f"the environment takes only {lowest[entry]:g} to {highest[entry]:g}."
            )
        low, high = (side.clip(lowest, highest).astype(self.dtype) for side in (low, high))
        return dataclasses.replace(self, low=tuple(low.tolist()), high=tuple(high.tolist()))

    def in_units(self, vectors: np.ndarray) -> np.ndarray:
        """Vectors `[N, size]` as the environment's own actions `[N, *shape]`."""
        centre, radius, low, high = self._scaling
        if self.discrete:
            parts = np.split(vectors, np.cumsum(self.counts[:-1], dtype=int), axis=1)
            values = low + np.stack([part.argmax(axis=1) for part in parts], axis=1)
        else:
            values = np.minimum(np.maximum(centre + radius * vectors, low), high)
        if not self.dtype.startswith("float"):
            values = values.round()
        return values.astype(self.dtype).reshape(-1, *self.shape)

    def as_vectors(self, values: np.ndarray) -> np.ndarray:
        """The inverse of `in_units`, for actions within the bounds."""
        (centre, radius, low, _), flat = self._scaling, values.reshape(len(values), -1)
        if self.discrete:
            parts = [flat[:, [i]] - low[i] == np.arange(n) for i, n in enumerate(self.counts)]
            return np.concatenate(parts, axis=1, dtype=np.float32)
        return ((flat - centre) / np.where(radius, radius, 1)).clip(-1, 1).astype(np.float32)

    @functools.cached_property
    def _scaling(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        return self.scaling()

    def scaling(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The centre and radius to which [-1, 1] maps, then the bounds, all flat float64.

        An entry that lacks a bound keeps the radius 1, and moves only if it would cross the other.
        """
        low = np.array([-np.inf if bound is None else bound for bound in self.low], float)
        high = np.array([np.inf if bound is None else bound for bound in self.high], float)
        bounded = np.isfinite(low) & np.isfinite(high)
        free = np.clip(0, low + 1, high - 1)
        start, end = np.where(bounded, low, free - 1), np.where(bounded, high, free + 1)
        return (end + start) / 2, (end - start) / 2, low, high


class VectorActions(gym.ActionWrapper[Any, np.ndarray, Any]):
    """Takes the vectors that `Actions` describes, perhaps for narrower `bounds`."""

    def __init__(self, env: gym.Env[Any, Any], bounds: Bounds | None = None) -> None:
        super().__init__(env)
        self._actions = Actions.of(env.action_space)
        if bounds:
            self._actions = actions = self._actions.within(bounds)
            low, high = (np.array(x, actions.dtype) for x in (actions.low, actions.high))
            self.action_space = gym.spaces.Box(
                low.reshape(actions.shape), high.reshape(actions.shape), dtype=low.dtype.type
            )

    def action(self, action: np.ndarray) -> Any:
        actions = self._actions
        values = actions.in_units(np.reshape(action, (1, -1))).reshape(actions.shape)
        return int(values) if actions.discrete and not actions.shape else values
