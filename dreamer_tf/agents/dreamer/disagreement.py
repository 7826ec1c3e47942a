"""Plan2Explore's reward (Sekar et al., 2020): how far an ensemble disagrees on the next state."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from dreamer_tf.guard.update.watched import Watched
from dreamer_tf.numerics.kernels import elu
from dreamer_tf.numerics.layers import EnsembleDense, chained


class Disagreement(Watched):
    """Each member predicts a part of the next latent, from a latent and the action taken in it.

    Args:
        sizes: Of the input, the hidden layers and the prediction.
        target: Picks that part of latents `[N, F]`.
    """

    def __init__(
        self,
        members: int,
        sizes: Sequence[int],
        target: Callable[[tf.Tensor], tf.Tensor],
        rng: np.random.Generator,
    ) -> None:
        super().__init__("disagreement")

        def layer(name: str, pair: Sequence[int], **options: Any) -> EnsembleDense:
            limit = math.sqrt(6 / sum(pair))  # Glorot's, for one member.
            start = keras.initializers.RandomUniform(-limit, limit, int(rng.integers(2**31)))
            return EnsembleDense(members, *pair, kernel_initializer=start, name=name, **options)

        *hidden, last = itertools.pairwise(sizes)
        self.stack = [
            *(layer(f"h{index}", pair, activation=elu) for index, pair in enumerate(hidden)),
            layer("hout", last, dtype="float32"),
        ]
        self._members, self._target, self.built = members, target, True

    def call(
        self, latents: tf.Tensor, actions: tf.Tensor, next_latents: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the members' mean standard deviation, and the sum of their losses, each `[N]`."""
        inputs = tf.concat([latents, actions], axis=1)[None]
        predictions = chained(self.stack)(tf.tile(inputs, [self._members, 1, 1]))  # [K, N, S]
        # The 1e-8 keeps the gradient finite where all members agree.
        deviations = tf.sqrt(tf.math.reduce_variance(predictions, axis=0) + 1e-8)
        errors = 0.5 * tf.square(predictions - self._target(next_latents))
        return tf.reduce_mean(deviations, axis=1), tf.reduce_sum(errors, axis=[0, 2])
