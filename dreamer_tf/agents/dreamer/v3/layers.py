"""DreamerV3's building blocks."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from dreamer_tf.numerics import kernels
from dreamer_tf.numerics.layers import Dense, PaddedConvolution


def seeded(name: str, rng: np.random.Generator, outscale: float = 1.0) -> dict[str, Any]:
    """Returns a layer's arguments: its name, and a truncated normal of `outscale` / √fan_in."""
    seed = int(rng.integers(2**31))
    normal = outscale and keras.initializers.VarianceScaling(outscale**2, "fan_in", seed=seed)
    return {"name": name, "kernel_initializer": normal or "zeros"}


def units(name: str, count: int, width: int, rng: np.random.Generator) -> list[keras.Layer]:
    """Returns `count` hidden layers, each a product, a norm and SiLU."""
    names = [f"{name}{index}" for index in range(count)]
    return [layer for n in names for layer in (Dense(width, **seeded(n, rng)), NormSilu(n))]


class NormSilu(keras.layers.Layer):
    """RMSNorm over the last axis, then SiLU. `after` names the layer before it."""

    def __init__(self, after: str) -> None:
        super().__init__(name=f"{after}_norm")

    def build(self, shape: tuple[int, ...]) -> None:
        self.scale = self.add_weight(
            name="scale", shape=shape[-1:], initializer="ones", autocast=False
        )

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return kernels.norm_silu(inputs, tf.convert_to_tensor(self.scale))


class BlockDense(keras.layers.Layer):
    """A block-diagonal dense layer, which maps `[N, G, I]` to `[N, G, units / G]`."""

    def __init__(self, units: int, name: str, kernel_initializer: Any) -> None:
        super().__init__(name=name)
        self._units, self._initializer = units, kernel_initializer

    def build(self, shape: tuple[int, ...]) -> None:
        _, groups, inputs = shape
        # For three axes, Keras takes the fan-in to be groups × inputs: the whole width, as wanted.
        self.kernel = self.add_weight(
            name="kernel",
            shape=[groups, inputs, self._units // groups],
            initializer=self._initializer,
        )
        self.bias = self.add_weight(name="bias", shape=[self._units], initializer="zeros")

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        product = kernels.block_matmul(inputs, tf.convert_to_tensor(self.kernel))
        rows = kernels.add_bias(
            tf.reshape(product, [-1, self._units]), tf.convert_to_tensor(self.bias)
        )
        return tf.reshape(rows, [-1, *product.shape[1:]])


class Halve(PaddedConvolution):
    """A 5×5 convolution, then 2×2 max-pooling."""

    def __init__(self, filters: int, **kwargs: Any) -> None:
        super().__init__(filters, 5, 1, **kwargs)

    def call(self, images: tf.Tensor) -> tf.Tensor:
        product = kernels.convolve_padded(images, tf.convert_to_tensor(self.kernel), 1)
        # A bias commutes with the maximum, which leaves a quarter of the pixels to add it to.
        return kernels.add_bias(kernels.max_pool(product), tf.convert_to_tensor(self.bias))


class Double(PaddedConvolution):
    """Nearest-neighbour upsampling by 2, then a 5×5 convolution."""

    def __init__(self, filters: int, **kwargs: Any) -> None:
        super().__init__(filters, 5, 1, **kwargs)

    def call(self, images: tf.Tensor) -> tf.Tensor:
        product = kernels.convolve_upsampled(images, tf.convert_to_tensor(self.kernel))
        return kernels.add_image_bias(product, tf.convert_to_tensor(self.bias))
