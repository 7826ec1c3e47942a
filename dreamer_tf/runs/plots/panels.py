"""Gathers the runs and baselines that the flags select, by task."""

from collections.abc import Iterable, Sequence

from dreamer_tf.errors import UsageError, suggestion
from dreamer_tf.runs import status
from dreamer_tf.runs.console import Console
from dreamer_tf.runs.plots.config import Patterns, PlotConfig
from dreamer_tf.runs.plots.curves import Panel
from dreamer_tf.runs.plots.logs import AFTER_WARM_UP, OFFICIAL_RETURN, UNSCORED, Log
from dreamer_tf.runs.plots.scores import read_scores
from dreamer_tf.runs.plots.search import Run, find_runs

# After the name of a score file's curves, which a run's method may share.
BASELINE = " (baseline)"


def gather(config: PlotConfig) -> list[list[Panel]]:
    """For each --yaxis, the tasks of the runs in order. The first also gets the baselines.

    Without --indir, the tasks are those of the score files.
    """
    scores = read_scores(config.scores)
    if config.indir:
        runs = find_runs(config.indir)
        tasks = _selected("tasks", config.tasks, (run.task for run in runs))
        runs = [run for run in runs if run.task in tasks]
        methods = _selected("methods", config.methods, (run.method for run in runs))
        chosen, columns = (
            [run for run in runs if run.method in methods],
            dict.fromkeys(config.yaxis),
        )
        panels, *others = _read(chosen, config.xaxis, list(columns))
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
    """The methods' names, runs' first, so that adding baselines leaves their colours alone."""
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
    """A log may lack its run's last counts, and a copied log its run's status."""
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
            "The official DreamerV3 logs no test/return, so its training returns stand in."
        )
    if xaxis == AFTER_WARM_UP and len(x_columns) > 1:
        Console().warn(
            f"{xaxis} leaves out the warm-up, but the runs that lack it are drawn by steps that "
            "include it. Compare them with --xaxis step."
        )
    return list(found.values())
