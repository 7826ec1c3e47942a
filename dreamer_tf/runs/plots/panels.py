"""Gathers the runs and the baselines of score files that the flags select, by task."""

import collections
import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dreamer_tf.errors import UsageError, suggestion
from dreamer_tf.registry import OFFICIAL
from dreamer_tf.runs import status
from dreamer_tf.runs.console import Console
from dreamer_tf.runs.plots.config import Patterns, PlotConfig
from dreamer_tf.runs.plots.curves import Curve, Panel
from dreamer_tf.runs.plots.logs import (
    AFTER_WARM_UP,
    OFFICIAL_RETURN,
    UNSCORED,
    Log,
    number,
    read_json,
)
from dreamer_tf.runs.plots.search import Run, find_runs, our_task

# After the name of a score file's curves, which a run's method may share.
BASELINE = " (baseline)"


def gather(config: PlotConfig) -> list[list[Panel]]:
    """Returns the panels of each --yaxis, sorted by task. The first also gets the baselines.

    Without --indir, the tasks are those of the score files.
    """
    scores = _read_scores(config.scores)
    if config.indir:
        runs = find_runs(config.indir)
        tasks = _selected("tasks", config.tasks, (run.task for run in runs))
        runs = [run for run in runs if run.task in tasks]
        methods = _selected("methods", config.methods, (run.method for run in runs))
        chosen = [run for run in runs if run.method in methods]
        panels, *others = _read(chosen, config.xaxis, list(dict.fromkeys(config.yaxis)))
    elif scores:
        tasks, others = _selected("tasks", config.tasks, scores), []
        panels = {task: Panel(task, config.yaxis[0]) for task in tasks}
    else:
        raise UsageError("--scores holds no scores.")

    known = (name for each in scores.values() for name in each.baseline_runs | each.baseline_scores)
    names = _selected("baselines", config.baselines, known)
    for task in panels.keys() & scores.keys():
        curves, finals = scores[task].baseline_runs, scores[task].baseline_scores
        panels[task].baseline_runs = {n + BASELINE: curves[n] for n in names if n in curves}
        panels[task].baseline_scores = {n: finals[n] for n in names if n in finals}
        panels[task].references = finals
    if config.scores and not any(p.baseline_runs or p.baseline_scores for p in panels.values()):
        problem = f"--scores has no chosen baseline for {', '.join(sorted(panels))}."
        if not config.indir:
            raise UsageError(problem)
        Console().warn(problem)
    return [[p for _, p in sorted(each.items()) if methods_of([p])] for each in (panels, *others)]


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


def _had_remedies(run: Run, log: Log) -> bool:
    """Asks both the status and the log: a log may lack the last counts, and a copy the status."""
    stored = status.read(run.folder)
    return bool(stored and stored.remedies) or log.is_ever_positive("remedies")


def _read(runs: Sequence[Run], xaxis: str, yaxes: Sequence[str]) -> list[dict[str, Panel]]:
    found: dict[str, dict[str, Panel]] = {yaxis: {} for yaxis in yaxes}
    columns: set[str] = set()
    empty, x_columns, has_stand_in = [], set(), False
    for run in runs:
        log = Log(run.log, [xaxis, *yaxes, "remedies", *UNSCORED.values()], run.warm_up)
        columns |= log.columns | {a for a in (xaxis, *yaxes) if log.column(a) in log.columns}
        for yaxis, panels in found.items():
            for score, name in UNSCORED.items():
                if log.column(score) == log.column(yaxis) and (count := log.total(name)):
                    Console().warn(
                        f"Left out {count:g} episode{'s' * (count > 1)} of {run.log} with no "
                        f"{yaxis}, since a reading was not finite."
                    )
            if not (curve := log.curve(xaxis, yaxis)):
                empty.append((run.log, yaxis))
                continue
            panel = panels.setdefault(run.task, Panel(run.task, yaxis))
            panel.runs.setdefault(run.method, []).append(curve)
            panel.folders.setdefault(run.method, []).append(str(run.folder))
            x_columns.add(log.column(xaxis))
            has_stand_in |= yaxis == "test/return" and log.column(yaxis) == OFFICIAL_RETURN
            if _had_remedies(run, log):
                panel.remedied.add(str(run.folder))
    if not columns:
        raise UsageError(f"No run has logged anything yet: {empty[0][0]} has no rows.")
    for flag, name in (("xaxis", xaxis), *(("yaxis", yaxis) for yaxis in yaxes)):
        if name not in columns:
            hint = suggestion(name, columns) or f" There are: {', '.join(sorted(columns))}."
            raise UsageError(f"No run has logged the --{flag} column {name}.{hint}")
    for yaxis, panels in found.items():
        if not panels:
            raise UsageError(f"No run has a row with numbers for both {xaxis} and {yaxis}.")
    for path, yaxis in empty:
        Console().warn(f"Left out {path}: no row has numbers for both {xaxis} and {yaxis}.")
    if has_stand_in:
        Console().warn(
            f"The official {OFFICIAL} logs no test/return, so its training returns stand in."
        )
    if xaxis == AFTER_WARM_UP and len(x_columns) > 1:
        Console().warn(
            f"{xaxis} leaves out the warm-up, but the runs that lack it are drawn by steps that "
            "include it. Compare them with --xaxis step."
        )
    return list(found.values())


def _read_scores(paths: Sequence[Path]) -> dict[str, Panel]:
    """Reads the baselines of each task from score files, or from the JSON files in folders.

    A file holds `{task: {method: score}}`, or a list of runs with their curves.
    """
    files: dict[str, Path] = {}
    for path in paths:
        named = (
            sorted([*path.glob("*.json"), *path.glob("*.json.gz")])
            if os.path.isdir(path)
            else [path]
        )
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
