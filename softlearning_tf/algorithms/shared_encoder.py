"""XQC from pixels: one encoder for all networks, which the critics and a latent model train.

The policy leaves the encoder alone, as in DrQ-v2 (Yarats et al., 2021). As in TACO (Zheng et al.,
2023), the latent model must pick out the features to which some actions have led.
"""

import dataclasses
from collections.abc import Callable, Iterable

import keras
import numpy as np
import tensorflow as tf

from dreamer_tf import seeds
from dreamer_tf.agents.features import frame_statistics
from dreamer_tf.envs.spec import ObservationSpec, Spec
from dreamer_tf.guard.update.learner import Tensors
from dreamer_tf.guard.update.step import Step
from dreamer_tf.guard.update.watched import Watched, weights_of
from dreamer_tf.numerics import runtime
from dreamer_tf.numerics.layers import Dense, PaddedConvolution, chained, seeded
from dreamer_tf.numerics.optimizer import Optimizer
from dreamer_tf.replay.episode_files import Episode
from softlearning_tf.algorithms import networks
from softlearning_tf.algorithms.flags import XQCFlags
from softlearning_tf.algorithms.networks import NormedMLP, Observations, StatelessPolicy
from softlearning_tf.algorithms.pool import (
    ACTION_SEQUENCE,
    NEXT_OBSERVATIONS,
    OBSERVATIONS,
    part_of,
)
from softlearning_tf.algorithms.xqc import XQC

_LAST_SIDE = 4  # Convolutions halve the image until its sides are at most this.
_TEMPERATURE = 0.1  # Of the contrastive loss.


def with_features(spec: Spec, size: int) -> Spec:
    """Returns the spec after the encoder, where the first image's key holds all their features."""
    others = {key: each for key, each in spec.observations.items() if not each.is_image}
    features = {next(iter(spec.images)): ObservationSpec("numbers", (size,))}
    return dataclasses.replace(spec, observations=features | others)


