"""The open-loop video: a world model sees five frames, then predicts from the actions alone."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from dreamer_tf.envs.images import viewable
from dreamer_tf.guard.update.program import Compiled
from dreamer_tf.numerics.layers import swap_batch_and_time
from dreamer_tf.numerics.noise import Noise

SEEN = 5
_SEQUENCES = 6


class Recorder:
    """Compiles `draw`, which makes `panels` from a batch and a key."""

    def __init__(self, draw: Callable[..., tf.Tensor]) -> None:
        self._draw = Compiled(draw)

    def __call__(self, batch: Mapping[str, np.ndarray], key: np.ndarray) -> dict[str, np.ndarray]:
        shown = {name: rows[:_SEQUENCES] for name, rows in batch.items()}
        return {"openl": viewable(self._draw(shown, key)[0].numpy())}


def continued(
    seen: Any, imagine: Callable[..., Any], actions: tf.Tensor, key: tf.Tensor
) -> tf.Tensor:
    """Features `[B, T, F]`: those of the RSSM states `seen`, then of those that it imagines."""
    if actions.shape[1] <= SEEN:
        return seen.features
    predicted = tf.scan(
        lambda state, step: imagine(state, step[0], Noise(key + step[1])),
        (swap_batch_and_time(actions[:, SEEN:]), tf.range(SEEN, actions.shape[1], dtype=tf.int64)),
        tf.nest.map_structure(lambda part: part[:, -1], seen),
    )
    return tf.concat([seen.features, swap_batch_and_time(predicted.features)], axis=1)


def panels(truth: tf.Tensor, model: tf.Tensor) -> tf.Tensor:
    """Truth, model and difference as uint8 `[T, 3 H, B W, C]`, from `[B, T, H, W, C]` in [0, 1]."""
    rows = tf.concat([truth, model, (model - truth + 1) / 2], axis=2)
    return tf.saturate_cast(tf.round(255 * tf.concat(tf.unstack(rows), axis=2)), tf.uint8)
