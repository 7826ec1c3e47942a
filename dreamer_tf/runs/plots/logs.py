"""Reads curves from `metrics.jsonl` or `progress.csv`, even while a trainer writes to it."""

import array
import collections
import csv
import json
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dreamer_tf.errors import UsageError
from dreamer_tf.runs.console import Console
from dreamer_tf.runs.folder import is_locked
from dreamer_tf.runs.plots.curves import Curve
from dreamer_tf.settings.files import parse_json, read_text, reading

_MOST_BYTES = 2**30
_SETTLING_SECONDS = 1.0  # Ample for a writer that takes no lock to end its row.
_SEPARATORS = {";": "semicolons", "\t": "tabs", "|": "bars", " ": "spaces"}

FILES = ("metrics.jsonl", "progress.csv", "scores.jsonl")

AFTER_WARM_UP = "total_timestep"  # A progress.csv's count of steps since the warm-up.
OFFICIAL_RETURN = "episode/score"  # The official program's returns, of training episodes.
# For each column of returns, the one that counts the episodes that had no score.
UNSCORED = {f"{kind}/return": f"{kind}/unscored" for kind in ("test", "train", "cut")}
_STEPS = ("step", "sampler/total-samples", AFTER_WARM_UP)
_TRAINING_RETURNS = ("training/episode-reward-mean", "Environment/Cumulative Reward")


def _successes(*forms: str) -> tuple[str, ...]:
    return tuple(form.format(key) for form in forms for key in ("success", "is_success"))


# The systems' names for one quantity. Each finds the first that a file has.
_SYNONYMS = (
    _STEPS,
    ("train/return", *_TRAINING_RETURNS, OFFICIAL_RETURN),
    ("test/return", "evaluation/episode-reward-mean", "average_return", OFFICIAL_RETURN),
    _successes("test/{}", "evaluation/environment_infos/{}-last-mean"),
    _successes("train/{}", "training/environment_infos/{}-last-mean", "Environment/{}"),
    ("train/unscored", "training/unscored-episodes", "Environment/Unscored Episodes"),
    ("test/unscored", "evaluation/unscored-episodes", "unscored"),
    ("remedies", "guard/remedies", "Guard/remedies"),
)


class _Column:
    """A column's filled cells, by the number of their row. One that is no number is NaN."""

    def __init__(self) -> None:
        self.rows, self.values = array.array("I"), array.array("d")
        self.unusable: Any = None  # The first such cell.

    def add(self, row: int, cell: Any) -> None:
        self.rows.append(row)
        self.values.append(value := number(cell))
        if math.isnan(value) and self.unusable is None:
            self.unusable = cell

    def at(self, rows: np.ndarray) -> np.ndarray:
        own = np.asarray(self.rows)
        if np.array_equal(own, rows):
            return np.asarray(self.values)
        if not len(own):
            return np.full(len(rows), np.nan)
        places = np.searchsorted(own, rows).clip(max=len(own) - 1)
        return np.where(own[places] == rows, np.asarray(self.values)[places], np.nan)


class Log:
    """One log file, of whose cells it keeps only the steps and the `wanted` columns.

    Args:
        warm_up: Steps before training, for a table that counts only those after them.

    Attributes:
        columns: The names of all its columns.
    """

    def __init__(self, path: Path, wanted: Iterable[str], warm_up: float = 0) -> None:
        self._path, kept = path, {each for name in ("step", *wanted) for each in _names_for(name)}
        # Offline lines count updates, and share no axis with those that count steps.
        parts = {
            kind: (set[str](), collections.defaultdict[str, _Column](_Column))
            for kind in (False, True)
        }
        is_offline = False
        for index, row in enumerate(_csv_rows(path) if path.suffix == ".csv" else json_rows(path)):
            names, cells = parts[is_offline := "offline" in row]
            names.update(row)
            for name in kept.intersection(row):
                if row[name] not in (None, ""):
                    cells[name].add(index, row[name])
        self.columns, self._cells = parts[is_offline]
        if warm_up and self.column("step") == AFTER_WARM_UP:
            self.columns.add("step")
            after, steps = self._cells[AFTER_WARM_UP], self._cells["step"]
            steps.rows = after.rows
            steps.values = array.array("d", (x + warm_up for x in after.values))

    def column(self, name: str) -> str:
        """Returns this file's name for `name`, or `name` if it has none."""
        return next((each for each in _names_for(name) if each in self.columns), name)

    def total(self, name: str) -> float:
        return float(np.nansum(self._cells[self.column(name)].values))

    def curve(self, xaxis: str, yaxis: str) -> Curve | None:
        """Returns the rows in which both columns are finite, or None if there are none.

        Where the step falls back, the run was resumed, and its new rows replace those from that
        step on. Other rows have no say in this: with several environments, the steps of training
        lines run ahead of those of episodes.
        """
        step, x, y = (self._cells[self.column(name)] for name in ("step", xaxis, yaxis))
        rows = np.intersect1d(x.rows, y.rows, assume_unique=True)
        if unusable := int((flawed := np.isnan(x.at(rows)) | np.isnan(y.at(rows))).sum()):
            example = y.unusable if x.unusable is None else x.unusable
            Console().warn(
                f"Left out {unusable} row{'s' * (unusable > 1)} of {self._path} whose "
                f"{xaxis} or {yaxis} is no finite number, such as {example!r:.40}."
            )
        sound = rows[~flawed]
        steps = step.at(sound)
        # A row stays unless a later fall takes the step back to its own, or further.
        falls = np.append(np.where(steps[1:] < steps[:-1], steps[1:], np.inf), np.inf)
        rows = sound[~(np.minimum.accumulate(falls[::-1])[::-1][: len(steps)] <= steps)]
        if (replaced := len(sound) - len(rows)) > len(rows):  # Resuming costs a few rows, not most.
            Console().warn(
                f"Left out {replaced} of {len(sound)} points of {self._path}: the step "
                "falls back, so later rows replace them. Rows must be in the order of training."
            )
        return Curve(x.at(rows), y.at(rows)) if len(rows) else None


