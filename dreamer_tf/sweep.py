"""`dreamer sweep`: a run for each task and seed, in the layout that `plot` reads."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import pydantic

from dreamer_tf.agents import assembly, command, system, versions
from dreamer_tf.agents.config import LoopConfig
from dreamer_tf.agents.saved import Saved
from dreamer_tf.deploy import folder as export_folder
from dreamer_tf.errors import UsageError
from dreamer_tf.runs import ray_tune, sweeps, trackers
from dreamer_tf.runs.checkpoints import Checkpoints
from dreamer_tf.runs.console import Console
from dreamer_tf.runs.folder import RunFolder, locked
from dreamer_tf.settings.schema import Amount, Count, Listed, Positive, Settings, Size

_LIST = Listed, pydantic.Field(min_length=1)


class SweepConfig(Settings):
    tasks: Annotated[tuple[str, ...], *_LIST] | None = None
    """Separated by commas. Unset: that of task."""
    seeds: Annotated[tuple[Count, ...], *_LIST] | None = None
    """Separated by commas. Unset: that of seed."""
    method: Annotated[str, pydantic.Field(pattern=r"^\w[\w.=+ -]*$")] | None = None
    """The folder between task and seed. Give other settings another. Unset: dreamer for v1 and v3,
    and otherwise the agent."""
    cluster: bool = False
    """Join the Ray cluster at RAY_ADDRESS, or the one on this node."""
    cpus: Size | None = None
    """Cores that a local Ray offers. Unset: all."""
    gpus: Count | None = None
    """GPUs that a local Ray offers. Unset: all."""
    trial_cpus: Positive | None = None
    """Cores for each trial. Unset: a node's, shared among its GPUs."""
    trial_gpus: Amount | None = None
    """GPUs for each trial. Unset: 1 if Ray has any."""
    max_failures: Count = 3
    """Retries of a trial that crashes or is killed."""
    fail_fast: bool = False
    """No retries; the first failure saves and ends all trials."""
    temp_dir: str | None = None
    """The folder for a local Ray's sockets and logs."""


def run(chosen: Mapping[str, Any], options: SweepConfig) -> None:
    """`chosen` are the trainer's flags, for every trial."""
    if "logdir" not in chosen:
        raise UsageError("sweep needs --logdir.")
    if options.cluster and (options.cpus or options.gpus is not None or options.temp_dir):
        raise UsageError("--cpus, --gpus and --temp_dir are for a local Ray, not for --cluster.")
    if options.cluster and not ray_tune.is_installed():
        raise UsageError("--cluster needs Ray: pip install '.[ray]' in the checkout.")
    shared, console = command.resumed_config({}, chosen), Console()
    trackers.require_installed(shared.track)
    root = shared.logdir.absolute()
    trials = _trials({**chosen, "logdir": root}, shared, options)
    jobs = {name: trial for name, trial in trials.items() if not trial.is_finished}
    rules = sweeps.Rules(options.max_failures, options.fail_fast)

    with locked(root, "--logdir"):
        console.say(f"{len(jobs)} of {len(trials)} trials are left to run in {root}")
        if jobs and ray_tune.is_installed():
            totals = ray_tune.Totals(options.cpus, options.gpus, temp_dir=options.temp_dir)
            resources = {"cpu": options.trial_cpus, "gpu": options.trial_gpus}
            with ray_tune.joined() if options.cluster else ray_tune.started(totals):
                ray_tune.run(jobs, rules, resources, root, options.cluster, flag="--trial_{}s")
        elif jobs:
            console.say("Ray is not installed, so the trials run one after another.")
            sweeps.run_in_turn(jobs, rules)


@dataclasses.dataclass(frozen=True)
class _Trial:
    config: LoopConfig

    @property
    def is_finished(self) -> bool:
        """A run exports as its last act, unless it has learnt nothing or the user has exported."""
        folder, steps = RunFolder(self.config.logdir), self.config.steps
        is_chosen = export_folder.is_chosen(folder.export)
        described = export_folder.description_in(folder.export)
        reached = described.get("step", -1)
        if self.config.offline:
            steps, reached = (
                self.config.updates or 0,
                described.get("settings", {}).get("updates", -1),
            )
        if not is_chosen and reached >= steps:
            return True
        state = Checkpoints(folder.checkpoints).newest(lambda _: None)
        if not (state and state["evaluated"]):
            return False
        if self.config.is_reached_by(state.get("last_score")):
            is_chosen |= described.get("step") == state["step"]
        elif state["evaluated"][0] < steps:
            return False
        return is_chosen or not Saved(folder.checkpoints, state).has_learnt

    def __call__(self, link: sweeps.Link) -> None:
        if link.cpus:
            os.environ.setdefault("TF_NUM_INTRAOP_THREADS", str(link.cpus))
        self.config.logdir.mkdir(parents=True, exist_ok=True)
        with (
            (self.config.logdir / "console.txt").open("a", encoding="utf-8") as file,
            contextlib.redirect_stdout(file),
        ):
            system.train(self.config, link=link)


def _trials(
    chosen: Mapping[str, Any], shared: LoopConfig, options: SweepConfig
) -> dict[str, _Trial]:
    """Seed by seed, so that a table has all its tasks early. Each is checked before any starts."""
    for one in ("task", "seed"):
        if one in chosen and getattr(options, f"{one}s"):
            raise UsageError(f"Give --{one} or --{one}s, not both.")
    is_dreamer = re.fullmatch(r"v\d+", shared.agent)
    trials, method = (
        {},
        options.method or ("dreamer" if is_dreamer else shared.agent.rpartition(":")[2]),
    )
    for seed in options.seeds or [shared.seed]:
        for task in options.tasks or [shared.task]:
            name = "/".join([re.sub(r"[^\w.-]", "_", task), method, str(seed)])
            logdir = chosen["logdir"] / name
            folders = (logdir, *sorted(logdir.parent.glob("*/")))
            begun = {path: saved for path in folders if (saved := RunFolder(path).saved_settings())}
            values = {**chosen, "task": task, "seed": seed, "logdir": logdir}
            source, followed = next(iter(begun.items()), (logdir, {}))  # A new seed follows others.
            config = command.resumed_config(followed, values)
            command.require_consent(config, values, followed, source)
            for path, saved in begun.items():
                _require_same_method(config, path, saved)
            # From state, since the nodes that render may not be this one.
            assembly.task_of(config.model_copy(update={"observation": "state"}))
            trials[name] = _Trial(config)
    return trials


def _require_same_method(config: LoopConfig, path: Path, saved: Mapping[str, Any]) -> None:
    """A lone run may change its settings on the way. In a table, that would mix two methods."""
    saved, given = map(versions.with_switches, (saved, config.stored()))
    for key in saved.keys() & given.keys() - {"seed", *config.INCIDENTAL_SETTINGS}:
        if saved[key] != given[key]:
            raise UsageError(
                f"{path} was begun with --{key} {saved[key]}, not {given[key]}. "
                "Give that value, or another --method."
            )
