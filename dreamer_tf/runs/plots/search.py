"""Finds the runs below the folders that the user gives, and names their tasks and methods."""

import collections
import functools
import itertools
import os
import pkgutil
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from dreamer_tf import registry
from dreamer_tf.errors import UsageError, suggestion
from dreamer_tf.runs import storage
from dreamer_tf.runs.console import Console
from dreamer_tf.runs.folder import RunFolder, folder_name
from dreamer_tf.runs.migrations import EXPERIMENT, version_of
from dreamer_tf.runs.plots import formats
from dreamer_tf.runs.plots.formats import Columns, Run
from dreamer_tf.runs.plots.logs import FILES, Aliases, Log, number, read_json
from dreamer_tf.settings.files import read_yaml
from dreamer_tf.settings.schema import Tag

_NO_COLUMNS = Columns()
_SEEDS = re.compile(r"[-_/]seed[-_=]?\d+(?=/|$)|/\d+$")  # In a path.
_SEED_FOLDER = re.compile(r"(seed[-_=]?)?\d+")
# Runs that differ only in these, or in settings tagged as circumstances, are one method.
_INCIDENTAL = re.compile(
    r"seed|(run_params\.)?(remedies|outlier_factor)"  # Older runs lack two. Remedies are marked.
    r"|logdir|logger\..*|run\.(steps|\w+_every)|jax\..*"  # In the official program's config.yaml.
    r"|git_sha|restore|algorithm_params\.config\.(n_epochs|total_steps)"  # In a params.json.
    r"|run_params\.(seed|host_name|checkpoint_\w+|run_eagerly)|.*\.(video_save|plot)_frequency"
)
# These change what a return means, so runs that differ in them are never averaged.
_RULES = re.compile(
    r"(.*\.)?(time_limit|keep_shorter_limit|action_repeat|render_quality|max_episode_steps"
    r"|max_path_length|repeat)"
)


def find_runs(
    indirs: Sequence[Path], columns: Columns = _NO_COLUMNS, same_task: Aliases = ()
) -> list[Run]:
    """Lists each run once, however many of `indirs` lead to it."""
    found: dict[Path, Run] = {}
    tops = [Path(os.path.abspath(indir)) for indir in indirs]
    for indir, top in zip(indirs, tops, strict=True):
        for run in _runs_at(indir, top, columns):
            found.setdefault((run.folder if run.is_foreign else run.log).resolve(), run)
    runs = list(found.values())
    ours, foreign = ([run for run in runs if run.is_foreign == kind] for kind in (False, True))
    tasks = {run.task for run in ours}
    for run in ours:
        run.task = our_task(run.task)
        if f"gym_{run.task}" in tasks:  # A trial's name for what `dreamer` ran too.
            run.task = f"gym_{run.task}"
    _name_foreign(foreign, sorted({run.task for run in ours}), tops)
    require_known("same_task", itertools.chain(*same_task), {run.task for run in runs})
    for run in runs:
        run.task = dict(same_task).get(run.task, run.task)
    taken = {run.method for run in ours}
    for run in foreign:
        run.method += " (other program)" * (run.method in taken)
    for kind in ("settings", "rules"):
        groups = collections.defaultdict(list)
        for run in runs:
            if (values := getattr(run, kind)) is not None:
                groups[run.method].append((run, values))
        for group in groups.values():
            _tell_apart(*zip(*group, strict=True))
    return runs


