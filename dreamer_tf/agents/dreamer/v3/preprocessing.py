"""How DreamerV3 takes observations in, and what it must reconstruct of them."""

from collections.abc import Mapping

import tensorflow as tf

from dreamer_tf.agents.features import Fields, flat, symlog
from dreamer_tf.numerics.distributions import OneHot
from dreamer_tf.numerics.kernels import half_sum_of_squares


def sensed(fields: Fields, observation: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
    """The networks' inputs, where observed: `image` in [0, 1], `state` as symlogs and one-hots."""
    result = {"image": fields.pixels(observation)} if fields.images else {}
    if fields.others:
        parts = ((flat(observation[name], s), s) for name, s in fields.others.items())
        result["state"] = tf.concat([x if s.counts else symlog(x) for x, s in parts], axis=-1)
    return result


def image_loss(logits: tf.Tensor, pixels: tf.Tensor) -> tf.Tensor:
    """`[B, T, H, W, C]` to `[B, T]`. The target is in [0, 1], though the encoder centres it."""
    errors = tf.reshape(tf.sigmoid(logits) - pixels, [*logits.shape[:2], -1])
    return 2 * half_sum_of_squares(errors)


def state_loss(fields: Fields, outputs: tf.Tensor, state: tf.Tensor) -> tf.Tensor:
    """`[B, T, features]` to `[B, T]`: squared errors of numbers, cross-entropies of categories."""
    sensors, losses = fields.others.values(), []
    predictions, targets = (
        tf.split(tf.reshape(x, [-1, fields.features]), [s.size for s in sensors], axis=1)
        for x in (outputs, state)
    )
    for sensor, prediction, target in zip(sensors, predictions, targets, strict=True):
        if sensor.counts:
            losses.append(-OneHot(prediction, sensor.counts).log_prob(target))
        else:
            losses.append(tf.reduce_sum(tf.square(prediction - target), axis=1))
    return tf.reshape(tf.reduce_sum(tf.stack(losses), axis=0), outputs.shape[:2])
