"""A schedule for work that recurs at a fixed number of steps."""

from collections.abc import Mapping
from typing import Any


class Every:
    """Falls due at the first step that it sees, and then once for each `period` that has passed."""

    def __init__(self, period: int) -> None:
        self.period = period
        self.last: int | None = None

    def take(self, step: int) -> int:
        """Returns how often it has fallen due since the last call. Spare steps carry over."""
        if self.last is None:
            self.last = step
            return 1
        times = max(0, (step - self.last) // self.period)
        self.last += times * self.period
        return times

    def rewind(self, step: int) -> None:
        """Counts from `step`, if it has already seen later ones."""
        if self.last is not None:
            self.last = min(self.last, step)

    def is_due(self, step: int) -> bool:
        return self.last is None or step - self.last >= self.period

    def state(self) -> dict[str, Any]:
        return {"last": self.last}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.last = state["last"]
