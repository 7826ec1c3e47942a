"""Soft Actor-Critic (Haarnoja et al., 2018): critics, then actor, then temperature."""

import tensorflow as tf

from dreamer_tf.guard.update.learner import Tensors
from dreamer_tf.guard.update.step import Step
from softlearning_tf.algorithms.actor_critic import (
    ActorCritic,
    Blueprint,
    Critic,
    GaussianPolicy,
    lowest,
)
from softlearning_tf.algorithms.config import SACConfig
from softlearning_tf.algorithms.networks import BOUNDS
from softlearning_tf.algorithms.pool import DISCOUNTS, NEXT_OBSERVATIONS, OBSERVATIONS, part_of


class SAC(ActorCritic[GaussianPolicy, Critic]):
    """Soft Actor-Critic. With no `target_entropy`, the temperature stays at 1."""

    POLICY, CRITIC = GaussianPolicy, Critic
    config: SACConfig

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint)
        self.add_temperature(first=1, usual_entropy=-self.action_size)

    def learn(self, step: Step, batch: Tensors) -> Tensors:
        """Trains critics, actor and temperature in turn. Each sees the new weights of the last."""
        observations, alpha = part_of(batch, OBSERVATIONS), self.temperature.value()
        metrics = self._learn_critics(step, batch, alpha)
        with step.staged():
            actor_metrics, log_probs = self._learn_actor(step, batch, alpha)
        metrics |= actor_metrics
        if self.config.alpha_policy == "new" and self.target_entropy is not None:
            with step.staged():
                _, log_probs = self.policy(observations).sample_with_log_prob(step.noise)
        metrics |= self._learn_temperature(step, log_probs, alpha)
        self.move_targets(step, batch)
        return metrics

    def _learn_critics(self, step: Step, batch: Tensors, alpha: tf.Tensor) -> Tensors:
        config, following = self.config, part_of(batch, NEXT_OBSERVATIONS)
        actions, log_probs = self.policy(following).sample_with_log_prob(step.noise)
        future = lowest([Q(following, actions) for Q in self.targets]) - alpha * log_probs
        future = tf.where(batch["is_terminal"], 0.0, future)
        rewards = config.reward_scale * batch["reward"]
        target = rewards + batch[DISCOUNTS] * future
        bonus = tf.abs(tf.reduce_mean(alpha * log_probs))
        step.signs.values(future, tf.abs(rewards) + bonus, config.discount)
        return self.fit_critics(step, batch, target, step.mean)

    def _learn_actor(
        self, step: Step, batch: Tensors, alpha: tf.Tensor
    ) -> tuple[Tensors, tf.Tensor]:
        """Returns metrics, and the log-probabilities of the actions in the loss."""
        observations = part_of(batch, OBSERVATIONS)
        step.signs.policy(choices := self.policy(observations))
        actions, log_probs = choices.sample_with_log_prob(step.noise)
        values = [Q(observations, actions) for Q in self.critics]
        # The paper takes the minimum; the original's code, the mean.
        value = lowest(values) if self.config.actor_Q == "min" else tf.reduce_mean(values, axis=0)
        loss = step.mean(alpha * log_probs - value)
        terms, metrics = self.cloning_term(step, batch, choices, actions, value)
        total = self.minimize(step, self.policy_optimizer, loss, **terms)
        return {"policy_loss": total} | metrics, log_probs

    def _learn_temperature(self, step: Step, log_probs: tf.Tensor, alpha: tf.Tensor) -> Tensors:
        if self.target_entropy is None:
            return {"alpha": alpha, "alpha_loss": tf.zeros([])}
        step.signs.temperature(alpha, BOUNDS)
        # The factor is α and not its logarithm, as in the original.
        loss = -alpha * tf.stop_gradient(step.mean(log_probs) + self.target_entropy)
        # Every replica has this same loss, and their gradients are summed: so take the mean.
        step.minimize(self.optimizers[-1], {"alpha_loss": step.mean(loss)})
        with step.staged():
            return {"alpha": self.temperature.value(), "alpha_loss": loss}
