"""Reads the runs and baselines that the flags select, and gathers them by task."""

import collections
import itertools
import math
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dreamer_tf.errors import UsageError
from dreamer_tf.runs import status
from dreamer_tf.runs.console import Console
from dreamer_tf.runs.plots import formats, logs
from dreamer_tf.runs.plots.comparison import Panel, window_of
from dreamer_tf.runs.plots.config import Patterns, PlotConfig
from dreamer_tf.runs.plots.curves import Curve
from dreamer_tf.runs.plots.formats import Columns, Run
from dreamer_tf.runs.plots.logs import Log, number, read_json
from dreamer_tf.runs.plots.search import find_runs, nearest_or_all, our_task, require_known

_BASELINE = " (baseline)"  # After the name of a score file's curves, which a method may share.


def gather(config: PlotConfig) -> list[list[Panel]]:
    """Returns the panels of each --yaxis, sorted by task. The first also gets the baselines.

    Without --indir, the tasks are those of the score files.
    """
    scores = _read_scores(config.scores)
    if config.indir:
        wanted = Columns((config.xaxis, *config.yaxis), config.columns)
        runs = find_runs(config.indir, wanted, config.same_task)
        require_known("step_scale", dict(config.step_scale), {run.method for run in runs})
        tasks = _selected("tasks", config.tasks, (run.task for run in runs))
        runs = [run for run in runs if run.task in tasks]
        methods = _selected("methods", config.methods, (run.method for run in runs))
        panels, *others = _read([run for run in runs if run.method in methods], config)
    elif scores:
        tasks, others = _selected("tasks", config.tasks, scores), []
        panels = {task: Panel(task, config.yaxis[0]) for task in tasks}
    else:
        raise UsageError("--scores holds no scores.")

    known = (name for each in scores.values() for name in each.baseline_runs | each.baseline_scores)
    names = _selected("baselines", config.baselines, known)
    has_any = False
    for task in panels.keys() & scores.keys():
        curves, finals = scores[task].baseline_runs, scores[task].baseline_scores
        panels[task].baseline_runs |= {n + _BASELINE: curves[n] for n in names if n in curves}
        panels[task].baseline_scores = {n: finals[n] for n in names if n in finals}
        panels[task].references = finals
        has_any |= any(name in curves or name in finals for name in names)
    if config.scores and not has_any:
        problem = f"--scores has no chosen baseline for {', '.join(sorted(panels))}."
        if not config.indir:
            raise UsageError(problem)
        Console().warn(problem)
    columns = [[p for _, p in sorted(x.items()) if methods_of([p])] for x in (panels, *others)]
    for panel in itertools.chain(*columns):
        panel.window = window_of(panel, config)
    return columns


def methods_of(panels: Iterable[Panel]) -> list[str]:
    """Lists the methods, runs' first, so that adding baselines leaves their colours alone."""
    kinds = zip(*((p.runs, p.baseline_runs, p.baseline_scores) for p in panels), strict=True)
    return list(dict.fromkeys(name for kind in kinds for name in sorted(set().union(*kind))))


def _selected(flag: str, patterns: Patterns, names: Iterable[str]) -> list[str]:
    known = sorted(set(names))
    chosen = [name for name in known if not patterns or any(p.search(name) for p in patterns)]
    if patterns and not chosen:
        typed = " ".join(pattern.pattern for pattern in patterns)
        raise UsageError(f"--{flag} {typed} matches none of: {', '.join(known)}.")
    return chosen


def _read(runs: Sequence[Run], config: PlotConfig) -> list[dict[str, Panel]]:
    """Returns the panels of each --yaxis by task, and says where their numbers come from."""
    methods, reader = collections.defaultdict[tuple[str, str], list[Run]](list), _Reader(config)
    for run in runs:
        methods[run.task, run.method].append(run)
    for seeds in methods.values():
        reader.add(seeds)
    if not reader.columns:
        raise UsageError(f"No run has logged anything yet: {runs[0].log} has no rows.")
    require_known("columns", (column for _, column in config.columns), reader.columns)
    for yaxis in (yaxis for yaxis, panels in reader.panels.items() if not panels):
        for flag, name in (("xaxis", config.xaxis), ("yaxis", yaxis)):
            if name not in reader.columns:
                hint = nearest_or_all(name, reader.columns)
                hint += f" --columns {name} COLUMN takes another." * any(x.is_foreign for x in runs)
                raise UsageError(f"No run has logged the --{flag} column {name}.{hint}")
        raise UsageError(f"No run has a row with numbers for both {config.xaxis} and {yaxis}.")
    if reader.has_foreign or config.columns or reader.has_means:
        Console().say("\n".join(dict.fromkeys(reader.notes)), sys.stderr)
    for warning in dict.fromkeys(reader.warnings):
        Console().warn(warning)
    if config.xaxis == logs.AFTER_WARM_UP and len(reader.x_columns) > 1:
        Console().warn(
            f"{config.xaxis} leaves out the warm-up, but the runs that lack it are drawn by steps "
            "that include it. Compare them with --xaxis step."
        )
    if reader.has_foreign and not config.step_scale and any(run.action_repeat > 1 for run in runs):
        Console().warn(
            "Our steps count every repeat of an action. If another program repeats each N times "
            "and counts it once, add --step_scale METHOD N."
        )
    return list(reader.panels.values())


