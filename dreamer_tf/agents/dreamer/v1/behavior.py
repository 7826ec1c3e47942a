"""Dreamer's actor and critic, which learn from imagined returns."""

import keras
import numpy as np
import tensorflow as tf

from dreamer_tf.agents.dreamer.agent import Rollout, lambda_returns, least_spread
from dreamer_tf.agents.dreamer.hooks import Imagined, mean_of
from dreamer_tf.agents.dreamer.v1.config import DreamerConfig
from dreamer_tf.agents.dreamer.v1.networks import Actor, Head, gaussian_loss, optimizer_for
from dreamer_tf.envs.actions import Actions
from dreamer_tf.guard.update.learner import Tensors
from dreamer_tf.guard.update.step import Step
from dreamer_tf.guard.update.watched import Watched, present

_SLOW_VALUE_UPDATES = 100


class Behavior:
    """An actor and a value head, with an optimiser each.

    Args:
        prefix: Of the names of its networks, optimisers and losses.
    """

    def __init__(
        self,
        config: DreamerConfig,
        actions: Actions,
        latent_size: int,
        rng: np.random.Generator,
        prefix: str = "",
    ) -> None:
        self._config, self._prefix, depth = config, prefix, config.mlp_layers or 3
        self.actor = Actor(f"{prefix}actor", config, actions, rng)
        self.value = Head(f"{prefix}value", depth, config, rng)
        self.slow_value = None
        if config.slow_value:
            self.slow_value = Head(f"{prefix}slow_value", depth, config, rng)
        self.modules = present(self.actor, self.value, self.slow_value)
        for module in self.modules:
            module(tf.zeros([1, latent_size]))
        for slow, weight in self._slow_pairs():
            slow.assign(weight)
        self.actor_optimizer = optimizer_for(self.actor.name, [self.actor], config.actor_lr, config)
        self.value_optimizer = optimizer_for(self.value.name, [self.value], config.value_lr, config)
        self.optimizers = [self.actor_optimizer, self.value_optimizer]

    def learn(
        self,
        step: Step,
        rollout: Rollout,
        rewards: tf.Tensor,
        discounts: tf.Tensor,
        alive: tf.Tensor,
        own_loss: Watched | None = None,
        cloning_error: tf.Tensor | None = None,
    ) -> tuple[tf.Tensor, Tensors]:
        """Stages a step for each network. Returns the imagined values `[H, N]`, and the losses.

        Args:
            rewards, discounts: `[H - 1, N]`, of the imagined states. Of the last, only the value
                counts.
            alive: `[N]`: the rollouts that count.
            own_loss: Takes the place of the actor's loss.
        """
        config, imagined = self._config, rollout.latents[1:]
        values = (self.slow_value or self.value)(tf.stack(imagined))
        returns = lambda_returns(rewards, values, discounts, config.disclam)
        # w_0 = 1 and w_t = c_0 … c_t-1. They are constant, or the losses would shrink them.
        weights = tf.stop_gradient(tf.math.cumprod(discounts, axis=0, exclusive=True))

        estimates = self.value(tf.stack(imagined[:-1])) if self.slow_value else values[:-1]
        # The target is held still, or the value head would also move it towards its own output.
        errors = gaussian_loss(estimates, tf.stop_gradient(returns))
        losses = {f"{self._prefix}value_loss": step.mean(weights * errors, alive)}
        step.minimize(self.value_optimizer, losses)
        if self.slow_value:
            is_due = (self.value_optimizer.count + 1) % _SLOW_VALUE_UPDATES == 0
            step.follow(self._slow_pairs(), tf.cast(is_due, tf.float32))

        if own_loss:
            given = self._imagined(step, rollout, returns, weights * tf.cast(alive, tf.float32))
            actor_loss = mean_of(step, own_loss(given._asdict()), alive)
        else:
            actor_loss = -step.mean(weights * self._gains(step, rollout, returns, alive), alive)
        terms = {f"{self._prefix}actor_loss": actor_loss}
        losses |= terms
        if cloning_error is not None:
            losses["cloning_loss"], size = cloning_error, step.magnitude(returns, alive)
            terms["cloning_loss"] = config.cloning_weight * size * cloning_error
            terms = {"cloning_loss": cloning_error} if config.imitates else terms
        step.minimize(self.actor_optimizer, terms)
        return values, losses

    def _gains(
        self, step: Step, rollout: Rollout, returns: tf.Tensor, alive: tf.Tensor
    ) -> tf.Tensor:
        """The returns with the entropy bonus. Row t is of the state to which action t leads."""
        if not self._config.actent:
            return returns
        # As in DreamerV3, one weight then suits returns of any size.
        variance = step.mean(tf.square(returns - step.mean(returns, alive)), alive)
        spread = tf.stop_gradient(tf.maximum(tf.sqrt(variance), least_spread(self._prefix)))
        return returns + self._config.actent * spread * _entropy(step, rollout)

    def _imagined(
        self, step: Step, rollout: Rollout, returns: tf.Tensor, weights: tf.Tensor
    ) -> Imagined:
        latents = tf.stop_gradient(tf.stack(rollout.latents[:-2]))
        actions = list(map(tf.stop_gradient, rollout.actions[:-1]))
        log_probs = tf.stack(
            [x.log_prob(a) for x, a in zip(rollout.choices, actions, strict=False)]
        )
        entropy, values = _entropy(step, rollout), tf.stop_gradient(self.value(latents))
        return Imagined(latents, tf.stack(actions), log_probs, entropy, returns, values, weights)

    def _slow_pairs(self) -> list[tuple[keras.Variable, keras.Variable]]:
        slow = self.slow_value.weights if self.slow_value else []
        return list(zip(slow, self.value.weights, strict=False))


def _entropy(step: Step, rollout: Rollout) -> tf.Tensor:
    """`[H - 1, N]`, for the actions that have a return."""
    return tf.stack([choices.entropy(step.noise) for choices in rollout.choices[:-1]])
