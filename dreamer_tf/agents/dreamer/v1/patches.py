"""An encoder and a decoder for small images, whose convolutions do not overlap.

Each layer is then one matrix product, which a CPU runs far faster than a narrow convolution.
"""

import numpy as np
import tensorflow as tf

from dreamer_tf.agents.dreamer.v1.config import DreamerConfig
from dreamer_tf.guard.update.watched import Watched
from dreamer_tf.numerics.layers import ACTIVATIONS, Dense, on_rows, seeded


class PatchEncoder(Watched):
    """Maps images `[..., S, S, C]` to embeddings, by patches of 4×4 pixels and 2×2 of those."""

    def __init__(self, config: DreamerConfig, rng: np.random.Generator) -> None:
        super().__init__("encoder")
        depth, activation = config.cnn_depth, ACTIVATIONS[config.cnn_act]
        self.size = 4 * depth * (config.image_size // 8) ** 2
        self.stack = [
            Dense(2 * depth, activation=activation, **seeded("h1", rng)),
            Dense(4 * depth, activation=activation, **seeded("h2", rng)),
        ]

    def call(self, images: tf.Tensor) -> tf.Tensor:
        h1, h2 = self.stack

        def blocks(frames: tf.Tensor) -> tf.Tensor:
            return h2(tf.reshape(h1(as_patches(frames)), [-1, 4 * h1.units]))

        return on_rows([blocks], images, images.shape[-3:], (self.size,))


class PatchDecoder(Watched):
    """Maps features `[..., F]` to the float32 mean of the image, `[..., S, S, channels]`."""

    def __init__(self, config: DreamerConfig, channels: int, rng: np.random.Generator) -> None:
        super().__init__("decoder")
        depth, activation = config.cnn_depth, ACTIVATIONS[config.cnn_act]
        self.shape, blocks = (
            (config.image_size, config.image_size, channels),
            config.image_size // 8,
        )
        self.stack = [
            Dense(4 * depth * blocks**2, activation=activation, **seeded("h1", rng)),
            Dense(8 * depth, activation=activation, **seeded("h2", rng)),
            Dense(16 * channels, dtype="float32", **seeded("h3", rng)),
        ]

    def call(self, features: tf.Tensor) -> tf.Tensor:
        h1, h2, h3 = self.stack

        def image(rows: tf.Tensor) -> tf.Tensor:
            blocks = h2(tf.reshape(h1(rows), [-1, h2.units // 2]))
            return as_images(h3(tf.reshape(blocks, [-1, h2.units // 4])), self.shape)

        return on_rows([image], features, features.shape[-1:], self.shape)


def as_patches(images: tf.Tensor) -> tf.Tensor:
    """Cuts `[N, S, S, C]` into rows of 4×4 pixels. Every four rows make a block of 8×8."""
    _, side, _, channels = images.shape
    # Axes: rows of blocks, 8 rows of pixels, columns of patches, a patch's width.
    columns = tf.transpose(tf.reshape(images, [-1, 8, side // 4, 4 * channels]), [0, 2, 1, 3])
    return tf.reshape(columns, [-1, 16 * channels])


def as_images(patches: tf.Tensor, shape: tuple[int, int, int]) -> tf.Tensor:
    """The inverse of `as_patches`."""
    side, _, channels = shape
    rows = tf.transpose(tf.reshape(patches, [-1, side // 4, 8, 4 * channels]), [0, 2, 1, 3])
    return tf.reshape(rows, [-1, *shape])
