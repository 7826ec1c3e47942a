"""Matrix products and convolutions, chosen by the hardware's features.

Each computes what its stock TensorFlow counterpart does. Convolutions have channels last.
"""

import contextlib
import contextvars
import functools
import math
from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf

from dreamer_tf import hardware
from dreamer_tf.numerics.runtime import scoped

Kernel = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]

_NARROW = 8  # With so few channels, one pixel leaves most of a CPU's vector register empty.
_CHUNK = 512  # Frames.
_PORTABLE = contextvars.ContextVar("portable", default=False)


@contextlib.contextmanager
def portable() -> Iterator[None]:
    """Graphs traced in this block name no gradient that only this package has registered."""
    with scoped(_PORTABLE, True):
        yield


def on_gpu() -> bool:
    return bool(tf.config.get_visible_devices("GPU"))


def in_chunks(
    network: Callable[[tf.Tensor], tf.Tensor], frames: tf.Tensor, recompute: bool = False
) -> tf.Tensor:
    """Runs `network` on `frames`; on a CPU in chunks, since large arrays fragment memory.

    Args:
        recompute: Whether it then keeps nothing in between for the gradient. What that needs is
            computed again, which excludes a last step that is linear.
    """
    count = frames.shape[0] or 0
    chunks = math.ceil(count / _CHUNK)
    if chunks < 2 or on_gpu():
        return network(frames)
    network = tf.recompute_grad(network) if recompute else network
    parts = tf.split(frames, [(count + i) // chunks for i in range(chunks)])
    return tf.concat([network(part) for part in parts], axis=0)


def _is_native(dtype: tf.DType) -> bool:
    if dtype == tf.bfloat16 and "avx512_bf16" in hardware.cpu_features():
        return True
    return dtype == tf.float32 or on_gpu()


def _accumulated_in_float32(kernel: Kernel) -> Kernel:
    """Runs a 16-bit kernel in float32 on a CPU that lacks the instructions for it.

    Inputs, result and gradients are still rounded to 16 bits, and overflow as they would on a GPU.
    TensorFlow's own emulation is up to a hundred times slower.
    """

    @functools.wraps(kernel)
    def widened(inputs: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
        if _is_native(inputs.dtype):
            return kernel(inputs, weights)
        result = kernel(tf.cast(inputs, tf.float32), tf.cast(weights, tf.float32))
        return tf.cast(result, inputs.dtype)

    return widened


@_accumulated_in_float32
def matmul(inputs: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    """Multiplies `[N, I]` by `[I, O]`."""
    return tf.matmul(inputs, weights)


@_accumulated_in_float32
def block_matmul(inputs: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    """Multiplies `[N, G, I]` by `[G, I, O]`, group by group, to `[N, G, O]`."""
    return tf.transpose(tf.matmul(tf.transpose(inputs, [1, 0, 2]), weights), [1, 0, 2])


def convolve_padded(
    images: tf.Tensor, filters: tf.Tensor, stride: int, padding: str = "SAME"
) -> tf.Tensor:
    """Convolves `[N, H, W, I]` with `[K, K, I, O]`, to `[N, ⌈H / stride⌉, ⌈W / stride⌉, O]`.

    With the padding `VALID`, the sides are first K - 1 shorter.
    """
    if images.shape[0] == 1 and not on_gpu():
        # oneDNN takes its reference code for one image, which is far slower than its code for two.
        return convolve_padded(tf.concat([images, images], 0), filters, stride, padding)[:1]
    kernel = functools.partial(tf.nn.conv2d, strides=stride, padding=padding)
    return _accumulated_in_float32(kernel)(images, filters)


def convolve_upsampled(images: tf.Tensor, filters: tf.Tensor) -> tf.Tensor:
    """Repeats each pixel 2×2, then convolves with padding and 5×5 `filters`, at stride 1.

    Each block of four outputs depends on 3×3 original pixels alone. As the channels of a
    convolution of those, they take 9/25 of the products.
    """
    *_, inputs, outputs = filters.shape
    # [phase, original pixel, tap]: whether that tap of that output falls on that pixel.
    falls = (np.arange(2)[:, None, None] + np.arange(5)) // 2 == np.arange(3)[:, None]
    folding = np.einsum("aru,bsv->rsabuv", falls, falls).reshape(36, 25)
    taps = matmul(tf.constant(folding, filters.dtype), tf.reshape(filters, [25, -1]))
    taps = tf.transpose(tf.reshape(taps, [9, 4, inputs, outputs]), [0, 2, 1, 3])
    return _as_pixels(convolve_padded(images, tf.reshape(taps, [3, 3, inputs, 4 * outputs]), 1))


def _as_pixels(blocks: tf.Tensor) -> tf.Tensor:
    """Unfolds `[N, H, W, 4 C]`, whose channels hold 2×2 pixels, to `[N, 2 H, 2 W, C]`."""
    _, height, width, channels = blocks.shape
    rows = tf.transpose(tf.reshape(blocks, [-1, width, 2, channels // 2]), [0, 2, 1, 3])
    return tf.reshape(rows, [-1, 2 * height, 2 * width, channels // 4])


def max_pool(images: tf.Tensor) -> tf.Tensor:
    """Max-pools over 2×2 pixels. Both sides are even."""
    if on_gpu():  # There, the stock gradient has no deterministic form under XLA.
        _, height, width, channels = images.shape
        blocks = tf.reshape(images, [-1, height // 2, 2, width // 2, 2, channels])
        return tf.reduce_max(blocks, axis=[2, 4])
    wide = images if _is_native(images.dtype) else tf.cast(images, tf.float32)
    return tf.cast(tf.nn.max_pool2d(wide, 2, 2, "VALID"), images.dtype)


def norm_silu(inputs: tf.Tensor, scale: tf.Tensor) -> tf.Tensor:
    """RMSNorm over the last axis, with ε = 1e-4 and in float32, then SiLU."""
    wide = tf.cast(inputs, tf.float32)
    normed = wide * tf.math.rsqrt(tf.reduce_mean(tf.square(wide), -1, keepdims=True) + 1e-4) * scale
    return tf.cast(normed * tf.sigmoid(normed), inputs.dtype)


@_accumulated_in_float32
def convolve_transposed(images: tf.Tensor, filters: tf.Tensor) -> tf.Tensor:
    """A transposed convolution at stride 2, of `[N, S, S, I]` by `[K, K, O, I]`, unpadded."""
    size, _, outputs, inputs = filters.shape
    side = 2 * (images.shape[1] - 1) + size
    if images.shape[1] == 1:  # One pixel in: a matrix product, at a fraction of the time.
        rows, columns = tf.reshape(images, [-1, inputs]), tf.reshape(filters, [-1, inputs])
        return tf.reshape(tf.matmul(rows, columns, transpose_b=True), [-1, side, side, outputs])
    if outputs <= _NARROW and size % 2 == 0 and not on_gpu():
        return _convolve_transposed_narrow(images, filters)
    shape = [tf.shape(images)[0], side, side, outputs]
    return tf.nn.conv2d_transpose(images, filters, shape, strides=2, padding="VALID")


@tf.custom_gradient
def _convolve_transposed_narrow(
    images: tf.Tensor, filters: tf.Tensor
) -> tuple[tf.Tensor, Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor]]]:
    """Computes each 2×2 block of output pixels as the channels of one ordinary convolution.

    That fills the vector registers, and takes a third of the time. The stock gradients are the
    faster ones, so they stay.
    """
    size, _, outputs, inputs = filters.shape
    half = size // 2
    taps = tf.reverse(tf.reshape(filters, [half, 2, half, 2, outputs, inputs]), axis=[0, 2])
    taps = tf.reshape(tf.transpose(taps, [0, 2, 5, 1, 3, 4]), [half, half, inputs, 4 * outputs])
    margin = [half - 1, half - 1]
    blocks = tf.nn.conv2d(images, taps, strides=1, padding=[[0, 0], margin, margin, [0, 0]])

    def gradients(upstream: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return tf.nn.conv2d(upstream, filters, 2, "VALID"), tf.raw_ops.Conv2DBackpropFilter(
            input=upstream,
            filter_sizes=filters.shape,
            out_backprop=images,
            strides=[1, 2, 2, 1],
            padding="VALID",
        )

    return _as_pixels(blocks), gradients


@tf.custom_gradient
def half_sum_of_squares(values: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
    """Half the sum of squares over the last axis, without three more arrays of this size."""
    sums = tf.einsum("...i,...i->...", values, values)
    return 0.5 * sums, lambda upstream: upstream[..., None] * values


def add_bias(inputs: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
    """Adds along the last axis. The gradient is a long sum, which 16 bits would ruin."""
    if on_gpu():
        return tf.nn.bias_add(inputs, bias)
    # A CPU's bfloat16 instructions serve products only.
    wide = tf.nn.bias_add(tf.cast(inputs, tf.float32), tf.cast(bias, tf.float32))
    return tf.cast(wide, inputs.dtype)


def add_image_bias(images: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
    """`add_bias` for `[N, S, S, C]`; on a CPU, a whole row of narrow pixels at a time."""
    _, height, width, channels = images.shape
    if channels > _NARROW or on_gpu():
        return add_bias(images, bias)
    rows = add_bias(tf.reshape(images, [-1, width * channels]), tf.tile(bias, [width]))
    return tf.reshape(rows, [-1, height, width, channels])


def elu(inputs: tf.Tensor) -> tf.Tensor:
    """`tf.nn.elu`, differentiated from its output.

    TensorFlow's own gradient reads the input. That doubles the memory of a layer, and keeps the
    activation from fusing with the product before it.
    """
    override = {} if _PORTABLE.get() else {"Elu": "EluFromOutput"}
    with tf.compat.v1.get_default_graph().gradient_override_map(override):
        return tf.nn.elu(inputs)


@tf.RegisterGradient("EluFromOutput")
def _elu_gradient(operation: tf.Operation, upstream: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.EluGrad(gradients=upstream, outputs=operation.outputs[0])
