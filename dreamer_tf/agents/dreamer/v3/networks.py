"""DreamerV3's feed-forward networks and their layers. Distributions come from float32 layers."""

import functools
import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from dreamer_tf.agents.dreamer.v3.config import IMAGE_BLOCKS, IMAGE_STRIDE, DreamerV3Config
from dreamer_tf.envs.actions import Actions
from dreamer_tf.guard.update.watched import Watched
from dreamer_tf.numerics import kernels
from dreamer_tf.numerics.distributions import Hybrid, Normal, OneHot
from dreamer_tf.numerics.layers import Dense, NormSilu, PaddedConvolution, chained, on_rows

_DEPTHS = (2, 3, 4, 4)


class Encoder(Watched):
    """Maps images `[..., H, W, C]` in [0, 1] to embeddings `[..., H W cnn_depth / 64]`."""

    def __init__(self, config: DreamerV3Config, rng: np.random.Generator) -> None:
        super().__init__("encoder")
        self.channels = _DEPTHS[-1] * config.cnn_depth
        self.stack = [
            layer
            for i, times in enumerate(_DEPTHS)
            for layer in (
                Halve(times * config.cnn_depth, **seeded(f"h{i}", rng)),
                NormSilu(f"h{i}"),
            )
        ]

    def call(self, images: tf.Tensor) -> tf.Tensor:
        size = self.channels * math.prod(images.shape[-3:-1]) // IMAGE_STRIDE**2
        network = functools.partial(kernels.in_chunks, chained(self.stack))
        return on_rows([network], images - 0.5, images.shape[-3:], (size,))


class Decoder(Watched):
    """Maps features `[..., F]` to float32 images `[..., *shape]`, before their sigmoid."""

    def __init__(
        self, config: DreamerV3Config, shape: tuple[int, int, int], rng: np.random.Generator
    ) -> None:
        super().__init__("decoder")
        self.shape, self.deter_size, depth = shape, config.deter_size, config.cnn_depth
        self.first = (shape[0] // IMAGE_STRIDE, shape[1] // IMAGE_STRIDE, _DEPTHS[-1] * depth)
        size = math.prod(self.first)
        self.from_deter = BlockDense(size, **seeded("deter", rng))
        self.from_stoch = [
            *units("stoch", 1, 2 * config.num_units, rng),
            Dense(size, **seeded("stoch1", rng)),
        ]
        stack: list[keras.Layer] = [NormSilu("first")]
        for i, times in enumerate(_DEPTHS[-2::-1]):
            stack += [Double(times * depth, **seeded(f"h{i}", rng)), NormSilu(f"h{i}")]
        self.stack = [*stack, Double(shape[2], dtype="float32", **seeded("hout", rng))]

    def call(self, features: tf.Tensor) -> tf.Tensor:
        network = functools.partial(kernels.in_chunks, chained(self.stack))
        return on_rows([self._first_map, network], features, features.shape[-1:], self.shape)

    def _first_map(self, features: tf.Tensor) -> tf.Tensor:
        """Each block of the recurrent state fills its share of the channels, at every position."""
        deter, stoch = tf.split(features, [self.deter_size, -1], axis=1)
        height, width, channels = self.first
        blocks = self.from_deter(
            tf.reshape(deter, [-1, IMAGE_BLOCKS, self.deter_size // IMAGE_BLOCKS])
        )
        blocks = tf.reshape(blocks, [-1, IMAGE_BLOCKS, height * width, channels // IMAGE_BLOCKS])
        maps = tf.transpose(blocks, [0, 2, 1, 3]), chained(self.from_stoch)(stoch)
        return tf.add(*(tf.reshape(part, [-1, *self.first]) for part in maps))


class MLP(Watched):
    """Maps `[..., F]` to float32 `[..., size]`, or without a `size`, to the last hidden layer."""

    def __init__(
        self,
        name: str,
        depth: int,
        width: int,
        rng: np.random.Generator,
        size: int | None = None,
        outscale: float = 1.0,
    ) -> None:
        super().__init__(name)
        self.size = size or width
        last = [Dense(size, dtype="float32", **seeded("hout", rng, outscale))] if size else []
        self.stack = units("h", depth, width, rng) + last

    def call(self, features: tf.Tensor) -> tf.Tensor:
        return on_rows(self.stack, features, features.shape[-1:], (self.size,))


class Actor(MLP):
    """Maps features to a distribution over actions.

    Attributes:
        heads: The widths of the last layer's parts: the mean and the deviation, then the logits.
    """

    def __init__(
        self, name: str, config: DreamerV3Config, actions: Actions, rng: np.random.Generator
    ) -> None:
        heads = tuple(n for n in (actions.continuous, actions.continuous, sum(actions.counts)) if n)
        depth, width = config.mlp_layers, config.num_units
        super().__init__(name, depth, width, rng, sum(heads), outscale=0.01)
        self.counts, self.heads = actions.counts, heads

    def distribution(self, features: tf.Tensor, mask: tf.Tensor | None = None) -> Hybrid:
        """The action distribution for features `[N, F]`. Samples are not squashed."""
        outputs = tf.split(self(features), list(self.heads), axis=1)
        discrete = OneHot(outputs.pop(), self.counts, mask) if self.counts else None
        if not outputs:
            return Hybrid(None, discrete)
        mean, spread = outputs
        return Hybrid(Normal(tf.tanh(mean), 0.9 * tf.sigmoid(spread + 2) + 0.1), discrete)


class ReturnRange(Watched):
    """Maps the returns' two percentiles to the next value of their running means, `bounds`."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.running = _Running()

    def call(self, percentiles: tf.Tensor) -> tf.Tensor:
        return self.running(percentiles)


class _Running(keras.layers.Layer):
    """A running statistic. It is saved with the other weights, but no optimiser owns it."""

    def __init__(self) -> None:
        super().__init__(name="running", dtype="float32")
        self.bounds = self.add_weight(name="bounds", shape=[2], initializer="zeros")

    def call(self, percentiles: tf.Tensor) -> tf.Tensor:
        return 0.99 * self.bounds.value + 0.01 * percentiles


def seeded(name: str, rng: np.random.Generator, outscale: float = 1.0) -> dict[str, Any]:
    """Returns a layer's arguments: its name, and a truncated normal of `outscale` / √fan_in."""
    seed = int(rng.integers(2**31))
    normal = outscale and keras.initializers.VarianceScaling(outscale**2, "fan_in", seed=seed)
    return {"name": name, "kernel_initializer": normal or "zeros"}


def units(name: str, count: int, width: int, rng: np.random.Generator) -> list[keras.Layer]:
    """Returns `count` hidden layers, each a product, a norm and SiLU."""
    names = [f"{name}{index}" for index in range(count)]
    return [layer for n in names for layer in (Dense(width, **seeded(n, rng)), NormSilu(n))]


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
