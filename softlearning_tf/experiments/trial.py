"""Runs one trial in its folder, in this process, with or without Ray around it."""

import dataclasses
import datetime
import os
import shlex
import socket
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dreamer_tf.engine.driver import saving_on_failure
from dreamer_tf.errors import SimulatorError, Unrecoverable, UsageError
from dreamer_tf.numerics import runtime
from dreamer_tf.runs import checkpoints, storage
from dreamer_tf.runs.folder import locked
from dreamer_tf.runs.migrations import EXPERIMENT
from dreamer_tf.runs.sweeps import Link
from softlearning_tf.algorithms.pool import remove_chunks
from softlearning_tf.experiments import examples, folders
from softlearning_tf.experiments.results import Results, flat
from softlearning_tf.experiments.runner import ExperimentRunner

_EXTRA_KEPT = 2
_FREE_TO_CHANGE = ("restore", "host_name", "n_epochs", "total_steps", "checkpoint_frequency")


@dataclasses.dataclass(frozen=True)
class Trial:
    """A variant that trains when called: from the newest checkpoint in `folder`, or `restore`.

    Attributes:
        trainable: A class with the methods of `ExperimentRunner`, or a function of the variant and
            a reporter.
        example: The module that the variant came from, which may register environments.
        upload: A URI or a folder, below which the folder is copied after each checkpoint.
        old_episodes: Whether a pool from another environment is kept or dropped.
    """

    name: str
    identifier: str
    experiment_id: str
    folder: Path
    variant: Mapping[str, Any]
    trainable: Any
    example: str
    restore: Path | None = None
    upload: str | None = None
    old_episodes: str | None = None

    def __call__(self, link: Link) -> None:
        with locked(self.folder, "--local-dir"):  # It outlasts the session, which exports last.
            _Attempt(self, link).run()

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank_trial, (self.example,), vars(self)


def _blank_trial(example: str) -> Trial:
    """Returns an empty trial to unpickle into. A Ray worker must load the example first."""
    examples.load(example)
    return object.__new__(Trial)


