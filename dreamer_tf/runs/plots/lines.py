"""The lines of a figure, as numbers."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dreamer_tf.runs.console import Console
from dreamer_tf.runs.plots import overall
from dreamer_tf.runs.plots.config import PlotConfig
from dreamer_tf.runs.plots.curves import Curve, Panel, at, binned, spread
from dreamer_tf.runs.plots.estimates import Statistic, estimate

_MOST_POINTS = 200  # Of a line with intervals, since each point is resampled.


class Line(NamedTuple):
    """A method's, with the two edges of its `band`; or else a single run's."""

    method: str
    xs: np.ndarray
    ys: np.ndarray
    band: tuple[np.ndarray, np.ndarray] | None = None


class Chart(NamedTuple):
    """What one pair of axes shows. `levels` are the baselines that are one number."""

    title: str
    column: str
    lines: list[Line]
    levels: dict[str, float]


def charts(
    panels: Sequence[Panel], together: overall.Overall | None, config: PlotConfig
) -> list[Chart]:
    """One column's. Baselines come first, to lie below the runs."""
    found = []
    for panel in panels:
        methods = *panel.baseline_runs.items(), *sorted(panel.runs.items())
        lines = [line for name, runs in methods for line in _lines_of(name, runs, config)]
        found.append(Chart(panel.task, panel.column, lines, panel.baseline_scores))
    if together and config.statistic:
        lines = [
            _estimated(name, [binned(runs, config.bins) for runs in tasks], config.statistic)
            for name, tasks in together.runs.items()
        ]
        for line in (line for line in lines if not len(line.xs)):
            Console().warn(f"{line.method} has no curve of {together.title}, which share no step.")
        if lines := [line for line in lines if len(line.xs)]:
            found.append(Chart(together.title, panels[0].column, lines, {}))
    return found


def _lines_of(name: str, runs: Sequence[Curve], config: PlotConfig) -> Iterator[Line]:
    curves = binned(runs, config.bins)
    if config.aggregate == "none":
        yield from (Line(name, *curve) for curve in curves)
    elif config.statistic:
        yield _estimated(name, [curves], config.statistic)
    else:
        xs, mean, deviation = spread(curves)
        yield Line(name, xs, mean, (mean - deviation, mean + deviation))


def _estimated(name: str, tasks: Sequence[Sequence[Curve]], statistic: Statistic) -> Line:
    """Wherever each task has a run. A run counts from its first x to its last."""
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
