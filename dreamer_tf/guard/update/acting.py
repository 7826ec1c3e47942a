"""Compiles a policy and runs it, refusing any action computed from a non-finite number."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from dreamer_tf.guard.config import Mode
from dreamer_tf.guard.update import program
from dreamer_tf.guard.update.checks import Checks, Flags, Site, Strict, Taps
from dreamer_tf.guard.update.watched import reporting_to
from dreamer_tf.numerics import kernels
from dreamer_tf.numerics.noise import Noise


class Policy(Protocol):
    """Chooses actions for a batch of environments. Its state is one float32 tensor `[N, S]`."""

    @property
    def inputs(self) -> tuple[str, ...]:
        """The observation keys that the policy reads."""

    def initial_state(self, batch_size: int) -> tf.Tensor: ...

    def __call__(
        self, observation: Mapping[str, tf.Tensor], state: tf.Tensor, noise: Noise
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns actions `[N, A]` and the next state."""


class PolicyRunner:
    """Carries a policy's state from step to step, for `batch_size` environments.

    Args:
        xla: Whether to use XLA even on a CPU.
    """

    consequence, result = "Sent no action", Site("policy", "output", "the action")

    def __init__(
        self,
        policy: Policy,
        batch_size: int,
        name: str = "policy",
        mode: Mode = "guard",
        eager: bool = False,
        xla: bool = False,
    ) -> None:
        self.name = name
        self._policy, self._mode = policy, mode
        self.state = self._initial_state = policy.initial_state(batch_size)
        self._sites: list[Site] = []
        xla = (xla or kernels.on_gpu()) and mode != "strict"
        self.compiled = program.Compiled(self._trace_action, xla=xla, eager=eager)
        self.probe = program.Probe(self._trace_taps)

    def __call__(
        self, observation: Mapping[str, np.ndarray], is_first: np.ndarray, key: np.ndarray
    ) -> np.ndarray:
        """Returns actions `[N, A]`. Rows where `is_first` is true start from the initial state.

        Raises:
            Refused: A number in their computation is not finite.
        """
        inputs = {
            "observation": {name: observation[name] for name in self._policy.inputs},
            "state": self.state,
            "is_first": is_first,
            "key": key,
        }
        try:
            actions, state, flags = self.compiled(*inputs.values())
        except tf.errors.InvalidArgumentError as error:
            raise program.refusal(self, error, inputs) from None
        program.require(self, self._sites, flags.numpy()[None], inputs)
        self.state = state
        return actions.numpy()

    def _trace_action(self, *inputs: Any) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        checks = Strict() if self._mode == "strict" else Flags()
        actions, state = self._stage(checks, *inputs)
        self._sites = checks.sites
        return actions, state, checks.flags()

    def _trace_taps(self, **inputs: Any) -> list[Taps]:
        taps = Taps()
        self._stage(taps, **inputs)
        return [taps]

    def _stage(
        self,
        checks: Checks,
        observation: dict[str, tf.Tensor],
        state: tf.Tensor,
        is_first: tf.Tensor,
        key: tf.Tensor,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        state = tf.where(is_first[:, None], self._initial_state, state)  # NaN × 0 would stay NaN.
        with reporting_to(None if self._mode == "off" else checks):
            actions, state = self._policy(observation, state, Noise(key))
        checks.require_finite(self.result, actions)
        return actions, state
