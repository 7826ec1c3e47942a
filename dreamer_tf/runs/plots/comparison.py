"""Compares runs: the steps and seeds that count, all tasks together, and the lines to draw."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from dreamer_tf.errors import UsageError
from dreamer_tf.runs.console import Console
from dreamer_tf.runs.plots.config import PlotConfig
from dreamer_tf.runs.plots.curves import Curve, binned, estimated, spread

_USUAL = 3  # This many runs that end together outweigh a single longer one.
TITLE = "all tasks"
NORMALIZED = f"{TITLE}, normalised"
TRAINING_NOTE = "‡ Training returns are shown, since no evaluations were logged."


class Window(NamedTuple):
    """A span along x, with both ends. A run that ends before `needed` is short."""

    start: float
    stop: float
    needed: float

    def in_table(self, runs: Sequence[Curve]) -> list[bool]:
        """Whether each run counts in the table: it is not short, and has a point in the span."""
        return [
            bool(xs.max() >= self.needed and ((self.start <= xs) & (xs <= self.stop)).any())
            for xs, *_ in runs
        ]

    def in_curve(self, runs: Sequence[Curve]) -> list[bool]:
        """Whether each seed counts in its method's curve. A short method keeps its longest."""
        ends = [float(run.xs.max()) for run in runs]
        needed = self.needed if max(ends) >= self.needed else tenth_before(_end(ends))
        return [end >= needed for end in ends]


_EVERY_STEP = Window(-math.inf, math.inf, -math.inf)


@dataclasses.dataclass
class Panel:
    """The data of one `task` and one `column`, by the name of the method.

    Attributes:
        baseline_runs: Curves from score files and other programs. Only `runs` decide the window.
        folders: The folder of each run that has one.
        remedied: The folders of those runs whose settings the guard has changed.
        training: The folders of those runs that are shown by their training returns.
        references: The scores of all baselines, whether or not they are shown.
    """

    task: str = ""
    column: str = ""
    window: Window = _EVERY_STEP
    runs: dict[str, list[Curve]] = dataclasses.field(default_factory=dict)
    baseline_runs: dict[str, list[Curve]] = dataclasses.field(default_factory=dict)
    baseline_scores: dict[str, float] = dataclasses.field(default_factory=dict)
    references: dict[str, float] = dataclasses.field(default_factory=dict)
    folders: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    remedied: set[str] = dataclasses.field(default_factory=set)
    training: set[str] = dataclasses.field(default_factory=set)

    @property
    def curves(self) -> dict[str, list[Curve]]:
        """The runs' methods in order, and then the baselines'."""
        return dict(sorted(self.runs.items())) | self.baseline_runs

    def names(self, method: str) -> list[str]:
        """Names each of a method's `curves`: its folder, or its place in a score file."""
        places = range(1, len(self.curves[method]) + 1)
        return self.folders.get(method) or [f"entry {place}" for place in places]


class Caveats(NamedTuple):
    """The runs that need a footnote: changed by the guard, left out, or with training returns."""

    remedied: Sequence[str] = ()
    left_out: Sequence[str] = ()
    training: Sequence[str] = ()

    @classmethod
    def of(cls, panels: Sequence[Panel], runs: Sequence[str], left_out: Sequence[str] = ()) -> Self:
        remedied = [name for name in runs if any(name in panel.remedied for panel in panels)]
        training = [name for name in runs if any(name in panel.training for panel in panels)]
        return cls(remedied, left_out, training)


def marks(caveats: Sequence[Caveats]) -> str:
    """Returns what follows the name of a method whose results have those caveats."""
    return " †" * any(x.remedied for x in caveats) + " ‡" * any(x.training for x in caveats)


def counted(
    panels: Sequence[Panel], method: str, rule: Callable[[Window, Sequence[Curve]], list[bool]]
) -> tuple[list[list[Curve]], Caveats]:
    """Returns those of a method's runs in each panel that count by `rule`, and their caveats."""
    tasks, taken, left_out = [], list[str](), list[str]()
    for panel in panels:
        counts = rule(panel.window, runs := panel.curves[method])
        tasks.append(list(itertools.compress(runs, counts)))
        for name, is_in in zip(panel.names(method), counts, strict=True):
            (taken if is_in else left_out).append(name)
    return tasks, Caveats.of(panels, taken, left_out)


def window_of(panel: Panel, config: PlotConfig) -> Window:
    """Returns --window, or else the last tenth of the task's full length."""
    span = config.window if config.table else config.xlim
    limit = span[1] if span else math.inf
    groups = (panel.runs or panel.baseline_runs).values()
    end = _end([min(float(run.xs.max()), limit) for runs in groups for run in runs] or [0])
    start, stop = config.window or (tenth_before(end), end)
    return Window(start, stop, tenth_before(end))


