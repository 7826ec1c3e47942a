"""Finds and names the runs and baselines that the flags select, and gathers them by task."""

import collections
import dataclasses
import itertools
import math
import os
import pkgutil
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dreamer_tf import registry
from dreamer_tf.errors import UsageError, suggestion
from dreamer_tf.runs import status, storage
from dreamer_tf.runs.console import Console
from dreamer_tf.runs.folder import RunFolder, folder_name
from dreamer_tf.runs.migrations import EXPERIMENT, version_of
from dreamer_tf.runs.plots import logs
from dreamer_tf.runs.plots.comparison import Panel, window_of
from dreamer_tf.runs.plots.config import Patterns, PlotConfig
from dreamer_tf.runs.plots.curves import Curve
from dreamer_tf.runs.plots.logs import FILES, Log, number, read_json
from dreamer_tf.settings.files import read_yaml
from dreamer_tf.settings.schema import Tag

_BASELINE = " (baseline)"  # After the name of a score file's curves, which a method may share.
_SEED_FOLDER = re.compile(r"(seed[-_=]?)?\d+")
# Settings that make no other method, besides those that are tagged as circumstances.
_INCIDENTAL = re.compile(
    r"seed|(run_params\.)?(remedies|outlier_factor)"  # Older runs lack two. Remedies are marked.
    r"|logdir|logger\..*|run\.(steps|\w+_every)|jax\..*"  # In the official program's config.yaml.
    r"|git_sha|restore|algorithm_params\.config\.(n_epochs|total_steps)"  # In a params.json.
    r"|run_params\.(seed|host_name|checkpoint_\w+|run_eagerly)|.*\.(video_save|plot)_frequency"
)
# Under other values of these, returns mean something else. Not even a tree pools such runs.
_RULES = re.compile(
    r"(.*\.)?(time_limit|keep_shorter_limit|action_repeat|render_quality|max_episode_steps"
    r"|max_path_length|repeat)"
)


@dataclasses.dataclass
class Run:
    """A log, with the task and the method under which it is shown.

    Attributes:
        settings: Those that may set it apart from others of its task and method; None if unknown.
        rules: Those of the settings that decide what its returns mean.
        is_behavior: Whether the log lies one level below the run's folder.
    """

    log: Path
    task: str
    method: str
    settings: Mapping[str, str] | None = None
    rules: Mapping[str, str] | None = None
    is_behavior: bool = False

    @property
    def folder(self) -> Path:
        return self.log.parents[self.is_behavior]

    @property
    def warm_up(self) -> float:
        """The steps that a trial was set to take before training, or else 0."""
        return number((self.settings or {}).get("algorithm_params.config.num_warmup_samples", 0))


def find_runs(indirs: Sequence[Path]) -> list[Run]:
    """Lists each run once, however many of `indirs` lead to it."""
    runs: dict[Path, Run] = {}
    for indir in indirs:
        if not os.path.exists(indir):
            raise UsageError(f"--indir {indir} does not exist.")
        top = Path(os.path.abspath(indir))
        top, found = (top.parent, [top]) if top.name in FILES else (top, list(_logs_below(top)))
        if not found:
            hint = " Score files go after --scores." if _has_json(top) else ""
            raise UsageError(f"--indir {indir} holds no {' or '.join(FILES[:2])}.{hint}")
        for log in found:
            runs.setdefault(log.resolve(), _named(log, top))
    tasks = {run.task for run in runs.values()}
    for run in runs.values():
        run.task = _our_task(run.task)
        if f"gym_{run.task}" in tasks:  # A trial's name for what `dreamer` ran too.
            run.task = f"gym_{run.task}"
    for kind in ("settings", "rules"):
        groups = collections.defaultdict(list)
        for run in runs.values():
            if (values := getattr(run, kind)) is not None:
                groups[run.task, run.method].append((run, values))
        for group in groups.values():
            _tell_apart(*zip(*group, strict=True))
    return list(runs.values())


def _our_task(name: str) -> str:
    """Returns the task's name in `--task`, so that all its runs and baselines share a panel."""
    return name.replace("dmc_ball_in_cup_", "dmc_cup_")


def _has_json(path: Path) -> bool:
    names = {each.name for each in (path, *path.glob("*"))}
    others = names - {"settings.json", "params.json", "experiment.json"}
    return any(name.endswith((".json", ".json.gz")) for name in others)


