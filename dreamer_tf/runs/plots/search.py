"""Finds the runs below some folders, and names the task and method of each."""

import collections
import dataclasses
import os
import pkgutil
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from dreamer_tf import registry
from dreamer_tf.errors import UsageError
from dreamer_tf.runs import storage
from dreamer_tf.runs.folder import RunFolder, folder_name
from dreamer_tf.runs.migrations import EXPERIMENT, version_of
from dreamer_tf.runs.plots.logs import FILES, number, read_json
from dreamer_tf.settings.files import read_yaml
from dreamer_tf.settings.schema import Tag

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
        top, logs = (top.parent, [top]) if top.name in FILES else (top, list(_logs_below(top)))
        if not logs:
            hint = " Score files go after --scores." if _has_json(top) else ""
            raise UsageError(f"--indir {indir} holds no {' or '.join(FILES[:2])}.{hint}")
        for log in logs:
            runs.setdefault(log.resolve(), _named(log, top))
    tasks = {run.task for run in runs.values()}
    for run in runs.values():
        run.task = our_task(run.task)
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


def our_task(name: str) -> str:
    """Returns the task's name in `--task`, so that all its runs and baselines share a panel."""
    return name.replace("dmc_ball_in_cup_", "dmc_cup_")


def _has_json(path: Path) -> bool:
    names = {
        each.name for each in (path, *path.glob("*")) if each.name.endswith((".json", ".json.gz"))
    }
    return bool(names - {"settings.json", "params.json", "experiment.json"})


def _logs_below(top: Path) -> Iterator[Path]:
    """Yields each folder's log. It follows links, the easy way to arrange runs as a tree."""
    seen = set()
    for folder, children, files in os.walk(top, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            children.clear()
            continue
        seen.add(real)
        logs = [Path(folder, name) for name in FILES if name in files]
        # Episodes are many, and Ray keeps its own copies of an experiment's rows.
        skipped = "episodes" if logs else "tune" if "experiment.json" in files else None
        children[:] = sorted(name for name in children if name != skipped and name[0] != ".")
        yield from logs[:1]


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
    return Run(
        log, str(config["task"]), f"official_{registry.OFFICIAL.lower()}", dict(_leaves(config))
    )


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
