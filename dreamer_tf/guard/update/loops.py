"""Runs many updates in one call, so that a GPU does not wait for Python between them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import numpy as np
import tensorflow as tf

from dreamer_tf.numerics.noise import Noise

MOST_TOGETHER = 16
_FEW = 4

# Maps an update's index in the call to its row of results, and to whether it was accepted.
Update = Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor]]
Arrays = Mapping[str, np.ndarray]


class Source(Protocol):
    """Data that stay on the device, from which one call draws up to `most_updates` batches."""

    most_updates: int

    def draw(self, noise: Noise) -> dict[str, tf.Tensor]: ...


def batch_for(source: Source, key: tf.Tensor | np.ndarray) -> dict[str, tf.Tensor]:
    """Draws the batch of the update with `key`, from random numbers other than the update's."""
    return source.draw(Noise(tf.reverse(key, [0])))


def until_refused(updates: Sequence[Update], kinds: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    """Traces a loop that runs `updates[kinds[i]]` for each i below `count`, or up to a refusal.

    Returns:
        `[len(kinds), width]`. Rows that did not run, and the ends of short ones, are zeros.
    """
    graphs = [
        tf.function(update, autograph=False).get_concrete_function(tf.constant(0))
        for update in updates
    ]
    length, width = kinds.shape[0], max(graph.outputs[0].shape[0] for graph in graphs)

    def advance(index: tf.Tensor, _: tf.Tensor, rows: tf.Tensor) -> tuple[tf.Tensor, ...]:
        def branch(graph: Update) -> tuple[tf.Tensor, tf.Tensor]:
            row, accepted = graph(index)
            return tf.pad(row, [[0, width - row.shape[0]]]), accepted

        branches = [lambda graph=graph: branch(graph) for graph in graphs]
        row, accepted = tf.switch_case(kinds[index], branches) if graphs[1:] else branches[0]()
        return index + 1, accepted, tf.where(tf.range(length)[:, None] == index, row, rows)

    start = tf.constant(0), tf.constant(True), tf.zeros([length, width])
    return tf.while_loop(lambda index, ok, _: ok & (index < count), advance, start)[-1]


class Stacks:
    """Stacks batches for `until_refused`, in few shapes, since each new shape is compiled."""

    def __init__(self) -> None:
        self._blanks: dict[frozenset[str], Arrays] = {}  # By the keys of every kind so far.
        self._length = _FEW

    def of(self, batches: Sequence[Arrays]) -> tuple[list[Arrays], np.ndarray]:
        """Returns arrays `[length, ...]` for each kind of batch, and the kind of each row."""
        self._length = MOST_TOGETHER if len(batches) > _FEW else self._length
        self._blanks |= {frozenset(batch): batch for batch in batches}
        stacks = {
            kind: {key: np.zeros((self._length, *x.shape), x.dtype) for key, x in blank.items()}
            for kind, blank in self._blanks.items()
        }
        kinds = np.zeros(self._length, np.int32)
        for index, batch in enumerate(batches):
            kinds[index] = list(stacks).index(frozenset(batch))
            for key, values in batch.items():
                stacks[frozenset(batch)][key][index] = values
        return list(stacks.values()), kinds
