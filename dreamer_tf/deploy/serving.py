"""A policy between raw observations and the environment's own actions, with a check on each row."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dreamer_tf.envs.actions import Actions
from dreamer_tf.guard.acting import Policy
from dreamer_tf.guard.checks import Checks, Site
from dreamer_tf.guard.watched import reporting_to
from dreamer_tf.numerics.noise import Noise, ZeroNoise


@dataclasses.dataclass(frozen=True)
class Input:
    """One observation, as the environment gives it.

    Attributes:
        field: The policy's name for it.
        prepare: Makes a raw batch into what the policy reads.
        is_possible: Says for each row of a raw batch whether the environment could have given it.
    """

    key: str
    field: str
    shape: tuple[int, ...]
    dtype: str
    prepare: Callable[[tf.Tensor], tf.Tensor]
    is_possible: Callable[[tf.Tensor], tf.Tensor] | None = None


class Deterministic:
    """`policy` with all noise at zero."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self.inputs, self.initial_state = policy.inputs, policy.initial_state

    def __call__(
        self, observation: Mapping[str, tf.Tensor], state: tf.Tensor, noise: Noise
    ) -> tuple[tf.Tensor, tf.Tensor]:
        return self._policy(observation, state, ZeroNoise())


@dataclasses.dataclass(frozen=True)
class Serving:
    """What an export computes.

    Attributes:
        rescaled: Whether [-1, 1] maps to the action's bounds. Otherwise it is only clipped to them.
    """

    policy: Policy
    inputs: Sequence[Input]
    actions: Actions
    rescaled: bool = True

    def __call__(
        self, raw: Sequence[tf.Tensor], state: tf.Tensor, noise: Noise
    ) -> dict[str, tf.Tensor]:
        """`raw` follows the order of `inputs`."""
        checks = _RowFlags()
        narrowed = [tf.cast(x, tf.float32) for x in raw if x.dtype.is_floating]
        checks.note([*narrowed, state])  # Before clipping or resizing can hide anything.
        pairs = list(zip(self.inputs, raw, strict=True))
        checks.rows += [i.is_possible(x) for i, x in pairs if i.is_possible]
        observation = {i.field: i.prepare(x) for i, x in pairs}
        with reporting_to(checks):
            action, following = self.policy(observation, state, noise)
        checks.note([action, following])

        valid = tf.reduce_all(tf.stack(checks.rows), axis=0)
        first = np.zeros(self.actions.size, np.float32)
        first[np.cumsum(self._parts)[:-1]] = 1
        action = tf.where(valid[:, None], action, first)
        if self.rescaled:
            action = tf.clip_by_value(action, -1, 1)
        return {
            "action": action,
            "env_action": self._for_environment(action),
            "valid": valid,
            "state": tf.where(valid[:, None], following, state),
        }

    @property
    def _parts(self) -> list[int]:
        """The sizes of an action's continuous part, which may be 0, and of its one-hot ones."""
        return [self.actions.size - sum(self.actions.counts), *self.actions.counts]

    def _for_environment(self, action: tf.Tensor) -> tf.Tensor:
        """Maps an action to the environment's bounds, in float64 as `VectorActions` does."""
        actions = self.actions
        centre, radius, low, high = actions.scaling()
        if actions.discrete:
            plain, *parts = tf.split(action, self._parts, axis=1)
            columns = plain, tf.stack([tf.argmax(part, axis=1) for part in parts], axis=1)
            values = low + tf.concat([tf.cast(x, tf.float64) for x in columns], axis=1)
        else:
            values = tf.cast(action, tf.float64)
            values = values * radius + centre if self.rescaled else values
            values = tf.minimum(tf.maximum(values, low), high)
        if not actions.dtype.startswith("float"):
            values = tf.round(values)
        return tf.reshape(tf.cast(values, actions.dtype), [-1, *actions.shape])


class _RowFlags(Checks):
    """Notes which rows of each module's output are finite: a tanh or an argmax would hide it."""

    def __init__(self) -> None:
        super().__init__()
        self.rows: list[tf.Tensor] = []

    def require_finite(self, site: Site, values: Any) -> None:
        self.note(values)

    def note(self, values: Any) -> None:
        for tensor in tf.nest.flatten(values):
            axes = list(range(1, tensor.shape.rank))
            self.rows.append(tf.reduce_all(tf.math.is_finite(tensor), axis=axes))