def require_known(flag: str, names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise UsageError(f"--{flag}: nothing is called {name}.{nearest_or_all(name, known)}")


def nearest_or_all(name: str, known: Collection[str]) -> str:
    return suggestion(name, known) or f" There are: {', '.join(sorted(known))}."


def our_task(name: str) -> str:
    """Returns the task's name in `--task`, so that all its runs and baselines share a panel."""
    return name.replace("dmc_ball_in_cup_", "dmc_cup_")


def _runs_at(indir: Path, top: Path, columns: Columns) -> list[Run]:
    """Lists the runs in a folder or a file. Inside one of our runs, other logs are ignored."""
    if not top.exists():
        raise UsageError(f"--indir {indir} does not exist.")
    runs, ours, problems = list[Run](), set[Path](), list[UsageError]()
    for folder, names in _walk(top) if top.is_dir() else [(top.parent, [top.name])]:
        log = next((folder / name for name in FILES if name in names), None)
        if log and not formats.is_sb3_progress(log):
            ours.add(folder)
            runs.append(_named(log, top if top.is_dir() else folder, columns))
        elif ours.isdisjoint(folder.parents):
            runs += formats.runs_of_folder(folder, names, columns)
            for name in names:
                try:
                    runs += formats.runs_of_file(folder / name, columns)
                except UsageError as error:
                    problems.append(error)
    if not (runs or problems):
        raise UsageError(
            f"--indir {indir} holds no metrics.jsonl, CSV file, evaluations.npz or TensorBoard "
            "events. Score files go after --scores."
        )
    for problem in problems:
        if not runs:
            raise problem
        Console().warn(f"A file is left out. {problem}")
    return runs


def _walk(top: Path) -> Iterator[tuple[Path, list[str]]]:
    """Yields each folder and its files. It follows links, the easy way to arrange a tree."""
    seen = set()
    for folder, children, files in os.walk(top, followlinks=True):
        # W&B's folder holds links to event files.
        if (real := os.path.realpath(folder)) in seen or "latest-run" in children:
            children.clear()
            continue
        seen.add(real)
        # Episodes are many, and Ray keeps its own copies of an experiment's rows.
        skipped = "episodes" if {*FILES} & {*files} else "tune" * ("experiment.json" in files)
        children[:] = sorted(name for name in children if name != skipped and name[0] != ".")
        yield Path(folder), sorted(name for name in files if name[0] != ".")


def _name_foreign(runs: Sequence[Run], our_tasks: Sequence[str], given: Collection[Path]) -> None:
    """Names the task and method of other programs' runs from their logs, or else their paths.

    Only runs whose paths differ in nothing but a seed become one method.
    """
    known = [*sorted({run.task for run in runs} - {""}), *our_tasks]
    tasks = {_spelling(name): task for task in known for name in (task, task.rpartition(":")[2])}
    paths = [list(Path(_SEEDS.sub("", str(run.place))).parts[::-1]) for run in runs]
    is_in_paths = False
    for run, names in zip(runs, paths, strict=True):
        spellings = map(_spelling, [run.task] if run.task else names[:3])
        task = next((tasks[each] for each in spellings if each in tasks), "")
        is_in_paths |= bool(task and not run.task)
        run.task, names[:] = task, [name for name in names if tasks.get(_spelling(name)) != task]
    for run, names in zip(runs, paths, strict=True):
        if not run.task and len({*tasks.values()}) == 1 and not is_in_paths:
            run.task, run.is_task_assumed = known[-1], True
        elif not run.task:
            # Published results come as a folder for each method, with a table for each task.
            has_seeds = run.place == run.log.with_suffix("") / formats.ANY_SEED
            is_task = run.method or (has_seeds and (is_in_paths or run.log not in given))
            run.task = names.pop(0 if is_task else 1) if names[1:] else names[0]
        run.method = run.method or names[0]
        run.settings = {f"{level:03}.from": name for level, name in enumerate(names)}


def _spelling(task: str) -> str:
    """Reduces a task's name to what programs agree on: `walker-walk` is `dmc_walker_walk`."""
    # The RL Zoo numbers the folders of a task's runs, as in CartPole-v1_2.
    return re.sub(r"^(gym|dmc)_|(?<=v\d)_\d+$|[\W_]", "", our_task(task).lower())


def _named(log: Path, top: Path, columns: Columns) -> Run:
    """Names one of our runs by its place in a tree `task/method/seed`, or by its settings."""
    run = _from_behavior(log) or (
        _from_params(log) if log.suffix == ".csv" else _from_settings(log) or _from_official(log)
    )
    folder, settings = (run.folder, run.settings or {}) if run else (log.parent, {})
    depth, is_seed = len(folder.parts) - len(top.parts), _SEED_FOLDER.fullmatch(folder.name)
    task, method = folder.parent.parent.name, folder.parent.name
    warm_up = number(settings.get("algorithm_params.config.num_warmup_samples", 0))
    sources = [functools.partial(Log, log, columns.axes, warm_up, aliases=columns.aliases)]
    if run is None:
        task, method = (task, method) if depth >= 2 or is_seed else (top.name, folder.name)
        return Run(log, folder, task, method, sources=sources)
    run.sources, run.rules = sources, {k: x for k, x in settings.items() if _RULES.fullmatch(k)}
    is_in_tree = task in (run.task, folder_name(run.task))
    if is_in_tree or folder != log.parent:  # A folder names the method.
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
    return Run(log, log.parent, str(settings[task]), method, leaves)


def _from_official(log: Path) -> Run | None:
    """Reads the config.yaml of the official program's run."""
    try:
        config = read_yaml(log.with_name("config.yaml"))
    except UsageError:  # There may be none, or any other program's.
        return None
    if not (isinstance(config, dict) and {"task", "run"} <= config.keys()):
        return None
    method = f"official_{registry.OFFICIAL.lower()}"
    return Run(log, log.parent, str(config["task"]), method, dict(_leaves(config)))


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
    return Run(log, folder, task, folder.name, leaves)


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
    method = settings.get("algorithm_params.class_name", registry.TRIALS)
    return Run(log, log.parent, name, method, settings)


def _leaves(node: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Yields dotted keys and values as text, without what is null or incidental."""
    if isinstance(node, dict) and node:
        for name, child in node.items():
            yield from _leaves(child, f"{key}.{name}" if key else name)
    elif node is not None and not _INCIDENTAL.fullmatch(key):
        yield key, str(node)


def _tell_apart(runs: Sequence[Run], settings: Sequence[Mapping[str, str]]) -> None:
    """Adds to the runs' method name each setting that tells two runs of one task apart.

    The runs of other tasks get it too if they have one of those values, so that a name means the
    same in every panel.
    """
    for key in sorted(set().union(*settings)):
        short, values = key.rpartition(".")[2], (own.get(key, "unset") for own in settings)
        named = [(run, f"{run.method} {short}={x}") for run, x in zip(runs, values, strict=True)]
        counts = collections.Counter(x[:2] for x in {(r.task, r.method, n) for r, n in named})
        split = {task for (task, _), count in counts.items() if count > 1}
        needed = {name for run, name in named if run.task in split}
        for run, name in named:
            run.method = name if name in needed else run.method
