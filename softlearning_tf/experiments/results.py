"""A trial's rows, in `result.json`, `progress.csv` and TensorBoard, as Ray Tune 1 wrote them."""

import csv
import io
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dreamer_tf.runs import storage

DROPPED = "result.dropped.json"  # Rows that came after the checkpoint from which a trial resumed.
_FORMULA = tuple("=+-@\t\r")
_ITERATION = "training_iteration"
_INFOS = "/environment_infos/"


class Results:
    """Appends result rows. On resuming, it keeps the first `rows` that either file still has."""

    def __init__(self, folder: Path, variant: Mapping[str, Any], rows: int) -> None:
        from dreamer_tf.runs.board import Board  # It imports TensorFlow.

        self._json, self._csv = folder / "result.json", folder / "progress.csv"
        self._variant = variant
        self._rows = self._recovered(folder / DROPPED, rows)
        self._columns: list[str] = []
        self._write_table()
        self._board = Board(folder)

    def add(self, row: Mapping[str, Any]) -> None:
        row = _as_json(row)
        with self._json.open("a", encoding="utf-8") as file:
            file.write(json.dumps({**row, "config": self._variant}, default=repr) + "\n")
        columns = flat(row)
        self._rows.append(cells := _as_cells(columns))
        if cells.keys() - self._columns:
            self._write_table()
        else:
            with self._csv.open("a", encoding="utf-8", newline="") as file:
                csv.writer(file).writerow(map(cells.get, self._columns))
        numbers = {key: value for key, value in columns.items() if isinstance(value, int | float)}
        self._board.scalars(row[_ITERATION], "ray/tune", numbers)

    def close(self) -> None:
        self._board.close()

    def _recovered(self, dropped: Path, count: int) -> list[dict[str, Any]]:
        """Returns the first `count` rows' cells. Others, unreadable ones too, go to `dropped`."""
        lines = self._json.read_bytes().splitlines() if self._json.exists() else []
        records = [(line, *_from_line(line)) for line in lines if line.strip()]
        kept = [line for line, number, _ in records if number <= count]
        known = {number for _, number, _ in records if number < math.inf}
        for cells in self._table():
            if (number := _number_of(cells)) not in known:
                records.append((json.dumps(cells).encode(), number, cells))
        if gone := [line + b"\n" for line, number, _ in records if number > count]:
            with dropped.open("ab") as file:
                file.writelines(gone)
        with storage.atomic(self._json) as file:
            file.writelines(line + b"\n" for line in kept)
        records.sort(key=lambda record: record[1])
        return [cells for _, number, cells in records if number <= count]

    def _table(self) -> list[dict[str, Any]]:
        if not self._csv.exists():
            return []
        with self._csv.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            return list(csv.DictReader(file))

    def _write_table(self) -> None:
        keys = dict.fromkeys(key for row in self._rows for key in row)
        self._columns = sorted(keys, key=lambda key: ("/" in key) + (_INFOS in key))
        text = io.StringIO()
        if self._rows:
            lines = (map(row.get, self._columns) for row in self._rows)
            csv.writer(text).writerows([self._columns, *lines])
        with storage.atomic(self._csv) as file:
            file.write(text.getvalue().encode())


def _from_line(line: bytes) -> tuple[float, dict[str, Any]]:
    """Returns the iteration and cells of a line of `result.json`; infinity if it is damaged."""
    try:
        row = json.loads(line)
        return int(row[_ITERATION]), _as_cells(flat({k: row[k] for k in row if k != "config"}))
    except (ValueError, LookupError, TypeError):
        return math.inf, {}


def _number_of(cells: Mapping[Any, Any]) -> float:
    """Returns the iteration of a row of `progress.csv`, or infinity if the row is damaged."""
    is_whole = None not in (*cells, *cells.values())
    return int(text) if is_whole and (text := cells.get(_ITERATION, "")).isdecimal() else math.inf


def _as_cells(columns: Mapping[str, Any]) -> dict[str, Any]:
    """Quotes a name or a text that begins like a formula, which a spreadsheet would run."""

    def quoted(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA) else value

    return {quoted(name): quoted(value) for name, value in columns.items()}


def _as_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _as_json(child) for key, child in value.items()}
    value = np.asarray(value).tolist() if hasattr(value, "__array__") else value
    return None if isinstance(value, float) and not math.isfinite(value) else value


def flat(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns the leaves of nested dictionaries, under their keys joined by `/`."""
    leaves: dict[str, Any] = {}
    for key, value in tree.items():
        name = f"{prefix}{key}"
        leaves |= flat(value, f"{name}/") if isinstance(value, Mapping) else {name: value}
    return leaves
