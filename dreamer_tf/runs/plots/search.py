"""Finds the runs below some folders, and names the task and method of each."""

import collections
import dataclasses
import operator
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from dreamer_tf.errors import UsageError
from dreamer_tf.runs import storage
from dreamer_tf.runs.folder import CIRCUMSTANCES, EXPERIMENT_VERSION, RunFolder, folder_name
from dreamer_tf.runs.plots.logs import FILES, number, read_json
from dreamer_tf.settings.files import read_yaml

_SEED_FOLDER = re.compile(r"(seed[-_=]?)?\d+")
# Settings that make no other method: Dreamer's, then their like in MAX and in a variant of SAC.
_INCIDENTAL = re.compile(
    rf"seed|{'|'.join(CIRCUMSTANCES)}"
    r"|(run_params\.)?(remedies|outlier_factor)"  # Older runs lack them. Remedies are marked.
    r"|n_exploration_steps|eval_freq|n_eval_episodes|verbosity|record|save_eval_agents"
    r"|checkpoint_frequency"
    r"|logdir|logger\..*|run\.(steps|\w+_every)|jax\..*"  # The official DreamerV3's.
    r"|git_sha|restore|algorithm_params\.config\.(n_epochs|total_steps)"
    r"|run_params\.(seed|host_name|checkpoint_\w+|run_eagerly)|.*\.(video_save|plot)_frequency"
)
# Under other values of these, returns mean something else. Not even a tree pools such runs.
_RULES = re.compile(
    r"(.*\.)?(time_limit|keep_shorter_limit|action_repeat|render_quality|max_episode_steps"
    r"|max_path_length|repeat)"
)
_UNSTORED_RULES = {"render_quality": "full", "keep_shorter_limit": "False"}


@dataclasses.dataclass
class Run:
    log: Path
    task: str
    method: str
    # Those that may set this run apart from others of its task and method.
    settings: Mapping[str, str] = dataclasses.field(default_factory=dict)
    is_behavior: bool = False  # Then its log lies one level below the run's folder.
    rules: Mapping[str, str] = dataclasses.field(default_factory=dict)  # Empty if unknown.

    @property
    def folder(self) -> Path:
        return self.log.parents[self.is_behavior]

    @property
    def warm_up(self) -> float:
        """The steps that SAC or SQL was set to take before training, or else 0."""
        return number(self.settings.get("algorithm_params.config.num_warmup_samples", 0))


def find_runs(indirs: Sequence[Path]) -> list[Run]:
    """Each run once, however many of `indirs` lead to it."""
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
        if f"gym_{run.task}" in tasks:  # softlearning's name for what Dreamer ran too.
            run.task = f"gym_{run.task}"
    for kind in ("settings", "rules"):
        groups = collections.defaultdict(list)
        for run in filter(operator.attrgetter(kind), runs.values()):
            groups[run.task, run.method].append((run, getattr(run, kind)))
        for group in groups.values():
            _tell_apart(*zip(*group, strict=True))
    return list(runs.values())


def our_task(name: str) -> str:
    """Under Dreamer's name, a task has one panel for all its runs and baselines."""
    return name.replace("dmc_ball_in_cup_", "dmc_cup_")


def _has_json(path: Path) -> bool:
    names = {
        each.name for each in (path, *path.glob("*")) if each.name.endswith((".json", ".json.gz"))
    }
    return bool(names - {"settings.json", "params.json", "experiment.json"})


def _logs_below(top: Path) -> Iterator[Path]:
    """Follows links, since they are the easy way to arrange runs as a tree."""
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
    folder = log.parent
    depth = len(folder.relative_to(top).parts)
    if run := _from_behavior(log):
        folder, depth = folder.parent, depth - 1
    else:
        run = (
            _from_params(log)
            if log.suffix == ".csv"
            else _from_settings(log) or _from_official(log)
        )
    is_seed = _SEED_FOLDER.fullmatch(folder.name)
    in_tree = Run(
        log, folder.parent.parent.name, folder.parent.name, is_behavior=folder != log.parent
    )
    if run is None:
        return in_tree if depth >= 2 or is_seed else Run(log, top.name, folder.name)
    rules = {key: value for key, value in run.settings.items() if _RULES.fullmatch(key)}
    run.rules = _UNSTORED_RULES | rules
    if run.is_behavior:  # Its run id names the method.
        run.settings = {}
    if in_tree.task in (run.task, folder_name(run.task)):
        return dataclasses.replace(in_tree, task=run.task, rules=run.rules)
    if depth == 3 and is_seed:  # A tree whose author has a name of their own for the task.
        run.method = in_tree.method
    return run


def _from_settings(log: Path) -> Run | None:
    agent, settings = RunFolder(log.parent).saved()
    task, method = "env_name" if agent == "max" else "task", agent or "v1"
    if re.fullmatch(r"v\d+", method):
        method = f"dreamer_{method}"
    if task not in settings:
        return None
    return Run(log, str(settings[task]), method, dict(_leaves(settings)))


def _from_official(log: Path) -> Run | None:
    """A run of the official DreamerV3."""
    try:
        config = read_yaml(log.with_name("config.yaml"))
    except UsageError:  # There may be none, or any other program's.
        return None
    if not (isinstance(config, dict) and {"task", "run"} <= config.keys()):
        return None
    return Run(log, str(config["task"]), "official_dreamerv3", dict(_leaves(config)))


def _from_behavior(log: Path) -> Run | None:
    """The run of an ML-Agents behaviour, whose log lies one level below the run's settings."""
    folder = log.parent.parent
    try:
        agent, settings = RunFolder(folder).saved()
    except UsageError:  # The folder above a run may hold any other program's settings.json.
        return None
    if agent != "mlagents":
        return None
    leaves = dict(_leaves(settings))
    return Run(
        log,
        leaves.get("options.task", log.parent.name),
        folder.name,
        leaves,
        is_behavior=True,
    )


def _from_params(log: Path) -> Run | None:
    experiment = log.parent.parent / "experiment.json"
    record = read_json(experiment) if experiment.is_file() else None
    if isinstance(record, dict) and "entropy" in record:  # Other programs use this name too.
        storage.require_version(experiment, record.get("version", 0), EXPERIMENT_VERSION)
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
    return Run(log, name, settings.get("algorithm_params.class_name", "softlearning"), settings)


def _leaves(node: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Dotted keys and values as text, without what is null or incidental."""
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
