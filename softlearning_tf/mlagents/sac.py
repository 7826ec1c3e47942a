"""SAC in its state-value form, for hybrid actions, with a head for each reward signal."""

import numpy as np
import tensorflow as tf

from dreamer_tf.guard.learner import Tensors
from dreamer_tf.guard.step import Step
from dreamer_tf.guard.watched import Watched, watch
from dreamer_tf.numerics.rules import TorchAdam
from softlearning_tf.mlagents.behavior import Behavior
from softlearning_tf.mlagents.config import BehaviorConfig
from softlearning_tf.mlagents.networks import Body, Builder, Inputs
from softlearning_tf.mlagents.policy import Policy
from softlearning_tf.mlagents.reward_modules import Rows, new_optimizer
from softlearning_tf.parts.temperature import BOUNDS, Temperature

_ENDLESS = ("curiosity", "rnd")  # Their returns run on across the end of an episode.


class Critic(Watched):
    """Values `[N, signals, outputs]`. A Q network takes the continuous action, and has an output
    for each discrete one."""

    def __init__(
        self, name: str, config: BehaviorConfig, behavior: Behavior, rng: np.random.Generator
    ) -> None:
        super().__init__(name)
        build, is_q = Builder(rng), name.startswith("Q")
        body, size = Body(build, config.network_settings, behavior), sum(behavior.branches) * is_q
        heads = [build.head(signal, size or 1) for signal in config.reward_signals.on]

        def network(inputs: Inputs, action: tf.Tensor | None) -> tf.Tensor:
            hidden = body(inputs, action)
            return tf.stack([head(hidden) for head in heads], axis=1)

        self.stack, self._network = build.layers, network
        self.of(Inputs.blank(behavior), tf.zeros([1, behavior.continuous * is_q]))

    @watch
    def of(self, inputs: Inputs, action: tf.Tensor | None = None) -> tf.Tensor:
        return self._network(inputs, action)


class SAC:
    """The temperatures are that of the continuous part, if there is one, then each branch's."""

    def __init__(self, config: BehaviorConfig, policy: Policy, rng: np.random.Generator) -> None:
        self._policy, self._behavior = policy, policy.behavior
        behavior, settings, signals = (
            policy.behavior,
            config.hyperparameters,
            config.reward_signals.on,
        )
        *self.critics, self.value, self.target = (
            Critic(name, config, behavior, rng) for name in ("Q1", "Q2", "value", "value_target")
        )
        self._pairs = list(zip(self.target.weights, self.value.weights, strict=True))
        for slow, weight in self._pairs:
            slow.assign(weight)
        count = bool(behavior.continuous) + len(behavior.branches)
        self.temperature = Temperature((count,), settings.init_entcoef)
        self.modules = [*self.critics, self.value, self.target, self.temperature]
        self.optimizers = [
            new_optimizer("critic", [*self.critics, self.value], settings.learning_rate),
            new_optimizer("policy", [policy.actor], settings.learning_rate),
            self.temperature.new_optimizer("temperature", settings.learning_rate, TorchAdam()),
        ]
        self._tau, self._gammas = settings.tau, [signal.gamma for signal in signals.values()]
        self._endless = [name in _ENDLESS for name in signals]

    def update(
        self, step: Step, rows: Rows, masks: tf.Tensor | None, rewards: tf.Tensor, rate: tf.Tensor
    ) -> Tensors:
        """`rewards` are `[N, signals]`. Returns metrics under their TensorBoard tags."""
        assert rows.following
        policy, count, branches = self._policy, self._behavior.continuous, self._behavior.branches
        inputs, alphas = policy.normalized(rows.inputs), self.temperature.value()
        future = self._gammas * self.target.of(policy.normalized(rows.following))[..., 0]
        returns = rewards + tf.where(~rows.dones[:, None] | self._endless, future, 0.0)

        # For each temperature: the entropy `[N]`, its target, and its share of the bonus.
        choices, drawn = policy.choices(inputs, masks), None
        entropies, targets, shares = [], [], []
        if choices.continuous:
            drawn, log_prob = choices.continuous.sample_with_log_prob(step.noise)
            entropies, targets, shares = (
                [-log_prob],
                [tf.fill(log_prob.shape, -float(count))],
                [1.0],
            )
        if branches:
            allowed = (tf.reduce_sum(mask, axis=1) for mask in tf.split(masks, branches, axis=1))
            entropies += choices.branch_entropies()
            targets += [0.2 * tf.math.log(tf.maximum(number, 1)) for number in allowed]
            shares += [1 / len(branches)] * len(branches)
        entropy, wanted = tf.stack(entropies, axis=1), tf.stack(targets, axis=1)

        probs = tf.exp(tf.concat(choices.log_probs, axis=1)) if branches else None
        expected = tf.minimum(*(self._weighted(Q.of(inputs, drawn), probs) for Q in self.critics))
        bonus = tf.reduce_sum(shares * alphas * entropy, axis=1, keepdims=True)
        soft_value = expected + bonus
        step.signs.policy(choices.continuous, choices.discrete)
        step.signs.values(
            expected, tf.abs(rewards) + tf.abs(tf.reduce_mean(bonus)), max(self._gammas)
        )
        step.signs.temperature(alphas, BOUNDS)

        def error(values: tf.Tensor, goal: tf.Tensor) -> tf.Tensor:
            return 0.5 * step.mean(tf.square(values - tf.stop_gradient(goal)))

        taken, chosen = rows.actions[:, :count] if count else None, rows.actions[:, count:]
        q1, q2 = (error(self._weighted(Q.of(inputs, taken), chosen), returns) for Q in self.critics)
        value_loss = error(self.value.of(inputs)[..., 0], soft_value)
        policy_loss = -step.mean(soft_value)
        excess = tf.stop_gradient(shares * (entropy - wanted))
        losses = (
            {"Q1_loss": q1, "Q2_loss": q2, "value_loss": value_loss},
            {"policy_loss": policy_loss},
            {"temperature_loss": step.mean(tf.reduce_sum(tf.math.log(alphas) * excess, axis=1))},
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
        """Q's mean over the branches, under one-hots or probabilities: `[N, signals]`."""
        if weights is None or not self._behavior.branches:
            return values[..., 0]
        return tf.reduce_sum(values * weights[:, None], axis=2) / len(self._behavior.branches)