def _logs_below(top: Path) -> Iterator[Path]:
    """Yields each folder's log. It follows links, the easy way to arrange runs as a tree."""
    seen = set()
    for folder, children, files in os.walk(top, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            children.clear()
            continue
        seen.add(real)
        found = [Path(folder, name) for name in FILES if name in files]
        # Episodes are many, and Ray keeps its own copies of an experiment's rows.
        skipped = "episodes" if found else "tune" if "experiment.json" in files else None
        children[:] = sorted(name for name in children if name != skipped and name[0] != ".")
        yield from found[:1]


def _named(log: Path, top: Path) -> Run:
    """Names a run by its place in a tree `task/method/seed` below `top`, or by its settings."""
    run = _from_behavior(log) or (
        _from_params(log) if log.suffix == ".csv" else _from_settings(log) or _from_official(log)
    )
    folder = run.folder if run else log.parent
    depth, is_seed = len(folder.parts) - len(top.parts), _SEED_FOLDER.fullmatch(folder.name)
    task, method = folder.parent.parent.name, folder.parent.name
    if run is None:
        return Run(log, task, method) if depth >= 2 or is_seed else Run(log, top.name, folder.name)
    run.rules = {key: x for key, x in (run.settings or {}).items() if _RULES.fullmatch(key)}
    is_in_tree = task in (run.task, folder_name(run.task))
    if is_in_tree or run.is_behavior:  # A folder names the method.
        run.settings = None
    if is_in_tree or (depth == 3 and is_seed):  # The tree may have its own name for the task.
        run.method = method
    return run


def _from_settings(log: Path) -> Run | None:
    agent, settings = RunFolder(log.parent).saved()
    if not agent or (task := registry.TASK_SETTINGS.get(agent, "task")) not in settings:
        return None
    config = registry.AGENTS.get(agent, registry.USERS_AGENT).config
    free = pkgutil.resolve_name(registry.OTHER_CONFIGS.get(agent, config)).tagged(Tag.CIRCUMSTANCE)
    leaves = dict(_leaves({name: value for name, value in settings.items() if name not in free}))
    method = f"{registry.FAMILIES[agent]}_{agent}" if agent in registry.FAMILIES else agent
    return Run(log, str(settings[task]), method, leaves)


def _from_official(log: Path) -> Run | None:
    """Reads the config.yaml of the official program's run."""
    try:
        config = read_yaml(log.with_name("config.yaml"))
    except UsageError:  # There may be none, or any other program's.
        return None
    if not (isinstance(config, dict) and {"task", "run"} <= config.keys()):
        return None
    method = f"official_{registry.OFFICIAL.lower()}"
    return Run(log, str(config["task"]), method, dict(_leaves(config)))


def _from_behavior(log: Path) -> Run | None:
    """Reads the run of a behaviour, whose log lies one level below the run's settings."""
    folder = log.parent.parent
    try:
        agent, settings = RunFolder(folder).saved()
    except UsageError:  # The folder above a run may hold any other program's settings.json.
        return None
    if agent != registry.PER_BEHAVIOR:
        return None
    leaves = dict(_leaves(settings))
    task = leaves.get(registry.TASK_SETTINGS[agent], log.parent.name)
    return Run(log, task, folder.name, leaves, is_behavior=True)


def _from_params(log: Path) -> Run | None:
    experiment = log.parent.parent / "experiment.json"
    record = read_json(experiment) if experiment.is_file() else None
    if isinstance(record, dict) and {"entropy", "version"} <= record.keys():  # Or it is not ours.
        storage.require_version(experiment, record["version"], version_of(EXPERIMENT))
    path = log.with_name("params.json")
    settings = dict(_leaves(read_json(path))) if path.is_file() else {}
    universe, domain, task = (
        settings.get(f"environment_params.training.{key}") for key in ("universe", "domain", "task")
    )
    if domain is None:
        return None
    if universe == "dm_control":
        name = f"dmc_{domain}_{task}"
    else:
        name = f"{domain}-{task}" if task else domain
    return Run(log, name, settings.get("algorithm_params.class_name", registry.TRIALS), settings)


def _leaves(node: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Yields dotted keys and values as text, without what is null or incidental."""
    if isinstance(node, dict) and node:
        for name, child in node.items():
            yield from _leaves(child, f"{key}.{name}" if key else name)
    elif node is not None and not _INCIDENTAL.fullmatch(key):
        yield key, str(node)


def _tell_apart(runs: Sequence[Run], settings: Sequence[Mapping[str, str]]) -> None:
    """Adds each one's settings to its method's name, skipping those that separate no more runs."""
    for key in sorted(set().union(*settings)):
        short, values = key.rpartition(".")[2], (own.get(key, "unset") for own in settings)
        names = [f"{run.method} {short}={x}" for run, x in zip(runs, values, strict=True)]
        if len(set(names)) > len({run.method for run in runs}):
            for run, name in zip(runs, names, strict=True):
                run.method = name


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
        panels[task].baseline_runs = {n + _BASELINE: curves[n] for n in names if n in curves}
        panels[task].baseline_scores = {n: finals[n] for n in names if n in finals}
        panels[task].references = finals
    if config.scores and not any(p.baseline_runs or p.baseline_scores for p in panels.values()):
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


def _read(runs: Sequence[Run], xaxis: str, yaxes: Sequence[str]) -> list[dict[str, Panel]]:
    found: dict[str, dict[str, Panel]] = {yaxis: {} for yaxis in yaxes}
    columns: set[str] = set()
    empty, x_columns, has_stand_in = [], set(), False
    for run in runs:
        log = Log(run.log, [xaxis, *yaxes, "remedies", *logs.UNSCORED.values()], run.warm_up)
        columns |= log.columns | {a for a in (xaxis, *yaxes) if log.column(a) in log.columns}
        for yaxis, panels in found.items():
            for score, name in logs.UNSCORED.items():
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
            has_stand_in |= yaxis == "test/return" and log.column(yaxis) == logs.OFFICIAL_RETURN
            # A log may lack the last counts, and a copy the status.
            if ((stored := status.read(run.folder)) and stored.remedies) or log.total("remedies"):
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
        name = f"The official {registry.OFFICIAL}"
        Console().warn(f"{name} logs no test/return, so its training returns stand in.")
    if xaxis == logs.AFTER_WARM_UP and len(x_columns) > 1:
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
        task = _our_task(name)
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
            seeds = found.setdefault((_our_task(str(run["task"])), str(run["method"])), [])
            seeds.append(Curve(*points))
    return found
