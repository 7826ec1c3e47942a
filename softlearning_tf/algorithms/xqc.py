"""XQC (Palenicek et al., 2025): SAC whose values and kernels are bounded by construction."""

from typing import Any

import numpy as np
import tensorflow as tf
from numpy.random import Generator

from dreamer_tf.envs.actions import Actions
from dreamer_tf.guard.update.learner import Tensors
from dreamer_tf.guard.update.step import Step
from dreamer_tf.guard.update.watched import Watched
from dreamer_tf.numerics.distributions import TanhNormal
from dreamer_tf.numerics.optimizer import Optimizer
from softlearning_tf.algorithms.actor_critic import (
    ActorCritic,
    Blueprint,
    Network,
    lowest,
    repeated,
)
from softlearning_tf.algorithms.config import TRAINS_ACTOR, VALUE_BOUND, NetworkConfig, XQCConfig
from softlearning_tf.algorithms.networks import BOUNDS, NormedMLP, Observations, Statistics
from softlearning_tf.algorithms.pool import DISCOUNTS, NEXT_OBSERVATIONS, OBSERVATIONS, part_of

_MOMENTUM = 0.99


class NormedNetwork(Network):
    """A network whose head has batch norm."""

    def _head(self, name: str, sizes: list[int], rng: Generator, config: NetworkConfig) -> Watched:
        algorithm, momentum = self._config.algorithm, None if "_target" in name else _MOMENTUM
        if name == "policy" and isinstance(algorithm, XQCConfig):
            # The published code also advances the statistics in the updates that skip the actor.
            momentum = _MOMENTUM**algorithm.policy_delay
        return NormedMLP(name, sizes, rng, config.activation, momentum)


class NormedPolicy(NormedNetwork):
    """A tanh-squashed Gaussian policy with batch norm."""

    def __call__(
        self, observations: Observations, statistics: Statistics = "running"
    ) -> TanhNormal:
        outputs = self.head(self.features(observations), statistics=statistics)
        loc, log_scale = tf.split(outputs, 2, axis=1)
        return TanhNormal(loc, tf.exp(tf.clip_by_value(log_scale, -10, 2)))


class CategoricalCritic(NormedNetwork):
    """A Q-function that gives a distribution over `atoms`. A target uses batch statistics alone."""

    def __call__(
        self, observations: Observations, actions: tf.Tensor, repeat: int = 1
    ) -> tf.Tensor:
        """Returns values `[N]`, by running statistics. `repeat` actions share an observation."""
        inputs = tf.concat([repeated(self.features(observations), repeat), actions], axis=1)
        return _value(tf.nn.softmax(self.head(inputs, statistics="running")))

    def logits(self, observations: Observations, actions: tf.Tensor, rows: slice) -> tf.Tensor:
        """Returns the logits of some `rows`, normalised by the statistics of the whole batch."""
        inputs = tf.concat([self.features(observations), actions], axis=1)
        return self.head(inputs, statistics="batch", rows=rows)

    def _outputs(self, actions: Actions) -> int:
        assert isinstance(self._config.algorithm, XQCConfig)
        return self._config.algorithm.atoms


def atoms(count: int) -> np.ndarray:
    """Returns the support of a critic's distribution."""
    return np.linspace(-VALUE_BOUND, VALUE_BOUND, count, dtype=np.float32)


