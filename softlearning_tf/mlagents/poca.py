"""MA-POCA (Cohen et al., 2022): PPO with a critic that attends to the agent's whole group."""

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from dreamer_tf.guard.update.learner import Tensors
from dreamer_tf.guard.update.step import Step
from dreamer_tf.numerics.layers import as_rows, chained
from softlearning_tf.algorithms.pool import OBSERVATIONS
from softlearning_tf.mlagents.bodies import Attention, Encoder, embedding, joined, on_members
from softlearning_tf.mlagents.config import BehaviorConfig
from softlearning_tf.mlagents.groups import MATE, MATE_ACTIONS, PRESENT
from softlearning_tf.mlagents.networks import Builder, Inputs, Memory, Module, Recurrence, Stored
from softlearning_tf.mlagents.policy import SPAN, Policy
from softlearning_tf.mlagents.ppo.losses import OnPolicy
from softlearning_tf.mlagents.rows import VALID


class POCA(OnPolicy):
    """POCA's critic and losses. A batch also has `mate_columns`, and its rows' first `baselines`.

    The critic gives the group's value and the agent's baseline, which also knows the mates'
    actions: `values` `[N, 2 * signals]` and any `memory` `[N, 2 * M]`, the baseline's second. It
    takes `[N * (1 + K)]` inputs, each agent's followed by those of its `K` mates; the mates'
    actions `[N, K, A]`; and who is present, `[N, 1 + K]` of 0 or 1.
    """

    estimates: Sequence[str] = ("Value Estimate", "Baseline Estimate")

    def __init__(self, config: BehaviorConfig, policy: Policy, rng: np.random.Generator) -> None:
        build, settings, spec = Builder(rng), config.network_settings, policy.spec
        width, gain = settings.hidden_units, math.sqrt(0.125 / settings.hidden_units)
        encoder = Encoder(build, settings, spec)
        passive, active = (embedding(build, name, width) for name in ("member", "acting_member"))
        attention = Attention(build, "group", width)
        hidden = chained([build.hidden(f"h{i}", width, gain) for i in range(settings.num_layers)])
        recurrence = Recurrence(build, settings)
        largest = self._largest = build.add(Stored("largest_group", [], "ones", trainable=False))
        heads = [build.head(signal, 1) for signal in config.reward_signals.on]

        def network(
            inputs: Inputs, actions: tf.Tensor, present: tf.Tensor, memory: Memory | None
        ) -> Tensors:
            codes = tf.reshape(encoder(inputs), [-1, present.shape[1], encoder.width])
            members = on_members(passive, codes)
            mates = on_members(active, tf.concat([codes[:, 1:], actions], axis=2))
            # From here on, the rows of the value are followed by those of the baseline.
            sets = tf.concat([members, tf.concat([members[:, :1], mates], axis=1)], axis=0)
            present = tf.concat([present, present], axis=0)
            if memory and settings.memory:
                memory = memory._replace(start=tf.concat(tf.split(memory.start, 2, 1), axis=0))
            outputs = recurrence(hidden(attention(sets, present)), memory)
            size = 2 * tf.reduce_sum(present, 1, keepdims=True) / largest.stored.value - 1
            features = joined(outputs.pop("features"), size)
            outputs["values"] = tf.concat([head(features) for head in heads], axis=1)
            return {key: tf.concat(tf.split(rows, 2), axis=1) for key, rows in outputs.items()}

        pair = Inputs.of([tf.zeros([2, *sensor.shape]) for sensor in spec.observations.values()])
        example = pair, tf.zeros([1, 1, spec.actions.size]), tf.ones([1, 2])
        critic = Module("value", build, network, *example, Memory.blank(2 * settings.memory_size))
        super().__init__(config, policy, critic)
        self.memory_size = 2 * policy.memory_size

    def note_group(self, size: int) -> int:
        """Returns the size of the largest group so far."""
        weight = self._largest.stored
        if size > (largest := int(weight.numpy())):
            weight.assign(size)
        return max(size, largest)

    def estimate(self, batch: Tensors, memory: Memory | None) -> Tensors:
        policy, actions = self._policy, self._policy.spec.actions
        groups = [
            as_rows(tf.concat([batch[OBSERVATIONS + key][:, None], batch[MATE + key]], axis=1))
            for key, sensor in policy.spec.observations.items()
            if sensor.shape != (0,)
        ]
        scales = [SPAN] * actions.continuous + [1.0] * sum(actions.counts)  # As it was drawn.
        present = tf.pad(batch[PRESENT], [[0, 0], [1, 0]], constant_values=1)
        inputs = policy.normalized(Inputs.of(groups))
        return self._critic.of(inputs, batch[MATE_ACTIONS] * scales, present, memory)

    def baseline_loss(self, step: Step, batch: Tensors, baselines: tf.Tensor) -> tf.Tensor:
        before, epsilon = batch["baselines"], batch["epsilon"]
        clipped = before + tf.clip_by_value(baselines - before, -epsilon, epsilon)
        errors = (tf.square(x - batch["returns"]) for x in (baselines, clipped))
        return step.mean(tf.maximum(*errors), batch[VALID][:, None])
