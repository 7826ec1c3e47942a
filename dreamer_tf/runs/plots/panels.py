"""Gathers the runs and baselines that the flags select, by task."""

from collections.abc import Iterable, Sequence

from dreamer_tf.errors import UsageError, suggestion
from dreamer_tf.runs import status
from dreamer_tf.runs.console import Console
from dreamer_tf.runs.plots.config import Patterns, PlotConfig
from dreamer_tf.runs.plots.curves import Panel
from dreamer_tf.runs.plots.logs import AFTER_WARM_UP, Log, number
from dreamer_tf.runs.plots.scores import read_scores
from dreamer_tf.runs.plots.search import Run, find_runs

# After the name of a score file's curves, which a run's method may share.
BASELINE = " (baseline)"


def gather(config: PlotConfig) -> dict[str, Panel]:
    """The tasks of the runs in order, or without `--indir`, those of the score files."""
    scores = read_scores(config.scores)
    if config.indir:
        runs = find_runs(config.indir)
        tasks = _selected("tasks", config.tasks, (run.task for run in runs))
        runs = [run for run in runs if run.task in tasks]
        methods = _selected("methods", config.methods, (run.method for run in runs))
        panels = _read([run for run in runs if run.method in methods], config.xaxis, config.yaxis)
    elif scores:
        panels = {task: Panel() for task in _selected("tasks", config.tasks, scores)}
    else:
        raise UsageError("--scores holds no scores.")

    known = (name for each in scores.values() for name in each.baseline_runs | each.baseline_scores)
    names = _selected("baselines", config.baselines, known)
    for task in panels.keys() & scores.keys():
        curves, finals = scores[task].baseline_runs, scores[task].baseline_scores
        panels[task].baseline_runs = {n + BASELINE: curves[n] for n in names if n in curves}
        panels[task].baseline_scores = {n: finals[n] for n in names if n in finals}
    if config.scores and not any(p.baseline_runs or p.baseline_scores for p in panels.values()):
        problem = f"--scores has no chosen baseline for {', '.join(sorted(panels))}."
        if not config.indir:
            raise UsageError(problem)
        Console().warn(problem)
    return {task: panels[task] for task in sorted(panels) if methods_of([panels[task]])}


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
    stored, column = status.read(run.folder), log.column("remedies")
    return bool(stored and stored.remedies) or any(number(r.get(column)) > 0 for r in log.rows)


def _read(runs: Sequence[Run], xaxis: str, yaxis: str) -> dict[str, Panel]:
    panels: dict[str, Panel] = {}
    columns: set[str] = set()
    empty, x_columns = [], set()
    for run in runs:
        log = Log(run.log, run.warm_up)
        columns |= log.columns | {a for a in (xaxis, yaxis) if log.column(a) in log.columns}
        if curve := log.curve(xaxis, yaxis):
            panels.setdefault(run.task, Panel()).runs.setdefault(run.method, []).append(curve)
            x_columns.add(log.column(xaxis))
            if _had_remedies(run, log):
                panels[run.task].remedied.setdefault(run.method, []).append(str(run.folder))
        else:
            empty.append(run.log)
    if not columns:
        raise UsageError(f"No run has logged anything yet: {empty[0]} has no rows.")
    for flag, name in (("xaxis", xaxis), ("yaxis", yaxis)):
        if name not in columns:
            hint = suggestion(name, columns) or f" There are: {', '.join(sorted(columns))}."
            raise UsageError(f"No run has logged the --{flag} column {name}.{hint}")
    if not panels:
        raise UsageError(f"No run has a row with numbers for both {xaxis} and {yaxis}.")
    for path in empty:
        Console().warn(f"Left out {path}: no row has numbers for both {xaxis} and {yaxis}.")
    if xaxis == AFTER_WARM_UP and len(x_columns) > 1:
        Console().warn(
            f"{xaxis} leaves out the warm-up, but the runs that lack it are drawn by steps that "
            "include it. Compare them with --xaxis step."
        )
    return panels
