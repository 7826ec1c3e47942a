"""A ring of transitions, in which each observation is stored once."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from dreamer_tf import hardware
from dreamer_tf.numerics.outliers import Poison

Arrays = dict[str, np.ndarray]

OBSERVATIONS, NEXT_OBSERVATIONS = "observations/", "next_observations/"
DISCOUNTS = "discounts"

_SEARCHED = 1024  # Rows at a time.


class NStep(NamedTuple):
    """Returns over up to `steps` rows. The last two are the names of a pool's columns."""

    steps: int
    discount: float
    reward: str
    terminal: str


class ReplayPool:
    """Takes whole episodes, so a row's next observation is in the next row unless it is the last.

    Attributes:
        added: Rows so far, overwritten ones included. Row r lies at r modulo `max_size`.
        aside: The rows that are not sampled.
    """

    def __init__(self, max_size: int) -> None:
        self.max_size, self.added = max_size, 0
        self._first = 0
        self._columns: Arrays = {}
        self._finals: dict[int, Arrays] = {}  # By slot, what followed the last row of an episode.
        self._is_last = np.zeros(max_size, bool)
        self._ends = np.zeros(0, int)  # The numbers of the episodes' last rows, ascending.
        self.aside = RowsAside(self)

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

    def sample(self, draws: np.ndarray, n_step: NStep | None = None) -> Arrays:
        """A row for each large random number, with `observations/*` and `next_observations/*`.

        With `n_step`, each stands for so many rows, but ends with its episode or before a row that
        is set aside. `DISCOUNTS` then holds the factor on the value of what follows.
        """
        first = last = self.aside.drawn(draws)
        if not n_step or n_step.steps == 1:
            return self.take(first)
        rewards = self._columns[n_step.reward]
        sums = rewards[first % self.max_size]
        discounts = np.full(len(first), n_step.discount, np.float32)
        for _ in range(n_step.steps - 1):
            goes_on = ~self._is_last[last % self.max_size] & ~self.aside.has(last + 1)
            last = last + goes_on
            sums += np.where(goes_on, discounts * rewards[last % self.max_size], 0)
            discounts[goes_on] *= n_step.discount
        return self.take(first, last) | {
            n_step.reward: sums,
            n_step.terminal: self._columns[n_step.terminal][last % self.max_size],
            DISCOUNTS: discounts,
        }

    def sample_episodes(self, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The first and last row of an episode for each large random number, however long it is.

        One with a row that is set aside is not drawn, as long as there is another.
        """
        ends = self._ends[np.searchsorted(self._ends, self.added - self.size) :]
        if (aside := self.aside.numbers).size:
            sound = np.setdiff1d(ends, self.episodes_of(aside)[1])
            ends = sound if sound.size else ends
        return self.episodes_of(ends[draws % len(ends)])

    def take(self, numbers: np.ndarray, last: np.ndarray | None = None) -> Arrays:
        """The rows with these numbers, and the observations that follow them or else `last`."""
        slots = numbers % self.max_size
        batch = {key: column.take(slots, 0) for key, column in self._columns.items()}
        keys = (key for key in self._columns if key.startswith(OBSERVATIONS))
        ends = numbers if last is None else last
        return batch | {f"next_{key}": self.following(ends, key) for key in keys}

    def following(self, numbers: np.ndarray, key: str) -> np.ndarray:
        """One column of the observations that follow these rows."""
        slots = numbers % self.max_size
        rows = self._columns[key].take(slots + 1, 0, mode="wrap")
        for row in np.flatnonzero(self._is_last[slots]):
            rows[row] = self._finals[slots[row]][key]
        return rows

    def episodes_of(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The first row that is still here, and the last, of each one's episode."""
        index, oldest = np.searchsorted(self._ends, numbers), self.added - self.size
        first = np.where(index > 0, self._ends[index - 1] + 1, oldest)
        return np.maximum(first, oldest), self._ends[index]

    def place_of(self, number: int) -> tuple[int, int]:
        """A row's episode, counted from the oldest that is still here, and its step in that."""
        first = self.added - self.size
        ends = first + np.flatnonzero(self._is_last[np.arange(first, number) % self.max_size])
        return len(ends) + 1, number - (int(ends[-1]) if len(ends) else first - 1)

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
        kept = np.searchsorted(self._ends, [self.added - self.size, rows["start"]])
        self._ends = np.append(self._ends[slice(*kept)], rows["start"] + np.flatnonzero(is_last))
        for number, slot in enumerate(slots[is_last[dropped:]], start=is_last[:dropped].sum()):
            self._finals[slot] = {key: ends[number].copy() for key, ends in rows["finals"].items()}


class RowsAside:
    """The rows of a pool that are kept, and saved, but not sampled.

    A checkpoint holds the readings for which they were set aside, and not their numbers, which
    change when a file of the pool is lost.
    """

    def __init__(self, pool: ReplayPool) -> None:
        self._pool = pool
        self._poisons: list[Poison] = []
        self._numbers = np.zeros(0, int)  # Ascending.

    def add(self, poison: Poison) -> list[str]:
        """Sets aside the transitions from and to that reading, and returns their names."""
        pool, found = self._pool, []
        key = poison.key.replace(NEXT_OBSERVATIONS, OBSERVATIONS, 1)
        for start in range(pool.added - pool.size, pool.added, _SEARCHED):
            rows = pool.take(np.arange(start, min(start + _SEARCHED, pool.added)))
            for column in rows.keys() & {key, f"next_{key}"}:
                found += (start + poison.rows_in(rows[column])).tolist()
        numbers = np.union1d(self._numbers, found).astype(int)
        if not found or np.sum(numbers >= pool.added - pool.size) == pool.size:
            return []
        self._numbers = numbers
        if poison not in self._poisons:
            self._poisons.append(poison)
        places = ((number, *pool.place_of(number)) for number in sorted(set(found)))
        return [
            f"row {number} of the pool (episode {episode}, step {step}), for entry {poison.entry} "
            f"of {key}"
            for number, episode, step in places
        ]

    @property
    def numbers(self) -> np.ndarray:
        """Those that the pool still holds."""
        return self._numbers[self._numbers >= self._pool.added - self._pool.size]

    def has(self, numbers: np.ndarray) -> np.ndarray:
        return np.isin(numbers, self._numbers) if self._numbers.size else np.zeros(1, bool)

    def drawn(self, draws: np.ndarray) -> np.ndarray:
        """For each large random number, that of a row which is not set aside."""
        first, size = self._pool.added - self._pool.size, self._pool.size
        if not self._numbers.size:
            return first + draws % size
        aside = self.numbers - first
        ranks = (draws % (size - len(aside))).astype(int)
        return first + ranks + np.searchsorted(aside - np.arange(len(aside)), ranks, "right")

    def state(self) -> dict[str, Any]:
        return {"poisons": list(self._poisons)}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Call it once the pool has its rows."""
        for poison in state["poisons"]:
            self.add(Poison(*poison))
