"""The normaliser of observations other than images, which an agent fits to its prefill."""

import math
from collections.abc import Iterable, Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf

from dreamer_tf.agents.features import symexp, symlog
from dreamer_tf.envs.spec import ObservationSpec
from dreamer_tf.guard.update.watched import Watched
from dreamer_tf.replay.episode_files import Episode

_MOST_NUMBERS = 2**16  # Taken from one episode, so that those of all fit in memory.
_FAR = 30  # Median absolute deviations, which are 20 standard deviations of a Gaussian.


class Scaler(Watched):
    """Standardises `[..., features]`, then takes a symmetric logarithm, for what outgrows that."""

    def __init__(self, observations: Mapping[str, ObservationSpec]) -> None:
        super().__init__("scaler")
        self._observations = list(observations.items())
        self.features = _Standardise(sum(each.size for each in observations.values()))
        self.built = True

    def call(self, values: tf.Tensor) -> tf.Tensor:
        return symlog(self.features(values))

    def inverse(self, scaled: tf.Tensor) -> tf.Tensor:
        return symexp(scaled) / self.features.scale.value + self.features.mean.value

    def calibrate(self, episodes: Iterable[Episode], alike: Sequence[str] = ()) -> None:
        """Measures each number's mean and deviation. One-hot features get 0 and 1.

        Args:
            alike: Fields of one size that share their statistics.
        """
        sizes = {name: each.size for name, each in self._observations if each.kind == "numbers"}
        rows: dict[str, list[np.ndarray]] = {name: [] for name in sizes}
        for episode in episodes:
            for name, size in sizes.items():
                values = episode[name].reshape(-1, size)
                stride = math.ceil(len(values) * sum(sizes.values()) / _MOST_NUMBERS)
                rows[name].append(values[::stride].copy())  # A view would keep all rows alive.
        rows |= {name: [part for other in alike for part in rows[other]] for name in alike}
        moments: list[tuple[float, float]] = []
        for name, each in self._observations:
            parts = rows.get(name) or [np.zeros((1, each.size))]
            moments += map(_usual_moments, np.concatenate(parts).T)
        mean, deviation = np.transpose(moments)
        self.features.mean.assign(mean)
        self.features.scale.assign(1 / deviation)


def _usual_moments(readings: np.ndarray) -> tuple[float, float]:
    """The mean and deviation of one feature's readings, without those far from the rest.

    What is far is judged by the distinct readings. So a value that stands for "no hit" counts once,
    even if most rows have it. A constant feature gets the deviation 1.
    """
    readings = readings.astype(float)
    # One more vote for the rows' median decides between a constant and a single other value.
    votes = np.append(np.unique(readings), np.quantile(readings, 0.5, method="lower"))
    centre = np.median(votes)
    # Within 1 nothing is far, or the jitter of a body at rest would set the scale of its motion.
    reach = max(_FAR * np.median(np.abs(votes - centre)), 1)
    usual = readings[np.abs(readings - centre) <= reach]
    mean, deviation = usual.mean(), usual.std()
    is_constant = deviation < max(1e-8, 1e-5 * abs(mean))  # Up to the jitter of a body at rest.
    return mean, 1 if is_constant else deviation


class _Standardise(keras.layers.Layer):
    """Standardises features in float32. Its weights are saved with the others, but not trained."""

    def __init__(self, size: int) -> None:
        super().__init__(name="features", dtype="float32")
        self.mean = self.add_weight((size,), "zeros", trainable=False, name="mean")
        # A factor, since dividing by an infinite weight would hide it from the guard.
        self.scale = self.add_weight((size,), "ones", trainable=False, name="scale")

    def call(self, values: tf.Tensor) -> tf.Tensor:
        return (values - self.mean.value) * self.scale.value
