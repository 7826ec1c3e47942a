"""Reads a curve from `metrics.jsonl` or `progress.csv`, even while a trainer writes to it."""

import csv
import io
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from dreamer_tf.errors import UsageError
from dreamer_tf.runs.console import Console
from dreamer_tf.runs.plots.curves import Curve
from dreamer_tf.settings.files import parse_json, read_text

_MOST_BYTES = 2**30

FILES = ("metrics.jsonl", "progress.csv")

# Dreamer's and softlearning's names for one quantity. Either finds the other.
_SYNONYMS = (
    ("step", "total_timestep"),
    ("test/return", "evaluation/episode-reward-mean"),
    ("train/return", "training/episode-reward-mean"),
)


class Log:
    """The rows of one file."""

    def __init__(self, path: Path) -> None:
        self._rows = list(_csv_rows(path) if path.suffix == ".csv" else _json_rows(path))
        self.columns = {name for row in self._rows for name in row}

    def column(self, name: str) -> str:
        """This file's name for `name`, or `name` if it has none."""
        synonyms = next((pair for pair in _SYNONYMS if name in pair), ())
        return next((each for each in (name, *synonyms) if each in self.columns), name)

    def curve(self, xaxis: str, yaxis: str) -> Curve | None:
        """The rows in which both columns are finite, or None if there are none.

        Where the step falls back, the run was resumed, and its new rows replace those from that
        step on. Other rows have no say in this: with several environments, the steps of training
        lines run ahead of those of episodes.
        """
        columns = [self.column(name) for name in ("step", xaxis, yaxis)]
        points: list[tuple[float, float, float]] = []
        for row in self._rows:
            step, x, y = (number(row.get(name)) for name in columns)
            if math.isnan(x) or math.isnan(y):
                continue
            if points and step < points[-1][0]:
                while points and step <= points[-1][0]:
                    points.pop()
            points.append((step, x, y))
        return Curve(*np.array(points).T[1:]) if points else None


def number(value: Any) -> float:
    """`value` if it is a finite number or the text of one, else NaN."""
    try:
        return float(value) if math.isfinite(float(value)) else math.nan
    except (TypeError, ValueError, OverflowError):
        return math.nan


def read_json(path: Path) -> Any:
    try:
        return parse_json(read_text(path, _MOST_BYTES))
    except ValueError as error:
        raise UsageError(f"{path} is not valid JSON: {error}.") from None


def _json_rows(path: Path) -> Iterator[dict[str, Any]]:
    lines = read_text(path, _MOST_BYTES).split("\n")
    damaged = []
    for position, line in enumerate(lines, start=1):
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):
            row = None
        if isinstance(row, dict):
            yield row
        elif line.strip() and position < len(lines):  # A line with no end is still being written.
            damaged.append(position)
    if damaged:
        more = f" and {len(damaged) - 1} more" if damaged[1:] else ""
        Console().warn(f"Left out line {damaged[0]}{more} of {path}: not a JSON object.")


def _csv_rows(path: Path) -> Iterator[dict[str, Any]]:
    text = read_text(path, _MOST_BYTES)
    try:
        lines = [cells for cells in csv.reader(io.StringIO(text)) if cells]
    except csv.Error as error:
        raise UsageError(f"{path} is not valid CSV: {error}.") from None
    if lines and not text.endswith("\n"):
        lines[-1].pop()  # It may be the first digits of a number that is still being written.
    return (dict(zip(lines[0], cells, strict=False)) for cells in lines[1:])
