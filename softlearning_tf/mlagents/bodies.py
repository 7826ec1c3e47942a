"""A behaviour's actor and critics, and their parts: encoders, attention, bodies and the LSTM."""

import math
from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from dreamer_tf.envs.spec import Spec
from dreamer_tf.errors import UsageError
from dreamer_tf.guard.update.learner import Tensors
from dreamer_tf.numerics.layers import Dense, Network, as_rows, chained, swap_batch_and_time
from softlearning_tf.algorithms.networks import flattened, leaky_relu
from softlearning_tf.mlagents.config import HEADS, BehaviorConfig, NetworkSettings
from softlearning_tf.mlagents.networks import Builder, Inputs, Memory, Module, Statistics, Stored

# The smallest side of an image, and each convolution's filters, size and stride.
_ENCODERS: dict[str, tuple[int, list[tuple[int, int, int]]]] = {
    "simple": (20, [(16, 8, 4), (32, 4, 2)]),
    "nature_cnn": (36, [(32, 8, 4), (64, 4, 2), (64, 3, 1)]),
    "match3": (5, [(35, 3, 1), (144, 3, 1)]),
    "fully_connected": (1, []),
    "resnet": (15, []),
}
_RESNET_FILTERS = (16, 32, 32)
_ABSENT = -1e6  # A key's score.
_ENTITY_WIDTH = 128


def image_encoder(
    build: Builder, name: str, settings: NetworkSettings, shape: Sequence[int]
) -> Network:
    kind, (height, width, channels) = settings.vis_encode_type, shape
    smallest, convolutions = _ENCODERS[kind]
    if min(height, width) < smallest:
        raise UsageError(
            f"An image of {width}×{height} is too small for vis_encode_type {kind}, which needs "
            f"{smallest}×{smallest}. Try match3 or fully_connected."
        )
    steps: list[Network] = []
    for index, (filters, size, stride) in enumerate(convolutions):
        layer = build.convolution(f"{name}_conv{index}", channels, filters, size, stride, "valid")
        steps, channels = [*steps, layer, leaky_relu], filters
    if kind == "resnet":
        for index, filters in enumerate(_RESNET_FILTERS):
            steps += _stage(build, f"{name}_stage{index}", channels, filters)
            channels = filters
        steps.append(tf.nn.silu)
    activation = tf.nn.relu if kind == "resnet" else leaky_relu
    dense = build.hidden(f"{name}_dense", settings.hidden_units, 1.41, activation)
    return chained([*steps, flattened, dense])


def _stage(build: Builder, name: str, inputs: int, filters: int) -> list[Network]:
    def pool(images: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.nn.max_pool2d(tf.cast(images, tf.float32), 3, 2, "VALID"), images.dtype)

    def block(number: int) -> Network:
        first, second = (
            build.convolution(f"{name}_block{number}{part}", filters, filters, 3, 1)
            for part in "ab"
        )
        return lambda images: images + second(tf.nn.silu(first(tf.nn.silu(images))))

    return [build.convolution(name, inputs, filters, 3, 1), pool, block(0), block(1)]


def layer_norm(values: tf.Tensor) -> tf.Tensor:
    """Normalises over the last axis, in float32, with nothing learnt."""

    def mean(rows: tf.Tensor) -> tf.Tensor:  # tf2onnx would make `reduce_mean` a pooling of images.
        return tf.reduce_sum(rows, axis=-1, keepdims=True) / rows.shape[-1]

    values = tf.cast(values, tf.float32)
    centred = values - mean(values)
    return centred / tf.sqrt(mean(centred * centred) + 1e-5)


def embedding(build: Builder, name: str, width: int) -> Network:
    """Returns the layer that embeds a member for an attention block of this width."""
    return build.even(name, width, math.sqrt(0.125 / width), tf.nn.silu)


def on_members(layer: Network, members: tf.Tensor) -> tf.Tensor:
    """Applies `layer` to each member: `[N, E, F]` to float32 `[N, E, units]`."""
    outputs = tf.cast(layer(tf.reshape(members, [-1, members.shape[2]])), tf.float32)
    return tf.reshape(outputs, [-1, members.shape[1], outputs.shape[1]])


