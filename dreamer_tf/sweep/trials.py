"""A sweep's runs: one for each task, method and seed. A method is an agent at a grid point."""

import contextlib
import dataclasses
import glob
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from dreamer_tf.deploy import folder as export_folder
from dreamer_tf.engine.loop import agents, command, session
from dreamer_tf.engine.loop.config import LoopConfig
from dreamer_tf.engine.stored_run import Checkpoint
from dreamer_tf.errors import UsageError, suggestion
from dreamer_tf.registry import FAMILIES
from dreamer_tf.runs import status, summary, sweeps, trackers
from dreamer_tf.runs.checkpoints import Checkpoints
from dreamer_tf.runs.folder import RunFolder, folder_name
from dreamer_tf.settings.schema import Tag
from dreamer_tf.sweep.config import SweepConfig, assignments, listed

INCIDENTAL = (Tag.CIRCUMSTANCE, Tag.NUMERICS)  # A sweep may go on with other values of these.
_FOR_ALL = {"configs", "allow_code"}


@dataclasses.dataclass(frozen=True)
class Trial:
    """One run of a sweep, as a job."""

    config: LoopConfig

    @property
    def is_finished(self) -> bool:
        """Whether nothing is left to do. The last act is the export, if the run is to make one."""
        folder, steps = RunFolder(self.config.logdir), self.config.steps
        is_chosen = export_folder.is_chosen(folder.export)
        described = export_folder.description_in(folder.export)
        reached = described.get("step", -1)
        if self.config.offline:
            steps = self.config.updates or 0
            reached = described.get("settings", {}).get("updates") or -1
        if not is_chosen and reached >= steps:
            return True
        state = Checkpoints(folder.checkpoints).newest(lambda _: None)
        if not (state and state["evaluated"]):
            return False
        if self.config.is_reached_by(state["last_score"]):
            is_chosen |= described.get("step") == state["step"]
        elif state["evaluated"][0] < steps:
            return False
        return is_chosen or not Checkpoint(folder.checkpoints, state).has_learnt

    def __call__(self, link: sweeps.Link) -> None:
        if link.cpus:
            os.environ.setdefault("TF_NUM_INTRAOP_THREADS", str(link.cpus))
        self.config.logdir.mkdir(parents=True, exist_ok=True)
        with (
            (self.config.logdir / summary.CONSOLE).open("a", encoding="utf-8") as file,
            contextlib.redirect_stdout(file),
        ):
            try:
                session.train(self.config, link=link)
            except Exception as error:
                print(cause := sweeps.as_run_error(error))
                if not status.read(self.config.logdir):  # It failed before it could write its own.
                    stopped = status.Status(outcome="stopped", cause=sweeps.gist(cause))
                    status.write(self.config.logdir, stopped)
                raise


def trials_of(
    root: Path, methods: Mapping[str, Mapping[str, Any]], options: SweepConfig
) -> dict[str, Trial]:
    """Returns the checked trials by name, seed by seed, so that a table is whole early.

    Args:
        methods: The flags of each method, by name.
    """
    trials = []
    for method, chosen in methods.items():
        shared = command.resumed_config({}, chosen)
        trackers.require_installed(shared.track)
        for number, seed in enumerate(options.seeds or [shared.seed]):
            for task in options.tasks or [shared.task]:
                name = "/".join([folder_name(task), method, str(seed)])
                own = {"task": task, "seed": seed, "logdir": root / name}
                trials.append((number, name, _checked({**chosen, **own})))
    return {name: trial for _, name, trial in sorted(trials, key=lambda entry: entry[0])}


def _checked(values: Mapping[str, Any]) -> Trial:
    logdir = values["logdir"]
    folders = (logdir, *sorted(logdir.parent.glob("*/")))
    begun = {path: saved for path in folders if (saved := RunFolder(path).saved_settings())}
    source, followed = next(iter(begun.items()), (logdir, {}))  # A new seed follows the others.
    config = command.resumed_config(followed, values)
    command.require_consent(config, values, followed, source)
    for path, saved in begun.items():
        _require_same_method(config, path, saved)
    # From state, since the nodes that render may not be this one.
    session.task_of(config.model_copy(update={"observation": "state"}))
    return Trial(config)


