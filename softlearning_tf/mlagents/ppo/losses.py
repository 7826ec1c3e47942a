"""PPO (Schulman et al., 2017) and POCA. Each entry of an action has a ratio, as in the original."""

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from dreamer_tf.agents.ppo.losses import clipped_objective
from dreamer_tf.guard.update.learner import Tensors
from dreamer_tf.guard.update.step import Step
from dreamer_tf.numerics.distributions import Normal
from dreamer_tf.numerics.layers import as_rows, chained
from softlearning_tf.algorithms.pool import OBSERVATIONS
from softlearning_tf.mlagents import bodies, rows
from softlearning_tf.mlagents.bodies import Attention, Encoder, embedding, joined, on_members
from softlearning_tf.mlagents.config import BehaviorConfig, PPOSettings
from softlearning_tf.mlagents.groups import MATE, MATE_ACTIONS, PRESENT
from softlearning_tf.mlagents.networks import Builder, Inputs, Memory, Module, Stored
from softlearning_tf.mlagents.policy import SPAN, Policy
from softlearning_tf.mlagents.reward_modules import new_optimizer


class OnPolicy:
    """The update that PPO and POCA share. One optimiser moves the policy and the `critic`.

    Besides its rows, a batch has `advantages` `[N]`; `returns` and `signal_rewards` `[N, signals]`;
    and the scalars `epsilon` and `beta`.

    Attributes:
        estimates: The names of what `estimate` gives for each signal, as in TensorBoard's tags.
        memory_size: The size of the critic's memory.
    """

    estimates: Sequence[str] = ("Value Estimate",)

    def __init__(self, config: BehaviorConfig, policy: Policy, critic: Module) -> None:
        self._critic, self._policy = critic, policy
        self.modules, self.memory_size = [critic], policy.memory_size
        rate = config.hyperparameters.learning_rate
        self.optimizers = [new_optimizer("policy", [policy.actor, critic], rate)]
        self._length = config.network_settings.sequence_length
        self._signals = len(config.reward_signals.on)
        self._gamma = max(config.reward_signals.gammas)

    def estimate(self, batch: Tensors, memory: Memory | None) -> Tensors:
        """Returns `values` `[N, estimates * signals]`, and any `memory` after each row."""
        raise NotImplementedError

    def update(self, step: Step, batch: Tensors) -> Tensors:
        """Returns metrics under their TensorBoard tags."""
        policy, valid, epsilon = self._policy, batch[rows.VALID][:, None], batch["epsilon"]
        inputs = policy.seen(batch, OBSERVATIONS)
        memory = Memory.stored(batch, rows.MEMORIES, self._length)
        choices = policy.choices(inputs, batch.get(rows.MASKS), memory)
        chosen = batch["actions"][:, policy.spec.actions.continuous :]
        change = choices.separate_log_probs(batch.get(rows.DRAWS), chosen) - batch[rows.LOG_PROBS]
        objective = clipped_objective(change, batch["advantages"][:, None], epsilon)
        policy_loss = -step.mean(objective, valid)

        estimates = self.estimate(batch, Memory.stored(batch, rows.CRITIC_MEMORIES, self._length))
        values, baselines = tf.split(estimates["values"], [self._signals, -1], axis=1)
        # Unclipped: the original's clip has no effect, and its samples were tuned that way.
        value_loss = step.mean(tf.square(values - batch["returns"]), valid)
        terms = {
            "policy_loss": policy_loss,
            "value_loss": 0.5 * value_loss,
            "entropy_bonus": -batch["beta"] * step.mean(choices.entropy(), batch[rows.VALID]),
        }
        metrics = {
            "Losses/Policy Loss": tf.abs(policy_loss),
            "Losses/Value Loss": value_loss,
            "Policy/Learning Rate": self.optimizers[0].rate_share * batch[rows.RATE],
            "Policy/Epsilon": epsilon,
            "Policy/Beta": batch["beta"],
        }
        if isinstance(self, POCA):
            before = batch["baselines"]
            clipped = before + tf.clip_by_value(baselines - before, -epsilon, epsilon)
            errors = (tf.square(x - batch["returns"]) for x in (baselines, clipped))
            baseline_loss = step.mean(tf.maximum(*errors), batch[rows.VALID][:, None])
            terms["baseline_loss"] = 0.25 * baseline_loss
            metrics["Losses/Baseline Loss"] = baseline_loss
        gaussian = choices.continuous
        sent = Normal(gaussian.loc / SPAN, gaussian.scale / SPAN) if gaussian else None
        step.signs.policy(sent, choices.discrete)
        step.signs.values(values, batch["signal_rewards"], self._gamma)
        step.minimize(self.optimizers[0], terms, batch[rows.RATE])
        return metrics


class PPO(OnPolicy):
    """PPO's losses. A `shared_critic` is an output for each signal, on the policy's features."""

    def __init__(self, config: BehaviorConfig, policy: Policy, rng: np.random.Generator) -> None:
        assert isinstance(config.hyperparameters, PPOSettings)
        self._is_shared = config.hyperparameters.shared_critic
        if self._is_shared:
            build, settings = Builder(rng), config.network_settings
            heads = [build.head(signal, 1) for signal in config.reward_signals.on]
            features = tf.zeros([1, settings.memory_size // 2 or settings.hidden_units])
            critic = Module("value", build, lambda x: tf.concat([h(x) for h in heads], 1), features)
        else:
            critic = bodies.new_critic("value", config, policy.spec, rng)
        super().__init__(config, policy, critic)

    def estimate(self, batch: Tensors, memory: Memory | None) -> Tensors:
        inputs = self._policy.seen(batch, OBSERVATIONS)
        if not self._is_shared:
            return self._critic.of(inputs, memory)
        outputs = self._policy.actor.of(inputs, memory)
        return outputs | {"values": self._critic.of(outputs["features"])}


class POCA(OnPolicy):
    """MA-POCA (Cohen et al., 2022): PPO with a critic that attends to the agent's whole group.

    A batch also has `mate_columns`, and its rows' first `baselines`.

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
        recurrence = bodies.Recurrence(build, settings)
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
            return {key: tf.concat(tf.split(both, 2), axis=1) for key, both in outputs.items()}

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
