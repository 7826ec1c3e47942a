"""How Dreamer takes observations in, and what it must reconstruct of them."""

from collections.abc import Iterable, Mapping

import keras
import numpy as np
import tensorflow as tf

from dreamer_tf.agents.episode_files import Episode
from dreamer_tf.agents.features import Fields, symexp, symlog
from dreamer_tf.envs.spaces import Spaces
from dreamer_tf.guard.watched import Watched

_LEAST_DEVIATION = 1e-8  # Below it, a feature counts as constant.


class Senses:
    """Joins all images along their channels, and all else into one vector.

    Attributes:
        scaler: None if there is no such vector.
    """

    def __init__(self, spaces: Spaces) -> None:
        self.fields = fields = Fields(spaces)
        self.channels, self.features = fields.channels, fields.features
        self.scaler = Scaler(self.features) if self.features else None

    def __call__(self, observation: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        """The networks' inputs, where observed: `image`, `[..., 64, 64, channels]` in [-0.5, 0.5],
        and `state`, `[..., features]` of about unit size."""
        sensed = {}
        if self.channels:
            sensed["image"] = self.fields.pixels(observation) - 0.5
        if self.scaler:
            sensed["state"] = self.scaler(self.fields.state(observation))
        return sensed

    def calibrate(self, episodes: Iterable[Episode]) -> None:
        """Measures each number's mean and deviation. One-hot features stay as they are."""
        if not self.scaler:
            return
        counts, means, variances = [], [], []  # By episode, since not all may fit in memory.
        for episode in episodes:
            counts.append(count := len(episode["reward"]))
            parts = [
                episode[name].reshape(count, -1)
                if sensor.kind == "numbers"
                else np.zeros((count, sensor.size))
                for name, sensor in self.fields.others.items()
            ]
            rows = np.concatenate(parts, axis=1, dtype=float)
            means.append(rows.mean(axis=0))
            variances.append(rows.var(axis=0))
        mean = np.average(means, 0, counts)
        deviation = np.sqrt(np.average(variances + (np.array(means) - mean) ** 2, 0, counts))
        self.scaler.features.mean.assign(mean)
        self.scaler.features.scale.assign(1 / np.where(deviation < _LEAST_DEVIATION, 1, deviation))


class Scaler(Watched):
    """Standardises `[..., size]`, then takes a symmetric logarithm, for what outgrows that."""

    def __init__(self, size: int) -> None:
        super().__init__("scaler")
        self.features = _Standardise(size)
        self.built = True

    def call(self, values: tf.Tensor) -> tf.Tensor:
        return symlog(self.features(values))

    def inverse(self, scaled: tf.Tensor) -> tf.Tensor:
        return symexp(scaled) / self.features.scale.value + self.features.mean.value


class _Standardise(keras.layers.Layer):
    """Standardises features. Its weights are saved with the others, but no optimiser owns them."""

    def __init__(self, size: int) -> None:
        super().__init__(name="features", dtype="float32")
        self.mean = self.add_weight(name="mean", shape=[size], initializer="zeros")
        # A factor, since dividing by an infinite weight would hide it from the guard.
        self.scale = self.add_weight(name="scale", shape=[size], initializer="ones")

    def call(self, values: tf.Tensor) -> tf.Tensor:
        return (values - self.mean.value) * self.scale.value
