"""The checked episodes of all `--dataset` sources, which are read when they are needed."""

import contextlib
import dataclasses
import itertools
import math
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from dreamer_tf.envs.spec import Spec
from dreamer_tf.errors import RunError
from dreamer_tf.replay.bounds import OutlierBounds
from dreamer_tf.replay.episode_files import Entry, Episode, field

_HELD_OUT = 10  # One episode in so many.
_ROWS_AT_A_TIME = 4096


class Table:
    """Stores columns in anonymous temporary files.

    Replay reads episodes in any order, and a compressed file can only be read from its start.
    """

    def __init__(self) -> None:
        self._columns: dict[str, tuple[Any, tuple[int, ...], np.dtype]] = {}
        self._lock, self._files = threading.Lock(), contextlib.ExitStack()
        weakref.finalize(self, self._files.close)

    def write(self, key: str, start: int, rows: np.ndarray) -> None:
        """Writes rows from the row `start` on."""
        try:
            if key not in self._columns:
                file = self._files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
                self._columns[key] = file, rows.shape[1:], rows.dtype
            self._at(key, start).write(np.ascontiguousarray(rows))
            self._columns[key][0].flush()
        except OSError as error:
            problem = f"Cannot unpack the dataset into {tempfile.gettempdir()}: {error.strerror}"
            raise RunError(f"{problem}. Set TMPDIR to a folder with more room.") from None

    def read(self, key: str, start: int, count: int) -> np.ndarray:
        _, shape, dtype = self._columns[key]
        with self._lock:
            self._at(key, start).readinto(rows := np.zeros((count, *shape), dtype))
        return rows

    def _at(self, key: str, row: int) -> Any:
        file, shape, dtype = self._columns[key]
        file.seek(row * math.prod(shape) * dtype.itemsize)
        return file


@dataclasses.dataclass(frozen=True)
class Dataset:
    """All checked episodes of a run's sources. It implements `Episodes`.

    Attributes:
        declared: The Gymnasium spaces of its observations, where a source has them.
        _starts: Each episode's first row in the table, in the order of their numbers.
        _images: By episode number, a function that reads images which were not unpacked.
    """

    entries: Sequence[Entry]
    spec: Spec
    declared: dict[str, Any]
    _table: Table
    _starts: Sequence[int]
    _images: Mapping[int, Callable[[], Episode]]
    directory = "the dataset"

    @property
    def rows(self) -> int:
        return sum(entry.rows for entry in self.entries)

    def split(self) -> tuple[Self, Self]:
        """Returns the training and held-out episodes. Every tenth is held out, for any seed."""
        learnt = [entry for entry in self.entries if entry.number % _HELD_OUT]
        others = [entry for entry in self.entries if not entry.number % _HELD_OUT]
        return dataclasses.replace(self, entries=learnt), dataclasses.replace(self, entries=others)

    def read(self, entry: Entry, keys: Sequence[str]) -> Episode:
        read = self._images.get(entry.number)
        images = read() if read and any(field(key) in keys for key in self.spec.images) else {}
        place = self._starts[entry.number - 1], entry.rows
        return {k: images[k] if k in images else self._table.read(k, *place) for k in keys}

    def blocks(self, keys: Sequence[str]) -> Iterator[tuple[list[Entry], Episode, np.ndarray]]:
        """Yields a few episodes at a time, with their joined rows and the first row of each."""
        for _, group in itertools.groupby(
            self.entries, lambda entry: self._starts[entry.number - 1] // _ROWS_AT_A_TIME
        ):
            entries = list(group)
            episodes = [self.read(entry, keys) for entry in entries]
            rows = {key: np.concatenate([episode[key] for episode in episodes]) for key in keys}
            yield entries, rows, np.cumsum([0, *(entry.rows for entry in entries[:-1])])

    def fit(self, bounds: OutlierBounds, keys: Sequence[str]) -> None:
        """Adds all episodes to the bounds, and then warns of the outliers among them."""
        extremes = []
        for entries, rows, starts in self.blocks(keys):
            bounds.add(rows, starts=starts)
            extremes.append((entries, {key: np.abs(x).max(axis=0) for key, x in rows.items()}))
        for entries, largest in extremes:
            if any(bounds.bounded(key, x) is not x for key, x in largest.items()):
                for entry in entries:
                    bounds.name_outliers(self.read(entry, keys), entry.name)
