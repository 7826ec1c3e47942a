"""Network inputs and their normalisation, layers with the original's initialisers, and the LSTM."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from dreamer_tf.envs.spec import Spec
from dreamer_tf.guard.update.watched import Watched, watch
from dreamer_tf.numerics.layers import (
    Dense,
    Network,
    PaddedConvolution,
    as_rows,
    swap_batch_and_time,
)
from softlearning_tf.mlagents import config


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
    """A float32 weight by itself."""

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
        """A layer whose weights have one deviation, whatever its inputs."""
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
        return keras.initializers.VarianceScaling(
            gain**2, "fan_in", "untruncated_normal", self.seed()
        )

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
        """Reads the column with the vector that went into each row, if the batch has it."""
        return cls(batch[key][::length], length) if key in batch else None


class LSTM(keras.Layer):
    """An LSTM in float32, with its gates in the order input, forget, candidate, output.

    A memory vector is h followed by c. Keras' cell would multiply the inputs inside the loop, and
    Glorot-scale all gates together.
    """

    def __init__(self, inputs: int, units: int, build: Builder) -> None:
        super().__init__(name="lstm", dtype="float32")
        self.units = units

        def matrix(name: str, rows: int) -> keras.Variable:
            limit = (6 / (rows + units)) ** 0.5
            uniform = keras.initializers.RandomUniform(-limit, limit, build.seed())
            return self.add_weight(name=name, shape=[rows, 4 * units], initializer=uniform)

        self.kernel, self.recurrent = matrix("kernel", inputs), matrix("recurrent_kernel", units)
        self.bias = self.add_weight(name="bias", shape=[4 * units], initializer="zeros")
        self.bias.assign(np.repeat([0, 2, 0, 0], units))  # The original has two, each with a 1.

    def call(self, inputs: tf.Tensor, start: tf.Tensor, length: int) -> tf.Tensor:
        """Returns the memory after each row."""
        # With stated sizes, since Unity's package 2 imports no `Split` that lacks them.
        recurrent, sizes = tf.convert_to_tensor(self.recurrent), [self.units] * 4

        def advance(memory: tf.Tensor, share: tf.Tensor) -> tf.Tensor:
            output, cell = tf.split(memory, sizes[:2], axis=1)
            keep, forget, new, show = tf.split(share + output @ recurrent, sizes, axis=1)
            cell = tf.sigmoid(forget) * cell + tf.sigmoid(keep) * tf.tanh(new)
            return tf.concat([tf.sigmoid(show) * tf.tanh(cell), cell], axis=1)

        shares = inputs @ tf.convert_to_tensor(self.kernel) + tf.convert_to_tensor(self.bias)
        if length == 1:
            return advance(start, shares)
        by_time = swap_batch_and_time(tf.reshape(shares, [-1, length, 4 * self.units]))
        return as_rows(swap_batch_and_time(tf.scan(advance, by_time, start)))


class Recurrence:
    """Gives a head's `features`, and with `memory` in the settings, each row's next `memory`."""

    def __init__(self, build: Builder, settings: config.NetworkSettings) -> None:
        units = settings.memory_size // 2
        self._lstm = build.add(LSTM(settings.hidden_units, units, build)) if units else None

    def __call__(self, hidden: tf.Tensor, memory: Memory | None) -> dict[str, tf.Tensor]:
        if not self._lstm:
            return {"features": hidden}
        assert memory
        after = self._lstm(hidden, memory.start, length=memory.length)
        return {"features": tf.slice(after, [0, 0], [-1, self._lstm.units]), "memory": after}
