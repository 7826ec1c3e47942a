"""The five visual encoders."""

from collections.abc import Sequence

import tensorflow as tf

from dreamer_tf.errors import UsageError
from dreamer_tf.numerics.layers import Network, chained
from softlearning_tf.algorithms.networks import flattened, leaky_relu
from softlearning_tf.mlagents import config
from softlearning_tf.mlagents.networks import Builder

# The smallest side of an image, and each convolution's filters, size and stride.
_ENCODERS: dict[str, tuple[int, list[tuple[int, int, int]]]] = {
    "simple": (20, [(16, 8, 4), (32, 4, 2)]),
    "nature_cnn": (36, [(32, 8, 4), (64, 4, 2), (64, 3, 1)]),
    "match3": (5, [(35, 3, 1), (144, 3, 1)]),
    "fully_connected": (1, []),
    "resnet": (15, []),
}
_RESNET_FILTERS = (16, 32, 32)


def image_encoder(
    build: Builder, name: str, settings: config.Network, shape: Sequence[int]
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
