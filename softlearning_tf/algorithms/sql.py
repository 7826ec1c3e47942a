"""Soft Q-Learning (Haarnoja et al., 2017), whose policy follows amortised SVGD."""

import math

import tensorflow as tf

from dreamer_tf.guard.update.learner import Tensors
from dreamer_tf.guard.update.step import Step
from dreamer_tf.numerics.distributions import squared_errors
from softlearning_tf.algorithms.actor_critic import ActorCritic, Critic, GaussianPolicy, lowest
from softlearning_tf.algorithms.config import SQLConfig
from softlearning_tf.algorithms.pool import DISCOUNTS, NEXT_OBSERVATIONS, OBSERVATIONS, part_of

_LEAST_BANDWIDTH = 1e-3
_LEVELS = 2**23  # Of a particle's entries: as fine a grid as float32 holds exactly.


def stein_direction(fixed: tf.Tensor, slopes: tf.Tensor, moved: tf.Tensor) -> tf.Tensor:
    """Returns the SVGD direction of the particles `moved` `[N, U, A]`, with a Gaussian kernel.

    Args:
        fixed: `[N, F, A]`: other samples of the same distribution.
        slopes: `[N, F, A]`: the gradient of the wanted log-density at those.
    """
    count, pairs = fixed.shape[1], fixed.shape[1] * moved.shape[1]
    offsets = fixed[:, :, None] - moved[:, None]  # [N, F, U, A]
    distances = tf.reduce_sum(tf.square(offsets), axis=-1, keepdims=True)
    median = tf.math.top_k(tf.reshape(distances, [-1, pairs]), pairs // 2 + 1).values[:, -1]
    bandwidth = tf.maximum(median / math.log(count), _LEAST_BANDWIDTH)[:, None, None, None]
    kernel = tf.exp(-distances / bandwidth)
    return tf.reduce_mean(kernel * (slopes[:, :, None] - 2 * offsets / bandwidth), axis=1)


class SQL(ActorCritic[GaussianPolicy, Critic]):
    """Soft Q-Learning. `reward_scale` acts as its temperature, and losses sum over the batch."""

    POLICY, CRITIC = GaussianPolicy, Critic
    config: SQLConfig

    def learn(self, step: Step, batch: Tensors) -> Tensors:
        metrics = self._learn_critics(step, batch)
        with step.staged():
            metrics["policy_loss"] = self._learn_policy(step, batch)
        if self.config.train_Q:
            self.move_targets(step, batch)
        return metrics

    def _learn_critics(self, step: Step, batch: Tensors) -> Tensors:
        config, size = self.config, self.action_size
        rows, count = batch["reward"].shape[0], config.value_n_particles
        # All rows share the particles, on every replica. `uniform` would split them among those.
        levels = tf.cast(step.noise.integers([count, size], _LEVELS), tf.float32)
        particles = tf.tile(2 * (levels + 0.5) / _LEVELS - 1, [rows, 1])
        following = part_of(batch, NEXT_OBSERVATIONS)
        values = lowest([Q(following, particles, count) for Q in self.targets])
        # The soft maximum over [-1, 1]^A, whose volume is 2^A, by importance sampling.
        future = tf.reduce_logsumexp(tf.reshape(values, [rows, count]), axis=1)
        future = tf.where(batch["is_terminal"], 0.0, future - math.log(count) + size * math.log(2))
        rewards, bonus = config.reward_scale * batch["reward"], size * math.log(2)
        target = rewards + batch[DISCOUNTS] * future
        step.signs.values(future, tf.abs(rewards) + bonus, config.discount)
        return self.fit_critics(step, batch, target, tf.reduce_sum)

    def _learn_policy(self, step: Step, batch: Tensors) -> tf.Tensor:
        observations, count = part_of(batch, OBSERVATIONS), self.config.kernel_n_particles
        sizes = [count - self.config.moved_particles, self.config.moved_particles]
        step.signs.policy(choices := self.policy(observations, count))
        actions, _ = choices.sample_with_log_prob(step.noise)
        fixed, moved = tf.split(tf.reshape(actions, [-1, count, self.action_size]), sizes, axis=1)

        points = tf.stop_gradient(tf.reshape(fixed, [-1, self.action_size]))
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(points)
            values = lowest([Q(observations, points, sizes[0]) for Q in self.critics])
            # The tanh's stretch; the 1e-6 keeps it finite at ±1.
            density = values + tf.reduce_sum(tf.math.log(1 - tf.square(points) + 1e-6), axis=1)
            if self.cloning:
                errors = squared_errors(points, tf.repeat(batch["action"], sizes[0], 0))
                density -= self.cloning * step.magnitude(values) * errors
        slopes = tf.reshape(tape.gradient(density, points), fixed.shape)

        direction = tf.stop_gradient(stein_direction(fixed, slopes, moved))
        optimizer = self.policy_optimizer
        step.minimize(optimizer, {"policy_loss": -tf.reduce_sum(direction * moved)})
        # The original logs the weights times their gradient.
        gradients = step.proposals[optimizer].gradients
        share = tf.reduce_sum(  # That of this replica's rows.
            [tf.reduce_sum(w.value * gradients[k]) for k, w in optimizer.weights.items()]
        )
        return step.mean(share) * tf.distribute.get_strategy().num_replicas_in_sync