class ImageEncoder(Watched):
    """Maps all images, joined along their channels, to float32 features `[N, latent_size]`.

    It first takes off the mean frame, or a small object would be lost against a still background.
    A 6×6 convolution with stride 4 has `cnn_depth` filters. 3×3 ones with stride 2 and twice the
    filters follow until the maps are 4×4 or smaller, and then a linear layer. The features are not
    normalised, since every network that reads them begins with batch norm.

    Attributes:
        keys: The observation keys of the images.
    """

    def __init__(self, config: XQCFlags, spec: Spec, rng: np.random.Generator) -> None:
        super().__init__("encoder")
        self.keys, self._channels = tuple(spec.images), [x.size for x in spec.images.values()]
        shape = (*spec.image_sides, sum(self._channels))
        fixed = {"trainable": False, "dtype": "float32", "autocast": False}
        constant = keras.initializers.Constant
        self.mean = self.add_weight(shape, constant(128), name="mean", **fixed)
        self.scale = self.add_weight((), constant(1 / 64), name="scale", **fixed)
        # A wide first stride, since small kernels on large maps would take most of the time.
        blocks, side = [(config.cnn_depth, 6, 4)], max(spec.image_sides) / 4
        while side > _LAST_SIDE:
            blocks, side = [*blocks, (2 * config.cnn_depth, 3, 2)], side / 2
        self.convolutions = [
            PaddedConvolution(*block, activation=tf.nn.relu, **seeded(f"conv{i}", rng))
            for i, block in enumerate(blocks)
        ]
        self.last = Dense(
            config.latent_size, use_bias=False, dtype="float32", **seeded("hout", rng)
        )
        self(tf.zeros([1, *shape], tf.uint8))

    def call(
        self, images: tf.Tensor, augment: Callable[[tf.Tensor], tf.Tensor] | None = None
    ) -> tf.Tensor:
        pixels = (tf.cast(images, tf.float32) - self.mean.value) * self.scale.value
        maps = chained(self.convolutions)(augment(pixels) if augment else pixels)
        return self.last(networks.flattened(maps))

    def encoded(self, observations: Observations, **options: object) -> Tensors:
        """Returns the observations as `with_features` describes them."""
        images = tf.concat([observations[key] for key in self.keys], axis=-1)
        others = {key: rows for key, rows in observations.items() if key not in self.keys}
        return {self.keys[0]: self(images, **options)} | others

    def calibrate(self, episodes: Iterable[Episode]) -> None:
        """Measures the mean frame, and the deviation from it over all pixels."""

        def stacks(episode: Episode) -> np.ndarray:
            pairs = zip((episode[key] for key in self.keys), self._channels, strict=True)
            return np.concatenate([np.tile(x, size // x.shape[-1]) for x, size in pairs], axis=-1)

        mean, scale = frame_statistics(map(stacks, episodes))
        self.mean.assign(mean)
        self.scale.assign(scale)


def contrastive_losses(predicted: tf.Tensor, actual: tf.Tensor) -> tf.Tensor:
    """Returns the InfoNCE loss `[N]` of matching each prediction to its `actual` row, by cosines.

    `actual` is standardised first, so that what all rows share counts for nothing.
    """
    mean, variance = tf.nn.moments(actual, axes=0)
    actual = (actual - mean) * tf.math.rsqrt(variance + 1e-3)
    # The ε bounds the gradient of a prediction that is all zeros, as for a batch of equal rows.
    units = (tf.math.l2_normalize(rows, axis=1, epsilon=1e-3) for rows in (predicted, actual))
    logits = tf.matmul(*units, transpose_b=True) / _TEMPERATURE
    return tf.nn.softmax_cross_entropy_with_logits(tf.eye(logits.shape[0]), logits)


class SharedEncoder:
    """An encoder and a latent model around an `XQC` that was built `with_features`.

    An update encodes the observations once with a gradient, and the next ones once without. As in
    SVEA (Hansen et al., 2021), only the first are shifted, so that the targets vary less.
    """

    def __init__(self, xqc: XQC, config: XQCFlags, spec: Spec) -> None:
        self._xqc, self._config = xqc, config
        rng, size = seeds.generator(config.seed, "shared encoder"), config.latent_size
        self.encoder = ImageEncoder(config, spec, rng)
        sizes = [size + config.n_step * spec.actions.size, config.num_units, size]
        self._model = NormedMLP("latent_model", sizes, rng, "relu", momentum=None)
        own = [self.encoder, self._model]
        self._optimizer = Optimizer(
            "encoder", weights_of(own), config.Q_lr, unit_kernels=True, float16=runtime.is_float16()
        )
        self.modules, self.optimizers = [*own, *xqc.modules], [*xqc.optimizers, self._optimizer]

    def update(self, step: Step, batch: Tensors) -> Tensors:
        """Stages XQC's update on the features, and then the encoder's."""

        def augment(images: tf.Tensor) -> tf.Tensor:
            return networks.shifted(images, 1, most, step.noise) if most else images

        most, key = self._config.image_shift, self.encoder.keys[0]
        now = self.encoder.encoded(part_of(batch, OBSERVATIONS), augment=augment)
        following = self.encoder.encoded(part_of(batch, NEXT_OBSERVATIONS))
        following[key] = tf.stop_gradient(following[key])
        rows = {
            k: x for k, x in batch.items() if not k.startswith((OBSERVATIONS, NEXT_OBSERVATIONS))
        }
        for name in now:
            rows |= {OBSERVATIONS + name: now[name], NEXT_OBSERVATIONS + name: following[name]}
        metrics = self._xqc.update(step, rows)

        inputs = tf.concat([now[key], batch[ACTION_SEQUENCE]], axis=1)
        predicted = self._model(inputs, statistics="batch")
        loss = step.mean(contrastive_losses(predicted, following[key]))
        latent_loss = self._config.latent_scale * loss
        task_loss = metrics["cloning_loss" if self._config.imitates else "Q_loss"]
        self._xqc.minimize(step, self._optimizer, task_loss, latent_loss=latent_loss)
        return metrics | {"latent_loss": loss}

    def as_policy(self, deterministic: bool) -> StatelessPolicy:
        """Returns XQC's policy with the encoder in front of it."""
        inner, encoder = self._xqc.as_policy(deterministic), self.encoder
        inputs = tuple(dict.fromkeys((*inner.inputs, *encoder.keys)))
        return StatelessPolicy(inputs, lambda seen, noise: inner.act(encoder.encoded(seen), noise))
