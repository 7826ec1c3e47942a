"""Turns an example and its flags into trials, and runs them: on Ray Tune, or else in turn."""

import contextlib
import dataclasses
import datetime
import glob
import itertools
import json
import math
import os
import re
import secrets
import shlex
from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from dreamer_tf import consent, seeds
from dreamer_tf.errors import UsageError, require_extra
from dreamer_tf.runs import ray_tune, storage, sweeps
from dreamer_tf.runs.folder import locked
from dreamer_tf.runs.migrations import EXPERIMENT
from dreamer_tf.settings.files import parse_json
from softlearning_tf.experiments import folders, search
from softlearning_tf.experiments.environments import check_name, code_of, original_names, task_name
from softlearning_tf.experiments.runner import ExperimentRunner
from softlearning_tf.experiments.trial import Trial
from softlearning_tf.experiments.variant import RunParams, Variant

RECORD = "experiment.json"
_RECORDED = ("restore", "seed", "id", "entropy", "date", "trials")
_ALGORITHM = ("algorithm_params", "config")
_TOTAL, _SEED = (*_ALGORITHM, "total_steps"), ("run_params", "seed")
# What `--restore auto` turns on, unless a flag says otherwise.
_SAVING = {"checkpoint_frequency": 1, "checkpoint_at_end": True, "checkpoint_replay_pool": True}
_RUN_FLAGS = (*_SAVING, "run_eagerly", "precision", "check_numerics")
_STAMP = "[0-9][0-9][0-9][0-9]-[0-9][0-9]-[0-9][0-9]T[0-9][0-9]-[0-9][0-9]-[0-9][0-9]"
_NAME_BYTES = 130


@dataclasses.dataclass(frozen=True)
class Plan:
    """The trials of an experiment, and its folder.

    Attributes:
        spec: The variant, with its grids and samples unresolved.
        record: What `experiment.json` holds, from which `--restore auto` plans the same trials.
    """

    folder: Path
    spec: search.Spec
    trials: list[Trial]
    record: Mapping[str, Any]


def make_plan(name: str, example: ModuleType, args: Namespace, say: Callable[[str], None]) -> Plan:
    """Plans the trials of the example of that `name`. It writes nothing."""
    args.universe, args.domain, args.task = original_names(args.universe, args.domain, args.task)
    trainable = example.get_trainable_class(args)
    typed = isinstance(trainable, type) and issubclass(trainable, ExperimentRunner)
    base = example.get_variant_spec(args)
    spec = _with_flags(base, args, [(k, search.grid_search(v)) for k, v in args.grid], typed)
    folder, record = _place(args)
    restore = Path(record["restore"]) if record["restore"] else None
    if restore and not isinstance(trainable, type):
        raise UsageError(f"The trainable of {name} is a function, so it cannot --restore.")
    if args.old_episodes and not typed:
        raise UsageError(f"--old_episodes needs ExperimentRunner, which {name} does not use.")
    upload = None if args.mode == "debug" else args.upload_dir

    trials: list[Trial] = []
    for variant, chosen in _variants(base, args, record, typed):
        _require_readable(variant)
        if typed:
            _validate(variant, say)
        identifier = f"{record['id'][:5]}_{len(trials):05d}"
        title = _trial_name(args.trial_name_template, identifier, variant)
        tags = _tags(chosen, variant["run_params"].get("seed"))
        stem = _folder_name(f"{title}_{len(trials)}_{tags}")
        place = folder / f"{stem}_{_folder_name(record['date'])}"
        latest = [restore, *folders.TrialCheckpoints(place).paths()][-1]
        if typed and latest:
            _fit_to_checkpoint(variant, latest)
        parts = variant, trainable, name, restore, upload, args.old_episodes
        trials.append(Trial(title, identifier, record["id"], place, *parts))
    names = [trial.folder.name for trial in trials]
    if (known := record["trials"]) != names[: len(known)]:
        raise UsageError(
            f"These flags do not give the trials in {folder}. Give that experiment's seeds "
            "and grids, or another --exp-name."
        )
    return Plan(folder, spec, trials, {**record, "trials": names})


def _variants(
    base: search.Spec, args: Namespace, record: Mapping[str, Any], typed: bool
) -> Iterator[tuple[search.Spec, dict[search.Key, Any]]]:
    """Yields each trial's variant, and the values that it takes from grids."""
    points = []
    for values in itertools.product(*(values for _, values in args.grid)):
        given = dict(zip((key for key, _ in args.grid), values, strict=True))
        spec = _with_flags(base, args, list(given.items()), typed)
        points += [(point, given | chosen) for point, chosen in search.grid_points(spec)]
    seed = record["seed"] if args.seed is None else args.seed
    if any(key == _SEED for key, _ in (*args.set, *args.grid)):
        seed = None
    fixed = [point["run_params"].get("seed") for point, _ in points]
    numbers = [value for value in fixed if isinstance(value, int)] or [0]
    stride = max(numbers) - min(numbers) + 1  # So that no repeat is a copy of another trial.

    for number in range(args.num_samples * len(points)):
        sample, index = divmod(number, len(points))
        point, chosen = points[index]
        try:
            variant = search.resolved(point, seeds.integer(record["entropy"], "trial", number))
        except (AttributeError, LookupError, TypeError) as error:
            if not (args.set or args.grid):
                raise
            raise UsageError(f"--set or --grid broke a part of the variant: {error!r}.") from None
        run = variant["run_params"]
        if seed is not None:
            run["seed"] = seed + sample
        elif isinstance(fixed[index], int):
            run["seed"] += sample * stride
        for name, on in _SAVING.items() if args.restore == "auto" else ():
            if getattr(args, name) is None:
                run[name] = run.get(name) or on
        yield variant, chosen


