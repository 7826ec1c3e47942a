"""Warns of an environment's faults, and stops the run when too many come in a row."""

from collections.abc import Callable

import numpy as np

from dreamer_tf.errors import SimulatorError, Unrecoverable

USEFUL_STEPS = 10  # An episode that lasted longer before its fault ends a streak.
_ALL_TOLD, _THEN_EVERY = 20, 100  # Faults that get a warning.


class FaultStreaks:
    """Counts, for each of `size` environments, the episodes in a row that had a fault.

    Args:
        limit: The longest streak that does not stop the run.

    Attributes:
        latest: The description of the latest fault.
        listener: Called with each fault that the run survives.
    """

    def __init__(self, size: int, limit: int, warn: Callable[[str], None]) -> None:
        self._counts, self._limit, self._warn = np.zeros(size, int), limit, warn
        self._total, self.latest = 0, ""
        self.listener: Callable[[str], None] = lambda _: None

    def add(self, index: int, blame: str, consequence: str, crash: str | None = None) -> None:
        """Counts an episode with a fault. After a crash, `crash` is its traceback, or ""."""
        self._counts[index] += 1
        self.latest = blame
        if self._counts[index] > self._limit:
            message = (
                f"{blame} Stopped after faults in {self._counts[index]} episodes in a row "
                "(max_env_faults). Fix the environment, then resume."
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
            more = f"This is fault {self._total}. From now on, every {_THEN_EVERY}th is printed."
            self._warn(f"{blame} {consequence} {more}")

    def end(self, index: int | np.ndarray) -> None:
        self._counts[index] = 0
