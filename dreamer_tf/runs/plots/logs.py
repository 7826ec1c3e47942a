"""Reads curves from a log's rows, even while a trainer writes to it."""

import array
import collections
import json
import math
import os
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
from dreamer_tf.settings.tables import csv_rows

Row = dict[str, Any]
Aliases = Sequence[tuple[str, str]]  # Pairs of our name for a column, and a log's.

_MOST_BYTES = 2**30
_SETTLING_SECONDS = 1.0  # Ample for a writer that takes no lock to end its row.

FILES = ("metrics.jsonl", "progress.csv", "scores.jsonl")

AFTER_WARM_UP = "total_timestep"  # A progress.csv's count of steps since the warm-up.
OFFICIAL_RETURN = "episode/score"  # The official program's returns, of training episodes.
# For each column of returns, the one that counts the episodes that had no score.
UNSCORED = {f"{kind}/return": f"{kind}/unscored" for kind in ("test", "train", "cut")}
EPISODES = "train/episodes"  # In a line whose other `train/` columns are means, their number.
SB3_STEP, BEHAVIOR_RETURN = "time/total_timesteps", "Environment/Cumulative Reward"
_STEPS = ("step", "sampler/total-samples", AFTER_WARM_UP, SB3_STEP)
_ALWAYS_KEPT = ("step", "train/return", "remedies", EPISODES, *UNSCORED.values())


def _successes(*forms: str) -> tuple[str, ...]:
    return tuple(form.format(key) for form in forms for key in ("success", "is_success"))


# The systems' names for one quantity. Each finds the first that a file has.
_SYNONYMS = (
    _STEPS,
    (
        "train/return",
        "training/episode-reward-mean",
        BEHAVIOR_RETURN,
        OFFICIAL_RETURN,
        "rollout/ep_rew_mean",
        "charts/episodic_return",
    ),
    # Not CleanRL's eval/episodic_return, whose step is the number of the episode.
    ("test/return", "evaluation/episode-reward-mean", "average_return", "eval/mean_reward"),
    _successes("test/{}", "evaluation/environment_infos/{}-last-mean", "eval/{}_rate"),
    _successes(
        "train/{}", "training/environment_infos/{}-last-mean", "Environment/{}", "rollout/{}_rate"
    ),
    ("train/unscored", "training/unscored-episodes", "Environment/Unscored Episodes"),
    ("test/unscored", "evaluation/unscored-episodes", "unscored"),
    ("remedies", "guard/remedies", "Guard/remedies"),
)


class _Column:
    """A column's filled cells, by the number of their row. One that is not a number is NaN."""

    def __init__(self) -> None:
        self.rows, self.values = array.array("I"), array.array("d")
        self.unusable: Any = None  # The first such cell.
        self.misspelt = ""  # The first that has a digit, and so may be a number in another form.

    def add(self, row: int, cell: Any) -> None:
        self.rows.append(row)
        self.values.append(value := number(cell))
        if math.isnan(value):
            self.unusable = cell if self.unusable is None else self.unusable
            if not self.misspelt and isinstance(cell, str) and any(map(str.isdigit, cell)):
                self.misspelt = cell

    def at(self, rows: np.ndarray) -> np.ndarray:
        own = np.asarray(self.rows)
        if np.array_equal(own, rows):
            return np.asarray(self.values)
        if not len(own):
            return np.full(len(rows), np.nan)
        places = np.searchsorted(own, rows).clip(max=len(own) - 1)
        return np.where(own[places] == rows, np.asarray(self.values)[places], np.nan)


