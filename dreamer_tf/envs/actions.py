"""Between an environment's action space and the float vectors that agents choose."""

import dataclasses
import math
from typing import Any, Self

import gymnasium as gym
import numpy as np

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

    def random(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Uniform actions, `[count, size]`."""
        if self.discrete:
            parts = [np.arange(n) == rng.integers(n, size=count)[:, None] for n in self.counts]
            return np.concatenate(parts, axis=1).astype(np.float32)
        return rng.uniform(-1, 1, (count, self.size)).astype(np.float32)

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
    """Takes the vectors that `Actions` describes."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__(env)
        self._actions = Actions.of(env.action_space)
        self._scaling = self._actions.scaling()

    def action(self, action: np.ndarray) -> Any:
        actions, (centre, radius, low, high) = self._actions, self._scaling
        if actions.discrete:
            parts = np.split(action, np.cumsum(actions.counts[:-1], dtype=int))
            values = low + [part.argmax() for part in parts]
        else:
            values = np.minimum(np.maximum(centre + radius * action, low), high)
        if not actions.dtype.startswith("float"):
            values = values.round()
        values = values.astype(actions.dtype).reshape(actions.shape)
        return int(values) if actions.discrete and not actions.shape else values
