"""Bodies and their visual encoders, and the running normalisation of vectors."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from dreamer_tf.errors import UsageError
from dreamer_tf.guard.watched import Watched
from dreamer_tf.numerics.layers import Dense, Network, PaddedConvolution, chained
from dreamer_tf.numerics.outliers import without_lone_outliers
from softlearning_tf.mlagents import config
from softlearning_tf.mlagents.behavior import Behavior
from softlearning_tf.parts.networks import flattened, leaky_relu

# The smallest side of an image, and each convolution's filters, size and stride.
_ENCODERS: dict[str, tuple[int, list[tuple[int, int, int]]]] = {
    "simple": (20, [(16, 8, 4), (32, 4, 2)]),
    "nature_cnn": (36, [(32, 8, 4), (64, 4, 2), (64, 3, 1)]),
    "match3": (5, [(35, 3, 1), (144, 3, 1)]),
    "fully_connected": (1, []),
    "resnet": (15, []),
}
_RESNET_FILTERS = (16, 32, 32)


class Inputs(NamedTuple):
    """A network's float32 inputs: vectors joined, `[N, V]`, and images `[N, H, W, C]` in [0, 1]."""

    vector: tf.Tensor
    images: list[tf.Tensor]

    @classmethod
    def of(cls, observations: Sequence[tf.Tensor]) -> "Inputs":
        floats = [tf.cast(x, tf.float32) / 255 if x.dtype == tf.uint8 else x for x in observations]
        images = [x for x in floats if len(x.shape) == 4]
        vectors = [x for x in floats if len(x.shape) == 2 and x.shape[1]]
        return cls(
            tf.concat(vectors, 1) if vectors else tf.zeros([tf.shape(floats[0])[0], 0]), images
        )

    @classmethod
    def blank(cls, behavior: Behavior) -> "Inputs":
        return cls.of([tf.zeros([1, *sensor.shape]) for sensor in behavior.sensors])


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
        """`weights` once they have seen `rows` too. `total` is the sum of their library."""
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
        _, variance, count = moments = [w.numpy().astype(float) for w in weights]
        merged = Statistics.merged(moments, without_lone_outliers(rows, variance * count), np.sum)
        for weight, values in zip(weights, merged, strict=True):
            weight.assign(np.minimum(values, 3e38).astype(np.float32))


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
        uniform = keras.initializers.VarianceScaling(gain**2, "fan_avg", "uniform", self._seed())
        initializer = uniform if glorot else self._normal(gain)
        return self.add(Dense(units, dtype="float32", name=name, kernel_initializer=initializer))

    def convolution(self, name: str, inputs: int, filters: int, size: int, *rest: Any) -> Network:
        """`rest` is the stride and the padding."""
        limit = 1 / math.sqrt(inputs * size * size)
        initializers = {
            f"{part}_initializer": keras.initializers.RandomUniform(-limit, limit, self._seed())
            for part in ("kernel", "bias")
        }
        return self.add(PaddedConvolution(filters, size, *rest, name=name, **initializers))

    def add(self, layer: keras.Layer) -> keras.Layer:
        self.layers.append(layer)
        return layer

    def _normal(self, gain: float) -> keras.Initializer:
        return keras.initializers.VarianceScaling(
            gain**2, "fan_in", "untruncated_normal", self._seed()
        )

    def _seed(self) -> int:
        return int(self._rng.integers(2**31))


class Body:
    """Encodes each image, joins all with any action, and applies the hidden layers.

    Args:
        normalize: Whether it has statistics of its own.
    """

    def __init__(
        self, build: Builder, settings: config.Network, behavior: Behavior, normalize: bool = False
    ) -> None:
        if settings.goal_conditioning_type == "hyper" and any(s.is_goal for s in behavior.sensors):
            raise UsageError(
                "The game has a goal observation, and its hypernetwork is not supported. To treat "
                "it as an ordinary one, set goal_conditioning_type: none in each network_settings."
            )
        blank = Inputs.blank(behavior)
        size = blank.vector.shape[1]
        self.statistics = build.add(Statistics(size)) if normalize and size else None
        self._encoders = [
            _encoder(build, f"image{index}", settings, image.shape[1:])
            for index, image in enumerate(blank.images)
        ]
        layers = (build.hidden(f"h{i}", settings.hidden_units) for i in range(settings.num_layers))
        self._hidden = chained(list(layers))

    def __call__(self, inputs: Inputs, action: tf.Tensor | None = None) -> tf.Tensor:
        vector = self.statistics(inputs.vector) if self.statistics else inputs.vector
        codes = (net(image) for net, image in zip(self._encoders, inputs.images, strict=True))
        parts = [tf.cast(x, tf.float32) for x in (vector, *codes, action) if x is not None]
        return self._hidden(tf.concat([part for part in parts if part.shape[1]], axis=1))


def _encoder(build: Builder, name: str, settings: config.Network, shape: Sequence[int]) -> Network:
    kind, (height, width, channels) = settings.vis_encode_type, shape
    smallest, convolutions = _ENCODERS[kind]
    if min(height, width) < smallest:
        raise UsageError(
            f"An image of {width}×{height} is too small for vis_encode_type {kind}, which needs "
            f"{smallest}×{smallest}. Try match3 or fully_connected."
        )
    steps: list[Network] = []
    for index, (filters, size, stride) in enumerate(convolutions):
        layer = build.convolution(f"{name}_conv{index}", channels, filters, size, stride, "valid")
        steps, channels = [*steps, layer, leaky_relu], filters
    if kind == "resnet":
        for index, filters in enumerate(_RESNET_FILTERS):
            steps += _stage(build, f"{name}_stage{index}", channels, filters)
            channels = filters
        steps.append(tf.nn.silu)
    activation = tf.nn.relu if kind == "resnet" else leaky_relu
    dense = build.hidden(f"{name}_dense", settings.hidden_units, 1.41, activation)
    return chained([*steps, flattened, dense])


def _stage(build: Builder, name: str, inputs: int, filters: int) -> list[Network]:
    def pool(images: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.nn.max_pool2d(tf.cast(images, tf.float32), 3, 2, "VALID"), images.dtype)

    def block(number: int) -> Network:
        first, second = (
            build.convolution(f"{name}_block{number}{part}", filters, filters, 3, 1)
            for part in "ab"
        )
        return lambda images: images + second(tf.nn.silu(first(tf.nn.silu(images))))

    return [build.convolution(name, inputs, filters, 3, 1), pool, block(0), block(1)]
