"""The LSTM between a body and its heads. A memory vector is h followed by c."""

from collections.abc import Mapping
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from dreamer_tf.numerics.layers import as_rows, swap_batch_and_time
from softlearning_tf.mlagents import config
from softlearning_tf.mlagents.networks import Builder


class Memory(NamedTuple):
    """How rows `[P * length]` form `P` sequences, each of which starts from a vector `[P, M]`."""

    start: tf.Tensor
    length: int

    @classmethod
    def blank(cls, size: int) -> "Memory":
        return cls(tf.zeros([1, size]), 1)

    @classmethod
    def stored(cls, batch: Mapping[str, tf.Tensor], key: str, length: int) -> "Memory | None":
        """From a column with the vector that went into each row, if the batch has it."""
        return cls(batch[key][::length], length) if key in batch else None


class LSTM(keras.Layer):
    """In float32, with its gates in the order input, forget, candidate, output.

    Keras' cell would multiply the inputs inside the loop, and Glorot-scale all gates together.
    """

    def __init__(self, inputs: int, units: int, build: Builder) -> None:
        super().__init__(name="lstm", dtype="float32")
        self.units = units

        def matrix(name: str, rows: int) -> keras.Variable:
            limit = (6 / (rows + units)) ** 0.5
            uniform = keras.initializers.RandomUniform(-limit, limit, build.seed())
            return self.add_weight(name=name, shape=[rows, 4 * units], initializer=uniform)

        self.kernel, self.recurrent = matrix("kernel", inputs), matrix("recurrent_kernel", units)
        self.bias = self.add_weight(name="bias", shape=[4 * units], initializer="zeros")
        self.bias.assign(np.repeat([0, 2, 0, 0], units))  # The original has two, each with a 1.

    def call(self, inputs: tf.Tensor, start: tf.Tensor, length: int) -> tf.Tensor:
        """The memory after each row."""
        # With stated sizes, since Unity's package 2 imports no `Split` that lacks them.
        recurrent, sizes = tf.convert_to_tensor(self.recurrent), [self.units] * 4

        def advance(memory: tf.Tensor, share: tf.Tensor) -> tf.Tensor:
            output, cell = tf.split(memory, sizes[:2], axis=1)
            keep, forget, new, show = tf.split(share + output @ recurrent, sizes, axis=1)
            cell = tf.sigmoid(forget) * cell + tf.sigmoid(keep) * tf.tanh(new)
            return tf.concat([tf.sigmoid(show) * tf.tanh(cell), cell], axis=1)

        shares = inputs @ tf.convert_to_tensor(self.kernel) + tf.convert_to_tensor(self.bias)
        if length == 1:
            return advance(start, shares)
        by_time = swap_batch_and_time(tf.reshape(shares, [-1, length, 4 * self.units]))
        return as_rows(swap_batch_and_time(tf.scan(advance, by_time, start)))


class Recurrence:
    """Gives a head's `features`, and with `memory` in the settings, each row's next `memory`."""

    def __init__(self, build: Builder, settings: config.Network) -> None:
        units = settings.memory_size // 2
        self._lstm = build.add(LSTM(settings.hidden_units, units, build)) if units else None

    def __call__(self, hidden: tf.Tensor, memory: Memory | None) -> dict[str, tf.Tensor]:
        if not self._lstm:
            return {"features": hidden}
        assert memory
        after = self._lstm(hidden, memory.start, length=memory.length)
        return {"features": tf.slice(after, [0, 0], [-1, self._lstm.units]), "memory": after}
