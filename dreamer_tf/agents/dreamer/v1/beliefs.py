"""What the RSSM believes of its stochastic state, in float32."""

from typing import NamedTuple

import tensorflow as tf
import tensorflow_probability as tfp

from dreamer_tf.numerics.distributions import straight_through


class Gaussian(NamedTuple):
    """Dreamer's belief. Both parts are `[..., stoch_size]`."""

    mean: tf.Tensor
    std: tf.Tensor

    @classmethod
    def from_outputs(cls, outputs: tf.Tensor) -> "Gaussian":
        mean, spread = tf.split(outputs, 2, axis=-1)
        return cls(mean, tf.nn.softplus(spread) + 0.1)  # The floor bounds the KL divergence.

    def sample(self, draws: tf.Tensor) -> tf.Tensor:
        """`draws` are standard normal."""
        return self.mean + self.std * draws

    @property
    def distribution(self) -> tfp.distributions.Distribution:
        return tfp.distributions.Independent(tfp.distributions.Normal(self.mean, self.std), 1)


class Categorical(NamedTuple):
    """DreamerV2's belief. `logits` are `[..., variables, classes]`."""

    logits: tf.Tensor

    @classmethod
    def from_outputs(cls, outputs: tf.Tensor, classes: int) -> "Categorical":
        variables = outputs.shape[-1] // classes
        return cls(tf.reshape(outputs, [-1, *outputs.shape[1:-1], variables, classes]))

    def sample(self, draws: tf.Tensor) -> tf.Tensor:
        """One-hots, in the flat shape of the uniform `draws`."""
        probs = tf.nn.softmax(self.logits)
        choices = straight_through(probs, tf.reshape(draws, tf.shape(probs)))
        return tf.reshape(choices, [-1, *draws.shape[1:]])

    @property
    def distribution(self) -> tfp.distributions.Distribution:
        return tfp.distributions.Independent(tfp.distributions.Categorical(self.logits), 1)


Belief = Gaussian | Categorical


def divergence(posterior: Belief, prior: Belief, balance: float | None) -> tf.Tensor:
    """KL(posterior ‖ prior). With `balance`, the prior gets that share of its usual gradient, and
    the posterior the rest of its own."""
    if balance is not None:
        posterior, prior = _damped(posterior, 1 - balance), _damped(prior, balance)
    return posterior.distribution.kl_divergence(prior.distribution)


def _damped(belief: Belief, share: float) -> Belief:
    held = [tf.stop_gradient(part) for part in belief]
    return type(belief)(*(h + share * (part - h) for part, h in zip(belief, held, strict=True)))
