"""Optimiser rules, as pure functions of flat float32 vectors."""

import math

import tensorflow as tf

_BETA_1, _BETA_2, _EPSILON = 0.9, 0.999, 1e-7
_SHRINK = 2.0**-70


def all_finite(values: tf.Tensor) -> tf.Tensor:
    """A scalar flag. Unlike `check_numerics` and `reduce_max`, this sees every NaN under XLA."""
    return tf.reduce_all(tf.math.is_finite(values))


def clip_by_norm(gradient: tf.Tensor, limit: float) -> tuple[tf.Tensor, tf.Tensor]:
    """Shortens `gradient` to the norm `limit` (0: no limit), and returns it with its former norm.

    Squares overflow float32 from 1.8e19, so there the norm is that of a shrunken copy.
    """
    shrunken = gradient * _SHRINK
    plain, reduced = (tf.sqrt(2 * tf.nn.l2_loss(values)) for values in (gradient, shrunken))
    fits = tf.math.is_finite(plain)
    norm = tf.where(fits, plain, reduced / _SHRINK)
    if not limit:
        return gradient, norm
    # In two factors, since limit / norm could be flushed to 0.
    factor = tf.where(fits, tf.minimum(limit / plain, 1.0), limit / reduced)
    return tf.where(fits, gradient, shrunken) * factor, norm


def adam(
    gradient: tf.Tensor, moments: list[tf.Tensor], count: tf.Tensor, learning_rate: float
) -> tuple[tf.Tensor, list[tf.Tensor]]:
    """Keras' Adam at update `count` (1, 2, …): what to subtract, and the new moments."""
    mean, square = moments
    mean += (gradient - mean) * (1 - _BETA_1)
    square += (tf.square(gradient) - square) * (1 - _BETA_2)
    # 1 - β^count, without the cancellation.
    mean_weight, square_weight = (
        -tf.math.expm1(tf.cast(count, tf.float32) * math.log(beta)) for beta in (_BETA_1, _BETA_2)
    )
    rate = learning_rate * tf.sqrt(square_weight) / mean_weight
    return rate * mean / (tf.sqrt(square) + _EPSILON), [mean, square]
