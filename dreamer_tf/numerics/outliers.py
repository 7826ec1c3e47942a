"""How far a number may lie from others before it is taken for a fault. Imports no TensorFlow."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

_LARGEST = np.finfo(np.float32).max  # Stands for what is not finite, which JSON cannot hold.
_DOMINANT = 100  # Times the squared deviations of all the others, and also in absolute terms.


def limit_after(largest: np.ndarray, factor: float) -> np.ndarray:
    """The largest magnitude that is plausible for entries that have reached `largest`.

    An entry that has always been 0 has shown no scale. It may be a sparse reward, or a contact.
    """
    return np.where(largest > 0, factor * np.maximum(largest, 1), factor**2)


def without_lone_outliers(rows: np.ndarray, squares: np.ndarray | float = 0) -> np.ndarray:
    """`rows` `[N, D]` for a normaliser: a column's median replaces a value that would blind it.

    That is one value that by itself would multiply the column's deviation by ten or more.

    Args:
        squares: `[D]`, the summed squared deviations of the rows that came before.
    """
    if len(rows) < 3 or np.ptp(rows, axis=0).max(initial=0) <= _DOMINANT:
        return rows
    median = np.median(rows, axis=0)
    errors = np.square(rows - median, dtype=float)
    others = np.sort(errors, axis=0)[:-1].sum(axis=0) + squares
    return np.where(errors > _DOMINANT * np.maximum(others, _DOMINANT), median, rows)


class Poison(NamedTuple):
    """A stored reading that no update can take: one entry of a batch's `key`, and its magnitude."""

    key: str
    entry: int
    size: float

    def rows_in(self, column: np.ndarray) -> np.ndarray:
        """The rows of `column` `[N, ...]` in which that entry is as large, or not finite."""
        values = column.reshape(len(column), -1)[:, self.entry]
        return np.flatnonzero(~(np.abs(values) < self.size))


def poison_in(
    batch: Mapping[str, np.ndarray], leading: tuple[int, ...], factor: float, least: float = 0
) -> tuple[list[Poison], dict[str, np.ndarray]]:
    """Finds the readings far beyond the others of their entry. Also returns the batch without them.

    Args:
        leading: The shape of the batch's rows, such as `[B, T]`.
        least: Smaller readings are left alone.
    """
    found, cleaned = [], dict(batch)
    for key, values in batch.items():
        if values.dtype.kind != "f" or values.shape[: len(leading)] != leading:
            continue
        sizes = np.abs(values.reshape(math.prod(leading), -1))
        sizes = np.where(np.isfinite(sizes), sizes, _LARGEST)
        usual = np.quantile(sizes, 0.75, axis=0, method="lower").astype(float)
        wild = (sizes > np.maximum(limit_after(usual, factor), least)) | (sizes == _LARGEST)
        for entry in np.flatnonzero(wild.any(axis=0)).tolist():
            found.append(Poison(key, entry, float(sizes[wild[:, entry], entry].min())))
        cleaned[key] = np.where(wild.reshape(values.shape), 0, values)
    return found, cleaned
