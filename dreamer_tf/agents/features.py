"""Prepared observations as the two arrays that world models read: all images, and all else."""

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from dreamer_tf.envs.spec import ObservationSpec, Spec
from dreamer_tf.replay.episode_files import field


class Fields:
    """A batch's `images`, with so many `channels`, and its `others`, with so many `features`.

    Attributes:
        shapes: Those of one row of the `image` and of the `state`, where observed.
    """

    def __init__(self, spaces: Spec) -> None:
        self.images = [field(key) for key in spaces.images]
        self.others = {
            field(k): s for k, s in spaces.observations.items() if k not in spaces.images
        }
        self._channels = [sensor.size for sensor in spaces.images.values()]
        self.names = (*self.images, *self.others)
        self.channels = sum(sensor.size for sensor in spaces.images.values())
        self.features = sum(sensor.size for sensor in self.others.values())
        shapes = {"image": (*spaces.image_sides, self.channels), "state": (self.features,)}
        self.shapes = {kind: shape for kind, shape in shapes.items() if shape[-1]}
        self._prepared = {field(key): sensor for key, sensor in spaces.observations.items()}

    def pixels(self, observation: Mapping[str, tf.Tensor]) -> tf.Tensor:
        """`[..., H, W, channels]` in [0, 1]."""
        return tf.cast(tf.concat([observation[name] for name in self.images], -1), tf.float32) / 255

    def state(self, observation: Mapping[str, tf.Tensor]) -> tf.Tensor:
        """`[..., features]`, in which categories are one-hot."""
        return tf.concat([flat(observation[k], sensor) for k, sensor in self.others.items()], -1)

    def joined(self, observation: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        readers = {"image": self.pixels, "state": self.state}
        return {kind: readers[kind](observation) for kind in self.shapes}

    def split(self, joined: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        """The inverse of `joined`, on `[N, ...]`. A category is that with the highest score."""
        observation: dict[str, tf.Tensor] = {}
        if self.images:
            pixels = tf.saturate_cast(tf.round(255 * joined["image"]), tf.uint8)
            observation |= dict(zip(self.images, tf.split(pixels, self._channels, -1), strict=True))
        sizes = [sensor.size for sensor in self.others.values()]
        parts = tf.split(joined["state"], sizes, axis=1) if sizes else []
        for (name, sensor), values in zip(self.others.items(), parts, strict=True):
            if sensor.counts:
                chosen = [tf.argmax(x, axis=1) for x in tf.split(values, sensor.counts, axis=1)]
                values = tf.stack(chosen, axis=1) + sensor.starts
            observation[name] = tf.reshape(values, [-1, *sensor.shape])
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


def flat(values: tf.Tensor, sensor: ObservationSpec) -> tf.Tensor:
    """`[..., *sensor.shape]` to `[..., sensor.size]`."""
    leading = values.shape[1 : values.shape.rank - len(sensor.shape)]
    values = tf.reshape(values, [-1, *leading, len(sensor.counts) or sensor.size])
    if not sensor.counts:
        return values
    categories = np.concatenate(
        [start + np.arange(n) for start, n in zip(sensor.starts, sensor.counts, strict=True)]
    )
    entries = np.repeat(np.arange(len(sensor.counts)), sensor.counts)
    return tf.cast(tf.gather(values, entries, axis=-1) == categories, tf.float32)
