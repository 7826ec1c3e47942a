"""A ring of transitions, in which each observation is stored once."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from dreamer_tf import hardware

Arrays = dict[str, np.ndarray]

OBSERVATIONS, NEXT_OBSERVATIONS = "observations/", "next_observations/"


class ReplayPool:
    """Takes whole episodes, so a row's next observation is in the next row unless it is the last.

    Attributes:
        added: Rows so far, overwritten ones included. Row r lies at r modulo `max_size`.
    """

    def __init__(self, max_size: int) -> None:
        self.max_size, self.added = max_size, 0
        self._first = 0
        self._columns: Arrays = {}
        self._finals: dict[int, Arrays] = {}  # By slot, what followed the last row of an episode.
        self._is_last = np.zeros(max_size, bool)

    @property
    def size(self) -> int:
        return min(self.added - self._first, self.max_size)

    def warn_of_memory(self, row_bytes: float, setting: str, warn: Callable[[str], None]) -> None:
        """Memory is only taken as rows are written, so a pool that is too large fails late."""
        if (needed := row_bytes * self.max_size) > 0.8 * hardware.memory_bytes():
            warn(
                f"When full, the pool takes {needed / 1e9:.0f} GB, and this run may be killed. "
                f"Lower {setting}."
            )

    def add_episode(self, observations: Arrays, transitions: Arrays) -> None:
        """`observations` are `[T + 1, ...]`, and `transitions`, such as the actions, `[T, ...]`."""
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

    def sample(self, draws: np.ndarray) -> Arrays:
        """A row for each large random number, with `observations/*` and `next_observations/*`."""
        slots = (self.added - self.size + draws % self.size) % self.max_size
        batch = {key: column.take(slots, 0) for key, column in self._columns.items()}
        following, ends = (slots + 1) % self.max_size, np.flatnonzero(self._is_last[slots])
        for key, column in self._columns.items():
            if key.startswith(OBSERVATIONS):
                batch[f"next_{key}"] = rows = column.take(following, 0)
                for row in ends:
                    rows[row] = self._finals[slots[row]][key]
        return batch

    def since(self, start: int) -> dict[str, Any]:
        """The rows from number `start` on that are still there, as `extend` takes them."""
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
            self._columns[key][slots] = values[dropped:]
        for slot in slots[self._is_last[slots]]:
            del self._finals[slot]
        self._is_last[slots] = is_last[dropped:]
        for number, slot in enumerate(slots[is_last[dropped:]], start=is_last[:dropped].sum()):
            self._finals[slot] = {key: ends[number].copy() for key, ends in rows["finals"].items()}
