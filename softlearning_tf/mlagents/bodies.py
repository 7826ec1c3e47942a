"""From a behaviour's observations to the features that a head reads."""

import math

import keras
import numpy as np
import tensorflow as tf

from dreamer_tf.envs.spec import Spec
from dreamer_tf.errors import UsageError
from dreamer_tf.numerics.layers import Dense, chained
from softlearning_tf.mlagents import config
from softlearning_tf.mlagents.attention import Attention, embedding, layer_norm, on_members
from softlearning_tf.mlagents.networks import Builder, Inputs, Statistics, Stored
from softlearning_tf.mlagents.visual import image_encoder

_ENTITY_WIDTH = 128


def joined(*parts: tf.Tensor | None) -> tf.Tensor:
    """float32 `[N, sum of widths]`."""
    return tf.concat([tf.cast(x, tf.float32) for x in parts if x is not None and x.shape[1]], 1)


class Encoder:
    """Joins the vector, each image's code, and what attention makes of the entities."""

    def __init__(self, build: Builder, settings: config.Network, spec: Spec) -> None:
        blank = Inputs.blank(spec)
        self._images = [
            image_encoder(build, f"image{index}", settings, image.shape[1:])
            for index, image in enumerate(blank.images)
        ]
        self.width = blank.vector.shape[1] + settings.hidden_units * len(blank.images)
        self._context = None
        if blank.entities:
            self._context = embedding(build, "context", _ENTITY_WIDTH) if self.width else None
            self._embeddings = [
                embedding(build, f"entities{index}", _ENTITY_WIDTH)
                for index in range(len(blank.entities))
            ]
            self._attention = Attention(build, "attention", _ENTITY_WIDTH)
            self.width += _ENTITY_WIDTH

    def __call__(self, inputs: Inputs) -> tf.Tensor:
        """float32 `[N, width]`."""
        codes = [net(image) for net, image in zip(self._images, inputs.images, strict=True)]
        if not inputs.entities:
            return joined(inputs.vector, *codes)
        sets, rest = inputs.entities, None
        if self._context:
            rest = joined(inputs.vector, *codes)
            context = tf.expand_dims(tf.cast(self._context(rest), tf.float32), 1)
            sets = [tf.concat([tf.tile(context, [1, x.shape[1], 1]), x], axis=2) for x in sets]
        members = tf.concat(list(map(on_members, self._embeddings, sets)), axis=1)
        sizes = tf.concat([tf.reduce_sum(tf.abs(x), axis=2) for x in inputs.entities], axis=1)
        return joined(rest, self._attention(members, tf.cast(sizes > 0, tf.float32)))


class _Conditioned:
    """A dense layer whose matrix a hypernetwork makes from each row's goal (Ha et al., 2016)."""

    def __init__(self, build: Builder, inputs: int, units: int) -> None:
        self._shape, limit = [-1, inputs, units], 1 / math.sqrt(inputs * units)
        self._hidden = chained([build.hidden(f"goal{index}", units) for index in range(2)])
        uniform = keras.initializers.RandomUniform(-limit, limit, build.seed())
        self._matrix = build.add(
            Dense(inputs * units, name="goal_matrix", kernel_initializer=uniform)
        )
        self._bias = build.add(Stored("goal_bias", [units]))

    def __call__(self, inputs: tf.Tensor, goal: tf.Tensor) -> tf.Tensor:
        matrices = tf.reshape(joined(self._matrix(layer_norm(self._hidden(goal)))), self._shape)
        product = tf.matmul(tf.expand_dims(joined(inputs), 1), matrices)
        return tf.nn.silu(tf.squeeze(product, 1) + self._bias.stored.value)


class Body:
    """Encodes the observations, appends any action, and applies the hidden layers.

    Args:
        normalize: Whether it has statistics of its own.
        action_size: That of the action that it will be given.
    """

    def __init__(
        self,
        build: Builder,
        settings: config.Network,
        spec: Spec,
        normalize: bool = False,
        action_size: int = 0,
    ) -> None:
        size, units = Inputs.blank(spec).vector.shape[1], settings.hidden_units
        self.statistics = build.add(Statistics(size)) if normalize and size else None
        self._encoder = Encoder(build, settings, spec)
        is_hyper = settings.goal_conditioning_type == "hyper"
        self._goals = _goal_columns(spec, units) if is_hyper else []
        plain = settings.num_layers - bool(self._goals)
        self._hidden = chained([build.hidden(f"h{index}", units) for index in range(plain)])
        if self._goals:
            inputs = units if plain else self._encoder.width + action_size
            self._last = _Conditioned(build, inputs, units)

    def __call__(self, inputs: Inputs, action: tf.Tensor | None = None) -> tf.Tensor:
        if self.statistics:
            inputs = inputs._replace(vector=self.statistics(inputs.vector))
        encoded = self._encoder(inputs)
        hidden = self._hidden(joined(encoded, action))
        if not self._goals:
            return hidden
        parts = (tf.slice(encoded, [0, start], [-1, size]) for start, size in self._goals)
        return self._last(hidden, joined(*parts))


def _goal_columns(spec: Spec, units: int) -> list[tuple[int, int]]:
    """Where each goal begins in an `Encoder`'s result, and its width. Entities have no place."""
    everything = spec.observations.values()
    goals = [sensor for sensor in everything if sensor.is_goal]
    if goals[1:] and any(len(sensor.shape) == 2 for sensor in goals):
        raise UsageError(
            "The game has a goal of variable length beside another goal. To treat both as ordinary "
            "observations, set goal_conditioning_type: none in each network_settings."
        )
    sensors = [sensor for rank in (1, 3) for sensor in everything if len(sensor.shape) == rank]
    sizes = [units if sensor.is_image else sensor.shape[0] for sensor in sensors]
    places = zip(sensors, np.cumsum([0, *sizes]).tolist(), sizes, strict=False)
    return [(start, size) for sensor, start, size in places if sensor.is_goal and size]
