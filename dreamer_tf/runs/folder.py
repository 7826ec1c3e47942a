"""The run folder: its layout, its one writer and its saved settings."""

import contextlib
import errno
import fcntl
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from dreamer_tf.errors import UsageError
from dreamer_tf.registry import TRIAL_AGENTS
from dreamer_tf.runs import storage
from dreamer_tf.runs.console import Console
from dreamer_tf.runs.migrations import SETTINGS


@contextlib.contextmanager
def locked(path: Path, flag: str) -> Iterator[None]:
    """Creates the folder that `flag` chose, and keeps others out while this process lives."""
    lock = filelock.FileLock(path / ".lock", fallback_to_soft=False)  # That would outlive a kill.
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0.2)  # A reader's `is_locked` holds it for a moment.
    except filelock.Timeout:
        raise UsageError(f"Another trainer is running in {path}.") from None
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise UsageError(f"Cannot write to {flag} {path}: {error.strerror}.") from None
        Console().warn(f"{path} cannot be locked ({error.strerror}). Run only one trainer in it.")
    try:
        yield
    finally:
        lock.release()


def is_locked(path: Path) -> bool:
    """Whether a trainer is running in the folder."""
    with contextlib.suppress(OSError), (path / ".lock").open("rb") as lock:
        try:  # filelock would write to the folder, which may be read-only.
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def holds_a_trial(path: Path) -> bool:
    """Whether the folder is a checkpoint, a trial or an experiment in the layout of Ray Tune."""
    levels, names = ("", "checkpoint_*/", "*/checkpoint_*/"), ("trial.json", "policy.index")
    return any(any(path.glob(level + name)) for level in levels for name in names)


def folder_name(task: str) -> str:
    """Returns the name of a task's folder in a tree of runs."""
    return re.sub(r"[^\w.-]", "_", task)


class RunFolder:
    """Paths within a run folder. Reading needs no lock."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.episodes = path / "episodes"
        self.episode_index = path / "episode_index.npz"
        self.checkpoints = path / "checkpoints"
        self.snapshots = self.checkpoints / "healthy"
        self.incidents = path / "incidents"
        self.export = path / "export"
        self.original_weights = path / "variables.pkl"
        self.metrics = path / "metrics.jsonl"
        self._settings = path / "settings.json"

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Creates the folder, keeps other trainers out, and removes any partial files."""
        with locked(self.path, "--logdir"):
            for directory in (self.path, self.episodes, self.checkpoints):
                storage.remove_unfinished(directory)
            yield

    def saved_settings(self, *agents: str) -> dict[str, Any]:
        """Returns the settings of the last start, or `{}`. Refuses a run of none of `agents`."""
        agent, settings = self.saved()
        if agents:
            self.require_agent(agent, *agents)
        return settings

    def require_agent(self, saved: str | None, *agents: str) -> None:
        agent = TRIAL_AGENTS if not saved and holds_a_trial(self.path) else saved
        if agent not in (None, *agents):
            raise UsageError(f"{self.path} holds a run of {agent}, which this command cannot open.")

    def saved(self) -> tuple[str | None, dict[str, Any]]:
        """Returns the agent and the settings of the last start, or None and `{}`."""
        if not self._settings.is_file():
            return None, {}
        try:
            return storage.read_json(
                self._settings, SETTINGS, lambda file: (file["agent"], dict(file["settings"]))
            )
        except storage.DamagedFile as problem:
            raise UsageError(
                f"Cannot read {self._settings}: {problem}. Fix it, or remove it and use flags."
            ) from None

    def save_settings(self, agent: str, settings: Mapping[str, Any]) -> None:
        storage.write_json(self._settings, SETTINGS, {"agent": agent, "settings": settings})
