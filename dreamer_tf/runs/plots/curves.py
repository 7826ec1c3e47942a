"""The arithmetic of curves: bins, and statistics over seeds and tasks."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import numpy as np

Statistic = Literal["mean", "median", "iqm"]

_RESAMPLES = 2000


class Curve(NamedTuple):
    """One run's points: two finite float64 arrays `[N]`, with N above 0, in any order."""

    xs: np.ndarray
    ys: np.ndarray


class Caveats(NamedTuple):
    """The runs that a result must name: those in it that had remedies, and those left out."""

    remedied: tuple[str, ...] = ()
    left_out: tuple[str, ...] = ()

    @classmethod
    def joined(cls, caveats: Iterable["Caveats"]) -> "Caveats":
        return cls(*(sum(names, ()) for names in zip(*caveats, strict=True)))

    def cells(self) -> dict[str, str]:
        """Returns the caveats as columns of a CSV file."""
        return {key: ", ".join(names) for key, names in self._asdict().items()}


@dataclasses.dataclass
class Panel:
    """All that is known of one `task` in one `column`, by the name of the method.

    Attributes:
        folders: The folder of each of `runs`.
        remedied: The folders of those runs whose settings the guard has changed.
        references: The scores of all baselines, whether or not they are shown.
    """

    task: str = ""
    column: str = ""
    runs: dict[str, list[Curve]] = dataclasses.field(default_factory=dict)
    baseline_runs: dict[str, list[Curve]] = dataclasses.field(default_factory=dict)
    baseline_scores: dict[str, float] = dataclasses.field(default_factory=dict)
    references: dict[str, float] = dataclasses.field(default_factory=dict)
    folders: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    remedied: set[str] = dataclasses.field(default_factory=set)

    @property
    def curves(self) -> dict[str, list[Curve]]:
        """The runs' methods in order, and then the baselines'."""
        return dict(sorted(self.runs.items())) | self.baseline_runs

    def names(self, method: str) -> list[str]:
        """Names each of a method's `curves`: its folder, or its place in a score file."""
        places = range(1, len(self.curves[method]) + 1)
        return self.folders.get(method) or [f"entry {place}" for place in places]

    def caveats(self, method: str, counted: Sequence[bool]) -> Caveats:
        """Returns the caveats of a result over those of a method's `curves` that are `counted`."""
        pairs = list(zip(self.names(method), counted, strict=True))
        return Caveats(
            tuple(name for name, counts in pairs if counts and name in self.remedied),
            tuple(name for name, counts in pairs if not counts),
        )


def binned(runs: Sequence[Curve], width: float) -> list[Curve]:
    """Averages each run within right-closed bins, or with width 0, at each x. Sorts by x.

    Bin k is `(first + (k - 1) * width, first + k * width]` and stands at its right edge. `first` is
    the least x of all runs, so that seeds share their edges. The last bin stands at the greatest x,
    so that no curve shows steps that were not taken.
    """
    first, last = min(run.xs.min() for run in runs), max(run.xs.max() for run in runs)
    result = []
    for xs, ys in runs:
        if width:
            # Rounded, or an x on an edge could slip into the next bin: 2.1 / 0.3 is above 7.
            xs = np.minimum(first + np.ceil(np.round((xs - first) / width, 9)) * width, last)
        places, index = np.unique(xs, return_inverse=True)
        result.append(Curve(places, np.bincount(index, ys) / np.bincount(index)))
    return result


def spread(runs: Sequence[Curve]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns every x of the sorted `runs`, with the mean and the population deviation there.

    A run counts from its first x to its last, and is interpolated between its points. Otherwise the
    mean of seeds that log at different steps would jump from one seed to the next.
    """
    xs = np.unique(np.concatenate([run.xs for run in runs]))
    # Each pass interpolates anew, since all runs together would take `[runs, X]` of memory.
    counts = sum(~np.isnan(at(run, xs)) for run in runs)
    mean = np.divide(sum(np.nan_to_num(at(run, xs)) for run in runs), counts)
    squares = sum(np.nan_to_num(at(run, xs) - mean) ** 2 for run in runs)
    return xs, mean, np.sqrt(squares / counts)


def at(run: Curve, xs: np.ndarray) -> np.ndarray:
    """Interpolates the sorted `run` at `xs`, with NaN outside it."""
    return np.interp(xs, *run, left=np.nan, right=np.nan)


def mean_within(run: Curve, start: float, stop: float) -> float:
    """Averages a run's evaluations within `[start, stop]`, where it must have a point."""
    [(xs, ys)] = binned([run], 0)
    return float(ys[(start <= xs) & (xs <= stop)].mean())


class Estimate(NamedTuple):
    """A value, and the ends of its 95% interval."""

    value: float
    low: float
    high: float


def estimate(tasks: Sequence[Sequence[float]], statistic: Statistic) -> Estimate:
    """Estimates a statistic over tasks by a stratified bootstrap (Agarwal et al., 2021).

    Seeds are resampled within their task. The same scores always give the same interval.
    """
    rng, scores = np.random.default_rng(0), [np.sort(seeds) for seeds in tasks]
    resampled = [rng.choice(seeds, (_RESAMPLES, len(seeds))) for seeds in scores]
    low, high = np.percentile(_aggregate(resampled, statistic), [2.5, 97.5])
    return Estimate(float(_aggregate(scores, statistic)), float(low), float(high))


def _aggregate(tasks: Sequence[np.ndarray], statistic: Statistic) -> np.ndarray:
    """Computes the statistic over tasks, each with its seeds along the last axis."""
    if statistic == "iqm":
        from scipy.stats import trim_mean  # It takes a second to import.

        return trim_mean(np.concatenate(tasks, axis=-1), 0.25, axis=-1)
    if statistic == "median" and len(tasks) == 1:
        return np.median(tasks[0], axis=-1)
    means = [seeds.mean(axis=-1) for seeds in tasks]
    return np.median(means, axis=0) if statistic == "median" else np.mean(means, axis=0)
