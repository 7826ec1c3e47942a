"""A replay buffer of transitions that stores each observation once, and its files on disk."""

import array
import bisect
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from dreamer_tf import hardware
from dreamer_tf.errors import UsageError
from dreamer_tf.runs import checkpoints, storage

Arrays = dict[str, np.ndarray]
_Column = TypeVar("_Column")

OBSERVATIONS, NEXT_OBSERVATIONS = "observations/", "next_observations/"
DISCOUNTS = "discounts"
ACTION_SEQUENCE = "action_sequence"
_CHUNKS = "replay"


def part_of(batch: Mapping[str, _Column], prefix: str) -> dict[str, _Column]:
    """Returns the columns whose keys begin with `prefix`, without it."""
    return {k.removeprefix(prefix): v for k, v in batch.items() if k.startswith(prefix)}


class ReplayPool:
    """Holds whole episodes, so a row's next observation is in the next row unless it is the last.

    Args:
        context: The number of oldest rows that a full pool never samples. They hold the earlier
            frames of those that are.

    Attributes:
        added: Rows so far, overwritten ones included. Row r lies at r modulo `max_size`.
    """

    def __init__(self, max_size: int, context: int = 0) -> None:
        self.max_size, self.added = max_size, 0
        self._first, self._context = 0, context
        self._columns: Arrays = {}
        self._finals: dict[int, Arrays] = {}  # By slot, what followed the last row of an episode.
        self._is_last = np.zeros(max_size, bool)
        self._ends = array.array("q")  # The numbers of the episodes' last rows, ascending.

    @property
    def size(self) -> int:
        return min(self.added - self._first, self.max_size)

    def require_memory(self, row_bytes: float, steps: int, setting: str) -> None:
        """Refuses a pool that would outgrow memory within `steps`, and get the run killed late."""
        needed, memory = row_bytes * min(self.max_size, steps), hardware.memory_bytes()
        if needed + hardware.LIBRARY_BYTES > memory:
            raise UsageError(
                f"The replay buffer would grow to {needed / 1e9:.0f} GB, and this machine has "
                f"{memory / 1e9:.0f}. Lower {setting}."
            )

    def add_episode(self, observations: Arrays, transitions: Arrays) -> None:
        """Appends `observations` `[T + 1, ...]` and `transitions`, such as actions, `[T, ...]`."""
        columns = {OBSERVATIONS + key: rows[:-1] for key, rows in observations.items()}
        length = len(next(iter(transitions.values())))
        self.extend(
            {
                "start": self.added,
                "columns": columns | transitions,
                "is_last": np.arange(length) == length - 1,
                "finals": {OBSERVATIONS + key: rows[-1:] for key, rows in observations.items()},
            }
        )

    def keep_newest(self, count: int) -> None:
        self._first = max(self._first, self.added - count)

    def drawn(self, draws: np.ndarray) -> np.ndarray:
        """Maps large random integers to row numbers, uniformly."""
        count = min(self.size, self.max_size - self._context)
        return self.added - count + draws % count

    def sample(self, draws: np.ndarray) -> Arrays:
        """Samples a row for each large random integer, with its `next_observations/*`."""
        return self.take(self.drawn(draws))

    def sample_episodes(self, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Samples episodes uniformly, whatever their length. Returns their first and last rows."""
        ends = np.asarray(self._ends)[bisect.bisect_left(self._ends, self.added - self.size) :]
        return self.episodes_of(ends[draws % len(ends)])

    def column(self, key: str, numbers: np.ndarray) -> np.ndarray:
        return self._columns[key][numbers % self.max_size]

    def is_last(self, numbers: np.ndarray) -> np.ndarray:
        """Whether each of these rows ends its episode."""
        return self._is_last[numbers % self.max_size]

    def take(self, numbers: np.ndarray, last: np.ndarray | None = None) -> Arrays:
        """Returns these rows, and the observations that follow them or else the rows `last`."""
        slots = numbers % self.max_size
        batch = {key: column.take(slots, 0) for key, column in self._columns.items()}
        keys = (key for key in self._columns if key.startswith(OBSERVATIONS))
        ends = numbers if last is None else last
        return batch | {f"next_{key}": self.following(ends, key) for key in keys}

    def following(self, numbers: np.ndarray, key: str) -> np.ndarray:
        """Returns one column of the observations that follow these rows."""
        slots = numbers % self.max_size
        rows = self._columns[key].take(slots + 1, 0, mode="wrap")
        for row in np.flatnonzero(self._is_last[slots]):
            rows[row] = self._finals[slots[row]][key]
        return rows

    def episodes_of(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the first remaining row and the last row of each row's episode."""
        ends, oldest = np.asarray(self._ends), self.added - self.size
        index = np.searchsorted(ends, numbers)
        return np.maximum(np.where(index > 0, ends[index - 1] + 1, oldest), oldest), ends[index]

    def since(self, start: int) -> dict[str, Any]:
        """Returns the remaining rows from number `start` on, in the form that `extend` takes."""
        start = max(start, self.added - self.size)
        slots = np.arange(start, self.added) % self.max_size
        finals = [self._finals[slot] for slot in slots[self._is_last[slots]]]
        keys = finals[0] if finals else ()
        return {
            "start": start,
            "columns": {key: column[slots] for key, column in self._columns.items()},
            "is_last": self._is_last[slots],
            "finals": {key: np.stack([final[key] for final in finals]) for key in keys},
        }

    def extend(self, rows: Mapping[str, Any]) -> None:
        """Appends `rows`. If they do not follow the present ones, they replace them."""
        if rows["start"] != self.added:
            self._first = rows["start"]
        is_last = rows["is_last"]
        self.added = rows["start"] + len(is_last)
        dropped = max(0, len(is_last) - self.max_size)
        slots = np.arange(rows["start"] + dropped, self.added) % self.max_size
        for key, values in rows["columns"].items():
            if key not in self._columns:  # Memory is only taken as the rows are written.
                self._columns[key] = np.zeros((self.max_size, *values.shape[1:]), values.dtype)
            column = self._columns[key]
            if column.dtype.kind == "S" and values.itemsize > column.itemsize:
                self._columns[key] = np.zeros(self.max_size, f"S{values.itemsize * 5 // 4}")
                self._columns[key][: self.added] = column[: self.added]
            self._columns[key][slots] = values[dropped:]
        for slot in slots[self._is_last[slots]]:
            del self._finals[slot]
        self._is_last[slots] = is_last[dropped:]
        del self._ends[bisect.bisect_left(self._ends, rows["start"]) :]
        del self._ends[: bisect.bisect_left(self._ends, self.added - self.size)]
        self._ends.extend((rows["start"] + np.flatnonzero(is_last)).tolist())
        for number, slot in enumerate(slots[is_last[dropped:]], start=is_last[:dropped].sum()):
            self._finals[slot] = {key: ends[number].copy() for key, ends in rows["finals"].items()}


class PoolArchive:
    """Saves each row of a pool once, so a save costs time only for what is new.

    Checkpoints made by the clock or on stopping write chunks to `replay/`, which are deleted once
    the pool has overwritten them. A scheduled checkpoint's file is kept, and depends on no chunk.
    """

    def __init__(self, pool: ReplayPool) -> None:
        self._pool = pool
        self._parts: dict[Path, int] = {}  # The rows that had been added when each was written.

    @property
    def has_chunks(self) -> bool:
        return any(path.parent.name == _CHUNKS for path in self._parts)

    def save(self, root: Path, lasting: Path | None = None) -> list[str]:
        """Writes a chunk, or `lasting`. Returns the pool's files below `root`, oldest first."""
        pool, parts = self._pool, self._parts
        if not all(p.parent.parent == root and p != lasting and p.exists() for p in parts):
            parts = {}
        chunks = {*root.glob(f"{_CHUNKS}/[0-9]*_*-*.npz")}
        # Row numbers alone can recur, since a damaged file takes them back.
        serial = 1 + max((int(chunk.name.partition("_")[0]) for chunk in chunks), default=0)
        for chunk in chunks - parts.keys():
            chunk.unlink()  # Not even the last checkpoint needs it.
        parts = {p: end for p, end in parts.items() if not lasting or p.parent.name != _CHUNKS}
        start = max(parts.values(), default=0)
        parts = {path: end for path, end in parts.items() if end > pool.added - pool.size}
        if lasting or start < pool.added:
            path = lasting or root / _CHUNKS / f"{serial}_{start}-{pool.added}.npz"
            path.parent.mkdir(exist_ok=True)
            checkpoints.write(path, pool.since(start))
            parts[path] = pool.added
        self._parts = parts
        return [os.path.relpath(path, root) for path in parts]

    def load(self, root: Path, names: Sequence[str]) -> list[str]:
        """Loads every intact file, and returns a warning for each missing or damaged one."""
        self._parts, problems = {}, []
        for path in (root / Path(name).parent.name / Path(name).name for name in names):
            try:
                rows = checkpoints.read(path)
            except FileNotFoundError:
                problems.append(f"{path} is missing")
            except storage.DamagedFile as error:
                problems.append(f"{path} is damaged ({error})")
            else:
                # Rows after a gap move up, or they would replace those before it.
                self._pool.extend(rows | {"start": self._pool.added} if self._parts else rows)
                self._parts[path] = self._pool.added
        return [f"{each}. Replay keeps its other {self._pool.size} rows." for each in problems]


def remove_chunks(root: Path) -> None:
    """Removes a `PoolArchive`'s chunks, which a finished run does not need."""
    if (root / _CHUNKS).is_dir():
        shutil.rmtree(root / _CHUNKS)
