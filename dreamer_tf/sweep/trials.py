"""A sweep's runs: one for each task, method and seed."""

import contextlib
import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dreamer_tf.deploy import folder as export_folder
from dreamer_tf.engine.loop import assembly, command, system
from dreamer_tf.engine.loop.config import LoopConfig
from dreamer_tf.engine.loop.saved import Saved
from dreamer_tf.errors import UsageError
from dreamer_tf.runs import status, summary, sweeps, trackers
from dreamer_tf.runs.checkpoints import Checkpoints
from dreamer_tf.runs.folder import RunFolder, folder_name
from dreamer_tf.sweep.config import SweepConfig


@dataclasses.dataclass(frozen=True)
class Trial:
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
            (self.config.logdir / summary.CONSOLE).open("a", encoding="utf-8") as file,
            contextlib.redirect_stdout(file),
        ):
            try:
                system.train(self.config, link=link)
            except Exception as error:
                print(cause := sweeps.as_run_error(error))
                if not status.read(self.config.logdir):  # It failed before it could write its own.
                    stopped = status.Status(outcome="stopped", cause=sweeps.gist(cause))
                    status.write(self.config.logdir, stopped)
                raise


def trials_of(
    root: Path, methods: Mapping[str, Mapping[str, Any]], options: SweepConfig
) -> dict[str, Trial]:
    """Seed by seed, so that a table is whole early. Each is checked before any starts.

    Args:
        methods: The flags of each, by name.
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
    assembly.task_of(config.model_copy(update={"observation": "state"}))
    return Trial(config)


def _require_same_method(config: LoopConfig, path: Path, saved: Mapping[str, Any]) -> None:
    """A lone run may change its settings on the way. In a table, that would mix two methods."""
    given = config.stored()
    for key in saved.keys() & given.keys() - {"seed", *config.INCIDENTAL_SETTINGS}:
        if saved[key] != given[key]:
            raise UsageError(
                f"{path} was begun with --{key} {saved[key]}, not {given[key]}. "
                "Give that value, or another --method."
            )
