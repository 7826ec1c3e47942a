"""The arithmetic of curves: bins, and statistics over seeds and tasks."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

Statistic = Literal["mean", "median", "iqm"]

_RESAMPLES = 2000
_MOST_POINTS = 200  # Of a line with intervals, since each point is resampled.


class Curve(NamedTuple):
    """One run's points: two finite float64 arrays `[N]`, with N above 0, in any order.

    Attributes:
        weights: The number of episodes in each point, if those are means and the log counts them.
    """

    xs: np.ndarray
    ys: np.ndarray
    weights: np.ndarray | None = None


def binned(runs: Sequence[Curve], width: float) -> list[Curve]:
    """Averages each run within right-closed bins, or with width 0, at each x. Sorts by x.

    Bin k is `(first + (k - 1) * width, first + k * width]` and stands at its right edge. `first` is
    the least x of all runs, so that seeds share their edges. The last bin stands at the greatest x,
    so that no curve shows steps that were not taken.
    """
    first, last = min(run.xs.min() for run in runs), max(run.xs.max() for run in runs)
    result = []
    for xs, ys, weights in runs:
        if width:
            # Rounded, or an x on an edge could slip into the next bin: 2.1 / 0.3 is above 7.
            xs = np.minimum(first + np.ceil(np.round((xs - first) / width, 9)) * width, last)
        places, index = np.unique(xs, return_inverse=True)
        counts = np.bincount(index, weights)
        means = np.bincount(index, ys if weights is None else ys * weights) / counts
        result.append(Curve(places, means, None if weights is None else counts))
    return result


def spread(runs: Sequence[Curve]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns every x of the sorted `runs`, with the mean and the population deviation there.

    A run counts from its first x to its last, and is interpolated between its points. Otherwise the
    mean of seeds that log at different steps would jump from one seed to the next.
    """
    xs = np.unique(np.concatenate([run.xs for run in runs]))
    # Each pass interpolates anew, since all runs together would take `[runs, X]` of memory.
    counts = sum(~np.isnan(_at(run, xs)) for run in runs)
    mean = np.divide(sum(np.nan_to_num(_at(run, xs)) for run in runs), counts)
    squares = sum(np.nan_to_num(_at(run, xs) - mean) ** 2 for run in runs)
    return xs, mean, np.sqrt(squares / counts)


def _at(run: Curve, xs: np.ndarray) -> np.ndarray:
    """Interpolates the sorted `run` at `xs`, with NaN outside it."""
    return np.interp(xs, run.xs, run.ys, left=np.nan, right=np.nan)


def mean_within(run: Curve, start: float, stop: float) -> float:
    """Averages a run's evaluations within `[start, stop]`, where it must have a point."""
    [(xs, ys, weights)] = binned([run], 0)
    inside = (start <= xs) & (xs <= stop)
    return float(np.average(ys[inside], weights=None if weights is None else weights[inside]))


def estimate(tasks: Sequence[Sequence[float]], statistic: Statistic) -> tuple[float, float, float]:
    """Estimates a statistic over tasks by a stratified bootstrap (Agarwal et al., 2021).

    Returns the value and the ends of its 95% interval. Seeds are resampled within their task. The
    same scores always give the same interval.
    """
    rng, scores = np.random.default_rng(0), [np.sort(seeds) for seeds in tasks]
    resampled = [rng.choice(seeds, (_RESAMPLES, len(seeds))) for seeds in scores]
    low, high = np.percentile(_aggregate(resampled, statistic), [2.5, 97.5])
    return float(_aggregate(scores, statistic)), float(low), float(high)


def estimated(tasks: Sequence[Sequence[Curve]], statistic: Statistic) -> tuple[np.ndarray, ...]:
    """Returns xs at which each task has a sorted run, and the three parts of `estimate` there."""
    xs = np.unique(np.concatenate([run.xs for runs in tasks for run in runs]))
    for runs in tasks:  # A run counts from its first x to its last.
        xs = xs[np.any([(run.xs[0] <= xs) & (xs <= run.xs[-1]) for run in runs], axis=0)]
    xs = xs[np.linspace(0, len(xs) - 1, min(len(xs), _MOST_POINTS)).round().astype(int)]
    scores = [np.stack([_at(run, xs) for run in runs], axis=1) for runs in tasks]  # [X, seeds]
    points = [
        estimate([row[~np.isnan(row)] for row in rows], statistic)
        for rows in zip(*scores, strict=True)
    ]
    return xs, *np.reshape(points, (-1, 3)).T


def _aggregate(tasks: Sequence[np.ndarray], statistic: Statistic) -> np.ndarray:
    """Computes the statistic over tasks, each with its seeds along the last axis."""
    if statistic == "iqm":
        return _interquartile_mean(tasks)
    if statistic == "median" and len(tasks) == 1:
        return np.median(tasks[0], axis=-1)
    means = [seeds.mean(axis=-1) for seeds in tasks]
    return np.median(means, axis=0) if statistic == "median" else np.mean(means, axis=0)


def _interquartile_mean(tasks: Sequence[np.ndarray]) -> np.ndarray:
    """Averages the middle half of all runs. Tasks weigh the same, however many seeds each has."""
    scores, seeds = np.concatenate(tasks, axis=-1), np.array([task.shape[-1] for task in tasks])
    weights, cut = np.repeat(seeds.mean() / seeds, seeds), seeds.sum() // 4
    order = scores.argsort(axis=-1)
    edges = weights[order].cumsum(axis=-1).clip(cut, seeds.sum() - cut)
    return np.average(np.take_along_axis(scores, order, -1), -1, np.diff(edges, prepend=cut))
