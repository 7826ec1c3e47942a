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
from dreamer_tf.guard.update.watched import Watched, weights_of
from dreamer_tf.numerics import kernels, runtime
from dreamer_tf.numerics.distributions import OneHot, TanhNormal, TruncatedNormal
from dreamer_tf.numerics.layers import (
    ACTIVATIONS,
    Dense,
    NormSilu,
    PaddedConvolution,
    Upsample,
    on_rows,
    seeded,
)
from dreamer_tf.numerics.optimizer import Optimizer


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
        activation, stack = ACTIVATIONS.get(config.dense_act), []
        for name in (f"h{i}" for i in range(depth)):
            stack.append(Dense(config.num_units, activation=activation, **seeded(name, rng)))
            stack += [] if activation else [NormSilu(name)]
        self.stack = [*stack, Dense(math.prod(shape), dtype="float32", **seeded("hout", rng))]

    def call(self, features: tf.Tensor) -> tf.Tensor:
        return on_rows(self.stack, features, (features.shape[-1],), self.shape)


class Actor(Head):
    """The head whose outputs describe a distribution over actions."""

    def __init__(
        self, name: str, config: DreamerConfig, actions: Actions, rng: np.random.Generator
    ) -> None:
        fitting = "onehot" if actions.discrete else "trunc_normal"
        kind = fitting if config.action_dist == "auto" else config.action_dist
        outputs = (1 if kind == "onehot" else 2) * actions.size
        super().__init__(name, config.mlp_layers or 4, config, rng, (outputs,))
        self.kind, self.counts = kind, actions.counts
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


def gaussian_loss(mean: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
    """Negative log-likelihood under a unit-variance Gaussian, summed over all but two axes.

    In closed form, because TFP's general one takes five more passes over a batch of images.
    """
    event_size = math.prod(mean.shape[2:])
    errors = tf.reshape(mean - target, [-1, mean.shape[1], event_size])
    return kernels.half_sum_of_squares(errors) + 0.5 * event_size * math.log(2 * math.pi)


def optimizer_for(
    name: str, modules: list[Watched], learning_rate: float, config: DreamerConfig
) -> Optimizer:
    return Optimizer(
        name,
        weights_of(modules),
        learning_rate,
        clip=config.grad_clip,
        decay=config.weight_decay,
        decay_pattern=config.weight_decay_pattern,
        float16=runtime.is_float16(),
    )
