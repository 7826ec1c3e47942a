"""PPO's networks, and the running statistics that normalise its observations and rewards."""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from dreamer_tf.guard.update.watched import Watched
from dreamer_tf.numerics.layers import Dense, PaddedConvolution, chained

_CLIP = 10.0  # Deviations.
_EPSILON = 1e-8  # Under the root of a variance, which is 0 for a constant.
_HIDDEN_GAIN = math.sqrt(2)


def _orthogonal(name: str, gain: float, rng: np.random.Generator) -> dict[str, Any]:
    initializer = keras.initializers.Orthogonal(gain, seed=int(rng.integers(2**31)))
    return {"name": name, "kernel_initializer": initializer}


class Normalizer(Watched):
    """Standardises `[N, size]` by a running mean and variance. No optimiser trains it."""

    def __init__(self, name: str, size: int) -> None:
        super().__init__(name)
        stored: dict[str, Any] = {"dtype": "float32", "autocast": False, "trainable": False}
        self.mean = self.add_weight((size,), "zeros", name="mean", **stored)
        # A factor, since dividing by an infinite weight would hide it from the guard.
        self.scale = self.add_weight((size,), "ones", name="scale", **stored)
        self.count = self.add_weight((), "zeros", name="count", **stored)
        self.built = True

    def call(self, rows: tf.Tensor) -> tf.Tensor:
        scaled = (rows - self.mean.value) * self.scale.value
        # A clip alone would hide a weight that is not finite.
        return tf.where(tf.abs(scaled) < np.inf, tf.clip_by_value(scaled, -_CLIP, _CLIP), scaled)

    def absorb(self, rows: np.ndarray) -> None:
        """Adds rows to the moments, in float64, whose squares cannot overflow."""
        if not self.trainable:  # A program has frozen it.
            return
        mean, scale, count = (w.numpy().astype(float) for w in (self.mean, self.scale, self.count))
        rows, share = rows.astype(float), len(rows) / (count + len(rows))
        shift = rows.mean(0) - mean
        variance = (1 - share) * (scale**-2 + share * shift**2) + share * (rows.var(0) + _EPSILON)
        self.mean.assign(mean + share * shift)
        self.scale.assign(variance**-0.5)
        self.count.assign(count + len(rows))


class Encoder(Watched):
    """Maps images `[N, H, W, C]` in [0, 1] to `[N, 16 * depth]`, with the strides of DQN's."""

    def __init__(self, shape: tuple[int, ...], depth: int, rng: np.random.Generator) -> None:
        super().__init__("encoder")
        blocks = enumerate([(depth, 8, 4), (2 * depth, 4, 2), (2 * depth, 3, 1)])
        self.stack = [
            *(
                PaddedConvolution(*x, activation="relu", **_orthogonal(f"h{i}", _HIDDEN_GAIN, rng))
                for i, x in blocks
            ),
            keras.layers.Flatten(name="flat"),
            Dense(16 * depth, "relu", **_orthogonal("hout", _HIDDEN_GAIN, rng)),
        ]
        self(tf.zeros([1, *shape]))

    def call(self, images: tf.Tensor) -> tf.Tensor:
        return tf.cast(chained(self.stack)(images), tf.float32)


class MLP(Watched):
    """Maps `[N, inputs]` through tanh layers to float32 `[N, outputs]`.

    Args:
        sizes: The widths of the input, the hidden layers and the output.
        gain: The gain of the output layer's orthogonal initialisation.
    """

    def __init__(self, name: str, sizes: list[int], gain: float, rng: np.random.Generator) -> None:
        super().__init__(name)
        self.stack = [
            *(
                Dense(units, tf.tanh, **_orthogonal(f"h{i}", _HIDDEN_GAIN, rng))
                for i, units in enumerate(sizes[1:-1])
            ),
            Dense(sizes[-1], dtype="float32", **_orthogonal("hout", gain, rng)),
        ]
        for layer, inputs in zip(self.stack, sizes, strict=False):
            layer.build((None, inputs))
        self.built = True

    def call(self, features: tf.Tensor) -> tf.Tensor:
        return chained(self.stack)(features)


class Deviation(Watched):
    """The learnt standard deviations `[size]` of continuous actions, the same in all states."""

    def __init__(self, size: int, first: float) -> None:
        super().__init__("deviation")
        start = keras.initializers.Constant(math.log(first))
        self.log = self.add_weight((size,), start, dtype="float32", autocast=False, name="log")
        self.built = True

    def call(self, means: tf.Tensor) -> tf.Tensor:
        """Returns the deviations for each row of `means`."""
        return tf.exp(self.log.value) * tf.ones_like(means)