def _with_flags(
    spec: search.Spec, args: Namespace, grids: list[tuple[search.Key, Any]], typed: bool
) -> search.Spec:
    """Applies the flags to a variant. If it is `typed`, validation later judges any new key."""
    if not isinstance(spec, dict) or not isinstance(spec.get("run_params"), dict):
        raise UsageError("get_variant_spec should return a dictionary with run_params.")
    values: dict[search.Key, Any] = {("run_params", k): getattr(args, k) for k in _RUN_FLAGS}
    values[(*_ALGORITHM, "video_save_frequency")] = args.video_save_frequency
    values[_TOTAL] = args.total_steps
    if args.total_steps or _TOTAL in dict((*args.set, *grids)):
        values[(*_ALGORITHM, "n_epochs")] = search.sample_from(_epochs_for_total)
    spec = {**spec, "restore": args.restore}
    for key, value in values.items():
        if value is not None:
            spec = search.assigned(spec, key, value)
    environments = spec.get("environment_params") or {}
    for name, value in (args.env_kwargs or {}).items():
        for role in ("training", "evaluation") if environments.get("evaluation") else ["training"]:
            spec = search.assigned(spec, ("environment_params", role, "kwargs", name), value)
    for key, value in (*args.set, *grids):
        # The two open levels of a variant ignore what they do not know.
        is_open = key[0] not in Variant.model_fields or (
            key[0] == "run_params" and len(key) > 1 and key[1] not in RunParams.model_fields
        )
        spec = search.assigned(spec, key, value, may_add=typed and not is_open)
    if not isinstance(spec["run_params"], dict):
        raise UsageError(f"run_params cannot be {spec['run_params']!r}: set its keys one by one.")
    return spec


def _epochs_for_total(spec: Any) -> int:
    config = spec["algorithm_params"]["config"]
    total, length = config["total_steps"], config.get("epoch_length", 1000)
    return math.ceil(search.count_of(total) / search.count_of(length))


def _require_readable(variant: Mapping[str, Any]) -> None:
    try:
        parse_json(json.dumps(variant, default=repr))
    except (ValueError, TypeError, RecursionError) as error:
        raise UsageError(f"The variant cannot be stored: {error}.") from None


def _validate(variant: Mapping[str, Any], say: Callable[[str], None]) -> None:
    environments = Variant.from_values(variant).environment_params
    for config in filter(None, (environments.training, environments.evaluation)):
        check_name(config, say)
        consent.remember(code_of(config))  # A variant comes from the user, and never from a run.


def _fit_to_checkpoint(variant: Mapping[str, Any], checkpoint: Path) -> None:
    """Refuses another task, and leaves images without a convnet if the checkpoint's have none.

    The original's checkpoints give only weights, so they may start any task.
    """
    if not (checkpoint / folders.RECORD).is_file():
        return
    tasks = [task_name(Variant.from_values(variant).environment_params.training)]
    with contextlib.suppress(OSError, storage.DamagedFile, UsageError):  # Resuming names it.
        before = Variant.from_values(folders.params_of(checkpoint))
        tasks.append(task_name(before.environment_params.training))
        if not folders.stored_variant(folders.read_checkpoint(checkpoint)).run_params.find_images:
            variant["run_params"].setdefault("find_images", False)
    if tasks[-1] != tasks[0]:
        raise UsageError(
            f"{checkpoint} was trained on {tasks[-1]}, so it cannot resume on {tasks[0]}."
        )


def _place(args: Namespace) -> tuple[Path, dict[str, Any]]:
    """Returns the experiment's folder and record: new ones, unless `--restore auto` finds some."""
    root = Path(os.path.expanduser(args.local_dir)).absolute()
    if args.mode == "debug":
        root /= "debug"
    root = root.joinpath(*(_folder_name(part) for part in (args.universe, args.domain, args.task)))
    now, restore, seed = datetime.datetime.now(), None, args.seed
    if args.restore == "auto":
        if not args.exp_name:
            raise UsageError(
                "--restore auto needs an --exp-name, by which it finds the experiment."
            )
        pattern = f"{_STAMP}-{glob.escape(_folder_name(args.exp_name))}/{RECORD}"
        if found := sorted(root.glob(pattern)):
            return found[-1].parent, _read_record(found[-1])
    elif args.restore:
        restore = os.path.abspath(os.path.expanduser(args.restore))
        stored = folders.params_of(Path(restore)).get("run_params", {}).get("seed")
        seed = stored if seed is None else seed
    for delay in itertools.count():  # Commands that start together each get a second.
        stamp = f"{now + datetime.timedelta(seconds=delay):%Y-%m-%dT%H-%M-%S}"
        folder = root / f"{stamp}-{_folder_name(args.exp_name or stamp)}"
        if args.restore == "auto" or not folder.exists():
            break
    return folder, {
        "restore": restore,
        "seed": seed,
        "id": secrets.token_hex(16),
        "entropy": secrets.randbits(32) if args.seed is None else args.seed,
        "date": f"{now:%Y-%m-%d_%H-%M-%S}",
        "trials": [],
    }


