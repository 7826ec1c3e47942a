"""Feed-forward networks with batch normalisation, whose kernels have columns of length 1."""

from collections.abc import Callable, Sequence
from typing import Literal

import keras
import numpy as np
import tensorflow as tf

from dreamer_tf.guard.update.watched import Watched
from dreamer_tf.numerics.layers import ACTIVATIONS, Dense

# `batch` also advances the running statistics, if the network keeps any.
Statistics = Literal["batch", "running"]

_EPSILON = 1e-3


@tf.custom_gradient
def _by_batch(
    rows: tf.Tensor, scale: tf.Tensor, shift: tf.Tensor
) -> tuple[tuple[tf.Tensor, ...], Callable[..., tuple[tf.Tensor, ...]]]:
    """The result, the mean and the variance. A derived gradient would take more passes."""
    mean = tf.reduce_mean(rows, axis=0)
    centred = rows - mean
    variance = tf.reduce_mean(tf.square(centred), axis=0)
    inverse = tf.math.rsqrt(variance + _EPSILON)

    def gradients(upstream: tf.Tensor, *_: tf.Tensor) -> tuple[tf.Tensor, ...]:
        count = tf.cast(tf.shape(rows)[0], tf.float32)
        total, along = tf.reduce_sum(upstream, axis=0), tf.reduce_sum(upstream * centred, axis=0)
        rest = upstream - centred * (along * tf.square(inverse) / count) - total / count
        return rest * (scale * inverse), along * inverse, total

    return (centred * (scale * inverse) + shift, mean, variance), gradients


class BatchNorm(keras.layers.Layer):
    """Normalises `[N, width]` in float32. With no `momentum`, it keeps no running statistics."""

    def __init__(self, width: int, momentum: float | None, name: str) -> None:
        super().__init__(name=name, dtype="float32")
        self._momentum = momentum
        self.scale = self.add_weight((width,), "ones", name="scale")
        self.shift = self.add_weight((width,), "zeros", name="shift")
        if momentum:
            self.mean = self.add_weight((width,), "zeros", trainable=False, name="mean")
            self.variance = self.add_weight((width,), "ones", trainable=False, name="variance")

    def call(self, rows: tf.Tensor, statistics: Statistics) -> tf.Tensor:
        scale, shift = tf.convert_to_tensor(self.scale), tf.convert_to_tensor(self.shift)
        if statistics == "running":
            factor = scale * tf.math.rsqrt(self.variance + _EPSILON)
            return (rows - self.mean) * factor + shift
        normed, mean, variance = _by_batch(rows, scale, shift)
        if self._momentum and self.trainable:
            for running, value in ((self.mean, mean), (self.variance, variance)):
                running.assign(running + (1 - self._momentum) * (value - running))
        return normed


class NormedMLP(Watched):
    """Maps `[N, inputs]` to float32 `[N, outputs]`. It normalises its input and each hidden layer.

    Args:
        sizes: Those of the input, the hidden layers and the output.
        momentum: That of the running statistics; None if only those of batches are used.
    """

    def __init__(
        self,
        name: str,
        sizes: Sequence[int],
        rng: np.random.Generator,
        activation: str,
        momentum: float | None,
    ) -> None:
        super().__init__(name)
        inputs, *hidden, outputs = sizes
        self._activation = ACTIVATIONS[activation]
        self.norms = [BatchNorm(n, momentum, f"norm{i}") for i, n in enumerate(sizes[:-1])]
        self.hidden = [
            Dense(n, use_bias=False, name=f"h{i}", kernel_initializer=_orthogonal(rng))
            for i, n in enumerate(hidden)
        ]
        self.last = Dense(
            outputs, dtype="float32", name="hout", kernel_initializer=_orthogonal(rng)
        )
        self(tf.zeros([1, inputs]), statistics="running" if momentum else "batch")

    def call(
        self, inputs: tf.Tensor, statistics: Statistics, rows: slice | None = None
    ) -> tf.Tensor:
        """All rows count for the batch's statistics, and only `rows` get an output."""
        hidden = self.norms[0](inputs, statistics=statistics)
        for layer, norm in zip(self.hidden, self.norms[1:], strict=True):
            hidden = self._activation(norm(layer(hidden), statistics=statistics))
        return self.last(hidden[rows] if rows else hidden)


def _orthogonal(rng: np.random.Generator) -> Callable[..., np.ndarray]:
    def initial(shape: tuple[int, int], dtype: str) -> np.ndarray:
        left, _, right = np.linalg.svd(rng.normal(size=shape), full_matrices=False)
        return (left @ right).astype(dtype)

    return initial
