"""The episodes that replay draws from: all of them, or as many at a time as fit in memory."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dreamer_tf import seeds
from dreamer_tf.agents.episode_files import TRANSITION_KEYS, Episode, EpisodeFiles
from dreamer_tf.errors import RunError

_DRAWS_PER_LOAD = 16  # Rows that are sampled for each one that is loaded.
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


class EpisodeStore:
    """Episodes are loaded when they are first drawn.

    If not all fit, they stand on a ring, and those in an arc are drawn from. The arc moves on at a
    steady pace and always holds as many, so each episode is drawn as often. They are ordered by
    multiples of the golden ratio, so that every arc holds old and new episodes in proportion.

    Args:
        observation_keys: The fields to load. The files hold all.
        capacity: Rows to keep in memory. One episode always is, however long.
        newest: Whether to draw only from the newest that fit, instead.

    Attributes:
        count: Episodes so far.
        transitions: Actions in them.
        keys: The fields that `sample` returns.
    """

    def __init__(
        self,
        files: EpisodeFiles,
        observation_keys: Sequence[str],
        capacity: float,
        seed: int,
        newest: bool = False,
    ) -> None:
        self.files, self.capacity, self._newest = files, capacity, newest
        self.keys = (*observation_keys, *TRANSITION_KEYS)
        self._usable = list(files.entries)
        self._rows = sum(entry.rows for entry in self._usable)
        self.count, self.transitions = len(self._usable), self._rows - len(self._usable)
        self._longest = max((entry.rows for entry in self._usable), default=0)
        self._loaded: dict[int, Episode] = {}  # By place in `_usable`.
        self._turn = seeds.generator(seed, "rotation").uniform()
        self._ring: _Ring | None = None

    @property
    def reach(self) -> int:
        """Rows that are drawn from, now or in their turn."""
        return int(min(self._rows, self.capacity)) if self._newest else self._rows

    def add(self, episode: Episode) -> str:
        """Returns its file's name."""
        entry = self.files.add(episode)
        self._usable.append(entry)
        self.count, self.transitions = self.count + 1, self.transitions + entry.rows - 1
        self._rows, self._ring = self._rows + entry.rows, None
        self._longest = max(self._longest, entry.rows)
        if self._rows <= self.capacity:
            self._loaded[len(self._usable) - 1] = {key: episode[key] for key in self.keys}
        return entry.name

    def sample(self, rng: np.random.Generator) -> Episode:
        """Uniformly from those that may be in memory now."""
        return self.draw(rng)[1]

    def draw(self, rng: np.random.Generator, by_length: bool = False) -> tuple[str, Episode]:
        """`sample` with its file's name; if `by_length`, in proportion to the episodes' rows."""
        while self._usable:
            choices = self._choices()
            place = int(choices[rng.integers(len(choices))])
            if by_length and rng.integers(self._longest) >= self._usable[place].rows:
                continue
            episode = self._loaded.get(place) or self.files.read(self._usable[place], self.keys)
            if episode:
                self._loaded[place] = episode
                return self._usable[place].name, episode
            self._rows, self._ring = self._rows - self._usable.pop(place).rows, None
            self._loaded = {i - (i > place): kept for i, kept in self._loaded.items()}
        raise RunError(
            f"No episode in {self.files.directory} can be read. Move them away to start anew."
        )

    def rotate(self, sampled_rows: int) -> None:
        """Call it after each batch."""
        if self._rows > self.capacity and not self._newest:
            self._turn = (self._turn + sampled_rows / _DRAWS_PER_LOAD / self._rows) % 1
            for place in self._ring.move_to(self._turn).tolist() if self._ring else ():
                self._loaded.pop(place, None)

    def state(self) -> dict[str, Any]:
        return {"turn": self._turn}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._turn, self._ring = state["turn"], None

    def _choices(self) -> range | np.ndarray:
        if self._rows <= self.capacity:
            return range(len(self._usable))
        if not self._ring:
            rows = np.array([entry.rows for entry in self._usable])
            places = np.arange(len(rows))
            order = places[::-1] if self._newest else np.argsort(places * _GOLDEN_RATIO % 1)
            fitting = _fitting(rows[order], self.capacity)
            count, turn = (fitting[0], 0) if self._newest else (fitting.min(), self._turn)
            self._ring = _Ring(order, max(1, count), turn)
            for place in self._loaded.keys() - self._ring.arc.tolist():
                del self._loaded[place]
        return self._ring.arc


def _fitting(sizes: np.ndarray, capacity: float) -> np.ndarray:
    """How many fit from each place on, round a ring."""
    totals, count = np.concatenate([[0], np.tile(sizes, 2).cumsum()]), len(sizes)
    return totals.searchsorted(totals[:count] + capacity, "right") - 1 - np.arange(count)


class _Ring:
    """Items in an `order`. `arc` lists `length` of them, from the share `turn` of it on."""

    def __init__(self, order: np.ndarray, length: int, turn: float) -> None:
        self._count, self._order = len(order), np.tile(order, 2)  # Twice, for arcs that wrap.
        self._length, self._start = length, 0
        self.arc = order[:0]
        self.move_to(turn)

    def move_to(self, turn: float) -> np.ndarray:
        """Forwards. Returns the items that have left the arc, or may have."""
        start = int(turn * self._count)
        left = self.arc[: (start - self._start) % self._count]
        self.arc, self._start = self._order[start : start + self._length], start
        return left
