"""Compares runs: the steps and seeds that count, all tasks together, and the lines to draw."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dreamer_tf.errors import UsageError
from dreamer_tf.runs.console import Console
from dreamer_tf.runs.plots.config import PlotConfig
from dreamer_tf.runs.plots.curves import (
    Caveats,
    Curve,
    Panel,
    Statistic,
    at,
    binned,
    estimate,
    spread,
)

_USUAL = 3  # So many runs that end together outweigh a single one that goes on.
TITLE = "all tasks"
NORMALIZED = f"{TITLE}, normalised"
_MOST_POINTS = 200  # Of a line with intervals, since each point is resampled.


class Window(NamedTuple):
    """A span along x, with both ends. A run that ends before `needed` is short."""

    start: float
    stop: float
    needed: float

    def in_table(self, runs: Sequence[Curve]) -> list[bool]:
        """Whether each run counts in the table: it is not short, and has a point in the span."""
        return [
            bool(xs.max() >= self.needed and ((self.start <= xs) & (xs <= self.stop)).any())
            for xs, _ in runs
        ]

    def in_curve(self, runs: Sequence[Curve]) -> list[bool]:
        """Whether each seed counts in its method's curve. A short method keeps its longest."""
        ends = [float(run.xs.max()) for run in runs]
        needed = self.needed if max(ends) >= self.needed else tenth_before(_end(ends))
        return [end >= needed for end in ends]


def window_of(panel: Panel, config: PlotConfig) -> Window:
    """Returns --window, or else the last tenth of the task's full length."""
    span = config.window if config.table else config.xlim
    limit = span[1] if span else math.inf
    groups = (panel.runs or panel.baseline_runs).values()
    end = _end([min(float(run.xs.max()), limit) for runs in groups for run in runs] or [0])
    start, stop = config.window or (tenth_before(end), end)
    return Window(start, stop, tenth_before(end))


def notices(panel: Panel, config: PlotConfig) -> Iterator[str]:
    """Names each seed that is left out, and each that goes far beyond a table's own window."""
    window, x = window_of(panel, config), config.xaxis
    is_default = config.table and not config.window
    span = f"{window.start:.12g} to {window.stop:.12g}"
    hint = " --window chooses other steps." if config.table else " --aggregate none draws it."
    where = panel.task
    if config.aggregate == "none" and not config.table:  # The task's own panel shows every run.
        where, hint = TITLE, ""
    for method, runs in panel.curves.items():
        counted = window.in_table(runs) if config.table else window.in_curve(runs)
        for name, run, counts in zip(panel.names(method), runs, counted, strict=True):
            end = float(run.xs.max())
            left_out = f"Left {name} out of {method} on {where}"
            if not counts and end < window.needed:
                yield f"{left_out}: it ends at {x} {end:.12g}, short of {window.needed:.12g}.{hint}"
            elif not counts:
                yield f"{left_out}: it has no point from {x} {span}."
            elif is_default and method in panel.runs and tenth_before(end) > window.stop:
                yield f"{name} goes on to {x} {end:.12g}, but counts from {span}.{hint}"


def _end(ends: Sequence[float]) -> float:
    """Returns the full length of runs with these `ends`: the longest's, unless it stands alone."""
    longest, *others = sorted(ends, reverse=True)
    together = [end for end in others if end >= tenth_before(others[0])]
    is_exception = len(together) >= _USUAL and others[0] < tenth_before(longest)
    return others[0] if is_exception else longest


def tenth_before(x: float) -> float:
    return x - abs(x) / 10


class Overall(NamedTuple):
    """All tasks together: for each method, its runs in each of one column's panels."""

    title: str
    runs: dict[str, list[list[Curve]]]


def overall(panels: Sequence[Panel], normalize: tuple[str, str] | None) -> Overall:
    """Collects the methods that have every task, with the baselines `normalize` at 0 and 1."""
    scales, runs = [_normalization(panel, normalize) for panel in panels], {}
    for method in dict.fromkeys(name for panel in panels for name in panel.curves):
        if lacking := [panel.task for panel in panels if method not in panel.curves]:
            Console().warn(f"{method} is left out of {TITLE}, since it has no run on {lacking[0]}.")
            continue
        runs[method] = [
            [Curve(xs, (ys - zero) / (one - zero)) for xs, ys in panel.curves[method]]
            for panel, (zero, one) in zip(panels, scales, strict=True)
        ]
    if not any(panel.curves for panel in panels):
        Console().warn("--overall needs runs or curves, and takes no baseline that is one number.")
    return Overall(NORMALIZED if normalize else TITLE, runs)


