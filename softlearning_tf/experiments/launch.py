"""Runs an experiment's trials: on Ray Tune if there are several, and otherwise here."""

import argparse
import json
import shlex
from collections.abc import Callable
from typing import Any

from dreamer_tf.errors import UsageError
from dreamer_tf.runs import ray_tune, storage, sweeps
from dreamer_tf.runs.folder import locked
from dreamer_tf.runs.migrations.settings import EXPERIMENT
from softlearning_tf.experiments import folders
from softlearning_tf.experiments.plan import RECORD, Plan


def describe(plan: Plan, args: argparse.Namespace) -> str:
    """The plan as a dry run prints it."""
    settings = {
        "folder": str(plan.folder),
        "num_samples": args.num_samples,
        "max_failures": args.max_failures,
        "resources_per_trial": _resources_per_trial(args),
        "variant": plan.spec,
    }
    text = json.dumps(settings, indent=2, sort_keys=True, default=lambda _: "<sampled>")
    return f"{text}\nNumber of trials: {len(plan.trials)}"


def claim(plan: Plan, args: argparse.Namespace) -> bool:
    """Makes the folder. False if a command that started in the same second has just taken it."""
    if not ray_tune.is_installed() and (args.mode == "cluster" or plan.trials[0].upload):
        needs = "run_example_cluster" if args.mode == "cluster" else "--upload-dir"
        raise UsageError(f"{needs} needs Ray: pip install '.[ray]' in the checkout.")
    _resources_per_trial(args)  # So that a bad one leaves no folder.
    if plan.trials[0].upload:
        folders.upload_target(plan.trials[0].upload)
    try:
        plan.folder.mkdir(parents=True, exist_ok=args.restore == "auto")
    except OSError as error:
        if plan.folder.is_dir():
            return False
        raise UsageError(f"Cannot write to --local-dir {plan.folder}: {error.strerror}.") from None
    return True


def launch(plan: Plan, args: argparse.Namespace, say: Callable[[str], None]) -> None:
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
    resources = _resources_per_trial(args)

    with locked(plan.folder, "--local-dir"):
        storage.write_json(plan.folder / RECORD, EXPERIMENT, plan.record)
        say(f"Experiment {plan.folder}")
        if not on_ray:
            sweeps.run_in_turn(jobs, rules)
            return
        totals = ray_tune.Totals(
            args.cpus, args.gpus, args.resources, args.temp_dir, args.include_dashboard
        )
        resume = f"--restore auto --exp-name {shlex.quote(plan.name)}"
        with ray_tune.joined() if cluster else ray_tune.started(totals):
            ray_tune.run(jobs, rules, resources, plan.folder, cluster, resume)


def _resources_per_trial(args: argparse.Namespace) -> dict[str, Any]:
    resources = {"cpu": None, "gpu": 0, "extra_cpu": 0, "extra_gpu": 0}
    for key, value in args.resources_per_trial.items():
        if key not in resources:
            raise UsageError(
                f"--resources-per-trial has the keys {', '.join(resources)}, not {key}."
            )
        resources[key] = value
    flags = {key: getattr(args, f"trial_{key}s") for key in resources}
    return resources | {key: value for key, value in flags.items() if value is not None}
