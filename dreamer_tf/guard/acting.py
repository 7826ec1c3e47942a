"""Compiles a policy and runs it, refusing any action that rests on a non-finite number."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np
import tensorflow as tf

from dreamer_tf.errors import NumericalFault
from dreamer_tf.guard.watched import Checks
from dreamer_tf.numerics.noise import Noise


class Policy(Protocol):
    """Chooses actions for a batch of environments. Its state is one float32 tensor `[N, S]`."""

    @property
    def inputs(self) -> tuple[str, ...]:
        """The observation keys that it reads."""

    def initial_state(self, batch_size: int) -> tf.Tensor: ...

    def __call__(
        self, observation: Mapping[str, tf.Tensor], state: tf.Tensor, noise: Noise
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns actions `[N, A]` and the next state."""


class PolicyRunner:
    """Carries a policy's state from step to step, for `batch_size` environments."""

    def __init__(self, policy: Policy, batch_size: int) -> None:
        self._policy = policy
        self._state = self._initial_state = policy.initial_state(batch_size)
        self._checks = Checks()
        self._compiled = tf.function(self._trace, autograph=False)

    def __call__(
        self, observation: Mapping[str, np.ndarray], is_first: np.ndarray, key: np.ndarray
    ) -> np.ndarray:
        """Returns actions `[N, A]`. Rows where `is_first` is true start from the initial state."""
        inputs = {name: observation[name] for name in self._policy.inputs}
        actions, state, flags = self._compiled(inputs, self._state, is_first, key)
        if failure := self._checks.first_failure(flags.numpy()):
            raise NumericalFault(f"Refused to act: {failure} is not finite.")
        self._state = state
        return actions.numpy()

    def _trace(
        self, inputs: dict[str, tf.Tensor], state: tf.Tensor, is_first: tf.Tensor, key: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        self._checks = checks = Checks()
        state = tf.where(is_first[:, None], self._initial_state, state)  # NaN × 0 would stay NaN.
        with checks.watching():
            actions, state = self._policy(inputs, state, Noise(key))
        checks.require_finite("the action", actions)
        return actions, state, checks.flags()
