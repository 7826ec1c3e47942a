"""TD3+BC's behaviour-cloning term (Fujimoto and Gu, 2021), which keeps a policy near its data."""

import tensorflow as tf

from dreamer_tf.numerics.distributions import Normal, OneHot, TanhNormal, TruncatedNormal
from dreamer_tf.numerics.noise import Noise


def squared_errors(actions: tf.Tensor, recorded: tf.Tensor) -> tf.Tensor:
    """The mean over the entries of each action, `[..., A]` to `[...]`."""
    return tf.reduce_mean(tf.square(actions - recorded), axis=-1)


def errors(
    choices: Normal | TanhNormal | TruncatedNormal | OneHot, recorded: tf.Tensor, noise: Noise
) -> tf.Tensor:
    """`[N]`: a sample's squared error, or for discrete actions the cross-entropy."""
    if isinstance(choices, OneHot):
        return -choices.log_prob(recorded)
    return squared_errors(choices.sample(noise), recorded)
