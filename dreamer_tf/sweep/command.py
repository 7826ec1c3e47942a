"""Checks all of a sweep's trials, and then runs them, on Ray Tune if that is installed."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dreamer_tf.engine.loop import command
from dreamer_tf.errors import NumericalFault, UsageError, require_extra
from dreamer_tf.runs import ray_tune, summary, sweeps
from dreamer_tf.runs.console import Console
from dreamer_tf.runs.folder import locked
from dreamer_tf.sweep.config import SweepConfig
from dreamer_tf.sweep.search import Search
from dreamer_tf.sweep.trials import methods, trials_of


def run(given: Mapping[str, Any], options: SweepConfig) -> None:
    """Runs a sweep or a search. `given` are the trainer's flags, presets included."""
    if options.cluster:
        require_extra("--cluster", "ray", "ray")
    for one in ("task", "seed", "agent"):
        if one in given and getattr(options, f"{one}s"):
            raise UsageError(f"Give --{one} or --{one}s, not both.")
    flags_by_method = methods(given, options)
    if "logdir" not in (first := next(iter(flags_by_method.values()))):
        raise UsageError("sweep needs --logdir.")
    root = command.logdir_in(first).absolute()
    if options.search:
        search = Search.checked(root, given, options)
        with locked(root, "--logdir"):
            try:
                _run_jobs(search.jobs(), options.trials or 0, root, options)
            finally:  # A trial that crashes must not cost the result of the others.
                problem = search.conclude(Console().say)
        if problem:
            raise NumericalFault(problem)
        return
    trials = trials_of(root, flags_by_method, options)
    jobs = {name: trial for name, trial in trials.items() if not trial.is_finished}
    with locked(root, "--logdir"):
        for trial in jobs.values():
            summary.announce(trial.config.logdir)
        _run_jobs(jobs, len(trials), root, options)


def _run_jobs(jobs: Mapping[str, sweeps.Job], total: int, root: Path, options: SweepConfig) -> None:
    console, rules = Console(), sweeps.Rules(options.max_failures, options.fail_fast)
    console.say(f"{len(jobs)} of {total} trials are left to run in {root}")
    if jobs and ray_tune.is_installed():
        totals = ray_tune.Totals(options.cpus, options.gpus, temp_dir=options.temp_dir)
        resources = {"cpu": options.trial_cpus, "gpu": options.trial_gpus}
        with ray_tune.joined() if options.cluster else ray_tune.started(totals):
            ray_tune.run(jobs, rules, resources, root, options.cluster, flag="--trial_{}s")
    elif jobs:
        console.say("Ray is not installed, so the trials run one after another.")
        sweeps.run_in_turn(jobs, rules)
