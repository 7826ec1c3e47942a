"""An environment's spaces as a checkpoint stores them, so that an export needs no simulator."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
import pydantic

from dreamer_tf.envs.actions import Actions
from dreamer_tf.envs.pool import EnvironmentPool
from softlearning_tf.algorithms.config import Variant
from softlearning_tf.algorithms.environments import RAW_SPACES


@dataclasses.dataclass(frozen=True)
class RawBox:
    """One raw observation. Its flat bounds are kept only if observations are rescaled by them."""

    shape: tuple[int, ...]
    dtype: str
    bounds: tuple[tuple[float, ...], tuple[float, ...]] | None

    def space(self) -> gym.spaces.Box:
        """With the bounds 0 and 1 if it has none."""
        size = int(np.prod(self.shape))
        low, high = np.reshape(self.bounds or ([0] * size, [1] * size), (2, *self.shape))
        dtype = np.dtype(self.dtype)
        return gym.spaces.Box(low.astype(dtype), high.astype(dtype), self.shape, dtype.type)


@dataclasses.dataclass(frozen=True)
class Interface:
    """The raw observations that are kept, and the environment's own actions."""

    observations: dict[str, RawBox]
    actions: Actions

    @classmethod
    def of(cls, env: EnvironmentPool, variant: Variant) -> "Interface":
        def described(box: gym.spaces.Box) -> RawBox:
            bounds = None
            if variant.environment_params.training.kwargs.rescale_observation_range:
                bounds = tuple(box.low.ravel().tolist()), tuple(box.high.ravel().tolist())
            return RawBox(tuple(map(int, box.shape)), box.dtype.name, bounds)

        return cls({k: described(box) for k, box in env.metadata[RAW_SPACES].items()}, env.actions)

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Interface":
        return pydantic.TypeAdapter(cls).validate_python(stored)

    def stored(self) -> dict[str, Any]:
        """As JSON values."""
        return pydantic.TypeAdapter(Interface).dump_python(self, mode="json")