class _Attempt(folders.TrialSession):
    """One start of a trial, which does for its trainable what Ray Tune would."""

    def __init__(self, trial: Trial, link: Link) -> None:
        super().__init__(trial.folder, link)
        self._trial, self.old_episodes = trial, trial.old_episodes
        self._checkpoints = folders.TrialCheckpoints(trial.folder)
        self._last_extra: Path | None = None
        self._iteration, self._seconds = 0, 0.0
        self._iterations_here, self._seconds_here = 0, 0.0

    def run(self) -> None:
        with self:
            has_trained = self._train()
        if has_trained:
            (self._trial.folder / folders.FINISHED).touch()
            self._upload()
        if has_trained and isinstance(self._trial.trainable, type):
            self._checkpoints.prune_extra(0)
            remove_chunks(self._trial.folder)

    def _train(self) -> bool:
        """Trains the trial. Returns False if it had already finished."""
        trial = self._trial
        is_class = isinstance(trial.trainable, type)
        is_runner = is_class and issubclass(trial.trainable, ExperimentRunner)
        can_go_on = is_runner and self._checkpoints.paths()
        if (trial.folder / folders.FINISHED).exists() and not can_go_on:
            self.console.say("It had already finished.")
            return False
        if not is_class:
            self._open_results()
            trial.trainable(trial.variant, self._reporter)
            return True
        self._restore()
        if is_runner and self._runner._trainer.is_done:
            self.console.say("It had already finished. Raise --total-steps to train longer.")
            return False
        self._open_results()
        try:
            with saving_on_failure(self.save_extra, self.console):
                self._run_epochs()
        except (Unrecoverable, SimulatorError) as error:
            saved = f"\n  Saved: {self._last_extra}" if self._last_extra else ""
            raise type(error)(f"{error}{saved}") from None
        if is_runner:
            self.policies = lambda: [self._runner._exportable()]
        return True

    def _run_epochs(self) -> None:
        settings = self._trial.variant["run_params"]
        every, done = settings.get("checkpoint_frequency"), False
        while not done:
            self.check_stop()
            row = self._runner.step()
            self._record(row)
            done = bool(row.get("done"))
            is_last = done and settings.get("checkpoint_at_end")
            if is_last or (every and self._iteration % every == 0):
                checkpoint = self._save(extra=False)
                if done:
                    self.console.say(f"Saved {checkpoint}")

    def _restore(self) -> None:
        trial = self._trial
        if checkpoint := self._checkpoints.to_resume(self.console.warn, self._load):
            self._checkpoints.set_damaged_aside()
        elif trial.restore:
            checkpoint = checkpoints.named(trial.restore, self._load)
        else:
            self._build()
            return
        self.console.say(f"Restored {checkpoint}")
        if (checkpoint / folders.PARAMS).is_file():
            self._warn_of_changes(folders.read_params(checkpoint / folders.PARAMS))

    def _build(self) -> None:
        kind, variant = self._trial.trainable, self._trial.variant
        is_runner = issubclass(kind, ExperimentRunner)
        self._runner: Any = kind(variant, self) if is_runner else kind(config=variant)
        self.callback(self._runner.cleanup)

    def _load(self, checkpoint: Path) -> Path:
        """Loads into a new trainable, since a damaged checkpoint may have been loaded in part."""
        self._build()
        if (checkpoint / folders.RECORD).is_file():
            self._iteration, self._seconds = folders.read_record(checkpoint)
        self._runner.load_checkpoint(str(checkpoint))
        return checkpoint

    def _warn_of_changes(self, before: Mapping[str, Any]) -> None:
        old, new = flat(before), flat(folders.as_stored(self._trial.variant))
        changes = [
            f"{key.replace('/', '.')} from {old.get(key)} to {new.get(key)}"
            for key in sorted({*old, *new})
            if old.get(key) != new.get(key) and not key.endswith(_FREE_TO_CHANGE)
        ]
        if changes:
            self.console.warn(f"Since that checkpoint, these have changed: {'; '.join(changes)}.")

    def _open_results(self) -> None:
        trial = self._trial
        folders.write_params(trial.folder / folders.PARAMS, trial.variant)
        runtime.import_tensorflow()
        self._results = self.opened(Results(trial.folder, trial.variant, self._iteration))
        self._clock = time.monotonic()

    def _reporter(self, **row: Any) -> None:
        self._record(row)
        self.check_stop()

    def _record(self, row: Mapping[str, Any]) -> None:
        now, seconds = datetime.datetime.now(), time.monotonic() - self._clock
        self._clock += seconds
        self._iteration, self._iterations_here = self._iteration + 1, self._iterations_here + 1
        self._seconds, self._seconds_here = self._seconds + seconds, self._seconds_here + seconds
        tune_columns = {
            "done": bool(row.get("done")),
            "timesteps_total": None,
            "episodes_total": None,
            "training_iteration": self._iteration,
            "experiment_id": self._trial.experiment_id,
            "date": f"{now:%Y-%m-%d_%H-%M-%S}",
            "timestamp": int(now.timestamp()),
            "time_this_iter_s": seconds,
            "time_total_s": self._seconds,
            "pid": os.getpid(),
            "hostname": socket.gethostname(),
            "node_ip": self.link.node_ip,
            "time_since_restore": self._seconds_here,
            "timesteps_since_restore": 0,
            "iterations_since_restore": self._iterations_here,
            "trial_id": self._trial.identifier,
        }
        self._results.add({**row, **tune_columns})
        self.link.report(_line(self._iteration, row))

    def save_extra(self, cause: Exception | None) -> None:
        self._last_extra, self.resume_advice = None, ""
        self._last_extra = folder = self._save(extra=True)
        self.resume_advice = f"To resume, add --restore {shlex.quote(str(folder))}"
        self._checkpoints.prune_extra(_EXTRA_KEPT)

    def _save(self, extra: bool) -> Path:
        trial, folder = self._trial, self._checkpoints.next_folder(self._iteration, extra)
        folder.mkdir(exist_ok=True)
        self.saves_extra = extra
        if isinstance(self._runner.save_checkpoint(str(folder)), Mapping):
            raise UsageError("save_checkpoint should write into its folder, not return the state.")
        folders.write_params(folder / folders.PARAMS, trial.variant)
        record = {"iteration": self._iteration, "seconds": self._seconds}
        storage.write_json(folder / folders.RECORD, EXPERIMENT, record)
        self._upload()
        return folder

    def _upload(self) -> None:
        if self._trial.upload:
            try:
                folders.upload(self._trial.folder, self._trial.upload)
            except (OSError, UsageError) as error:
                self.console.warn(f"Cannot copy the trial to --upload-dir: {error}")


def _line(iteration: int, row: Mapping[str, Any]) -> str:
    parts = [f"Iteration {iteration}"]
    if "total_timestep" in row:
        parts.append(f"step {row['total_timestep']}")
    for kind in ("training", "evaluation"):
        if isinstance(row.get(kind), Mapping) and row[kind].get("episode-reward-mean") is not None:
            parts.append(f"{kind} return {row[kind]['episode-reward-mean']:.1f}")
    return ", ".join(parts) + "."
