"""Prepared observations as the two arrays that world models read: all images, and all else."""

from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from dreamer_tf.agents.episode_files import field
from dreamer_tf.envs.sensors import Sensor
from dreamer_tf.envs.spaces import Spaces


class Fields:
    """A batch's `images`, with so many `channels`, and its `others`, with so many `features`."""

    def __init__(self, spaces: Spaces) -> None:
        self.images = [field(key) for key in spaces.images]
        self.others = {field(k): s for k, s in spaces.sensors.items() if k not in spaces.images}
        self.names = (*self.images, *self.others)
        self.channels = sum(sensor.size for sensor in spaces.images.values())
        self.features = sum(sensor.size for sensor in self.others.values())

    def pixels(self, observation: Mapping[str, tf.Tensor]) -> tf.Tensor:
        """`[..., H, W, channels]` in [0, 1]."""
        return tf.cast(tf.concat([observation[name] for name in self.images], -1), tf.float32) / 255


def symlog(values: tf.Tensor) -> tf.Tensor:
    return tf.sign(values) * tf.math.log1p(tf.abs(values))


def flat(values: tf.Tensor, sensor: Sensor) -> tf.Tensor:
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