def notices(panel: Panel, config: PlotConfig) -> Iterator[str]:
    """Yields a warning for each seed that is left out, or goes far beyond the default window."""
    window, x = panel.window, config.xaxis
    is_default = config.table and not config.window
    span = f"{window.start:.12g} to {window.stop:.12g}"
    hint = " --window chooses other steps." if config.table else " --aggregate none draws it."
    where = panel.task
    if config.aggregate == "none" and not config.table:  # The task's own panel shows every run.
        where, hint = TITLE, ""
    for method, runs in panel.curves.items():
        are_in = window.in_table(runs) if config.table else window.in_curve(runs)
        for name, run, counts in zip(panel.names(method), runs, are_in, strict=True):
            end = float(run.xs.max())
            left_out = f"Left {name} out of {method} on {where}"
            if not counts and end < window.needed:
                yield f"{left_out}: it ends at {x} {end:.12g}, short of {window.needed:.12g}.{hint}"
            elif not counts:
                yield f"{left_out}: it has no point from {x} {span}.{hint}"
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


def overall(panels: Sequence[Panel], normalize: tuple[str, str] | None) -> list[Panel]:
    """Returns the panels under one title, with only the methods that have every task."""
    scaled = [_scaled(panel, normalize) for panel in panels]
    for method in dict.fromkeys(name for panel in panels for name in panel.curves):
        if lacking := [panel.task for panel in panels if method not in panel.curves]:
            Console().warn(f"{method} is left out of {TITLE}, since it has no run on {lacking[0]}.")
            for panel in scaled:
                panel.runs.pop(method, None)
                panel.baseline_runs.pop(method, None)
    if not any(panel.curves for panel in panels):
        Console().warn("--overall needs runs or curves, and takes no baseline that is one number.")
    return scaled


def _scaled(panel: Panel, names: tuple[str, str] | None) -> Panel:
    """Copies a panel's curves for `overall`, with the baselines of those `names` at 0 and 1."""
    for name in names or ():
        if name not in panel.references:
            raise UsageError(f"--normalize: --scores has no score of {name} on {panel.task}.")
    zero, one = (panel.references[name] for name in names) if names else (0, 1)
    if names and zero == one:
        raise UsageError(f"--normalize: {' and '.join(names)} have the same score on {panel.task}.")
    own, baselines = (
        {
            method: [run._replace(ys=(run.ys - zero) / (one - zero)) for run in runs]
            for method, runs in kind.items()
        }
        for kind in (panel.runs, panel.baseline_runs)
    )
    title = NORMALIZED if names else TITLE
    return dataclasses.replace(panel, task=title, runs=own, baseline_runs=baselines)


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


def charts(panels: Sequence[Panel], together: Sequence[Panel], config: PlotConfig) -> list[Chart]:
    """Returns the charts of one column. Baselines come first, to lie below the runs."""
    found = []
    for panel in panels:
        methods = *panel.baseline_runs, *sorted(panel.runs)
        lines = [line for name in methods for line in _lines_of(name, panel, config)]
        found.append(Chart(panel.task, panel.column, lines, panel.baseline_scores))
    if together and config.statistic:
        title, lines = together[0].task, []
        for name in together[0].curves:
            tasks, caveats = counted(together, name, Window.in_curve)
            line = _estimated_line(name, [binned(x, config.bins) for x in tasks], caveats, config)
            if len(line.xs):
                lines.append(line)
            else:
                Console().warn(f"{name} has no curve of {title}, which share no step.")
        if lines:
            found.append(Chart(title, panels[0].column, lines, {}))
    return found


def _lines_of(name: str, panel: Panel, config: PlotConfig) -> Iterator[Line]:
    if config.aggregate == "none":
        curves = binned(panel.curves[name], config.bins)
        for folder, (xs, ys, _) in zip(panel.names(name), curves, strict=True):
            yield Line(name, xs, ys, caveats=Caveats.of([panel], [folder]))
        return
    [runs], caveats = counted([panel], name, Window.in_curve)
    curves = binned(runs, config.bins)
    ends = [curve.xs[-1] for curve in curves]
    if min(ends) < tenth_before(min(max(ends), config.xlim[1] if config.xlim else np.inf)):
        Console().warn(
            f"Beyond {config.xaxis} {min(ends):.12g}, the curve of {name} on {panel.task} is "
            f"based on fewer than its {len(curves)} seeds. --aggregate none shows each."
        )
    if config.statistic:
        yield _estimated_line(name, [curves], caveats, config)
    else:
        xs, ys, deviation = spread(curves)
        yield Line(name, xs, ys, (ys - deviation, ys + deviation), caveats)


def _estimated_line(
    name: str, tasks: Sequence[Sequence[Curve]], caveats: Caveats, config: PlotConfig
) -> Line:
    """Returns the line of --statistic. It has an interval only if a task has several seeds."""
    xs, ys, low, high = estimated(tasks, config.statistic or "mean")
    return Line(name, xs, ys, (low, high) if max(map(len, tasks)) > 1 else None, caveats)
