"""Dreamer's replay: a uniformly drawn episode, then a stretch of it."""

import numpy as np

from dreamer_tf.engine.loop.method import Batch
from dreamer_tf.replay.episodes import EpisodeCache, StoreReplay


class SequenceReplay(StoreReplay):
    """Batches `[batch_size, length, ...]`. Shorter episodes are padded with zeros at the end.

    Args:
        balance: Draw the start over the whole episode and move it back until the sequence fits,
            which samples episode ends more often.
    """

    def __init__(self, store: EpisodeCache, batch_size: int, length: int, balance: bool) -> None:
        self._store, self._shape, self._balance = store, (batch_size, length), balance

    @property
    def can_sample(self) -> bool:
        return self._store.count > 0

    def sample(self, rng: np.random.Generator, count: int = 0) -> Batch:
        batch_size, length = count or self._shape[0], self._shape[1]
        batch: Batch = {}
        starts, ends = np.zeros((2, batch_size, 1), int)
        for row in range(batch_size):
            _, episode = self._store.draw(rng)
            ends[row] = rows = len(episode["reward"])
            latest = max(0, rows - length)
            choices = rows if self._balance else latest + 1
            starts[row] = start = min(int(rng.integers(choices)), latest)
            for key, array in episode.items():
                if key not in batch:
                    batch[key] = np.zeros((batch_size, length, *array.shape[1:]), array.dtype)
                batch[key][row, : min(rows, length)] = array[start : start + length]
        times = starts + np.arange(length)
        is_last = times == ends - 1
        return self._store.bounds.apply(batch) | {
            "is_first": times == 0,
            "is_last": is_last,
            "is_terminal": is_last & (batch["discount"] == 0),
            "valid": times < ends,
        }
