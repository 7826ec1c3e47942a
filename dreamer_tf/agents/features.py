"""Prepared observations as networks read them: all images, and all else with its normaliser."""

import math
from collections.abc import Iterable, Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf

from dreamer_tf.envs.spec import ObservationSpec, Spec
from dreamer_tf.guard.update.watched import Watched
from dreamer_tf.replay.episode_files import Episode, field

_MOST_NUMBERS = 2**16  # Taken from one episode, so that those of all fit in memory.
_LEAST_DEVIATION = 4.0  # Of pixels, of 255, so that a still scene is not magnified without bound.
_FAR = 30  # Median absolute deviations, which are 20 standard deviations of a Gaussian.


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
            name: tf.zeros([*rows, *s.prepared_shape], "uint8" if s.is_image else "float32")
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


class ImageScaler(Watched):
    """Takes the mean frame off images in [0, 1], or a still background would hide small objects."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__("image_scaler")
        self.pixels, self.built = _Standardise(*shape), True

    def call(self, images: tf.Tensor) -> tf.Tensor:
        return self.pixels(images)

    def inverse(self, scaled: tf.Tensor) -> tf.Tensor:
        return scaled / self.pixels.scale.value + self.pixels.mean.value

    def calibrate(self, episodes: Iterable[Episode], names: Sequence[str]) -> None:
        mean, scale = frame_statistics(np.concatenate([x[k] for k in names], -1) for x in episodes)
        self.pixels.mean.assign(mean / 255)
        self.pixels.scale.assign(np.full(mean.shape, 255 * scale))


def frame_statistics(videos: Iterable[np.ndarray]) -> tuple[np.ndarray, float]:
    """The mean frame of bytes `[T, H, W, C]`, and 1 over the deviation from it of all pixels."""
    sums, count = np.zeros(()), 0
    for frames in (video.astype(np.float32) for video in videos):
        sums = sums + np.stack([frames.sum(axis=0), (frames * frames).sum(axis=0)]).astype(float)
        count += len(frames)
    mean, square = sums / count
    return mean, max(np.mean(square - mean**2), _LEAST_DEVIATION**2) ** -0.5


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

    def __init__(self, *shape: int) -> None:
        super().__init__(name="features", dtype="float32")
        self.mean = self.add_weight(shape, "zeros", trainable=False, name="mean")
        # A factor, since dividing by an infinite weight would hide it from the guard.
        self.scale = self.add_weight(shape, "ones", trainable=False, name="scale")

    def call(self, values: tf.Tensor) -> tf.Tensor:
        return (values - self.mean.value) * self.scale.value
