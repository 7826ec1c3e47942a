"""Dreamer's losses, as pure float32 functions."""

import math

import tensorflow as tf

from dreamer_tf.numerics.kernels import half_sum_of_squares


def gaussian_loss(mean: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
    """Negative log-likelihood under a unit-variance Gaussian, summed over all but two axes.

    In closed form, because TFP's general one takes five more passes over a batch of images.
    """
    event_size = math.prod(mean.shape[2:])
    errors = tf.reshape(mean - target, [-1, mean.shape[1], event_size])
    return half_sum_of_squares(errors) + 0.5 * event_size * math.log(2 * math.pi)


def survival_weights(discounts: tf.Tensor) -> tf.Tensor:
    """w_0 = 1 and w_t = c_0 … c_t-1, `[H - 1, N]`. Constant, or losses would shrink them."""
    return tf.stop_gradient(tf.math.cumprod(discounts, axis=0, exclusive=True))
