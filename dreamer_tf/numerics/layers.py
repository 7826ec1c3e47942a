"""Keras layers, with Keras' weights and initialisers, that compute through `kernels`.

The stock ones take up to a hundred times as long in 16 bits on a CPU, and sum in 16 bits there.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from dreamer_tf.numerics import kernels
from dreamer_tf.numerics.runtime import scoped

Network = Callable[[tf.Tensor], tf.Tensor]
Sizes = tuple[int, ...]

ACTIVATIONS: dict[str, Network] = {
    "elu": kernels.elu,
    "linear": keras.activations.linear,
    "tanh": tf.tanh,
    "relu": tf.nn.relu,
    "swish": tf.nn.silu,
    "leaky_relu": functools.partial(tf.nn.leaky_relu, alpha=0.2),
}
_note = contextvars.ContextVar[Callable[[tf.Tensor], None] | None]("note", default=None)


def noting_inputs(note: Callable[[tf.Tensor], None]) -> contextlib.AbstractContextManager[None]:
    """Within this block and thread, `note` gets the inputs of every `Dense` layer."""
    return scoped(_note, note)


def seeded(name: str, rng: np.random.Generator) -> dict[str, Any]:
    """Returns a layer's arguments: its name, and Keras' default kernel initialiser, seeded."""
    initializer = keras.initializers.GlorotUniform(seed=int(rng.integers(2**31)))
    return {"name": name, "kernel_initializer": initializer}


def chained(layers: Sequence[Network]) -> Network:
    return lambda inputs: functools.reduce(lambda hidden, layer: layer(hidden), layers, inputs)


def on_rows(
    layers: Sequence[Network], inputs: tf.Tensor, row_shape: Sizes, output_shape: Sizes
) -> tf.Tensor:
    """Applies `layers` to each row of `inputs`, whatever its leading axes."""
    outputs = chained(layers)(tf.reshape(inputs, [-1, *row_shape]))
    return tf.reshape(outputs, [-1, *inputs.shape[1 : -len(row_shape)], *output_shape])


def as_rows(sequences: tf.Tensor) -> tf.Tensor:
    """Reshapes `[B, T, ...]` to `[B * T, ...]`."""
    return tf.reshape(sequences, [-1, *sequences.shape[2:]])


def swap_batch_and_time(sequences: tf.Tensor) -> tf.Tensor:
    """Transposes between `[B, T, ...]` and `[T, B, ...]`."""
    return tf.transpose(sequences, [1, 0, *range(2, len(sequences.shape))])


class Dense(keras.layers.Dense):
    """Maps `[N, I]` to `[N, units]`. Two axes let TensorFlow fuse product, bias and activation."""

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        if note := _note.get():
            note(inputs)
        return self._finish(kernels.matmul(inputs, tf.convert_to_tensor(self.kernel)))

    def split_input(self, tails: tf.Tensor) -> tuple[kernels.Kernel, tf.Tensor]:
        """Prepares the layer for a time loop in which the end of its input is known beforehand.

        Args:
            tails: `[T, B, J]`.

        Returns:
            A function `rest`, and the tails' share of the product, taken for all times at once.
            `rest(head, shares[t])` equals `self([head, tails[t]])`.
        """
        length, _, width = tails.shape
        kernel = tf.cast(self.kernel, self.compute_dtype)
        head_kernel, tail_kernel = tf.split(kernel, [kernel.shape[0] - width, width])
        tails = tf.reshape(tf.cast(tails, self.compute_dtype), [-1, width])

        def rest(head: tf.Tensor, share: tf.Tensor) -> tf.Tensor:
            product = kernels.matmul(tf.cast(head, self.compute_dtype), head_kernel)
            return self._finish(product + share)

        return rest, tf.reshape(kernels.matmul(tails, tail_kernel), [length, -1, self.units])

    def _finish(self, product: tf.Tensor) -> tf.Tensor:
        if self.use_bias:
            product = kernels.add_bias(product, tf.cast(self.bias, product.dtype))
        return self.activation(product)


class NormSilu(keras.layers.Layer):
    """RMSNorm over the last axis, then SiLU. `after` names the layer before it."""

    def __init__(self, after: str) -> None:
        super().__init__(name=f"{after}_norm")

    def build(self, shape: tuple[int, ...]) -> None:
        self.scale = self.add_weight(
            name="scale", shape=shape[-1:], initializer="ones", autocast=False
        )

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return kernels.norm_silu(inputs, tf.convert_to_tensor(self.scale))


class EnsembleDense(keras.layers.EinsumDense):
    """A dense layer for each member, as one batched product from `[E, N, I]` to `[E, N, O]`.

    Its weights start at zero, unless it is given a `kernel_initializer`.
    """

    def __init__(self, members: int, inputs: int, outputs: int, **options: Any) -> None:
        options = {"kernel_initializer": "zeros", "bias_axes": "eo"} | options
        super().__init__("eni,eio->eno", (None, outputs), **options)
        self.build((members, None, inputs))

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        product = kernels.matmul(inputs, tf.convert_to_tensor(self.kernel))
        # The bias' gradient is a long sum, which a 16-bit accumulator would ruin.
        total = tf.cast(product, tf.float32) + tf.cast(self.bias, tf.float32)
        return self.activation(tf.cast(total, product.dtype))


class PaddedConvolution(keras.layers.Conv2D):
    """A convolution that divides height and width by its stride, rounding up, unless `valid`."""

    def __init__(
        self, filters: int, kernel_size: int, stride: int, padding: str = "same", **kwargs: Any
    ) -> None:
        super().__init__(filters, kernel_size, stride, padding, "channels_last", **kwargs)

    def call(self, images: tf.Tensor) -> tf.Tensor:
        filters = tf.convert_to_tensor(self.kernel)
        product = kernels.convolve_padded(images, filters, self.strides[0], self.padding.upper())
        return self.activation(kernels.add_bias(product, tf.convert_to_tensor(self.bias)))


class Upsample(keras.layers.Conv2DTranspose):
    """A transposed convolution with stride 2 and no padding."""

    def __init__(self, filters: int, kernel_size: int, **kwargs: Any) -> None:
        super().__init__(filters, kernel_size, strides=2, data_format="channels_last", **kwargs)

    def call(self, images: tf.Tensor) -> tf.Tensor:
        product = kernels.convolve_transposed(images, tf.convert_to_tensor(self.kernel))
        return self.activation(kernels.add_image_bias(product, tf.convert_to_tensor(self.bias)))


class GRU(keras.layers.GRUCell):
    """Keras' GRU (`reset_after`): inputs `[N, I]` and a state `[N, units]` to the next state."""

    @property
    def variables(self) -> list[keras.Variable]:
        """The weights alone. There is no dropout, so the inherited seed generator is no state."""
        return self.weights

    def call(self, inputs: tf.Tensor, state: tf.Tensor) -> tf.Tensor:
        input_bias, state_bias = tf.unstack(tf.convert_to_tensor(self.bias))
        from_inputs = kernels.matmul(inputs, tf.convert_to_tensor(self.kernel))
        from_state = kernels.matmul(state, tf.convert_to_tensor(self.recurrent_kernel))
        # Splitting, unlike slicing, has a gradient that pads no zeros.
        update_x, reset_x, new_x = tf.split(kernels.add_bias(from_inputs, input_bias), 3, axis=1)
        update_h, reset_h, new_h = tf.split(kernels.add_bias(from_state, state_bias), 3, axis=1)
        new = tf.tanh(new_x + tf.sigmoid(reset_x + reset_h) * new_h)
        return new + tf.sigmoid(update_x + update_h) * (state - new)


