"""Feed-forward networks and SAC's temperature. Hidden layers follow the Keras precision."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

import keras
import numpy as np
import tensorflow as tf

from dreamer_tf.guard.update.watched import Watched, watch, weights_of
from dreamer_tf.numerics.layers import (
    ACTIVATIONS,
    Dense,
    Network,
    PaddedConvolution,
    chained,
    seeded,
)
from dreamer_tf.numerics.noise import Noise
from dreamer_tf.numerics.optimizer import Optimizer
from dreamer_tf.numerics.rules import Rule, adam
from softlearning_tf.algorithms.config import ConvnetConfig

Observations = Mapping[str, tf.Tensor]
# `batch` also advances the running statistics, if the network keeps any.
Statistics = Literal["batch", "running"]

_EPSILON = 1e-3
# Under an entropy target that cannot be met, the logarithm would drift until exp gave 0 or inf.
BOUNDS = LOWEST, HIGHEST = 1e-8, 1e3


@dataclasses.dataclass(frozen=True)
class StatelessPolicy:
    """A `Policy` with no memory. `act` maps the observations `inputs` to actions `[N, A]`."""

    inputs: tuple[str, ...]
    act: Callable[[Observations, Noise], tf.Tensor]

    def initial_state(self, batch_size: int) -> tf.Tensor:
        return tf.zeros([batch_size, 0])

    def __call__(
        self, observation: Observations, state: tf.Tensor, noise: Noise
    ) -> tuple[tf.Tensor, tf.Tensor]:
        return self.act(observation, noise), state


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
        """`sizes` are the widths of the input, the hidden layers and the output."""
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
    """Maps images `[N, H, W, C]` to flat float32 features."""

    def __init__(self, name: str, config: ConvnetConfig, rng: np.random.Generator) -> None:
        super().__init__(name)
        blocks = config.conv_filters, config.conv_kernel_sizes, config.conv_strides
        normalization, pool = config.normalization_type, config.downsampling_type == "pool"
        stack: list[keras.Layer] = []
        for i, (filters, size, stride) in enumerate(zip(*blocks, strict=True)):
            own_stride = 1 if pool else stride
            stack.append(PaddedConvolution(filters, size, own_stride, **seeded(f"conv{i}", rng)))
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


@tf.custom_gradient
def _by_batch(
    rows: tf.Tensor, scale: tf.Tensor, shift: tf.Tensor
) -> tuple[tuple[tf.Tensor, ...], Callable[..., tuple[tf.Tensor, ...]]]:
    """Returns the normalised rows, their mean and variance. Autodiff's gradient would be slower."""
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

    Its kernels begin with columns of length 1.

    Args:
        sizes: The widths of the input, the hidden layers and the output.
        momentum: Of the running statistics; None if only a batch's statistics are used.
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
        dense = functools.partial(Dense, kernel_initializer=_orthogonal(rng))
        self.hidden = [dense(n, use_bias=False, name=f"h{i}") for i, n in enumerate(hidden)]
        self.last = dense(outputs, dtype="float32", name="hout")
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


def leaky_relu(values: tf.Tensor) -> tf.Tensor:
    """The leaky ReLU with PyTorch's slope."""
    return tf.nn.leaky_relu(values, 0.01)


def shifted(images: tf.Tensor, height_axis: int, most: int, noise: Noise) -> tf.Tensor:
    """Moves each image by up to `most` pixels along each side, as DrQ does. Its edge fills in."""
    count, planes = images.shape[0], images.shape[1:height_axis].num_elements()
    pixels = tf.reshape(tf.range(count * planes), [count, planes, 1])
    for side in images.shape[height_axis : height_axis + 2]:
        shifts = tf.cast(noise.uniform([count, 1, 1]) * (2 * most + 1), tf.int32) - most
        places = tf.clip_by_value(tf.range(side) + shifts, 0, side - 1)
        pixels = tf.reshape(pixels * side + places, [count, -1, 1])
    # One gather of whole pixels is quicker than one along each side.
    by_pixel = tf.reshape(images, [pixels.shape.num_elements(), -1])
    return tf.reshape(tf.gather(by_pixel, pixels), images.shape)


def as_float(values: tf.Tensor) -> tf.Tensor:
    """Casts to float32. uint8 images `[N, H, W, C]` are mapped to [-1, 1]."""
    floats, is_image = tf.cast(values, tf.float32), values.shape.rank == 4
    return 2 * (floats / 255 - 0.5) if is_image and values.dtype == tf.uint8 else floats


def flattened(values: tf.Tensor) -> tf.Tensor:
    return tf.reshape(values, [-1, values.shape[1:].num_elements()])


def _normalization(kind: str, channels: int, name: str) -> keras.Layer:
    if kind == "layer":
        return keras.layers.LayerNormalization(epsilon=_EPSILON, name=name)
    groups = channels if kind == "instance" else int(np.gcd(32, channels))
    return keras.layers.GroupNormalization(groups, epsilon=_EPSILON, name=name)


class _Scale(keras.Layer):
    """Multiplies by a positive factor."""

    def __init__(self, shape: tuple[int, ...], first: float) -> None:
        super().__init__(name="alpha", dtype="float32")
        initializer = keras.initializers.Constant(math.log(first))
        self.log = self.add_weight(shape=shape, initializer=initializer, name="log")

    def call(self, values: tf.Tensor) -> tf.Tensor:
        return values * tf.exp(self.log)


class Temperature(Watched):
    """The temperature α in float32, or several of them. Each starts at `first`."""

    def __init__(self, shape: tuple[int, ...] = (), first: float = 1.0) -> None:
        super().__init__("temperature")
        self.alpha = _Scale(shape, first)
        self.value()

    @watch
    def value(self) -> tf.Tensor:
        return self.alpha(tf.ones([]))

    def new_optimizer(self, name: str, learning_rate: float, rule: Rule = adam) -> Optimizer:
        """Returns an optimiser that keeps α within its bounds. It needs no loss scaling."""
        bounds = (math.log(LOWEST), math.log(HIGHEST))
        return Optimizer(name, weights_of([self]), learning_rate, rule=rule, bounds=bounds)
