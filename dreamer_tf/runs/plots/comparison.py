"""Decides what is compared: the steps, the seeds that count, and all tasks together."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dreamer_tf.errors import UsageError
from dreamer_tf.runs.console import Console
from dreamer_tf.runs.plots.config import PlotConfig
from dreamer_tf.runs.plots.curves import Curve, Panel

_USUAL = 3  # So many runs that end together outweigh a single one that goes on.
TITLE = "all tasks"
NORMALIZED = f"{TITLE}, normalised"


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
