"""Optimiser rules, as pure functions of flat float32 vectors."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import tensorflow as tf

_BETA_1, _BETA_2, _EPSILON = 0.9, 0.999, 1e-7
_SHRINK = 2.0**-70
_STRETCH = 2.0**40  # Of gradients before LaProp squares them, which would flush small ones to 0.

Moments = list[tf.Tensor]
Weights = Sequence[tf.Tensor]
# The gradient, the moments, the update's number, the rate and the weights, to a step and moments.
Rule = Callable[[tf.Tensor, Moments, tf.Tensor, float, Weights], tuple[tf.Tensor, Moments]]


def flatten(tensors: Iterable[tf.Tensor]) -> tf.Tensor:
    return tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors], axis=0)


def all_finite(values: tf.Tensor) -> tf.Tensor:
    """Whether all values are finite. Under XLA, `check_numerics` and `reduce_max` miss NaNs."""
    return tf.reduce_all(tf.math.is_finite(values))


def sum_is_finite(*tensors: tf.Tensor) -> tf.Tensor:
    """Like `all_finite`, but several times faster. No healthy float32 tensor overflows its sum."""
    return tf.math.is_finite(functools.reduce(tf.add, map(tf.reduce_sum, tensors)))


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
    gradient: tf.Tensor,
    moments: Moments,
    count: tf.Tensor,
    learning_rate: float,
    weights: Weights = (),
    as_torch: bool = False,
) -> tuple[tf.Tensor, Moments]:
    """Keras' Adam at update `count` (1, 2, …): returns what to subtract, and the new moments.

    Args:
        as_torch: Whether ε is PyTorch's 1e-8, which is added after the correction for bias.
    """
    (mean, square), (mean_weight, square_weight) = moments, _total_weights(count)
    mean += (gradient - mean) * (1 - _BETA_1)
    square += (tf.square(gradient) - square) * (1 - _BETA_2)
    root = tf.sqrt(square_weight)
    rate, epsilon = learning_rate * root / mean_weight, 1e-8 * root if as_torch else _EPSILON
    return rate * mean / (tf.sqrt(square) + epsilon), [mean, square]


@dataclasses.dataclass(frozen=True)
class TorchAdam:
    """PyTorch's Adam, with its clipping by value and its coupled weight decay.

    Attributes:
        limit: The bound on each entry of the gradient; 0 for none.
        decay: This share of each weight is then added to its gradient.
    """

    limit: float = 0.0
    decay: float = 0.0

    def __call__(
        self, gradient: tf.Tensor, moments: Moments, count: tf.Tensor, rate: float, weights: Weights
    ) -> tuple[tf.Tensor, Moments]:
        if self.limit:
            gradient = tf.clip_by_value(gradient, -self.limit, self.limit)
        if self.decay:
            gradient += self.decay * flatten(weights)
        return adam(gradient, moments, count, rate, as_torch=True)


@dataclasses.dataclass(frozen=True)
class LaProp:
    """LaProp with adaptive clipping. It normalises before momentum, and keeps its squares × 2⁸⁰.

    Attributes:
        clip: The largest norm of each weight's gradient, as a share of the weight's own.
        warmup: Updates over which the rate rises from 0.
        heads: For each weight that fuses several heads, by its position among the weights: their
            widths along its last axis. Each head is clipped as a weight of its own.
    """

    clip: float
    warmup: int
    heads: Mapping[int, Sequence[int]] = dataclasses.field(default_factory=dict)

    def __call__(
        self, gradient: tf.Tensor, moments: Moments, count: tf.Tensor, rate: float, weights: Weights
    ) -> tuple[tf.Tensor, Moments]:
        stretched = self._clipped_and_stretched(gradient, weights)
        (mean, square), (mean_weight, square_weight) = moments, _total_weights(count)
        square += (tf.square(stretched) - square) * (1 - _BETA_2)
        direction = stretched / (tf.sqrt(square / square_weight) + 1e-20 * _STRETCH)
        mean += (direction - mean) * (1 - _BETA_1)
        warmth = tf.minimum(tf.cast(count - 1, tf.float32) / self.warmup, 1) if self.warmup else 1
        return mean * (rate * warmth / mean_weight), [mean, square]

    def _clipped_and_stretched(self, gradient: tf.Tensor, weights: Weights) -> tf.Tensor:
        parts = tf.split(gradient, [math.prod(weight.shape) for weight in weights])
        gradients = [self._by_head(index, part) for index, part in enumerate(parts)]
        values = [self._by_head(index, weight) for index, weight in enumerate(weights)]
        slopes, sizes = (
            tf.sqrt(2 * tf.stack([tf.nn.l2_loss(head) for heads in tensors for head in heads]))
            for tensors in (gradients, values)
        )
        excess = tf.maximum(slopes / (self.clip * tf.maximum(sizes, 1e-3)), 1)
        factors = iter(tf.unstack(_STRETCH / excess))
        scaled = [[head * next(factors) for head in heads] for heads in gradients]
        # The flat vectors that `_by_head` cut into heads.
        joined = [tf.reshape(tf.concat(x, axis=1), [-1]) if x[1:] else x[0] for x in scaled]
        return tf.concat(joined, axis=0)

    def _by_head(self, index: int, values: tf.Tensor) -> list[tf.Tensor]:
        """The columns of each head in weight `index` or its gradient, or else just `values`."""
        widths = list(self.heads.get(index, ()))
        if len(widths) < 2:
            return [values]
        return tf.split(tf.reshape(values, [-1, sum(widths)]), widths, axis=1)


def _total_weights(count: tf.Tensor) -> list[tf.Tensor]:
    """1 - β^count for both moments, without the cancellation."""
    return [-tf.math.expm1(tf.cast(count, tf.float32) * math.log(b)) for b in (_BETA_1, _BETA_2)]
