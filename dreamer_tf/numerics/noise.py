"""Random numbers as an argument: the same key gives the same draws, with or without XLA."""

from collections.abc import Sequence
from typing import TypeAlias

import tensorflow as tf

from dreamer_tf.numerics.replicas import WHOLE, Shard

Shape: TypeAlias = Sequence[int | tf.Tensor] | tf.Tensor

_LEVELS = 2**23  # The most for which every midpoint is a float32.


class Noise:
    """A stream of float32 draws. The first axis of every shape is the batch.

    Args:
        key: int64 `[2]`, from `seeds.key`.
        shard: The draws are these rows of those that the whole batch would get. The first axis may
            be a multiple of the batch, with each row's entries next to each other.
    """

    def __init__(self, key: tf.Tensor, shard: Shard = WHOLE) -> None:
        self._key, self._shard = key, shard
        self._draws = 0

    def normal(self, shape: Shape) -> tf.Tensor:
        return tf.math.ndtri(self.uniform(shape))

    def uniform(self, shape: Shape) -> tf.Tensor:
        """Draws from (0, 1), both ends excluded."""
        shard = self._shard
        if shard.is_whole:
            return self._uniform(shape)
        shape = tf.convert_to_tensor(shape, tf.int32)
        rows = self._uniform([shard.batch_size, tf.reduce_prod(shape) // shard.rows])
        return tf.reshape(rows[shard.start : shard.start + shard.rows], shape)

    def integers(self, shape: Shape, count: tf.Tensor | int) -> tf.Tensor:
        """int32 draws below `count`. They are the same on every replica."""
        return self._bits(shape) % count

    def _uniform(self, shape: Shape) -> tf.Tensor:
        levels = tf.bitwise.bitwise_and(self._bits(shape), _LEVELS - 1)
        return (tf.cast(levels, tf.float32) + 0.5) / _LEVELS

    def _bits(self, shape: Shape) -> tf.Tensor:
        self._draws += 1
        key = self._key + tf.constant([0, self._draws], tf.int64)
        # XLA and plain graphs agree on Philox's integers, but each makes other floats of them.
        return tf.random.stateless_uniform(shape, key, None, None, tf.int32, alg="philox")


class ZeroNoise(Noise):
    """Noise whose every draw is the median, so that a sample is its distribution's centre."""

    def __init__(self) -> None:
        super().__init__(None)

    def normal(self, shape: Shape) -> tf.Tensor:
        return tf.zeros(shape)

    def uniform(self, shape: Shape) -> tf.Tensor:
        return tf.fill(shape, 0.5)