def _read_record(path: Path) -> dict[str, Any]:
    try:
        return storage.read_json(path, EXPERIMENT, lambda record: {k: record[k] for k in _RECORDED})
    except storage.DamagedFile as error:
        raise UsageError(f"Cannot read {path}: {error}.") from None


def _trial_name(template: str, identifier: str, variant: Mapping[str, Any]) -> str:
    try:
        return template.format(trial=SimpleNamespace(trial_id=identifier, config=variant))
    except (LookupError, AttributeError, TypeError, ValueError) as error:
        raise UsageError(f"--trial-name-template cannot be filled in: {error!r}.") from None


def _tags(chosen: Mapping[search.Key, Any], seed: Any) -> str:
    values = {str(key[-1]): value for key, value in chosen.items()} | {"seed": seed}
    texts = {k: v if isinstance(v, str) else json.dumps(v, default=repr) for k, v in values.items()}
    return ",".join(f"{key}={text.replace(' ', '')}" for key, text in sorted(texts.items()))


def _folder_name(text: str) -> str:
    """Turns any text into one safe component of a path."""
    name = text.encode(errors="replace")[:_NAME_BYTES].decode(errors="ignore")
    return re.sub(r'[\x00-\x1f/\\:*?"<>|]|^\.+$', "_", name)


def describe(plan: Plan, args: Namespace) -> str:
    """Formats the plan for a dry run."""
    settings = {
        "folder": str(plan.folder),
        "num_samples": args.num_samples,
        "max_failures": args.max_failures,
        "resources_per_trial": _resources_per_trial(args),
        "variant": plan.spec,
    }
    text = json.dumps(settings, indent=2, sort_keys=True, default=lambda _: "<sampled>")
    return f"{text}\nNumber of trials: {len(plan.trials)}"


def claim(plan: Plan, args: Namespace) -> bool:
    """Makes the folder. False if a command that started in the same second has just taken it."""
    if args.mode == "cluster":
        require_extra("run_example_cluster", "ray", "ray")
    _resources_per_trial(args)  # So that a bad one leaves no folder.
    if plan.trials[0].upload:
        require_extra("--upload-dir", "ray", "ray")
        folders.upload_target(plan.trials[0].upload)
    try:
        plan.folder.mkdir(parents=True, exist_ok=args.restore == "auto")
    except OSError as error:
        if plan.folder.is_dir():
            return False
        raise UsageError(f"Cannot write to --local-dir {plan.folder}: {error.strerror}.") from None
    return True


def launch(plan: Plan, args: Namespace, say: Callable[[str], None]) -> None:
    has_ray, cluster, debug = ray_tune.is_installed(), args.mode == "cluster", args.mode == "debug"
    if args.server_port:
        say("--server-port has no effect, since Ray Tune no longer has a server.")
    rules = sweeps.Rules(0 if debug else args.max_failures, args.fail_fast or debug)
    jobs = {trial.name: trial for trial in plan.trials}
    if len(jobs) < len(plan.trials):
        jobs = {trial.folder.name: trial for trial in plan.trials}
    on_ray = cluster or (has_ray and len(jobs) > 1 and not debug)
    if len(jobs) > 1 and not has_ray:
        say("Ray is not installed, so the trials run one after another.")

    with locked(plan.folder, "--local-dir"):
        storage.write_json(plan.folder / RECORD, EXPERIMENT, plan.record)
        say(f"Experiment {plan.folder}")
        if not on_ray:
            sweeps.run_in_turn(jobs, rules)
            return
        totals = ray_tune.Totals(
            args.cpus, args.gpus, args.resources, args.temp_dir, args.include_dashboard
        )
        name = re.sub(f"^{_STAMP}-", "", plan.folder.name)
        resume = f"--restore auto --exp-name {shlex.quote(name)}"
        with ray_tune.joined() if cluster else ray_tune.started(totals):
            ray_tune.run(jobs, rules, _resources_per_trial(args), plan.folder, cluster, resume)


def _resources_per_trial(args: Namespace) -> dict[str, Any]:
    resources = {"cpu": None, "gpu": None, "extra_cpu": 0, "extra_gpu": 0}
    if unknown := [key for key in args.resources_per_trial if key not in resources]:
        keys = ", ".join(resources)
        raise UsageError(f"--resources-per-trial has the keys {keys}, not {unknown[0]}.")
    resources |= args.resources_per_trial
    flags = {key: getattr(args, f"trial_{key}s") for key in resources}
    return resources | {key: value for key, value in flags.items() if value is not None}
