"""What counts as an environment's fault, and how many of them a run bears."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from dreamer_tf.errors import SimulatorError, Unrecoverable

_FLOAT32_MAX = np.finfo(np.float32).max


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


class FaultStreaks:
    """For each of `size` environments, the episodes in a row that it has spoilt.

    Args:
        limit: One more stops the run.
    """

    def __init__(self, size: int, limit: int, warn: Callable[[str], None]) -> None:
        self._counts, self._limit, self._warn = [0] * size, limit, warn

    def add(self, index: int, blame: str, consequence: str, crash: str | None = None) -> None:
        """`crash` is the traceback, which may be empty, if the simulator itself has failed."""
        self._counts[index] += 1
        if self._counts[index] > self._limit:
            message = (
                f"{blame} Stopped, since it has spoilt {self._counts[index]} episodes in a row "
                "(max_env_faults). Mend it, then resume."
            )
            if crash is None:
                raise Unrecoverable(message)
            raise SimulatorError(f"{message}\n{crash}".rstrip())
        self._warn(f"{blame} {consequence}")

    def end(self, index: int) -> None:
        self._counts[index] = 0
