"""A trial's rows, in `result.json`, `progress.csv` and TensorBoard, as Ray Tune 1 wrote them."""

import csv
import io
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dreamer_tf.runs import storage

DROPPED = "result.dropped.json"  # Rows that came after the checkpoint from which a trial resumed.
_FORMULA = tuple("=+-@\t\r")
_INFOS = "/environment_infos/"


class Results:
    """Keeps the first `rows` rows that are there, and adds to them. New columns may come late."""

    def __init__(self, folder: Path, variant: Mapping[str, Any], rows: int) -> None:
        from dreamer_tf.runs.board import Board  # It imports TensorFlow.

        self._json, self._csv, self._variant = (
            folder / "result.json",
            folder / "progress.csv",
            variant,
        )
        # What follows the last line end was cut short by a crash.
        lines = self._json.read_bytes().split(b"\n")[:-1] if self._json.exists() else []
        records = ((line, json.loads(line)) for line in lines)
        kept = [(line, row) for line, row in records if row["training_iteration"] <= rows]
        if len(kept) < len(lines):
            with (folder / DROPPED).open("ab") as file:
                file.writelines(line + b"\n" for line in lines[len(kept) :])
        with storage.atomic(self._json) as file:
            file.writelines(line + b"\n" for line, _ in kept)
        self._rows = [flat({k: v for k, v in row.items() if k != "config"}) for _, row in kept]
        self._columns: list[str] = []
        self._write_table()
        self._board = Board(folder)

    def add(self, row: Mapping[str, Any]) -> None:
        row = _as_json(row)
        with self._json.open("a", encoding="utf-8") as file:
            file.write(json.dumps({**row, "config": self._variant}, default=repr) + "\n")
        columns = flat(row)
        self._rows.append(columns)
        if columns.keys() - self._columns:
            self._write_table()
        else:
            with self._csv.open("a", encoding="utf-8", newline="") as file:
                csv.writer(file).writerow(_as_cells(map(columns.get, self._columns)))
        numbers = {key: value for key, value in columns.items() if isinstance(value, int | float)}
        self._board.scalars(row["training_iteration"], "ray/tune", numbers)

    def close(self) -> None:
        self._board.close()

    def _write_table(self) -> None:
        keys = dict.fromkeys(key for row in self._rows for key in row)
        self._columns = sorted(keys, key=lambda key: ("/" in key) + (_INFOS in key))
        text = io.StringIO()
        if self._rows:
            lines = (map(row.get, self._columns) for row in self._rows)
            csv.writer(text).writerows(map(_as_cells, [self._columns, *lines]))
        with storage.atomic(self._csv) as file:
            file.write(text.getvalue().encode())


def _as_cells(values: Iterable[Any]) -> list[Any]:
    """A spreadsheet would run text that begins like a formula."""
    return [f"'{v}" if isinstance(v, str) and v.startswith(_FORMULA) else v for v in values]


def _as_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _as_json(child) for key, child in value.items()}
    value = np.asarray(value).tolist() if hasattr(value, "__array__") else value
    return None if isinstance(value, float) and not math.isfinite(value) else value


def flat(row: Mapping[str, Any]) -> dict[str, Any]:
    return dict(_leaves(row, ""))


def _leaves(node: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in node.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{key}/")
        else:
            yield prefix + key, value
