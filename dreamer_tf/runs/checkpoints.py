"""Numbered checkpoints: a tree of arrays and plain values in one `.npz` file."""

import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from dreamer_tf.errors import NumericalFault, RunError, UsageError
from dreamer_tf.runs import storage, trees

VERSION = 1
KEPT = 3
_NAME = re.compile(r"(\d+)-step\d+\.npz")


class Stateful(Protocol):
    """Something that a checkpoint holds: nested dictionaries of arrays and JSON values."""

    def state(self) -> dict[str, Any]: ...

    def restore(self, state: Mapping[str, Any]) -> None: ...


class Checkpoints:
    """The newest few checkpoints of a run, and the `best` one."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self.best = directory / "best.npz"
        self._best_score: float | None = None
        self._damaged: list[Path] = []

    def paths(self) -> list[Path]:
        """Oldest first. They go by serial number, since a resumed run's step can fall back."""
        found = (path for path in self._directory.glob("*") if _NAME.fullmatch(path.name))
        return sorted(found, key=_serial)

    def save(self, step: int, state: Mapping[str, Any]) -> None:
        """Raises a `NumericalFault`, and writes nothing, if an array is not finite."""
        self._directory.mkdir(parents=True, exist_ok=True)
        older = self.paths()
        serial = _serial(older[-1]) + 1 if older else 1
        path = self._directory / f"{serial:06d}-step{step}.npz"
        write(path, state)
        while self._damaged:  # They must not count among those that are kept.
            storage.set_aside(self._damaged.pop())
        for stale in self.paths()[:-KEPT]:
            stale.unlink()

    def keep_if_best(self, score: float, state: Callable[[], Mapping[str, Any]]) -> None:
        """Of equal scores the later wins, since it has trained for longer."""
        if self._best_score is None:
            try:
                self._best_score = read(self.best)["score"]
            except (storage.DamagedFile, FileNotFoundError):
                self._best_score = -math.inf
        if math.isfinite(score) and score >= self._best_score:
            self._directory.mkdir(parents=True, exist_ok=True)
            write(self.best, {**state(), "score": score})
            self._best_score = score

    def newest(self, warn: Callable[[str], None]) -> dict[str, Any] | None:
        """The state in the newest sound checkpoint. Changes no file."""
        self._damaged = []
        for path in reversed(self.paths()):
            try:
                return read(path)
            except storage.DamagedFile as error:
                warn(f"The checkpoint {path} is damaged ({error}).")
                self._damaged.append(path)
        return None

    def to_resume(self, warn: Callable[[str], None]) -> dict[str, Any] | None:
        """Like `newest`, but None only if there is no checkpoint at all."""
        if (state := self.newest(warn)) or not self.paths():
            return state
        raise RunError(
            f"Every checkpoint in {self._directory} is damaged. Move them away to go on without "
            "them."
        )


def write(path: Path, state: Mapping[str, Any]) -> None:
    """Raises a `NumericalFault`, and writes nothing, if an array is not finite."""
    if name := trees.first_non_finite(state):
        raise NumericalFault(f"Refused to save a checkpoint: {name} is not finite.")
    trees.write(path, VERSION, state)


def read(path: Path) -> dict[str, Any]:
    """Raises `DamagedFile` unless the checkpoint is whole and finite."""
    state = trees.read(path, VERSION)
    if name := trees.first_non_finite(state):
        raise storage.DamagedFile(f"{name} is not finite")
    return state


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