class Log:
    """Reads a log, and keeps only the `wanted` columns and the few that qualify them.

    Args:
        warm_up: Steps before training, for a table that counts only those after them.
        rows: Its rows, unless `path` is one of `FILES`.
        is_ordered: Whether the rows are in the order of training.

    Attributes:
        columns: The names of all its columns.
    """

    def __init__(
        self,
        path: Path,
        wanted: Iterable[str],
        warm_up: float = 0,
        rows: Iterable[Row] | None = None,
        aliases: Aliases = (),
        is_ordered: bool = True,
    ) -> None:
        self.path, self.is_ordered, self._aliases, self._count = path, is_ordered, aliases, 0
        self._kept = {each for name in (*wanted, *_ALWAYS_KEPT) for each in self._names_for(name)}
        # Offline lines count updates, and share no axis with those that count steps.
        self._parts = [(set[str](), collections.defaultdict[str, _Column](_Column)) for _ in (0, 1)]
        self.columns, self._cells = self._parts[0]
        if rows is None:
            rows = table_rows(path) if path.suffix == ".csv" else json_rows(path)
        for row in rows:
            self.add(row)
        if warm_up and self.column("step") == AFTER_WARM_UP:
            self.columns.add("step")
            after, steps = self._cells[AFTER_WARM_UP], self._cells["step"]
            steps.rows = after.rows
            steps.values = array.array("d", (x + warm_up for x in after.values))

    def add(self, row: Row) -> None:
        self.columns, self._cells = self._parts["offline" in row]
        self.columns.update(row)
        for name in self._kept.intersection(row):
            if row[name] not in (None, ""):
                self._cells[name].add(self._count, row[name])
        self._count += 1

    def column(self, name: str) -> str:
        """Returns this log's name for `name`, or `name` if it has none."""
        return next((each for each in self._names_for(name) if each in self.columns), name)

    def has(self, name: str) -> bool:
        return self.column(name) in self.columns

    def total(self, name: str) -> float:
        return float(np.nansum(self._cells[self.column(name)].values))

    def curve(self, xaxis: str, yaxis: str) -> Curve | None:
        """Returns the rows in which both columns are finite, or None if there are none."""
        x, y, counts = (self._cells[self.column(name)] for name in (xaxis, yaxis, EPISODES))
        rows = np.intersect1d(x.rows, y.rows, assume_unique=True)
        if y.misspelt and not self.is_ordered:  # Leaving out only some values would bias the mean.
            raise UsageError(
                f"In {self.path}, {self.column(yaxis)} has {y.misspelt!r:.40}, which cannot be "
                "read as a number. Write it as a plain number, such as -12.5."
            )
        if unusable := int((flawed := np.isnan(x.at(rows)) | np.isnan(y.at(rows))).sum()):
            example = y.unusable if x.unusable is None else x.unusable
            Console().warn(
                f"Left out {unusable} row{'s' * (unusable > 1)} of {self.path} whose {xaxis} or "
                f"{yaxis} is not a finite number, such as {example!r:.40}."
            )
        rows = rows[~flawed]
        if self.is_ordered:
            rows = self._not_replaced(rows)
        elif len(np.unique(x.at(rows))) < len(rows):
            Console().warn(
                f"Rows of {self.path} with the same {xaxis} are averaged. If they are of different "
                "runs, call the column that tells them apart seed, method or task."
            )
        is_mean = self.has(EPISODES) and self.column(yaxis).startswith("train/") and y is not counts
        weights = np.fmax(counts.at(rows), 1) if is_mean else None
        return Curve(x.at(rows), y.at(rows), weights) if len(rows) else None

    def _not_replaced(self, rows: np.ndarray) -> np.ndarray:
        """Returns those of `rows` that still count.

        Where the step falls back, the run was resumed, and its new rows replace those from that
        step on. Other rows have no say in this: with several environments, the steps of training
        lines run ahead of those of episodes.
        """
        steps = self._cells[self.column("step")].at(rows)
        # A row stays unless a later fall takes the step back to its own, or further.
        falls = np.append(np.where(steps[1:] < steps[:-1], steps[1:], np.inf), np.inf)
        kept = rows[~(np.minimum.accumulate(falls[::-1])[::-1][: len(steps)] <= steps)]
        if 0 < len(kept) <= len(rows) / 2:  # Resuming costs a few rows, not half.
            Console().warn(
                f"Left out {len(rows) - len(kept)} of {len(rows)} points of {self.path}: the step "
                "falls back, so later rows replace them. Rows must be in the order of training."
            )
        return kept

    def _names_for(self, name: str) -> tuple[str, ...]:
        own = (column for ours, column in self._aliases if ours == name)
        return *own, name, *next((names for names in _SYNONYMS if name in names), ())


def number(value: Any) -> float:
    """Returns `value` if it is a finite number or the text of one, else NaN."""
    try:
        return float(value) if math.isfinite(float(value)) else math.nan
    except (TypeError, ValueError, OverflowError):
        return math.nan


def read_json(path: Path, compact: Callable[[Row], Any] = dict) -> Any:
    try:
        return parse_json(read_text(path, _MOST_BYTES), compact=compact)
    except ValueError as error:
        raise UsageError(f"{path} is not valid JSON: {error}.") from None


def json_rows(path: Path) -> Iterator[Row]:
    damaged = array.array("I")
    with reading(path), path.open(encoding="utf-8-sig") as file:
        for position, line in enumerate(iter(lambda: file.readline(_MOST_BYTES), ""), start=1):
            if len(line) == _MOST_BYTES:
                limit = f"{_MOST_BYTES / 2**20:g} MiB"
                raise UsageError(f"A line of {path} is larger than the limit of {limit}.")
            try:
                row = json.loads(line)
            except (ValueError, RecursionError):
                row = None
            if isinstance(row, dict):
                yield row
            elif line.strip() and line.endswith("\n"):  # A line with no end is still being written.
                damaged.append(position)
    _warn_of_lines(path, damaged, "not a JSON object")


def table_rows(path: Path, may_be_cut: bool = True) -> Iterator[Row]:
    """Yields each row of a CSV file once the next has come, since the last may be cut short."""
    damaged, last_two = array.array("I"), collections.deque[Row](maxlen=2)
    with reading(path), path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        has_line_end = os.pread(file.fileno(), 1, max(0, size - 1)) in b"\r\n"
    _, header = next(rows := csv_rows(path), (0, []))
    for position, cells in rows:
        if len(cells) > len(header):
            damaged.append(position)
        elif cells != header:  # Files that were joined repeat it.
            yield from list(last_two)[-1:]
            last_two.append(dict(zip(header, cells, strict=False)))
    _warn_of_lines(path, damaged, "more cells than the header has")
    is_open = may_be_cut and last_two and not (has_line_end and path.stat().st_size == size)
    if is_open and (_looks_cut(list(last_two), header) or _is_being_written(path, size)):
        last_two[-1].popitem()  # It may be the first digits of a longer number.
    yield from list(last_two)[-1:]


def _looks_cut(rows: Sequence[Row], header: Sequence[str]) -> bool:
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
