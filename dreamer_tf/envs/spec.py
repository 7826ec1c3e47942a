"""All that an agent needs to know of its environment, in a form that can be stored."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import pydantic

from dreamer_tf.envs.actions import Actions
from dreamer_tf.envs.config import ObservationKind
from dreamer_tf.envs.sensors import DEFAULT_SIDES, ObservationSpec, Sides
from dreamer_tf.errors import UsageError


@dataclasses.dataclass(frozen=True)
class Spec:
    """The observations that are learnt from, in the order of their keys, and the actions."""

    sensors: dict[str, ObservationSpec]
    actions: Actions

    @classmethod
    def of(
        cls,
        observations: Mapping[str, gym.Space[Any]],
        actions: Actions,
        wanted: ObservationKind | None = None,
        sides: Sides = DEFAULT_SIDES,
    ) -> "Spec":
        given = cls(
            {
                key: ObservationSpec.of(key, observations[key], sides)
                for key in sorted(observations)
            },
            actions,
        )
        return cls(given.images, actions) if wanted == "image" else given

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Spec":
        return pydantic.TypeAdapter(cls).validate_python(stored)

    def stored(self) -> dict[str, Any]:
        """The spaces as JSON values."""
        return pydantic.TypeAdapter(Spec).dump_python(self, mode="json")

    @property
    def images(self) -> dict[str, ObservationSpec]:
        return {key: sensor for key, sensor in self.sensors.items() if sensor.kind == "image"}

    @property
    def image_sides(self) -> Sides:
        return next((sensor.sides for sensor in self.images.values()), DEFAULT_SIDES)

    def require_like(self, other: "Spec", theirs: str) -> None:
        """Refuses what one set of weights cannot serve. Bounds and raw image sizes may differ."""
        if self._outline() != other._outline():
            raise UsageError(
                f"The environment has {self._outline()}, but {theirs} {other._outline()}."
            )

    def _outline(self) -> str:
        parts = (f"{k} {list(s.counts or s.prepared_shape)}" for k, s in self.sensors.items())
        actions = self.actions
        kind = f"discrete {list(actions.counts)}" if actions.discrete else f"[{actions.size}]"
        return f"the observations {', '.join(parts)} and the actions {kind}"
