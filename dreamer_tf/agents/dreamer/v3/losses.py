"""DreamerV3's losses, as pure float32 functions."""

import numpy as np
import tensorflow as tf

from dreamer_tf.agents.features import Fields
from dreamer_tf.numerics.distributions import OneHot
from dreamer_tf.numerics.kernels import half_sum_of_squares


class TwoHot:
    """A distribution over `count` bins that are even in symlog space, out to ±4.85e8."""

    def __init__(self, count: int) -> None:
        self._positive = np.expm1(np.linspace(0, 20, count // 2 + 1)[1:]).astype(np.float32)
        self.bins = np.concatenate([-self._positive[::-1], np.zeros(1, np.float32), self._positive])

    def mean(self, logits: tf.Tensor) -> tf.Tensor:
        """The expected value in raw units, `[..., count]` to `[...]`."""
        half = len(self._positive)
        below, _, above = tf.split(tf.nn.softmax(logits), [half, 1, half], axis=-1)
        # Subtracting first makes equal probabilities cancel exactly, even under XLA.
        return tf.reduce_sum((above - tf.reverse(below, [-1])) * self._positive, axis=-1)

    def loss(self, logits: tf.Tensor, *targets: tf.Tensor) -> tf.Tensor:
        """The sum of the cross-entropies against each of `targets`, which get no gradient.

        A target that is not finite gives NaN. The end bins would otherwise hide an infinity.
        """
        count, values = len(self.bins), tf.stop_gradient(tf.stack(targets, axis=-1))
        flat = tf.searchsorted(self.bins[1:-1], tf.reshape(values, [-1]), side="right")
        lower = tf.reshape(flat, tf.shape(values))
        start, end = tf.gather(self.bins, lower), tf.gather(self.bins, lower + 1)
        share = tf.clip_by_value((values - start) / (end - start), 0, 1)
        share = tf.where(tf.math.is_finite(values), share, np.nan)
        weights = tf.reshape(tf.concat([1 - share, share], axis=-1), [-1, 2 * len(targets)])
        places = tf.reshape(tf.concat([lower, lower + 1], axis=-1), tf.shape(weights))
        places += count * tf.range(tf.shape(places)[0])[:, None]
        dense = tf.math.unsorted_segment_sum(weights, places, tf.size(logits))
        return -tf.reduce_sum(tf.reshape(dense, logits.shape) * tf.nn.log_softmax(logits), axis=-1)


def image_loss(logits: tf.Tensor, pixels: tf.Tensor) -> tf.Tensor:
    """The squared error `[B, T]` of images. `pixels` are in [0, 1]; the encoder centres them."""
    errors = tf.reshape(tf.sigmoid(logits) - pixels, [*logits.shape[:2], -1])
    return 2 * half_sum_of_squares(errors)


def state_loss(fields: Fields, outputs: tf.Tensor, state: tf.Tensor) -> tf.Tensor:
    """The sum `[B, T]` of the numbers' squared errors and the categories' cross-entropies."""
    specs, losses = fields.others.values(), []
    predictions, targets = (
        tf.split(tf.reshape(x, [-1, fields.features]), [s.size for s in specs], axis=1)
        for x in (outputs, state)
    )
    for spec, prediction, target in zip(specs, predictions, targets, strict=True):
        if spec.counts:
            losses.append(-OneHot(prediction, spec.counts).log_prob(target))
        else:
            losses.append(tf.reduce_sum(tf.square(prediction - target), axis=1))
    return tf.reshape(tf.reduce_sum(tf.stack(losses), axis=0), outputs.shape[:2])


def floored_kl(first: tf.Tensor, second: tf.Tensor, floor: float) -> tf.Tensor:
    """The KL divergence of probabilities `[..., variables, classes]`, floored on each row's sum."""
    kl = tf.reduce_sum(first * (tf.math.log(first) - tf.math.log(second)), axis=[-2, -1])
    return tf.where(kl < floor, floor, kl)  # tf.maximum can hide a NaN.


def entropy(probs: tf.Tensor) -> tf.Tensor:
    return -tf.reduce_sum(probs * tf.math.log(probs), axis=[-2, -1])


def percentiles(values: tf.Tensor, shares: tuple[float, ...]) -> tf.Tensor:
    """Percentiles of all entries, linearly interpolated."""
    ordered = tf.sort(tf.reshape(values, [-1]))
    places = np.array(shares) * (ordered.shape[0] - 1)
    low, high = (tf.gather(ordered, f(places).astype(int)) for f in (np.floor, np.ceil))
    return low + (places % 1).astype(np.float32) * (high - low)