def projected(masses: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
    """Shares each of the `masses` `[N, atoms]` between the two atoms around its place."""
    rows, count = masses.shape
    density = (count - 1) / (2 * VALUE_BOUND)
    positions = tf.clip_by_value((places + VALUE_BOUND) * density, 0, count - 1)
    # Clipped as integers too, since a NaN must end in a refused update and not out of range.
    below = tf.clip_by_value(tf.cast(positions, tf.int32), 0, count - 2)
    upper = masses * (positions - tf.cast(below, tf.float32))
    cells = below + count * tf.range(rows)[:, None]
    from_above, from_below = (
        tf.math.unsorted_segment_sum(shares, receivers, rows * count)
        for shares, receivers in ((masses - upper, cells), (upper, cells + 1))
    )
    return tf.reshape(from_above + from_below, [rows, count])


class XQC(ActorCritic[NormedNetwork, CategoricalCritic]):
    """XQC's update. The rewards of its batches must be divided by a `ReturnScale`."""

    POLICY: type[NormedNetwork] = NormedPolicy
    CRITIC, UNIT_KERNELS = CategoricalCritic, True
    config: XQCConfig

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__(blueprint)
        self.add_temperature(self.config.initial_alpha, usual_entropy=-self.action_size / 2)
        span = self.config.lr_decay_updates
        self.decay_updates = blueprint.config.decay_span if span is None else span

    def learn(self, step: Step, batch: Tensors) -> Tensors:
        """Trains the critics, and if the batch has `TRAINS_ACTOR`, also actor and temperature."""
        alpha = self.temperature.value()
        metrics = self._learn_critics(step, batch, alpha)
        if TRAINS_ACTOR in batch:
            metrics |= self._learn_actor(step, batch, alpha)
        self.move_targets(step, batch)
        return metrics

    def choices(self, observations: Observations) -> Any:
        return self.policy(observations, "batch")

    def _learn_critics(self, step: Step, batch: Tensors, alpha: tf.Tensor) -> Tensors:
        count = batch["reward"].shape[0]
        observations, following = part_of(batch, OBSERVATIONS), part_of(batch, NEXT_OBSERVATIONS)
        actions, log_probs = self.policy(following).sample_with_log_prob(step.noise)
        # One batch of both, so that a value and its target are normalised alike.
        joint = (
            {key: tf.concat([rows, following[key]], 0) for key, rows in observations.items()},
            tf.stop_gradient(tf.concat([batch["action"], actions], 0)),
        )
        futures = [tf.nn.softmax(Q.logits(*joint, slice(count, None))) for Q in self.targets]
        future = self._future(tf.stack(futures, axis=1)) if futures[1:] else futures[0]
        discounts = tf.where(batch["is_terminal"], 0.0, batch[DISCOUNTS])[:, None]
        rewards = self.config.reward_scale * batch["reward"][:, None]
        places = rewards + discounts * (atoms(self.config.atoms) - alpha * log_probs[:, None])
        target = tf.stop_gradient(projected(future, places))

        values, losses = [], []
        for Q, optimizer in zip(self.critics, self.critic_optimizers, strict=True):
            logits = Q.logits(*joint, slice(count))
            loss = step.mean(tf.nn.softmax_cross_entropy_with_logits(target, logits))
            losses.append(self.minimize(step, optimizer, loss))
            values.append(_value(tf.nn.softmax(logits)))
        return {
            "Q_value": step.mean(tf.stack(values)),
            "Q_loss": tf.reduce_mean(losses),
            "clipped_atoms": step.mean(tf.cast(tf.abs(places) > VALUE_BOUND, tf.float32)),
        }

    def _future(self, masses: tf.Tensor) -> tf.Tensor:
        """Picks the distribution with the lowest mean among `masses` `[N, critics, atoms]`."""
        return tf.gather(masses, tf.argmin(_value(masses), axis=1), batch_dims=1)

    def _learn_actor(self, step: Step, batch: Tensors, alpha: tf.Tensor) -> Tensors:
        observations = part_of(batch, OBSERVATIONS)
        step.signs.policy(choices := self.choices(observations))
        actions, log_probs = choices.sample_with_log_prob(step.noise)
        with step.staged():
            value, log_probs = self._value_and_log_prob(observations, choices, actions, log_probs)
        terms, metrics = self.cloning_term(step, batch, choices, actions, value)
        loss = step.mean(alpha * log_probs - value)
        loss = self.minimize(step, self.policy_optimizer, loss, **terms)
        entropy, alpha_loss = -tf.stop_gradient(step.mean(log_probs)), tf.zeros([])
        if self.target_entropy is not None:
            step.signs.temperature(alpha, BOUNDS)
            alpha_loss = self._alpha_loss(step, choices, alpha, entropy)
            # Every replica has this same loss, and their gradients are summed: so take the mean.
            self.minimize(step, self.optimizers[-1], step.mean(alpha_loss))
        metrics |= {"policy_loss": loss, "alpha_loss": alpha_loss}
        return metrics | {"alpha": alpha, "entropy": entropy}

    def _value_and_log_prob(
        self, observations: Observations, choices: Any, actions: tf.Tensor, log_probs: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Estimates the mean value and log-probability `[N]` under `choices`, from a sample."""
        return lowest([Q(observations, actions) for Q in self.critics]), log_probs

    def _alpha_loss(
        self, step: Step, choices: Any, alpha: tf.Tensor, entropy: tf.Tensor
    ) -> tf.Tensor:
        return alpha * (entropy - self.target_entropy)

    def _rate(self, optimizer: Optimizer) -> tf.Tensor | None:
        """Decays the learning rate linearly to a tenth, by the optimiser's own step count."""
        if not self.decay_updates:
            return None
        done = tf.minimum(tf.cast(optimizer.count, tf.float32) / self.decay_updates, 1)
        return optimizer.learning_rate * (1 - 0.9 * done)


def _value(masses: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(masses * atoms(masses.shape[-1]), axis=-1)
