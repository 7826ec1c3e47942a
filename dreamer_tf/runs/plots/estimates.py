"""Statistics over tasks and seeds, with stratified bootstrap intervals (Agarwal et al., 2021)."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

Statistic = Literal["mean", "median", "iqm"]

_RESAMPLES = 2000


class Estimate(NamedTuple):
    """A value, and the ends of its 95% interval."""

    value: float
    low: float
    high: float


def estimate(tasks: Sequence[Sequence[float]], statistic: Statistic) -> Estimate:
    """From each task's scores, one for each seed. Seeds are resampled within their task.

    The same scores always give the same interval.
    """
    rng, scores = np.random.default_rng(0), [np.sort(seeds) for seeds in tasks]
    resampled = [rng.choice(seeds, (_RESAMPLES, len(seeds))) for seeds in scores]
    low, high = np.percentile(_aggregate(resampled, statistic), [2.5, 97.5])
    return Estimate(float(_aggregate(scores, statistic)), float(low), float(high))


def _aggregate(tasks: Sequence[np.ndarray], statistic: Statistic) -> np.ndarray:
    """Each task has its seeds along the last axis."""
    if statistic == "iqm":
        from scipy.stats import trim_mean  # It takes a second to import.

        return trim_mean(np.concatenate(tasks, axis=-1), 0.25, axis=-1)
    if statistic == "median" and len(tasks) == 1:
        return np.median(tasks[0], axis=-1)
    means = [seeds.mean(axis=-1) for seeds in tasks]
    return np.median(means, axis=0) if statistic == "median" else np.mean(means, axis=0)
