"""Describes an environment's observations and actions, in a form that can be saved."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Literal, Self

import gymnasium as gym
import numpy as np
import pydantic
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from dreamer_tf.envs.actions import Actions
from dreamer_tf.envs.config import Bounds, ObservationKind
from dreamer_tf.envs.images import DEFAULT_SIDES, Sides, height_axis, resized
from dreamer_tf.envs.spaces import ArraySpace, array_type, choices, one_hots
from dreamer_tf.errors import UsageError

MASK = "action_mask"  # The observation `[sum(actions.counts)]` in which 1 allows a choice.


@dataclasses.dataclass(frozen=True)
class ObservationSpec:
    """One array of an observation. `shape` and `dtype` are those that the environment gives.

    Attributes:
        height_axis: The axis of an image's height. The width is next, and the rest are channels.
        white: The value of an image's brightest pixel.
        counts, starts: For each entry, the number of categories and the first one.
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
        shape, dtype = array_type(space)
        if isinstance(space, Discrete | MultiDiscrete):
            counts, starts = choices(space)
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
        """The number of an image's channels, or else of features, with one for each category."""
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
        return one_hots(flat - self.starts, self.counts) if self.counts else flat

    def channels_last(self, raw: Any, xp: Any = np) -> Any:
        """Reshapes a batch of images, flat or not, to `[N, H, W, C]`, without resizing."""
        sides, channels = self._axes
        images = xp.transpose(xp.reshape(raw, [-1, *self.shape]), [0, *sides, *channels])
        return xp.reshape(images, [-1, *self.raw_sides, self.size])

    def prepared(self, raw: Any, xp: Any = np) -> Any:
        """Converts a batch for replay: images to uint8 `[N, *sides, C]`, all else to float32.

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
class Spec:
    """All that an agent needs to know of its environment.

    Attributes:
        observations: The observations that the agent learns from, by key and in order.
        has_mask: Whether the environment may forbid choices, so that a policy needs its mask. For
            `--agent`, that is the observation `MASK`.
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
    ) -> Self:
        """Describes flat observations, sorted by key; only images and the mask, for `image`."""
        keys = sorted(observations)
        given = ((key, ObservationSpec.from_gym(key, observations[key], sides)) for key in keys)
        kept = {key: x for key, x in given if x.is_image or key == MASK or wanted != "image"}
        described = actions if isinstance(actions, Actions) else Actions.from_gym(actions)
        return cls(kept, described, MASK in kept and bool(described.counts))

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
        """A description of everything that the networks' shapes depend on."""
        items = sorted(self.observations.items())
        shapes = ", ".join(f"{k} {list(each.counts or each.prepared_shape)}" for k, each in items)
        return f"the observations {shapes} and the actions {self.actions}"

    def require_compatible(self, other: "Spec", theirs: str) -> None:
        """Raises a `UsageError` unless the same networks fit both specs.

        Bounds, types and the raw size of a resized image may differ.

        Args:
            theirs: Introduces `other` in the message, as in `the weights are for`.
        """
        if self.outline != other.outline:
            raise UsageError(f"The environment has {self.outline}, but {theirs} {other.outline}.")


def describe_observations(observations: Mapping[str, ObservationSpec]) -> str:
    """Returns the line that tells the user how each observation is read."""
    readings = (f"{key} as {each}" for key, each in observations.items())
    return f"Observing {', '.join(readings)}.{f' Actions obey {MASK}.' * (MASK in observations)}"