def _names_for(name: str) -> tuple[str, ...]:
    return name, *next((names for names in _SYNONYMS if name in names), ())


def number(value: Any) -> float:
    """Returns `value` if it is a finite number or the text of one, else NaN."""
    try:
        return float(value) if math.isfinite(float(value)) else math.nan
    except (TypeError, ValueError, OverflowError):
        return math.nan


def read_json(path: Path, compact: Callable[[dict[str, Any]], Any] = dict) -> Any:
    try:
        return parse_json(read_text(path, _MOST_BYTES), compact=compact)
    except ValueError as error:
        raise UsageError(f"{path} is not valid JSON: {error}.") from None


def _lines(path: Path) -> Iterator[str]:
    with reading(path), path.open(encoding="utf-8-sig") as file:
        while line := file.readline(_MOST_BYTES):
            if len(line) == _MOST_BYTES:
                raise UsageError(
                    f"A line of {path} is larger than the limit of {_MOST_BYTES / 2**20:g} MiB."
                )
            yield line


def json_rows(path: Path) -> Iterator[dict[str, Any]]:
    damaged = array.array("I")
    for position, line in enumerate(_lines(path), start=1):
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):
            row = None
        if isinstance(row, dict):
            yield row
        elif line.strip() and line.endswith("\n"):  # A line with no end is still being written.
            damaged.append(position)
    _warn_of_lines(path, damaged, "not a JSON object")


def _csv_rows(path: Path) -> Iterator[dict[str, Any]]:
    """Yields each row once the next has come, since the last may be cut short."""
    line, damaged, last_two = "", array.array("I"), collections.deque[dict[str, Any]](maxlen=2)
    with reading(path):
        size = path.stat().st_size
    reader, header, position = csv.reader(line := text for text in _lines(path)), list[str](), 0
    try:
        for cells in filter(any, reader):
            if not header:
                header = [name.strip() for name in cells]
            elif len(header) == 1 or header[0].startswith("sep="):
                found = next((name for mark, name in _SEPARATORS.items() if mark in header[0]), "")
                hint = f", and not by {found}" if found else ""
                raise UsageError(
                    f"{path} should begin with a line of column names, separated by commas{hint}."
                )
            elif any(cells[len(header) :]):
                damaged.append(reader.line_num)
            else:
                yield from list(last_two)[-1:]
                last_two.append(dict(zip(header, cells, strict=False)))
                position = reader.line_num
    except csv.Error as error:
        raise UsageError(f"{path} is not valid CSV: {error}.") from None
    _warn_of_lines(path, damaged, "more cells than the header has")
    has_open_row = last_two and position == reader.line_num and not line.endswith("\n")
    if has_open_row and (_looks_cut(list(last_two), header) or _is_being_written(path, size)):
        last_two[-1].popitem()  # It may be the first digits of a longer number.
    yield from list(last_two)[-1:]


def _looks_cut(rows: Sequence[dict[str, Any]], header: Sequence[str]) -> bool:
    """Whether the last row lacks cells, or ends in a step below that of the row before."""
    if header[-1] not in rows[-1]:
        return True
    ends = [number(row.get(header[-1])) for row in rows[-2:]]
    return header[-1] in _STEPS and ends[-1] < ends[0]


def _is_being_written(path: Path, size: int) -> bool:
    """Whether one of our trainers holds the folder, or the file soon has another `size`."""
    if is_locked(path.parent):
        return True
    age = max(0, time.time() - path.stat().st_mtime)
    time.sleep(max(0, _SETTLING_SECONDS - age))
    return path.stat().st_size != size


def _warn_of_lines(path: Path, positions: Sequence[int], problem: str) -> None:
    if positions:
        more = f" and {len(positions) - 1} more" if positions[1:] else ""
        Console().warn(f"Left out line {positions[0]}{more} of {path}: {problem}.")
