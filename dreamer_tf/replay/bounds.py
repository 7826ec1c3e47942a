"""Clips outliers in what is learnt from. Replay itself always holds the raw values.

An entry's ordinary size is the 90th percentile of its magnitudes other than 0, rounded up to a
power of two, and at least 1. A size that is rare among all rows must also have come in three
episodes. A value is an outlier if it is more than the square root of `outlier_factor` times
that, and outside any finite bounds that the environment has declared.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

REWARD = "reward"

Arrays = Mapping[str, np.ndarray]

# The upper edges of the histograms' bins. The last takes all that is larger, and is never ordinary.
_LOWEST_EXPONENT = -10
_EDGES = np.append(0, 2.0 ** np.arange(_LOWEST_EXPONENT, 66))
_TAIL, _RECURRING = 0.1, 3  # The share at or above the ordinary size, and the least count.
_MOST_NAMED = 10  # Outliers that get a warning.


class Limit(NamedTuple):
    """Clips values beyond `threshold` to `low` and `high`, each of one row's shape."""

    threshold: np.ndarray
    low: np.ndarray
    high: np.ndarray

    def __call__(self, values: Any, xp: Any = np) -> Any:
        """Returns the values with outliers clipped. `xp` is NumPy or its TensorFlow twin."""
        clipped = xp.minimum(xp.maximum(values, self.low), self.high)
        return xp.where(xp.abs(values) > self.threshold, clipped, values)


