"""Dreamer's feed-forward networks. Layer names are the original's.

Hidden layers follow the Keras mixed-precision policy. Every layer that yields the parameters of a
distribution is float32, since values can pass float16's 65504.
"""

import functools
import math

import keras
import numpy as np
import tensorflow as tf

from dreamer_tf.agents.dreamer.v1.config import DreamerConfig
from dreamer_tf.envs.actions import Actions
from dreamer_tf.envs.images import IMAGE_SIDE
from dreamer_tf.guard.update.watched import Watched
from dreamer_tf.numerics import kernels
from dreamer_tf.numerics.distributions import OneHot, TanhNormal, TruncatedNormal
from dreamer_tf.numerics.layers import (
    ACTIVATIONS,
    Dense,
    PaddedConvolution,
    Upsample,
    on_rows,
    seeded,
)


class Encoder(Watched):
    """Maps images `[..., 64, 64, C]` in [-0.5, 0.5] to embeddings `[..., 32 * cnn_depth]`."""

    def __init__(self, config: DreamerConfig, rng: np.random.Generator) -> None:
        super().__init__("encoder")
        depth, activation = config.cnn_depth, ACTIVATIONS[config.cnn_act]
        self.size, self.activation = 32 * depth, activation
        halve = functools.partial(PaddedConvolution, kernel_size=4, stride=2, padding="valid")
        self.stack = [
            halve(depth * 2**i, activation=function, **seeded(f"h{i + 1}", rng))
            for i, function in enumerate([activation, None, activation, activation])
        ]

    def call(self, images: tf.Tensor) -> tf.Tensor:
        h1, h2, h3, h4 = self.stack
        # h1's output is the largest of all, and the cheapest to compute a second time.
        front = functools.partial(kernels.in_chunks, lambda frames: h2(h1(frames)), recompute=True)
        return on_rows([front, self.activation, h3, h4], images, images.shape[-3:], (self.size,))


class Decoder(Watched):
    """Maps features `[..., F]` to the float32 mean of the image, `[..., 64, 64, channels]`."""

    def __init__(self, config: DreamerConfig, channels: int, rng: np.random.Generator) -> None:
        super().__init__("decoder")
        self.shape = (IMAGE_SIDE, IMAGE_SIDE, channels)
        depth, activation = config.cnn_depth, ACTIVATIONS[config.cnn_act]
        self.stack = [
            Dense(32 * depth, **seeded("h1", rng)),
            keras.layers.Reshape((1, 1, 32 * depth)),
            Upsample(4 * depth, 5, activation=activation, **seeded("h2", rng)),
            Upsample(2 * depth, 5, activation=activation, **seeded("h3", rng)),
            Upsample(depth, 6, activation=activation, **seeded("h4", rng)),
            Upsample(channels, 6, dtype="float32", **seeded("h5", rng)),
        ]

    def call(self, features: tf.Tensor) -> tf.Tensor:
        *front, h4, h5 = self.stack
        back = functools.partial(kernels.in_chunks, lambda hidden: h5(h4(hidden)))
        return on_rows([*front, back], features, (features.shape[-1],), self.shape)


class Head(Watched):
    """Maps features `[..., F]` to float32 `[..., *shape]`, through `depth` hidden layers."""

    def __init__(
        self,
        name: str,
        depth: int,
        config: DreamerConfig,
        rng: np.random.Generator,
        shape: tuple[int, ...] = (),
    ) -> None:
        super().__init__(name)
        self.shape = shape
        activation = ACTIVATIONS[config.dense_act]
        self.stack = [
            Dense(config.num_units, activation=activation, **seeded(f"h{i}", rng))
            for i in range(depth)
        ] + [Dense(math.prod(shape), dtype="float32", **seeded("hout", rng))]

    def call(self, features: tf.Tensor) -> tf.Tensor:
        return on_rows(self.stack, features, (features.shape[-1],), self.shape)


class Actor(Head):
    """The head whose outputs describe a distribution over actions."""

    def __init__(self, config: DreamerConfig, actions: Actions, rng: np.random.Generator) -> None:
        one_hot = config.action_dist == "onehot"
        super().__init__("actor", 4, config, rng, ((1 if one_hot else 2) * actions.size,))
        self.kind, self.counts = config.action_dist, actions.counts
        # ln(e^std - 1), at which softplus gives std; in this form it cannot overflow.
        self.std_offset = config.action_init_std + math.log(-math.expm1(-config.action_init_std))

    def distribution(
        self, features: tf.Tensor, mask: tf.Tensor | None = None
    ) -> TanhNormal | TruncatedNormal | OneHot:
        """The action distribution for features `[N, F]`."""
        outputs = self(features)
        if self.kind == "onehot":
            return OneHot(outputs, self.counts, mask)
        mean, spread = tf.split(outputs, 2, axis=-1)
        if self.kind == "trunc_normal":
            return TruncatedNormal(tf.tanh(mean), 2 * tf.sigmoid(spread / 2) + 0.1)
        # The bound on the mean limits saturation; the 1e-4 keeps log-probabilities finite.
        return TanhNormal(5 * tf.tanh(mean / 5), tf.nn.softplus(spread + self.std_offset) + 1e-4)
