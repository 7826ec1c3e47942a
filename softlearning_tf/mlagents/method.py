"""What SAC, PPO and POCA each give an agent, and the critic that the first two share."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import tensorflow as tf

from dreamer_tf.envs.spec import Spec
from dreamer_tf.guard.update.learner import Tensors
from dreamer_tf.guard.update.step import Step
from dreamer_tf.guard.update.watched import Watched, watch
from dreamer_tf.numerics.optimizer import Optimizer
from softlearning_tf.mlagents.bodies import Body
from softlearning_tf.mlagents.config import BehaviorConfig
from softlearning_tf.mlagents.memory import Memory, Recurrence
from softlearning_tf.mlagents.networks import Builder, Inputs


class Method(Protocol):
    """A trainer's own networks and losses.

    Attributes:
        estimates: The names of what `estimate` gives for each signal, as in TensorBoard's tags.
        memory_size: That of the critic's memory.
    """

    estimates: Sequence[str]
    memory_size: int

    @property
    def modules(self) -> Sequence[Watched]: ...

    @property
    def optimizers(self) -> Sequence[Optimizer]: ...

    def estimate(self, batch: Tensors, memory: Memory | None) -> Tensors:
        """`values` `[N, estimates * signals]`, and with memory, the `memory` after each row."""

    def update(self, step: Step, batch: Tensors) -> Tensors:
        """Returns metrics under their TensorBoard tags."""


class Critic(Watched):
    """A Q network takes the continuous action, and has an output for each discrete one."""

    def __init__(
        self, name: str, config: BehaviorConfig, spec: Spec, rng: np.random.Generator
    ) -> None:
        super().__init__(name)
        build, is_q, settings = Builder(rng), name.startswith("Q"), config.network_settings
        body = Body(build, settings, spec, action_size=spec.actions.continuous * is_q)
        recurrence, size = Recurrence(build, settings), sum(spec.actions.counts) * is_q
        heads = [build.head(signal, size or 1) for signal in config.reward_signals.on]

        def network(inputs: Inputs, memory: Memory | None, action: tf.Tensor | None) -> Tensors:
            outputs = recurrence(body(inputs, action), memory)
            features = outputs.pop("features")
            values = [head(features) for head in heads]
            return outputs | {"values": tf.stack(values, 1) if is_q else tf.concat(values, 1)}

        self.stack, self._network = build.layers, network
        action = tf.zeros([1, spec.actions.continuous * is_q])
        self.of(Inputs.blank(spec), Memory.blank(settings.memory_size), action)

    @watch
    def of(self, inputs: Inputs, memory: Memory | None, action: tf.Tensor | None = None) -> Tensors:
        """`values` `[N, signals]`, for Q `[N, signals, outputs]`; and any `memory`."""
        return self._network(inputs, memory, action)
