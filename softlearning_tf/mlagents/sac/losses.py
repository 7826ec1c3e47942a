"""SAC in its state-value form, for hybrid actions, with a head for each reward signal."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from dreamer_tf.guard.update.learner import Tensors
from dreamer_tf.guard.update.step import Step
from dreamer_tf.numerics.distributions import TanhNormal
from dreamer_tf.numerics.rules import TorchAdam
from softlearning_tf.algorithms.networks import BOUNDS, Temperature
from softlearning_tf.algorithms.pool import NEXT_OBSERVATIONS, OBSERVATIONS
from softlearning_tf.mlagents.bodies import new_critic
from softlearning_tf.mlagents.config import BehaviorConfig, SACSettings
from softlearning_tf.mlagents.networks import Memory
from softlearning_tf.mlagents.policy import Policy
from softlearning_tf.mlagents.reward_modules import RewardSignals, new_optimizer
from softlearning_tf.mlagents.rows import CRITIC_MEMORIES, MASKS, MEMORIES, RATE, VALID


class SAC:
    """SAC's critics and losses, with a temperature for the continuous part and for each branch."""

    estimates: Sequence[str] = ("Value",)

    def __init__(
        self,
        config: BehaviorConfig,
        policy: Policy,
        signals: RewardSignals,
        rng: np.random.Generator,
    ) -> None:
        spec, settings = policy.spec, config.hyperparameters
        assert isinstance(settings, SACSettings)
        self._policy, self._actions, self._signals = policy, spec.actions, signals
        self.memory_size, self._length = policy.memory_size, config.network_settings.sequence_length
        *self.critics, self.value, self.target = (
            new_critic(name, config, spec, rng) for name in ("Q1", "Q2", "value", "value_target")
        )
        self._pairs = list(zip(self.target.weights, self.value.weights, strict=True))
        for slow, weight in self._pairs:
            slow.assign(weight)
        count = bool(spec.actions.continuous) + len(spec.actions.counts)
        self.temperature = Temperature((count,), settings.init_entcoef)
        self.modules = [*self.critics, self.value, self.target, self.temperature]
        self.optimizers = [
            new_optimizer("critic", [*self.critics, self.value], settings.learning_rate),
            new_optimizer("policy", [policy.actor], settings.learning_rate),
            self.temperature.new_optimizer("temperature", settings.learning_rate, TorchAdam()),
        ]
        self._tau, self._gammas = settings.tau, config.reward_signals.gammas
        self._endless = config.reward_signals.endless

    def estimate(self, batch: Tensors, memory: Memory | None) -> Tensors:
        return self.value.of(self._policy.seen(batch, OBSERVATIONS), memory)

    def update(self, step: Step, batch: Tensors) -> Tensors:
        policy, count, branches = self._policy, self._actions.continuous, self._actions.counts
        inputs, following = (policy.seen(batch, key) for key in (OBSERVATIONS, NEXT_OBSERVATIONS))
        masks, rate, alphas = batch.get(MASKS), batch[RATE], self.temperature.value()
        rewards = self._signals.rewards(batch)

        def mean(rows: tf.Tensor) -> tf.Tensor:
            return step.mean(rows, batch[VALID][:, None] if VALID in batch else True)

        # The Q networks start from zeros, and the target from V's memory after the first row.
        memory = Memory.stored(batch, MEMORIES, self._length)
        blank = memory and memory._replace(start=tf.zeros_like(memory.start))
        value = self.value.of(inputs, Memory.stored(batch, CRITIC_MEMORIES, self._length))
        target = self.target.of(following, Memory.stored(value, "memory", self._length))
        goes_on = ~batch["dones"][:, None] | self._endless
        returns = rewards + tf.where(goes_on, self._gammas * target["values"], 0.0)

        def Q_values(action: tf.Tensor | None, weights: tf.Tensor | None) -> list[tf.Tensor]:
            outputs = (Q.of(inputs, blank, action)["values"] for Q in self.critics)
            return [self._weighted(values, weights) for values in outputs]

        # For each temperature: the entropy `[N]`, its target, and its share of the bonus.
        choices, drawn = policy.choices(inputs, masks, memory), None
        entropies, targets, shares = [], [], []
        if isinstance(choices.continuous, TanhNormal):
            drawn, log_prob = choices.continuous.sample_with_log_prob(step.noise)
            entropies, shares = [-log_prob], [1.0]
            targets = [tf.fill(log_prob.shape, -float(count))]
        if branches:
            allowed = (tf.reduce_sum(mask, axis=1) for mask in tf.split(masks, branches, axis=1))
            entropies += choices.branch_entropies()
            targets += [0.2 * tf.math.log(tf.maximum(number, 1)) for number in allowed]
            shares += [1 / len(branches)] * len(branches)
        entropy, wanted = tf.stack(entropies, axis=1), tf.stack(targets, axis=1)

        probs = tf.exp(tf.concat(choices.log_probs, axis=1)) if branches else None
        expected = tf.minimum(*Q_values(drawn, probs))
        bonus = tf.reduce_sum(shares * alphas * entropy, axis=1, keepdims=True)
        soft_value = expected + bonus
        step.signs.policy(choices.continuous, choices.discrete)
        paid = tf.abs(rewards) + tf.abs(tf.reduce_mean(bonus))
        step.signs.values(expected, paid, max(self._gammas))
        step.signs.temperature(alphas, BOUNDS)

        def error(values: tf.Tensor, goal: tf.Tensor) -> tf.Tensor:
            return 0.5 * mean(tf.square(values - tf.stop_gradient(goal)))

        taken, chosen = batch["actions"][:, :count] if count else None, batch["actions"][:, count:]
        q1, q2 = (error(values, returns) for values in Q_values(taken, chosen))
        value_loss, policy_loss = error(value["values"], soft_value), -mean(soft_value)
        excess = tf.stop_gradient(shares * (entropy - wanted))
        temperature_loss = mean(tf.reduce_sum(tf.math.log(alphas) * excess, 1, keepdims=True))
        losses = (
            {"Q1_loss": q1, "Q2_loss": q2, "value_loss": value_loss},
            {"policy_loss": policy_loss},
            {"temperature_loss": temperature_loss},
        )
        for optimizer, terms in zip(self.optimizers, losses, strict=True):
            step.minimize(optimizer, terms, rate)
        step.follow(self._pairs, self._tau)

        metrics = {
            "Losses/Policy Loss": policy_loss,
            "Losses/Value Loss": value_loss,
            "Losses/Q1 Loss": q1,
            "Losses/Q2 Loss": q2,
            "Policy/Learning Rate": self.optimizers[1].rate_share * rate,
        }
        if count:
            metrics["Policy/Continuous Entropy Coeff"] = alphas[0]
        if branches:
            metrics["Policy/Discrete Entropy Coeff"] = tf.reduce_mean(alphas[-len(branches) :])
        return metrics

    def _weighted(self, values: tf.Tensor, weights: tf.Tensor | None) -> tf.Tensor:
        """Averages Q over the branches, weighted by one-hots or probabilities: `[N, signals]`."""
        if weights is None or not self._actions.counts:
            return values[..., 0]
        return tf.reduce_sum(values * weights[:, None], axis=2) / len(self._actions.counts)
