"""Prepared observations as the two arrays that world models read: all images, and all else."""

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from dreamer_tf.envs.spec import ObservationSpec, Spec
from dreamer_tf.replay.episode_files import field


class Fields:
    """Joins a batch's `images` into `channels`, and its `others` into `features`.

    Attributes:
        shapes: Those of one row of the `image` and of the `state`, where observed.
    """

    def __init__(self, spec: Spec) -> None:
        self.images = [field(key) for key in spec.images]
        self.others = {field(k): s for k, s in spec.observations.items() if k not in spec.images}
        self._channels = [each.size for each in spec.images.values()]
        self.names = (*self.images, *self.others)
        self.channels, self.features = sum(self._channels), spec.state_size
        shapes = {"image": (*spec.image_sides, self.channels), "state": (self.features,)}
        self.shapes = {kind: shape for kind, shape in shapes.items() if shape[-1]}
        self._prepared = {field(key): each for key, each in spec.observations.items()}

    def pixels(self, observation: Mapping[str, tf.Tensor]) -> tf.Tensor:
        """All images as `[..., H, W, channels]` in [0, 1]."""
        return tf.cast(tf.concat([observation[name] for name in self.images], -1), tf.float32) / 255

    def state(self, observation: Mapping[str, tf.Tensor]) -> tf.Tensor:
        """All other observations as `[..., features]`, in which categories are one-hot."""
        return tf.concat([flat(observation[k], each) for k, each in self.others.items()], -1)

    def joined(self, observation: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        readers = {"image": self.pixels, "state": self.state}
        return {kind: readers[kind](observation) for kind in self.shapes}

    def split(self, joined: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        """The inverse of `joined`, on `[N, ...]`. A category is that with the highest score."""
        observation: dict[str, tf.Tensor] = {}
        if self.images:
            pixels = tf.saturate_cast(tf.round(255 * joined["image"]), tf.uint8)
            observation |= dict(zip(self.images, tf.split(pixels, self._channels, -1), strict=True))
        sizes = [each.size for each in self.others.values()]
        parts = tf.split(joined["state"], sizes, axis=1) if sizes else []
        for (name, each), values in zip(self.others.items(), parts, strict=True):
            if each.counts:
                chosen = [tf.argmax(x, axis=1) for x in tf.split(values, each.counts, axis=1)]
                values = tf.stack(chosen, axis=1) + each.starts
            observation[name] = tf.reshape(values, [-1, *each.shape])
        return observation

    def blank(self, *rows: int) -> dict[str, tf.Tensor]:
        """Prepared observations of zeros, with these leading axes."""
        return {
            name: tf.zeros(
                [*rows, *s.prepared_shape], "uint8" if name in self.images else "float32"
            )
            for name, s in self._prepared.items()
        }


def symlog(values: tf.Tensor) -> tf.Tensor:
    return tf.sign(values) * tf.math.log1p(tf.abs(values))


def symexp(values: tf.Tensor) -> tf.Tensor:
    return tf.sign(values) * tf.math.expm1(tf.abs(values))


def flat(values: tf.Tensor, observed: ObservationSpec) -> tf.Tensor:
    """Flattens `[..., *observed.shape]` to `[..., observed.size]`, with categories one-hot."""
    leading = values.shape[1 : values.shape.rank - len(observed.shape)]
    values = tf.reshape(values, [-1, *leading, len(observed.counts) or observed.size])
    if not observed.counts:
        return values
    categories = np.concatenate(
        [start + np.arange(n) for start, n in zip(observed.starts, observed.counts, strict=True)]
    )
    entries = np.repeat(np.arange(len(observed.counts)), observed.counts)
    return tf.cast(tf.gather(values, entries, axis=-1) == categories, tf.float32)
