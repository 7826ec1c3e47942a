"""Reads a curve from `metrics.jsonl` or `progress.csv`, even while a trainer writes to it."""

import csv
import io
import json
import math
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dreamer_tf.errors import UsageError
from dreamer_tf.runs.console import Console
from dreamer_tf.runs.folder import is_locked
from dreamer_tf.runs.plots.curves import Curve
from dreamer_tf.settings.files import parse_json, read_text

_MOST_BYTES = 2**30
_SETTLING_SECONDS = 1.0  # Ample for a writer that takes no lock to end its row.

FILES = ("metrics.jsonl", "progress.csv")

AFTER_WARM_UP = "total_timestep"  # softlearning's count of steps since the warm-up.
_STEPS = ("step", "sampler/total-samples", AFTER_WARM_UP)

# Dreamer's and softlearning's names for one quantity. Each finds the first that a file has.
_SYNONYMS = (
    _STEPS,
    ("test/return", "evaluation/episode-reward-mean"),
    ("train/return", "training/episode-reward-mean"),
    ("remedies", "guard/remedies", "Guard/remedies"),
)


class Log:
    """The rows of one file.

    Args:
        warm_up: Steps before training, for a table that counts only those after them.
    """

    def __init__(self, path: Path, warm_up: float = 0) -> None:
        self._path = path
        self.rows = list(_csv_rows(path) if path.suffix == ".csv" else _json_rows(path))
        if self.rows:  # Offline lines count updates, and share no axis with those that count steps.
            is_offline = "offline" in self.rows[-1]
            self.rows = [row for row in self.rows if ("offline" in row) == is_offline]
        self.columns = {name for row in self.rows for name in row}
        if warm_up and self.column("step") == AFTER_WARM_UP:
            self.columns.add("step")
            for row in self.rows:
                if not math.isnan(steps := number(row.get(AFTER_WARM_UP))):
                    row["step"] = steps + warm_up

    def column(self, name: str) -> str:
        """This file's name for `name`, or `name` if it has none."""
        synonyms = next((names for names in _SYNONYMS if name in names), ())
        return next((each for each in (name, *synonyms) if each in self.columns), name)

    def curve(self, xaxis: str, yaxis: str) -> Curve | None:
        """The rows in which both columns are finite, or None if there are none.

        Where the step falls back, the run was resumed, and its new rows replace those from that
        step on. Other rows have no say in this: with several environments, the steps of training
        lines run ahead of those of episodes.
        """
        columns = [self.column(name) for name in ("step", xaxis, yaxis)]
        points: list[tuple[float, float, float]] = []
        unusable, replaced = [], 0
        for row in self.rows:
            cells = [row.get(name) for name in columns]
            step, x, y = map(number, cells)
            if math.isnan(x) or math.isnan(y):
                if all(cell not in (None, "") for cell in cells[1:]):
                    unusable.append(cells[1 if math.isnan(x) else 2])
                continue
            if points and step < points[-1][0]:
                while points and step <= points[-1][0]:
                    points.pop()
                    replaced += 1
            points.append((step, x, y))
        if unusable:
            Console().warn(
                f"Left out {len(unusable)} row{'s' if unusable[1:] else ''} of {self._path} whose "
                f"{xaxis} or {yaxis} is no finite number, such as {unusable[0]!r:.40}."
            )
        if replaced > len(points):  # Resuming costs a few rows, not most.
            Console().warn(
                f"Left out {replaced} of {replaced + len(points)} points of {self._path}: the step "
                "falls back, so later rows replace them. Rows must be in the order of training."
            )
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
    _warn_of_lines(path, damaged, "not a JSON object")


def _csv_rows(path: Path) -> list[dict[str, Any]]:
    text = read_text(path, _MOST_BYTES)
    reader = csv.reader(io.StringIO(text))
    try:
        lines = [(reader.line_num, cells) for cells in reader if any(cells)]
    except csv.Error as error:
        raise UsageError(f"{path} is not valid CSV: {error}.") from None
    header = [name.strip() for name in lines.pop(0)[1]] if lines else []
    if len(header) == 1 and lines:
        raise UsageError(f"{path} should begin with a line of column names, separated by commas.")
    sound = {position: cells for position, cells in lines if not any(cells[len(header) :])}
    damaged = [position for position, _ in lines if position not in sound]
    _warn_of_lines(path, damaged, "more cells than the header has")
    rows = [dict(zip(header, cells, strict=False)) for cells in sound.values()]
    has_open_row = reader.line_num in sound and not text.endswith("\n")
    if has_open_row and (_looks_cut(rows, header) or _is_being_written(path, text)):
        rows[-1].popitem()  # It may be the first digits of a longer number.
    return rows


def _looks_cut(rows: Sequence[dict[str, Any]], header: Sequence[str]) -> bool:
    """Whether the last row lacks cells, or ends in a step below that of the row before."""
    if header[-1] not in rows[-1]:
        return True
    ends = [number(row.get(header[-1])) for row in rows[-2:]]
    return header[-1] in _STEPS and ends[-1] < ends[0]


def _is_being_written(path: Path, text: str) -> bool:
    """Whether one of our trainers holds the folder, or the file soon ceases to hold `text`."""
    if is_locked(path.parent):
        return True
    age = max(0, time.time() - path.stat().st_mtime)
    time.sleep(max(0, _SETTLING_SECONDS - age))
    return read_text(path, _MOST_BYTES) != text


def _warn_of_lines(path: Path, positions: Sequence[int], problem: str) -> None:
    if positions:
        more = f" and {len(positions) - 1} more" if positions[1:] else ""
        Console().warn(f"Left out line {positions[0]}{more} of {path}: {problem}.")