class OutlierBounds:
    """Keeps a histogram of each entry's magnitudes, and derives the limits for clipping from it.

    An outlier is clipped to two to four times the entry's largest other value, so it still stands
    out. For rewards, that limit grows tenfold with each further episode that has an outlier of the
    same sign, up to `factor` times the ordinary size: a single glitch does little, and a penalty
    that recurs counts in full.

    Args:
        factor: The `outlier_factor`. With 0, nothing is clipped.
        spaces: The Gymnasium spaces of the observations, for their declared bounds.
        warn: Gets a line for each of the first outliers.

    Attributes:
        limits: The limits by name. The dictionary is replaced whole, so another thread may read it.
    """

    def __init__(
        self,
        factor: float,
        spaces: Mapping[str, Any] | None = None,
        warn: Callable[[str], None] = lambda _: None,
    ) -> None:
        self._factor, self._warn, self._named = factor, warn, 0
        boxes = {name: space for name, space in (spaces or {}).items() if hasattr(space, "low")}
        self._declared = {name: _declared_size(box) for name, box in boxes.items()}
        self._counts: dict[str, np.ndarray] = {}  # `[2, *shape, bins]`: values, episodes' peaks.
        self._recurrences = np.zeros(2, int)  # Episodes with an outlying penalty, and a prize.
        self.limits: dict[str, Limit] = {}

    @classmethod
    def from_state(cls, state: Mapping[str, Any], factor: float | None = None) -> Self:
        """Rebuilds a checkpoint's bounds, with its own factor unless another is given."""
        bounds = cls(state["factor"] if factor is None else factor)
        bounds._declared = dict(state["declared"])
        bounds.restore(state)
        return bounds

    @property
    def is_empty(self) -> bool:
        return not self._counts

    @property
    def limits_met(self) -> dict[str, Limit]:
        """The `limits` that some value has exceeded."""
        return {
            name: limit
            for name, limit in self.limits.items()
            if self._counts[name][0][limit.threshold[..., None] < _EDGES].any()
        }

    def add(self, rows: Arrays, source: str = "", starts: Any = (0,)) -> None:
        """Counts an episode, or a part of one: observations `[T, ...]`, and perhaps its `REWARD`.

        Args:
            source: Where the rows are from, for warnings. With "", there are none.
            starts: The first row of each episode, if there are several.
        """
        rows = {name: x for name, x in rows.items() if x.dtype.kind == "f" and x.size}
        for name, values in rows.items():
            # An image's pixels share their counts.
            sizes = np.abs(values).reshape(-1, *values.shape[1:] if values.ndim <= 3 else ())
            peaks = np.fmax.reduceat(sizes, np.multiply(starts, len(sizes) // len(values)))
            counts = np.stack([_histogram(sizes), _histogram(peaks)])
            self._counts[name] = self._counts.get(name, 0) + counts
        self._update(rows)
        if REWARD in rows.keys() & self.limits.keys():
            threshold, rewards = self.limits[REWARD].threshold, rows[REWARD]
            is_beyond = np.array([rewards < -threshold, rewards > threshold]).reshape(2, -1)
            found = np.logical_or.reduceat(is_beyond, starts, axis=1).sum(axis=1)
            if found.any():
                self._recurrences = self._recurrences + found
                self._update({REWARD: rewards})
        if source:
            self.name_outliers(rows, source)

    def name_outliers(self, rows: Arrays, source: str) -> None:
        """Warns of the first outlier in each of these arrays."""
        for name, values in rows.items():
            bounded = self.bounded(name, values)
            # The first few rows of a run cannot show what is ordinary.
            if bounded is values or self._named == _MOST_NAMED or self._readings < _MOST_NAMED:
                continue
            for place in np.flatnonzero(np.isfinite(values) & (bounded != values))[:1]:
                row, entry = divmod(int(place), values[0].size)
                what = f"entry {entry} of {name}" if values[0].size > 1 else name
                self._named += 1
                more = " No more are listed." * (self._named == _MOST_NAMED)
                self._warn(
                    f"In {source}, {what} is {values.flat[place]:.3g} in row {row}, far beyond its "
                    f"other values. It is stored, but clipped to {bounded.flat[place]:.3g} for "
                    f"training (outlier_factor).{more}"
                )

    def bounded(self, name: str, values: np.ndarray) -> np.ndarray:
        """Clips the outliers in `values` `[..., *shape]`. With none, returns the same object."""
        limit = self.limits.get(name)
        if limit is None or not (np.abs(values) > limit.threshold).any():
            return values
        # An infinity is a fault, which must reach the guard.
        return np.where(np.isfinite(values), limit(values), values).astype(values.dtype)

    def apply(self, arrays: Arrays, *prefixes: str) -> dict[str, np.ndarray]:
        """Applies `bounded` to each array whose key is a known name, after one of `prefixes`."""
        bounded = dict(arrays)
        for name in self.limits:
            for key in (prefix + name for prefix in prefixes or ("",)):
                if key in arrays:
                    bounded[key] = self.bounded(name, arrays[key])
        return bounded

    def before(self, act: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a policy, so that its first argument, the observations, is clipped."""
        return lambda observations, *others: act(self.apply(observations), *others)

    def state(self) -> dict[str, Any]:
        return {
            "factor": self._factor,
            "declared": dict(self._declared),
            "counts": dict(self._counts),
            "recurrences": self._recurrences,
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        """Restores the counts. The factor and the declared bounds stay as they are."""
        self._counts, self._recurrences = dict(state["counts"]), state["recurrences"]
        self.limits = {}
        self._update(self._counts)

    @property
    def _readings(self) -> int:
        return max(int(counts[0].sum()) for counts in self._counts.values())

    def _update(self, names: Arrays) -> None:
        if self._factor:
            self.limits = self.limits | {name: self._limit(name) for name in names}

    def _limit(self, name: str) -> Limit:
        counts = self._counts[name][0]
        from_top, episodes = self._counts[name][..., ::-1].cumsum(-1)[..., ::-1]
        rows, nonzero = from_top[..., :1], from_top[..., 1:2]
        recurs = (episodes >= _RECURRING) | (from_top >= np.maximum(_TAIL * rows, _RECURRING))
        is_ordinary = (counts > 0) & (from_top >= _TAIL * nonzero) & recurs
        ordinary = (is_ordinary * _EDGES)[..., :-1].max(-1, initial=1)
        threshold = np.maximum(math.sqrt(self._factor) * ordinary, self._declared.get(name, 0))
        largest = (((counts > 0) & (threshold[..., None] > _EDGES / 2)) * _EDGES).max(-1)
        largest = np.where(largest > 0, largest, 1)
        low = high = 2 * largest
        if name == REWARD:
            grown = high * 10.0 ** np.clip(self._recurrences - 1, 0, 30)
            low, high = np.minimum(grown, np.maximum(self._factor * ordinary, largest))
        return Limit(*(np.asarray(part, np.float32) for part in (threshold, -low, high)))


def _histogram(sizes: np.ndarray) -> np.ndarray:
    """Counts the finite magnitudes `[N, *shape]` into bins `[*shape, bins]`."""
    columns = sizes.reshape(len(sizes), -1)
    fractions, exponents = np.frexp(columns)
    bins = np.clip(exponents + (fractions != 0.5) - _LOWEST_EXPONENT, 1, len(_EDGES) - 1)
    places = bins * (columns > 0) + len(_EDGES) * np.arange(columns.shape[1])
    counts = np.bincount(places[np.isfinite(columns)], minlength=columns.shape[1] * len(_EDGES))
    return counts.reshape(*sizes.shape[1:], -1)


def _declared_size(box: Any) -> np.ndarray:
    """Returns the largest magnitude within a Box's bounds, or 0 where it has none."""
    sizes = np.maximum(np.abs(box.low, dtype=float), np.abs(box.high, dtype=float))
    sizes = np.where(sizes <= _EDGES[-2], sizes, 0)
    return sizes if sizes.ndim < 3 else np.asarray(sizes.max())