class Attention:
    """A residual block of self-attention, averaged over the members that are present."""

    def __init__(self, build: Builder, name: str, width: int) -> None:
        *self._maps, self._out = (
            build.even(f"{name}_{part}", width, math.sqrt(0.125 / width))
            for part in ("query", "key", "value", "out")
        )

    def __call__(self, members: tf.Tensor, present: tf.Tensor) -> tf.Tensor:
        """Maps finite `[N, E, W]`, and `[N, E]` of 0 or 1, to `[N, W]`. An empty set gives 0."""
        (_, count, width), members = members.shape, layer_norm(members)
        by_head = [-1, count, HEADS, width // HEADS]
        queries, keys, values = (
            tf.transpose(tf.reshape(on_members(layer, members), by_head), [0, 2, 1, 3])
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


def joined(*parts: tf.Tensor | None) -> tf.Tensor:
    """Concatenates the parts that have columns, to float32 `[N, sum of widths]`."""
    return tf.concat([tf.cast(x, tf.float32) for x in parts if x is not None and x.shape[1]], 1)


class Encoder:
    """Joins the vector observations, each image's features, and attention over the entities."""

    def __init__(self, build: Builder, settings: NetworkSettings, spec: Spec) -> None:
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
        """Returns float32 `[N, width]`."""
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
        matrix = Dense(inputs * units, name="goal_matrix", kernel_initializer=uniform)
        self._matrix, self._bias = build.add(matrix), build.add(Stored("goal_bias", [units]))

    def __call__(self, inputs: tf.Tensor, goal: tf.Tensor) -> tf.Tensor:
        matrices = tf.reshape(joined(self._matrix(layer_norm(self._hidden(goal)))), self._shape)
        product = tf.matmul(tf.expand_dims(joined(inputs), 1), matrices)
        return tf.nn.silu(tf.squeeze(product, 1) + self._bias.stored.value)


class Body:
    """Encodes the observations, appends any action, and applies the hidden layers.

    Args:
        normalize: Whether it has statistics of its own.
        action_size: The size of the action that it takes as an input.
    """

    def __init__(
        self,
        build: Builder,
        settings: NetworkSettings,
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
    """Returns the start and width of each goal in an `Encoder`'s output, except for entities."""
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


class LSTM(keras.Layer):
    """An LSTM in float32, with its gates in the order input, forget, candidate, output.

    A memory vector is h followed by c. Keras' cell would multiply the inputs inside the loop, and
    Glorot-scale all gates together.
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
        """Returns the memory after each row."""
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

    def __init__(self, build: Builder, settings: NetworkSettings) -> None:
        units = settings.memory_size // 2
        self._lstm = build.add(LSTM(settings.hidden_units, units, build)) if units else None

    def __call__(self, hidden: tf.Tensor, memory: Memory | None) -> dict[str, tf.Tensor]:
        if not self._lstm:
            return {"features": hidden}
        assert memory
        after = self._lstm(hidden, memory.start, length=memory.length)
        return {"features": tf.slice(after, [0, 0], [-1, self._lstm.units]), "memory": after}


def new_actor(
    settings: NetworkSettings, spec: Spec, rng: np.random.Generator, is_sac: bool
) -> Module:
    build, count = Builder(rng), spec.actions.continuous
    body, recurrence = Body(build, settings, spec), Recurrence(build, settings)
    log_sigma = build.add(Stored("log_sigma", [count])) if count and not is_sac else None
    sizes = {"gaussian": (2 * count, 0.2)} if is_sac else {"mean": (count, 0.2)}
    sizes["logits"] = sum(spec.actions.counts), 0.1
    heads = {k: build.head(k, n, gain, glorot=False) for k, (n, gain) in sizes.items() if n}

    def network(inputs: Inputs, memory: Memory | None) -> Tensors:
        outputs = recurrence(body(inputs), memory)
        outputs |= {name: head(outputs["features"]) for name, head in heads.items()}
        if log_sigma:
            outputs["scale"] = tf.exp(tf.zeros_like(outputs["mean"]) + log_sigma.stored.value)
        return outputs

    return Module("policy", build, network, Inputs.blank(spec), Memory.blank(settings.memory_size))


def new_critic(name: str, config: BehaviorConfig, spec: Spec, rng: np.random.Generator) -> Module:
    """Returns a network that gives `values` `[N, signals]`, and any `memory`.

    A Q network also takes the continuous action, and gives `[N, signals, discrete choices or 1]`.
    """
    build, is_q, settings = Builder(rng), name.startswith("Q"), config.network_settings
    width, size = spec.actions.continuous * is_q, sum(spec.actions.counts) * is_q
    body, recurrence = Body(build, settings, spec, action_size=width), Recurrence(build, settings)
    heads = [build.head(signal, size or 1) for signal in config.reward_signals.on]

    def network(inputs: Inputs, memory: Memory | None, action: tf.Tensor | None = None) -> Tensors:
        outputs = recurrence(body(inputs, action), memory)
        features = outputs.pop("features")
        values = [head(features) for head in heads]
        return outputs | {"values": tf.stack(values, 1) if is_q else tf.concat(values, 1)}

    example = Inputs.blank(spec), Memory.blank(settings.memory_size), tf.zeros([1, width])
    return Module(name, build, network, *example)