def _normalization(panel: Panel, names: tuple[str, str] | None) -> tuple[float, float]:
    if not names:
        return 0, 1
    for name in names:
        if name not in panel.references:
            raise UsageError(f"--normalize: --scores has no score of {name} on {panel.task}.")
    zero, one = (panel.references[name] for name in names)
    if zero == one:
        raise UsageError(f"--normalize: {' and '.join(names)} have the same score on {panel.task}.")
    return zero, one


class Line(NamedTuple):
    """The curve of a method, with the two edges of its `band`, or of a single run."""

    method: str
    xs: np.ndarray
    ys: np.ndarray
    band: tuple[np.ndarray, np.ndarray] | None = None
    caveats: Caveats = Caveats()


class Chart(NamedTuple):
    """What one pair of axes shows. `levels` are the baselines that are one number."""

    title: str
    column: str
    lines: list[Line]
    levels: dict[str, float]


def charts(panels: Sequence[Panel], together: Overall | None, config: PlotConfig) -> list[Chart]:
    """Returns the charts of one column. Baselines come first, to lie below the runs."""
    found, windows = [], [window_of(panel, config) for panel in panels]
    for panel, window in zip(panels, windows, strict=True):
        methods = *panel.baseline_runs, *sorted(panel.runs)
        lines = [line for name in methods for line in _lines_of(name, panel, window, config)]
        found.append(Chart(panel.task, panel.column, lines, panel.baseline_scores))
    if together and config.statistic:
        lines = []
        for name, tasks in together.runs.items():
            counted = list(map(Window.in_curve, windows, tasks))
            curves = [
                binned(list(runs), config.bins) for runs in map(itertools.compress, tasks, counted)
            ]
            caveats = Caveats.joined(
                p.caveats(name, c) for p, c in zip(panels, counted, strict=True)
            )
            lines.append(_estimated(name, curves, config.statistic)._replace(caveats=caveats))
        for line in (line for line in lines if not len(line.xs)):
            Console().warn(f"{line.method} has no curve of {together.title}, which share no step.")
        if lines := [line for line in lines if len(line.xs)]:
            found.append(Chart(together.title, panels[0].column, lines, {}))
    return found


def _lines_of(name: str, panel: Panel, window: Window, config: PlotConfig) -> Iterator[Line]:
    runs = panel.curves[name]
    if config.aggregate == "none":
        for folder, curve in zip(panel.names(name), binned(runs, config.bins), strict=True):
            yield Line(name, curve.xs, curve.ys, caveats=Caveats(tuple({folder} & panel.remedied)))
        return
    caveats = panel.caveats(name, counted := window.in_curve(runs))
    curves = binned(list(itertools.compress(runs, counted)), config.bins)
    ends = [curve.xs[-1] for curve in curves]
    if min(ends) < tenth_before(min(max(ends), config.xlim[1] if config.xlim else np.inf)):
        Console().warn(
            f"Beyond {config.xaxis} {min(ends):.12g}, the curve of {name} on {panel.task} is "
            f"over fewer than its {len(curves)} seeds. --aggregate none shows each."
        )
    if config.statistic:
        yield _estimated(name, [curves], config.statistic)._replace(caveats=caveats)
    else:
        xs, mean, deviation = spread(curves)
        yield Line(name, xs, mean, (mean - deviation, mean + deviation), caveats)


def _estimated(name: str, tasks: Sequence[Sequence[Curve]], statistic: Statistic) -> Line:
    """Estimates a line wherever each task has a run. A run counts from its first x to its last."""
    xs = np.unique(np.concatenate([run.xs for runs in tasks for run in runs]))
    for runs in tasks:
        xs = xs[np.any([(run.xs[0] <= xs) & (xs <= run.xs[-1]) for run in runs], axis=0)]
    xs = xs[np.linspace(0, len(xs) - 1, min(len(xs), _MOST_POINTS)).round().astype(int)]
    scores = [np.stack([at(run, xs) for run in runs], axis=1) for runs in tasks]  # [X, seeds]
    points = [
        estimate([row[~np.isnan(row)] for row in rows], statistic)
        for rows in zip(*scores, strict=True)
    ]
    ys, low, high = np.reshape(points, (-1, 3)).T
    return Line(name, xs, ys, (low, high))
