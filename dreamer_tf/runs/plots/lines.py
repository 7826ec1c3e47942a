"""The lines of a figure, as numbers."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dreamer_tf.runs.console import Console
from dreamer_tf.runs.plots.comparison import Overall, Window, tenth_before, window_of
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

_MOST_POINTS = 200  # Of a line with intervals, since each point is resampled.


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
