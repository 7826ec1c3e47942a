"""Chooses the episodes that replay draws from once they do not all fit in memory.

An episode's place is its index in the order of collection. A window depends only on the episodes'
lengths, the capacity and the turn, so a resumed run gets the window that it had before.
"""

import bisect
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
_LEADING_BITS = 7  # An arc is measured again when the episodes or rows have grown by 1/128 to 1/64.


class NewestWindow:
    """The latest episodes that fit in `capacity` rows, or the last one alone. Newest first."""

    def __init__(self, lengths: Iterable[int], capacity: float) -> None:
        self._capacity, self._first, self._rows = capacity, 0, 0
        self._lengths: list[int] = []
        for length in lengths:
            self.add(length)

    def __len__(self) -> int:
        return len(self._lengths) - self._first

    def __getitem__(self, index: int) -> int:
        return len(self._lengths) - 1 - index

    def places(self) -> set[int]:
        return set(range(self._first, len(self._lengths)))

    def add(self, length: int) -> Iterable[int]:
        """Adds an episode, and returns the places that have left the window."""
        self._lengths.append(length)
        self._rows, before = self._rows + length, self._first
        while self._rows > self._capacity and len(self) > 1:
            self._rows, self._first = self._rows - self._lengths[self._first], self._first + 1
        return range(before, self._first)

    def move_to(self, turn: float) -> Iterable[int]:
        """Returns no places, since this window moves only with new episodes."""
        return ()


class RotatingWindow:
    """An arc of a ring of all episodes, which begins at the share `turn` of it.

    The arc holds as many episodes wherever it begins, so over a whole turn each is drawn as often.
    The ring is ordered by multiples of the golden ratio, so every arc holds old and new episodes
    in proportion.

    The arc's length is the most that fit everywhere. Finding it takes a pass over the ring, so it
    is found only at fixed points of growth. Between those points, unusually long new episodes can
    make an arc exceed `capacity`.
    """

    def __init__(self, lengths: Iterable[int], capacity: float, turn: float) -> None:
        self._lengths, self._capacity, self._turn = list(lengths), capacity, turn
        self._rows = sum(self._lengths)
        self._ring: list[int] = np.argsort(_angle(np.arange(len(self._lengths)))).tolist()
        self._size = self._measured()

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> int:
        """Returns the place of the episode that lies `index` after the arc's start."""
        return self._ring[(self._start + index) % len(self._ring)]

    def places(self) -> set[int]:
        return set((2 * self._ring)[self._start :][: self._size])

    def add(self, length: int) -> Iterable[int]:
        """Adds an episode, and returns the places that have left the window, or may have."""
        count, rows = len(self._lengths) + 1, self._rows + length
        is_due = _rounded_down(count) == count or _rounded_down(rows) > self._rows
        before = self.places() if is_due else set()
        self._lengths.append(length)
        self._rows = rows
        bisect.insort(self._ring, count - 1, key=_angle)
        if is_due:
            self._size = self._measured()
            return before - self.places()
        return self[-1], self[self._size]  # One more on the ring shifts either end by one at most.

    def move_to(self, turn: float) -> Iterable[int]:
        """Moves the arc forwards, and returns the places that have left it, or may have."""
        count = len(self._lengths)
        passed = (int(turn * count) - self._start) % count
        left = [self[index] for index in range(min(passed, self._size))]
        self._turn = turn
        return left

    @property
    def _start(self) -> int:
        return int(self._turn * len(self._lengths))

    def _measured(self) -> int:
        """Returns the arc's length as of the last point of growth, so that resuming keeps it."""
        lengths, ring = np.array(self._lengths), np.array(self._ring)
        totals = lengths.cumsum()
        measured = max(
            _rounded_down(len(lengths)),
            1 + int(totals.searchsorted(_rounded_down(self._rows))),
            1 + int(totals.searchsorted(self._capacity, "right")),
        )
        return max(1, int(_fitting(lengths[ring[ring < measured]], self._capacity).min()))


def _angle(place: Any) -> Any:
    """Returns an episode's position on the ring, from 0 to 1."""
    return place * _GOLDEN_RATIO % 1


def _rounded_down(number: int) -> int:
    """Returns `number` with all but its leading bits cleared."""
    shift = max(0, number.bit_length() - _LEADING_BITS)
    return number >> shift << shift


def _fitting(lengths: np.ndarray, capacity: float) -> np.ndarray:
    """Counts how many episodes fit in `capacity` rows, starting from each one of a ring."""
    totals, count = np.concatenate([[0], np.tile(lengths, 2).cumsum()]), len(lengths)
    return totals.searchsorted(totals[:count] + capacity, "right") - 1 - np.arange(count)
