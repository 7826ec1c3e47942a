"""Network inputs and their normalisation, and layers with the original's initialisers."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from dreamer_tf.envs.spec import Spec
from dreamer_tf.guard.update.watched import Watched, watch
from dreamer_tf.numerics.layers import Dense, Network, PaddedConvolution


class Inputs(NamedTuple):
    """A network's float32 inputs.

    Attributes:
        vector: All vectors joined, `[N, V]`.
        images: `[N, H, W, C]`, in [0, 1].
        entities: `[N, E, F]`.
    """

    vector: tf.Tensor
    images: list[tf.Tensor]
    entities: list[tf.Tensor]

    @classmethod
    def of(cls, observations: Sequence[tf.Tensor]) -> "Inputs":
        floats = [tf.cast(x, tf.float32) / 255 if x.dtype == tf.uint8 else x for x in observations]
        images = [x for x in floats if len(x.shape) == 4]
        vectors = [x for x in floats if len(x.shape) == 2 and x.shape[1]]
        vector = tf.concat(vectors, 1) if vectors else tf.zeros([tf.shape(floats[0])[0], 0])
        return cls(vector, images, [x for x in floats if len(x.shape) == 3])

    @classmethod
    def blank(cls, spec: Spec) -> "Inputs":
        return cls.of([tf.zeros([1, *sensor.shape]) for sensor in spec.observations.values()])


class Statistics(keras.Layer):
    """Standardises a vector, and clips it to ±5. No optimiser owns its weights."""

    def __init__(self, size: int) -> None:
        super().__init__(name="statistics", dtype="float32")
        self.mean = self.add_weight(name="mean", shape=[size], initializer="zeros")
        self.variance = self.add_weight(name="variance", shape=[size], initializer="ones")
        self.count = self.add_weight(name="count", shape=[], initializer="ones")

    def call(self, vector: tf.Tensor) -> tf.Tensor:
        return tf.clip_by_value((vector - self.mean.value) / tf.sqrt(self.variance.value), -5, 5)

    @staticmethod
    def merged(weights: Sequence[Any], rows: Any, total: Callable[..., Any]) -> list[Any]:
        """Returns `weights` once they have seen `rows` too. `total` is their library's sum."""
        mean, variance, count = weights
        new_count = count + rows.shape[0]
        new_mean = mean + total(rows - mean, 0) / new_count
        squares = variance * count + total((rows - mean) * (rows - new_mean), 0)
        return [new_mean, squares / new_count, new_count]


class Normalizer(Watched):
    """The statistics that the policy and its critics share."""

    def __init__(self, size: int) -> None:
        super().__init__("normalizer")
        self.statistics = Statistics(size)

    def call(self, vector: tf.Tensor) -> tf.Tensor:
        return self.statistics(vector)

    def absorb(self, rows: np.ndarray) -> None:
        """Adds rows to the running moments, in float64, whose squares cannot overflow."""
        weights = self.statistics.weights
        merged = Statistics.merged([w.numpy().astype(float) for w in weights], rows, np.sum)
        for weight, values in zip(weights, merged, strict=True):
            weight.assign(np.minimum(values, 3e38).astype(np.float32))


class Stored(keras.Layer):
    """A layer that only holds one float32 weight."""

    def __init__(self, name: str, shape: list[int], first: str = "zeros", trainable: bool = True):
        super().__init__(name=name, dtype="float32")
        self.stored = self.add_weight(
            name="value", shape=shape, initializer=first, trainable=trainable
        )


class Builder:
    """Makes one module's layers with the original's initialisers, and lists them."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.layers: list[keras.Layer] = []
        self._rng = rng

    def hidden(
        self, name: str, units: int, gain: float = 1, activation: Any = tf.nn.silu
    ) -> Network:
        return self.add(Dense(units, activation, name=name, kernel_initializer=self._normal(gain)))

    def head(self, name: str, units: int, gain: float = 1, glorot: bool = True) -> Network:
        """An output layer in float32, since values can pass float16's 65504."""
        uniform = keras.initializers.VarianceScaling(gain**2, "fan_avg", "uniform", self.seed())
        initializer = uniform if glorot else self._normal(gain)
        return self.add(Dense(units, dtype="float32", name=name, kernel_initializer=initializer))

    def even(self, name: str, units: int, deviation: float, activation: Any = None) -> Network:
        """A dense layer whose initial weights have a fixed deviation, whatever its fan-in."""
        initializer = keras.initializers.RandomNormal(0, deviation, self.seed())
        return self.add(Dense(units, activation, name=name, kernel_initializer=initializer))

    def convolution(self, name: str, inputs: int, filters: int, size: int, *rest: Any) -> Network:
        """A convolution of `inputs` channels. `rest` is the stride and the padding."""
        limit = 1 / math.sqrt(inputs * size * size)
        initializers = {
            f"{part}_initializer": keras.initializers.RandomUniform(-limit, limit, self.seed())
            for part in ("kernel", "bias")
        }
        return self.add(PaddedConvolution(filters, size, *rest, name=name, **initializers))

    def add(self, layer: keras.Layer) -> keras.Layer:
        self.layers.append(layer)
        return layer

    def _normal(self, gain: float) -> keras.Initializer:
        seed = self.seed()
        return keras.initializers.VarianceScaling(gain**2, "fan_in", "untruncated_normal", seed)

    def seed(self) -> int:
        return int(self._rng.integers(2**31))


class Module(Watched):
    """A function of the layers that `build` has made, which reports to the guard.

    Args:
        example: Inputs for a first call, which makes the weights.
    """

    def __init__(self, name: str, build: Builder, network: Callable[..., Any], *example: Any):
        super().__init__(name)
        self.stack, self._network = build.layers, network
        self.of(*example)

    @watch
    def of(self, *inputs: Any) -> Any:
        return self._network(*inputs)


class Memory(NamedTuple):
    """How rows `[P * length]` form `P` sequences, each of which starts from a vector `[P, M]`."""

    start: tf.Tensor
    length: int

    @classmethod
    def blank(cls, size: int) -> "Memory":
        return cls(tf.zeros([1, size]), 1)

    @classmethod
    def stored(cls, batch: Mapping[str, tf.Tensor], key: str, length: int) -> "Memory | None":
        """Reads each sequence's initial memory from the column `key`, if the batch has it."""
        return cls(batch[key][::length], length) if key in batch else None
