"""Feed-forward networks. Hidden layers follow the Keras mixed-precision policy."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from dreamer_tf.guard.update.watched import Watched
from dreamer_tf.numerics.layers import (
    ACTIVATIONS,
    Dense,
    Network,
    PaddedConvolution,
    chained,
    seeded,
)
from dreamer_tf.numerics.noise import Noise

Observations = Mapping[str, tf.Tensor]


class MLP(Watched):
    """Maps `[N, inputs]` to float32 `[N, outputs]`, since values can pass float16's 65504."""

    def __init__(
        self,
        name: str,
        sizes: Sequence[int],
        rng: np.random.Generator,
        activation: str | Network = "relu",
        output_activation: str = "linear",
    ) -> None:
        """`sizes` are those of the input, the hidden layers and the output."""
        super().__init__(name)
        inputs, *hidden, outputs = sizes
        inner = activation if callable(activation) else ACTIVATIONS[activation]
        last = ACTIVATIONS[output_activation]
        self.stack = [
            *(Dense(n, activation=inner, **seeded(f"h{i}", rng)) for i, n in enumerate(hidden)),
            Dense(outputs, activation=last, dtype="float32", **seeded("hout", rng)),
        ]
        self(tf.zeros([1, inputs]))

    def call(self, hidden: tf.Tensor) -> tf.Tensor:
        return chained(self.stack)(hidden)


class ConvEncoder(Watched):
    """Maps images `[N, H, W, C]` to flat float32 features.

    Args:
        blocks: Each one's filters, kernel size and stride.
        normalization: `layer`, `group`, `instance` or None.
        pool: Whether blocks shrink the image by average pooling, and not by their convolution.
    """

    def __init__(
        self,
        name: str,
        blocks: Sequence[tuple[int, int, int]],
        normalization: str | None,
        pool: bool,
        rng: np.random.Generator,
    ) -> None:
        super().__init__(name)
        stack: list[keras.Layer] = []
        for i, (filters, size, stride) in enumerate(blocks):
            stack.append(
                PaddedConvolution(filters, size, 1 if pool else stride, **seeded(f"conv{i}", rng))
            )
            if normalization:
                stack.append(_normalization(normalization, filters, name=f"norm{i}"))
            stack.append(keras.layers.LeakyReLU(0.3, name=f"activation{i}"))
            if pool and stride > 1:
                options = {"data_format": "channels_last", "name": f"pool{i}"}
                stack.append(keras.layers.AveragePooling2D(stride, **options))
        self.stack = stack

    def call(self, images: tf.Tensor) -> tf.Tensor:
        hidden = chained(self.stack)(as_float(images))
        return flattened(tf.cast(hidden, tf.float32))


def leaky_relu(values: tf.Tensor) -> tf.Tensor:
    """The leaky ReLU with PyTorch's slope."""
    return tf.nn.leaky_relu(values, 0.01)


def shifted(images: tf.Tensor, height_axis: int, most: int, noise: Noise) -> tf.Tensor:
    """Moves each image by up to `most` pixels along each side, as DrQ does. Its edge fills in."""
    for axis in (height_axis, height_axis + 1):
        side, draws = images.shape[axis], noise.uniform([images.shape[0], 1])
        shifts = tf.cast(draws * (2 * most + 1), tf.int32) - most
        places = tf.clip_by_value(tf.range(side) + shifts, 0, side - 1)
        images = tf.gather(images, places, axis=axis, batch_dims=1)
    return images


def as_float(values: tf.Tensor) -> tf.Tensor:
    """float32. uint8 images `[N, H, W, C]` are mapped to [-1, 1]."""
    floats = tf.cast(values, tf.float32)
    return (
        2 * (floats / 255 - 0.5) if values.dtype == tf.uint8 and values.shape.rank == 4 else floats
    )


def flattened(values: tf.Tensor) -> tf.Tensor:
    return tf.reshape(values, [-1, values.shape[1:].num_elements()])


def _normalization(kind: str, channels: int, **options: Any) -> keras.Layer:
    if kind == "layer":
        return keras.layers.LayerNormalization(epsilon=1e-3, **options)
    groups = channels if kind == "instance" else int(np.gcd(32, channels))
    return keras.layers.GroupNormalization(groups, epsilon=1e-3, **options)
