"""What counts as an environment's fault, and how many of them a run bears."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from dreamer_tf.errors import SimulatorError, Unrecoverable

_FLOAT32_MAX = np.finfo(np.float32).max
USEFUL_STEPS = 10  # An episode that is cut after so many ends a streak of faults.
_ALL_TOLD, _THEN_EVERY = 20, 100  # Faults that get a warning.


class Cut:
    """In place of a step: the episode ends with the step before, as if by a time limit."""


def flaw_in(values: Mapping[str, Any]) -> str | None:
    """Describes the first entry that float32, in which replay stores it, cannot hold."""
    for what, value in values.items():
        if isinstance(value, int | float) and abs(value) < 1e38:  # NumPy is slow on one number.
            continue
        entries = np.ravel(value)
        if entries.dtype.kind == "f" and not (good := np.abs(entries) <= _FLOAT32_MAX).all():
            entry = int(np.argmin(good))
            return f"{what} is not finite: entry {entry} is {entries[entry]}"
    return None


def flawed_rows(columns: Iterable[np.ndarray]) -> list[int]:
    """The rows of arrays `[N, ...]` in which `flaw_in` would find something."""
    rows: set[int] = set()
    for column in columns:
        if column.dtype.kind == "f" and not _norm(column) < 1e38:  # One call clears a sound array.
            is_sound = (np.abs(column) <= _FLOAT32_MAX).reshape(len(column), -1).all(axis=1)
            rows.update(np.flatnonzero(~is_sound).tolist())
    return sorted(rows)


def _norm(values: np.ndarray) -> float:
    if values.size <= 32:  # NumPy is slow on a few numbers.
        return math.hypot(*values.ravel().tolist())
    return math.sqrt(np.vdot(values, values))


class FaultStreaks:
    """Counts the episodes in a row that each of `size` environments has spoilt.

    Args:
        limit: One more stops the run.

    Attributes:
        latest: What was said of the newest fault.
        listener: Hears of each that the run outlives.
    """

    def __init__(self, size: int, limit: int, warn: Callable[[str], None]) -> None:
        self._counts, self._limit, self._warn = np.zeros(size, int), limit, warn
        self._total, self.latest = 0, ""
        self.listener: Callable[[str], None] = lambda _: None

    def add(self, index: int, blame: str, consequence: str, crash: str | None = None) -> None:
        """`crash` is the traceback, which may be empty, if the simulator itself has failed."""
        self._counts[index] += 1
        self.latest = blame
        if self._counts[index] > self._limit:
            message = (
                f"{blame} Stopped, since it has spoilt {self._counts[index]} episodes in a row "
                "(max_env_faults). Mend it, then resume."
            )
            if crash is None:
                raise Unrecoverable(message)
            raise SimulatorError(f"{message}\n{crash}".rstrip())
        self.tell(blame, consequence)

    def tell(self, blame: str, consequence: str) -> None:
        """Warns of a fault. A flaky sensor must not drown the log, so later ones are sampled."""
        self._total, self.latest = self._total + 1, blame
        self.listener(f"{blame} {consequence}")
        if self._total < _ALL_TOLD:
            self._warn(f"{blame} {consequence}")
        elif self._total == _ALL_TOLD or self._total % _THEN_EVERY == 0:
            more = f"That makes {self._total}; from now on, every {_THEN_EVERY}th is printed."
            self._warn(f"{blame} {consequence} {more}")

    def end(self, index: int | np.ndarray) -> None:
        self._counts[index] = 0
