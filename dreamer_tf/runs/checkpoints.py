"""Numbered checkpoints: a tree of arrays and plain values in one `.npz` file."""

import math
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from dreamer_tf.errors import NumericalFault, UsageError
from dreamer_tf.runs import migrations, storage, trees

VERSION = migrations.version_of(migrations.CHECKPOINT)
KEPT = 3
_NAME = re.compile(r"(\d+)-step\d+\.npz")
_Load = Callable[[Path], Any]


def write(path: Path, state: Mapping[str, Any]) -> None:
    """Writes a checkpoint, or raises a `NumericalFault` if an array is not finite."""
    if name := trees.first_non_finite(state):
        raise NumericalFault(f"Refused to save a checkpoint: {name} is not finite.")
    trees.write(path, VERSION, state)


def read(path: Path) -> dict[str, Any]:
    """Reads a checkpoint. Raises `DamagedFile` unless it is whole and finite."""
    state = trees.read(path, migrations.CHECKPOINT)
    if name := trees.first_non_finite(state):
        raise storage.DamagedFile(f"{name} is not finite")
    return state


class Stateful(Protocol):
    """Something that a checkpoint holds: nested dictionaries of arrays and JSON values."""

    def state(self) -> dict[str, Any]: ...

    def restore(self, state: Mapping[str, Any]) -> None: ...


class Series:
    """A run's checkpoints, in any layout. If the newest is damaged, the one before is used."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._damaged: list[Path] = []

    def paths(self) -> list[Path]:
        """Lists the checkpoints, oldest first."""
        raise NotImplementedError

    def newest(self, warn: Callable[[str], None], load: _Load = read) -> Any | None:
        """Reads the newest intact checkpoint with `load`. Changes no file."""
        self._damaged = []
        for path in reversed(self.paths()):
            try:
                return load(path)
            except (storage.DamagedFile, FileNotFoundError) as error:
                warn(f"The checkpoint {path} is damaged ({error}).")
                self._damaged.append(path)
        return None

    def to_resume(self, warn: Callable[[str], None], load: _Load = read) -> Any | None:
        """Reads the newest intact checkpoint, if there are any. Refuses if all are damaged."""
        if (state := self.newest(warn, load)) or not self.paths():
            return state
        raise UsageError(
            f"Every checkpoint in {self.directory} is damaged. Move them away to go on "
            "without them."
        )

    def chosen(self, choice: str, warn: Callable[[str], None], load: _Load = read) -> Any:
        """Reads the checkpoint that `--checkpoint` names: `latest` or a path."""
        if choice == "latest" and (state := self.to_resume(warn, load)):
            return state
        if choice in ("latest", "best"):
            kind = "checkpoint" if choice == "latest" else "best checkpoint"
            raise UsageError(f"There is no {kind} in {self.directory.absolute()}.")
        return named(Path(os.path.expanduser(choice)), load)

    def set_damaged_aside(self) -> None:
        """Renames the checkpoints that `newest` has skipped, so that they push no good one out."""
        while self._damaged:
            if (path := self._damaged.pop()).exists():
                storage.set_aside(path)


class Checkpoints(Series):
    """The newest few checkpoints of a run folder, and the `best` one."""

    def __init__(self, directory: Path) -> None:
        super().__init__(directory)
        self.best, self.prefill = directory / "best.npz", directory / "prefill.npz"
        self._best_score: float | None = None

    def paths(self) -> list[Path]:
        """Lists the checkpoints by serial number, since a resumed run's step can fall back."""
        found = (path for path in self.directory.glob("*") if _NAME.fullmatch(path.name))
        return sorted(found, key=_serial)

    def save(self, step: int, state: Mapping[str, Any]) -> Path:
        """Writes the next checkpoint, and removes all but the newest few."""
        self.directory.mkdir(parents=True, exist_ok=True)
        older = self.paths()
        serial = _serial(older[-1]) + 1 if older else 1
        path = self.directory / f"{serial:06d}-step{step}.npz"
        write(path, state)
        self.set_damaged_aside()
        for stale in self.paths()[:-KEPT]:
            stale.unlink()
        return path

    def keep_if_best(self, score: float, state: Callable[[], Mapping[str, Any]]) -> None:
        """Saves the state if its score is the best. Of equal scores the later wins."""
        if self._best_score is None:
            try:
                self._best_score = read(self.best)["score"]
            except (storage.DamagedFile, FileNotFoundError):
                self._best_score = -math.inf
        if math.isfinite(score) and score >= self._best_score:
            self.directory.mkdir(parents=True, exist_ok=True)
            write(self.best, {**state(), "score": score})
            self._best_score = score


def named(path: Path, load: _Load = read) -> Any:
    """Reads the checkpoint at `path`, or raises a `UsageError`."""
    if not path.exists():
        raise UsageError(f"There is no checkpoint {path}. Give latest, best or a path.")
    try:
        return load(path)
    except (storage.DamagedFile, OSError) as error:
        raise UsageError(f"{path} is damaged, or not a checkpoint ({error}).") from None


def require_same_weights(
    stored: Mapping[str, np.ndarray], shapes: Mapping[str, tuple[int, ...]], source: Path
) -> None:
    found: dict[str, Any] = {name: array.shape for name, array in stored.items()}
    for name in (*shapes, *found):
        if found.get(name) != shapes.get(name):
            raise UsageError(
                f"The weights in {source} do not fit: {name} is {found.get(name, 'absent')} there "
                f"and {shapes.get(name, 'absent')} here. Give the flags of that run."
            )


def _serial(path: Path) -> int:
    return int(path.name.partition("-")[0])
