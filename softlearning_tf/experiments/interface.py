"""An environment's spaces as a checkpoint stores them, so that an export needs no simulator."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
import pydantic

from dreamer_tf.envs.actions import Actions
from dreamer_tf.envs.pool import EnvironmentPool
from dreamer_tf.envs.sensors import ObservationSpec
from softlearning_tf.algorithms.config import Variant
from softlearning_tf.experiments.environments import RAW_SPACES, images_among


@dataclasses.dataclass(frozen=True)
class RawBox:
    """One raw observation.

    Attributes:
        bounds: Flat, and kept only if observations are rescaled by them.
        image: Its layout, if it is an image.
    """

    shape: tuple[int, ...]
    dtype: str
    bounds: tuple[tuple[float, ...], tuple[float, ...]] | None
    image: ObservationSpec | None = None

    def space(self) -> gym.spaces.Box:
        """The Gymnasium space, with the bounds 0 and 1 if none were kept."""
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
        images = images_among(env.metadata[RAW_SPACES], variant.environment_params.training.kwargs)
        images = images if variant.run_params.find_images else {}

        def described(key: str, box: gym.spaces.Box) -> RawBox:
            bounds = None
            if variant.environment_params.training.kwargs.rescale_observation_range:
                bounds = tuple(box.low.ravel().tolist()), tuple(box.high.ravel().tolist())
            return RawBox(tuple(map(int, box.shape)), box.dtype.name, bounds, images.get(key))

        return cls(
            {k: described(k, box) for k, box in env.metadata[RAW_SPACES].items()}, env.actions
        )

    @property
    def images(self) -> dict[str, ObservationSpec]:
        return {key: box.image for key, box in self.observations.items() if box.image}

    @property
    def outline(self) -> str:
        """All that a checkpoint must share with the environment in which it resumes."""
        shapes = (f"{key} {list(box.shape)}" for key, box in sorted(self.observations.items()))
        return f"the observations {', '.join(shapes)} and the actions [{self.actions.size}]"

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Interface":
        return pydantic.TypeAdapter(cls).validate_python(stored)

    def stored(self) -> dict[str, Any]:
        """The spaces as JSON values."""
        return pydantic.TypeAdapter(Interface).dump_python(self, mode="json")
