"""DreamerV3's actor and critic, which learn from imagined returns."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from dreamer_tf.agents.dreamer.agent import Rollout, lambda_returns, least_spread
from dreamer_tf.agents.dreamer.hooks import Imagined, mean_of
from dreamer_tf.agents.dreamer.v3 import losses
from dreamer_tf.agents.dreamer.v3.config import DreamerV3Config
from dreamer_tf.agents.dreamer.v3.networks import MLP, Actor, ReturnRange
from dreamer_tf.envs.actions import Actions
from dreamer_tf.guard.update.learner import Tensors
from dreamer_tf.guard.update.step import Step
from dreamer_tf.guard.update.watched import Watched
from dreamer_tf.numerics.distributions import Hybrid
from dreamer_tf.numerics.layers import as_rows

_SLOW_RATE = 0.02


class Estimates(NamedTuple):
    """What a `Behavior` makes of a rollout. `values` are `[H + 1, N]`, and the next two `[H, N]`.

    Attributes:
        bounds: The next ones of the return range.
    """

    values: tf.Tensor
    slow_values: tf.Tensor
    returns: tf.Tensor
    bounds: tf.Tensor
    choices: Hybrid
    losses: Tensors
    metrics: Tensors


class Behavior:
    """An actor, a critic with its slow copy, and the range of their returns.

    Args:
        prefix: Of the names of its networks, losses and metrics.
    """

    def __init__(
        self,
        config: DreamerV3Config,
        actions: Actions,
        latent_size: int,
        rng: np.random.Generator,
        prefix: str = "",
    ) -> None:
        self._config, self._prefix, self._two_hot = config, prefix, losses.TwoHot(config.bins)
        depth, width = config.mlp_layers, config.num_units
        self.actor = Actor(f"{prefix}actor", config, actions, rng)
        self.value = MLP(f"{prefix}value", depth, width, rng, config.bins, outscale=0)
        self.slow_value = MLP(f"{prefix}slow_value", depth, width, rng, config.bins)
        self.return_range = ReturnRange(f"{prefix}return_range")
        self.modules = [self.actor, self.value, self.slow_value, self.return_range]
        for module in (self.actor, self.value, self.slow_value):
            module(tf.zeros([1, latent_size]))
        self.slow_value.set_weights(self.value.get_weights())

    def estimate(
        self,
        step: Step,
        rollout: Rollout,
        rewards: tf.Tensor,
        continues: tf.Tensor,
        own_loss: Watched | None = None,
    ) -> Estimates:
        """Computes the losses. No gradient flows through the rollout.

        Args:
            rewards: `[H, N]`, of the imagined steps.
            continues: `[H + 1, N]`: probabilities that already hold the discount.
            own_loss: Takes the place of the actor's loss.
        """
        config, two_hot, still = self._config, self._two_hot, tf.stop_gradient
        latents, actions = still(tf.stack(rollout.latents)), still(tf.stack(rollout.actions))
        logits = self.value(latents)
        values = still(two_hot.mean(logits))
        slow_values = still(two_hot.mean(self.slow_value(latents[:-1])))
        returns = lambda_returns(still(rewards), values, still(continues[1:]), config.disclam)
        weights = tf.math.cumprod(still(continues[:-1]), axis=0)

        all_returns = step.gather(tf.transpose(returns))
        bounds = self.return_range(losses.percentiles(all_returns, (0.05, 0.95)))
        scale = still(tf.maximum(bounds[1] - bounds[0], least_spread(self._prefix)))
        # The masks are those that the actions obeyed, since rounding could flip a predicted one.
        masks = None if rollout.masks[0] is None else tf.concat(rollout.masks, axis=0)
        choices = self.actor.distribution(as_rows(latents[:-1]), masks)
        log_probs = tf.reshape(choices.log_prob(as_rows(actions)), returns.shape)
        entropy = tf.reshape(choices.entropy(step.noise), returns.shape)
        gains = log_probs * (returns - values[:-1]) / scale + config.actent * entropy
        given = Imagined(latents[:-1], actions, log_probs, entropy, returns, values[:-1], weights)
        terms = {
            "actor_loss": mean_of(
                step, own_loss(given._asdict()) if own_loss else -weights * gains
            ),
            "value_loss": step.mean(weights * two_hot.loss(logits[:-1], returns, slow_values)),
        }
        metrics = {"action_ent": step.mean(entropy), "imagined_return": step.mean(returns)}
        metrics["return_scale"] = scale
        terms, metrics = ({self._prefix + k: v for k, v in x.items()} for x in (terms, metrics))
        return Estimates(values, slow_values, returns, bounds, choices, terms, metrics)

    def follow(self, step: Step, estimates: Estimates, has_stepped: tf.Tensor) -> None:
        """Stages the return range and the slow critic, unless float16 has overflowed."""
        bounds = self.return_range.running.bounds
        step.assign(bounds, tf.where(has_stepped, estimates.bounds, bounds.value))
        rate = _SLOW_RATE * tf.cast(has_stepped, tf.float32)
        step.follow(zip(self.slow_value.weights, self.value.weights, strict=True), rate)