def _require_same_method(config: LoopConfig, path: Path, saved: Mapping[str, Any]) -> None:
    """Refuses settings that differ from an existing run's, since a table would average both."""
    given = config.stored()
    for key in saved.keys() & given.keys() - {"seed", *config.tagged(*INCIDENTAL)}:
        if saved[key] != given[key]:
            raise UsageError(
                f"{path} was started with --{key} {saved[key]}, not {given[key]}. "
                "Give that value, or another --method."
            )


def methods(given: Mapping[str, Any], options: SweepConfig) -> dict[str, dict[str, Any]]:
    """Returns each method's flags, with its presets applied, by the name of its folder."""
    words = assignments("grid", options.grid, "'KEY=[A,B]'")
    grid = {key: listed("grid", key, text) for key, text in words}
    bases = list(_bases(given, grid, options))
    compared = list(dict.fromkeys(agent for agent, _, _ in bases))
    require_free("grid", grid.keys() - _FOR_ALL, given, compared)
    unused = {key for key in given if not any(_has(agent, key) for agent in compared)}
    found: dict[str, dict[str, Any]] = {}
    for agent, base, part in bases:
        own = {key: values for key, values in part.items() if _has(agent, key)}
        shared = {key: value for key, value in given.items() if _has(agent, key) or key in unused}
        for values in itertools.product(*own.values()):
            point = dict(zip(own, values, strict=True))
            parts = (f"{key}={_text_of(value)}" for key, value in point.items())
            name = " ".join([_stem(agent, options), *parts])
            chosen = with_presets(shared | point | base, glob.escape(name))
            if found.setdefault(name, chosen) != chosen:
                raise UsageError(f"Two methods would both be called {name}. Sweep them apart.")
    return found


def with_presets(flags: Mapping[str, Any], method: str) -> dict[str, Any]:
    """Applies the presets in the form that any trials of the `method`, a glob, began with."""
    root = command.with_own_files(flags).get("logdir")
    trials = command.logdir_in({"logdir": root}).glob(f"*/{method}/*/settings.json") if root else ()
    if not (begun := min(trials, default=None)):
        return command.with_presets(flags)
    return command.with_presets({**flags, "logdir": begun.parent}) | {"logdir": root}


def _bases(
    given: Mapping[str, Any], grid: dict[str, list[Any]], options: SweepConfig
) -> Iterator[tuple[str, dict[str, Any], dict[str, list[Any]]]]:
    """Yields each agent, the flags or preset that choose it, and its part of the grid."""
    for agent, preset in itertools.product(options.agents or [None], grid.get("configs", [None])):
        base: dict[str, Any] = {}
        part = grid
        if agent is not None:
            base["agent"] = agents.named_in({"agent": agent}, "--agents")
        if "configs" in grid:
            base["configs"] = [*given.get("configs", []), str(preset)]
            part = grid | {"configs": [preset]}
        yield agent or agents.named_in(command.with_presets({**given, **base})), base, part


def require_free(
    flag: str, keys: Iterable[str], given: Mapping[str, Any], compared: Sequence[str]
) -> None:
    """Refuses a key to vary that no agent has, or that is given as a flag too."""
    known = {name for agent in compared for name in agents.settings_of(agent).model_fields}
    for key in sorted(keys):
        if key not in known:
            owners = " or ".join(compared)
            raise UsageError(f"--{flag}: {owners} has no flag {key}.{suggestion(key, known)}")
        if key in given:
            raise UsageError(f"Give --{key} or --{flag} {key}, not both.")


def _has(agent: str, key: str) -> bool:
    return key in _FOR_ALL or key in agents.settings_of(agent).model_fields


def _stem(agent: str, options: SweepConfig) -> str:
    """Returns the start of a method's name. With --agents, it includes Dreamer's version."""
    name = agent.rpartition(":")[2]
    if family := FAMILIES.get(agent):
        name = f"{family}_{agent}" if options.agents else family
    if options.method:
        return f"{options.method} {name}" if options.agents else options.method
    return name


def _text_of(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value)
    return re.sub(r"[^\w.+-]+", "_", text).strip("_")