class _Reader:
    """Reads runs into the `panels` of each --yaxis, and collects notes and warnings."""

    def __init__(self, config: PlotConfig) -> None:
        self._xaxis, self._scales = config.xaxis, dict(config.step_scale)
        self.panels: dict[str, dict[str, Panel]] = {yaxis: {} for yaxis in config.yaxis}
        self.columns, self.x_columns = set[str](), set[str]()
        self.notes, self.warnings = list[str](), list[str]()
        self.has_foreign = self.has_means = False

    def add(self, seeds: Sequence[Run]) -> None:
        """Reads all runs of one method on one task."""
        opened = [[source() for source in run.sources] for run in seeds]
        for log in (every_log := list(itertools.chain(*opened))):
            self.columns |= {*log.columns, *filter(log.has, (self._xaxis, *self.panels))}
        if len({run.log for run in seeds if run.is_foreign}) > 1:
            folders = ", ".join(str(run.folder) for run in seeds)
            self.notes.append(f"{seeds[0].method}: these runs count as its seeds: {folders}.")
        for yaxis in self.panels:
            # For all seeds or for none, so that no mean mixes the two kinds.
            stands_in = yaxis == "test/return" and not any(log.has(yaxis) for log in every_log)
            name = "train/return" if stands_in else yaxis
            for run, own in zip(seeds, opened, strict=True):
                self._add(run, next((log for log in own if log.has(name)), own[0]), yaxis, name)

    def _add(self, run: Run, log: Log, yaxis: str, name: str) -> None:
        """Adds the curve of the column `name` to the panel of `yaxis`."""
        for column in dict.fromkeys((yaxis, name)):
            _warn_of_unscored(log, column)
        if not (curve := log.curve(self._xaxis, name)):
            lack = f"no row has numbers for both {self._xaxis} and {yaxis}"
            self.warnings.append(f"Left out {log.path}: {lack}.")
            return
        scale, folder = self._scales.get(run.method, 1), str(run.folder)
        panel = self.panels[yaxis].setdefault(run.task, Panel(run.task, yaxis))
        curves = panel.baseline_runs if run.is_foreign else panel.runs
        curves.setdefault(run.method, []).append(curve._replace(xs=curve.xs * scale))
        panel.folders.setdefault(run.method, []).append(folder)
        self.x_columns.add(log.column(self._xaxis))
        self.notes.append(formats.described(run, log, self._xaxis, name, scale))
        self.has_foreign |= run.is_foreign
        self.has_means |= curve.weights is not None
        if name != yaxis:
            panel.training.add(folder)
            self.warnings.append(f"{run.method} has no {yaxis}, so its training returns are shown.")
        # A log may lack the last counts, and a copy the status.
        stored = None if run.is_foreign else status.read(run.folder)
        if (stored and stored.remedies) or log.total("remedies"):
            panel.remedied.add(folder)


def _warn_of_unscored(log: Log, yaxis: str) -> None:
    for score, name in logs.UNSCORED.items():
        if log.column(score) == log.column(yaxis) and (count := log.total(name)):
            Console().warn(
                f"Left out {count:g} episode{'s' * (count > 1)} of {log.path} with no "
                f"{yaxis}, since a value was not finite."
            )


def _read_scores(paths: Sequence[Path]) -> dict[str, Panel]:
    """Reads the baselines of each task from score files, or from the JSON files in folders.

    A file holds `{task: {method: score}}`, or a list of runs with their curves.
    """
    files: dict[str, Path] = {}
    for path in paths:
        named = [path]
        if os.path.isdir(path):
            named = sorted([*path.glob("*.json"), *path.glob("*.json.gz")])
        if not named:
            raise UsageError(f"--scores {path} holds no .json file.")
        files |= {os.path.realpath(file): file for file in named}
    panels: dict[str, Panel] = collections.defaultdict(Panel)
    curves: dict[Path, dict[tuple[str, str], list[Curve]]] = {}
    for file in files.values():
        document = read_json(file, _with_arrays)
        try:
            if isinstance(document, list):
                curves[file] = _runs_in(document)
            else:
                _add_scores(document, panels, file)
        except (AttributeError, LookupError, TypeError, ValueError):
            raise UsageError(
                f"{file} is not a score file. It should hold {{task: {{method: score}}}}, or a "
                "list of runs with task, method, and equally long xs and ys."
            ) from None
    # The official program has a file for each kind of input, with the same names in each.
    counts = collections.Counter(key for found in curves.values() for key in found)
    for file, found in curves.items():
        is_apart = file.suffix == ".gz" and any(counts[key] > 1 for key in found)
        for (task, method), runs in found.items():
            name = f"{method} in {file.name.removesuffix('.json.gz')}" if is_apart else method
            panels[task].baseline_runs.setdefault(name, []).extend(runs)
    return dict(panels)


def _add_scores(document: Any, panels: dict[str, Panel], file: Path) -> None:
    for name, scores in document.items():
        task = our_task(name)
        for method, score in scores.items():
            if score is not None and math.isfinite(score):
                if (earlier := panels[task].baseline_scores.get(method, score)) != score:
                    Console().warn(f"{file} replaces the score {earlier:g} of {method} on {task}.")
                panels[task].baseline_scores[method] = float(score)


def _with_arrays(block: dict[str, Any]) -> dict[str, Any]:
    """Turns a run's lists into arrays, which take a quarter of the memory."""
    lists = (key for key in ("xs", "ys") if isinstance(block.get(key), list))
    return block | {key: np.fromiter(map(number, block[key]), float) for key in lists}


def _runs_in(document: Any) -> dict[tuple[str, str], list[Curve]]:
    """Returns the curves in a score file, by task and method."""
    found: dict[tuple[str, str], list[Curve]] = {}
    for run in document:
        points = np.stack([run["xs"], run["ys"]]).astype(float, copy=False)
        if (points := points[:, ~np.isnan(points).any(axis=0)]).size:
            seeds = found.setdefault((our_task(str(run["task"])), str(run["method"])), [])
            seeds.append(Curve(*points))
    return found
