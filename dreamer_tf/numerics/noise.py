"""Random numbers as an argument: the same key gives the same draws, with or without XLA."""

from collections.abc import Sequence

import tensorflow as tf

Shape = Sequence[int | tf.Tensor] | tf.Tensor


class Noise:
    """A stream of float32 draws. The first axis of every shape is the batch.

    Args:
        key: int64 `[2]`, from `seeds.key`.
    """

    def __init__(self, key: tf.Tensor) -> None:
        self._key = key
        self._draws = 0

    def normal(self, shape: Shape) -> tf.Tensor:
        # Philox is the one algorithm for which XLA and plain graphs agree.
        return tf.random.stateless_normal(shape, self._next_key(), alg="philox")

    def uniform(self, shape: Shape) -> tf.Tensor:
        """Draws from [0, 1)."""
        return tf.random.stateless_uniform(shape, self._next_key(), alg="philox")

    def _next_key(self) -> tf.Tensor:
        self._draws += 1
        return self._key + tf.constant([0, self._draws], tf.int64)
