"""Which episodes replay draws from once they do not all fit in memory.

An episode is known by its place in the order of collection. A window follows from the episodes'
lengths, the capacity and the turn alone, so a resumed run has the one that it had before.
"""

import math
from collections.abc import Iterable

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
    is found only at fixed points of growth, and a new episode costs amortised logarithmic time.
    Between those points, unusually long new episodes can make an arc pass `capacity`.
    """

    def __init__(self, lengths: Iterable[int], capacity: float, turn: float) -> None:
        self._lengths, self._capacity, self._turn = list(lengths), capacity, turn
        self._rows = sum(self._lengths)
        self._build()

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> int:
        """The place of the episode so far round the ring from the arc's start."""
        rank = (self._start + index) % len(self._lengths)
        return int(self._place_in[self._taken.find(rank)])

    def places(self) -> set[int]:
        ring = self._place_in[self._place_in < len(self._lengths)]
        return set(np.roll(ring, -self._start)[: self._size].tolist())

    def add(self, length: int) -> Iterable[int]:
        """Adds an episode, and returns the places that have left the window, or may have."""
        count, rows = len(self._lengths) + 1, self._rows + length
        is_due = _rounded_down(count) == count or _rounded_down(rows) > self._rows
        before = self.places() if is_due else set()
        self._lengths.append(length)
        self._rows = rows
        if is_due:
            self._build()
            return before - self.places()
        self._taken.take(int(self._slot_of[count - 1]))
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

    def _build(self) -> None:
        """Lays out the ring, with free slots for episodes that come before the next layout."""
        lengths, count = np.array(self._lengths), len(self._lengths)
        slots = np.arange(count + (count >> (_LEADING_BITS - 1)))
        self._place_in = np.argsort(slots * _GOLDEN_RATIO % 1)
        self._slot_of = np.empty_like(slots)
        self._slot_of[self._place_in] = slots
        self._taken = _TakenSlots(self._place_in < count)

        # Only episodes up to the last point of growth count, as in a run that was never resumed.
        totals = lengths.cumsum()
        measured = max(
            _rounded_down(count),
            1 + int(totals.searchsorted(_rounded_down(self._rows))),
            1 + int(totals.searchsorted(self._capacity, "right")),
        )
        ring = lengths[self._place_in[self._place_in < measured]]
        self._size = max(1, int(_fitting(ring, self._capacity).min()))


class _TakenSlots:
    """A Fenwick tree, which takes a slot and finds the one of a given rank in logarithmic time."""

    def __init__(self, is_taken: np.ndarray) -> None:
        totals, nodes = np.concatenate([[0], is_taken.cumsum()]), np.arange(len(is_taken) + 1)
        # Node i counts the taken slots from i without its lowest bit up to i - 1.
        self._counts: list[int] = (totals - totals[nodes & (nodes - 1)]).tolist()

    def take(self, slot: int) -> None:
        node = slot + 1
        while node < len(self._counts):
            self._counts[node] += 1
            node += node & -node

    def find(self, rank: int) -> int:
        """The taken slot that has `rank` taken ones before it."""
        slot = 0
        for bit in reversed(range(len(self._counts).bit_length())):
            if (node := slot + (1 << bit)) < len(self._counts) and self._counts[node] <= rank:
                slot, rank = node, rank - self._counts[node]
        return slot


def _rounded_down(number: int) -> int:
    """`number` with all but its leading bits cleared."""
    shift = max(0, number.bit_length() - _LEADING_BITS)
    return number >> shift << shift


def _fitting(lengths: np.ndarray, capacity: float) -> np.ndarray:
    """How many episodes fit in `capacity` rows from each one on, round a ring."""
    totals, count = np.concatenate([[0], np.tile(lengths, 2).cumsum()]), len(lengths)
    return totals.searchsorted(totals[:count] + capacity, "right") - 1 - np.arange(count)
