"""Self-attention over a set whose members may be absent."""

import math

import tensorflow as tf

from dreamer_tf.numerics.layers import Network
from softlearning_tf.mlagents.config import HEADS
from softlearning_tf.mlagents.networks import Builder

_ABSENT = -1e6  # A key's score.


def layer_norm(values: tf.Tensor) -> tf.Tensor:
    """Over the last axis, in float32, with nothing learnt."""

    def mean(rows: tf.Tensor) -> tf.Tensor:  # tf2onnx would make `reduce_mean` a pooling of images.
        return tf.reduce_sum(rows, axis=-1, keepdims=True) / rows.shape[-1]

    values = tf.cast(values, tf.float32)
    centred = values - mean(values)
    return centred / tf.sqrt(mean(centred * centred) + 1e-5)


def embedding(build: Builder, name: str, width: int) -> Network:
    """The layer that takes a member to a block of this width."""
    return build.even(name, width, math.sqrt(0.125 / width), tf.nn.silu)


def on_members(layer: Network, members: tf.Tensor) -> tf.Tensor:
    """`[N, E, F]` to float32 `[N, E, units]`."""
    outputs = tf.cast(layer(tf.reshape(members, [-1, members.shape[2]])), tf.float32)
    return tf.reshape(outputs, [-1, members.shape[1], outputs.shape[1]])


class Attention:
    """One residual block, and the mean of its outputs over the members that are present."""

    def __init__(self, build: Builder, name: str, width: int) -> None:
        *self._maps, self._out = (
            build.even(f"{name}_{part}", width, math.sqrt(0.125 / width))
            for part in ("query", "key", "value", "out")
        )

    def __call__(self, members: tf.Tensor, present: tf.Tensor) -> tf.Tensor:
        """Finite `[N, E, W]`, and `[N, E]` of 0 or 1, to `[N, W]`. An empty set gives zeros."""
        (_, count, width), members = members.shape, layer_norm(members)
        queries, keys, values = (
            tf.transpose(
                tf.reshape(on_members(layer, members), [-1, count, HEADS, width // HEADS]),
                [0, 2, 1, 3],
            )
            for layer in self._maps
        )
        # The original divides by the root of the whole width, and not of a head's.
        scores = tf.matmul(queries, keys, transpose_b=True) / math.sqrt(width)
        # Unity's package 2 would take a reshape to these four axes for a change of layout.
        seen = tf.expand_dims(tf.expand_dims(present, 1), 1)
        heads = tf.matmul(tf.nn.softmax(scores * seen + _ABSENT * (1 - seen)), values)
        joined = tf.reshape(tf.transpose(heads, [0, 2, 1, 3]), [-1, count, width])
        outputs = layer_norm(members + on_members(self._out, joined))
        total = tf.reduce_sum(outputs * tf.reshape(present, [-1, count, 1]), axis=1)
        return total / (tf.reduce_sum(present, axis=1, keepdims=True) + 1e-7)
