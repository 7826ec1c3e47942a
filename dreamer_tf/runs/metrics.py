"""Running means, and `metrics.jsonl`."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any


class Means:
    """Averages metrics between two log lines."""

    def __init__(self) -> None:
        self._totals: dict[str, tuple[float, int]] = {}

    def add(self, metrics: Mapping[str, float]) -> None:
        """Adds values. One that is not finite, as an overflowed gradient's norm is, is left out."""
        for name, value in metrics.items():
            total, count = self._totals.setdefault(name, (0.0, 0))
            if math.isfinite(value):
                self._totals[name] = (total + float(value), count + 1)

    def count(self, name: str) -> int:
        """Returns how many values of that name were added since the last `take`."""
        return self._totals.get(name, (0.0, 0))[1]

    def take(self) -> dict[str, float]:
        """Returns the means and starts afresh."""
        means = {name: total / count for name, (total, count) in self._totals.items() if count}
        self._totals.clear()
        return means

    def state(self) -> dict[str, Any]:
        return dict(self._totals)

    def restore(self, state: Mapping[str, Any]) -> None:
        self._totals = {name: (total, count) for name, (total, count) in state.items()}


class MetricsFile:
    """Appends lines of strict JSON, after repairing a last line that a crash has cut short."""

    def __init__(self, path: Path) -> None:
        self._path = path
        content = path.read_bytes() if path.exists() else b""
        if tail := content.rpartition(b"\n")[2]:
            with path.open("ab") as file:
                if tail.rstrip().endswith(b"}"):
                    file.write(b"\n")
                else:
                    file.truncate(len(content) - len(tail))

    def write(self, step: int, metrics: Mapping[str, float]) -> None:
        """Appends a line, without the values that are not finite, since JSON has no NaN."""
        finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
        with self._path.open("a") as file:
            file.write(json.dumps({"step": step, **finite}) + "\n")