class NormedGRU(keras.layers.Layer):
    """DreamerV2's GRU: one product of input and state gives all gates, normalised together."""

    def __init__(self, units: int, kernel_initializer: keras.Initializer, name: str) -> None:
        super().__init__(name=name)
        self.gates = Dense(3 * units, kernel_initializer=kernel_initializer, name="gates")
        self.norm = keras.layers.LayerNormalization(dtype="float32", name="norm")

    def build(self, input_shape: tuple[int | None, int]) -> None:
        self.gates.build((None, input_shape[1] + self.gates.units // 3))
        self.norm.build((None, self.gates.units))

    def call(self, inputs: tf.Tensor, state: tf.Tensor) -> tf.Tensor:
        gates = self.norm(self.gates(tf.concat([inputs, state], axis=1)))
        return gated(tf.cast(state, tf.float32), gates)


def gated(state: tf.Tensor, gates: tf.Tensor) -> tf.Tensor:
    """A GRU's next state, from `gates` that are three times as wide along the last axis."""
    reset, candidate, update = tf.split(gates, 3, axis=-1)
    # Unlike in Keras' GRU, the reset gate scales the candidate's whole pre-activation.
    return state + tf.sigmoid(update - 1) * (tf.tanh(tf.sigmoid(reset) * candidate) - state)
