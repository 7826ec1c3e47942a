"""Learner states to which a run can roll back."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from dreamer_tf.guard.monitor.health import Levels
from dreamer_tf.runs import checkpoints, storage

_HEALTHY, _CANDIDATE = ".npz", ".candidate"


class Snapshots:
    """Keeps learner states as files in the checkpoint format, named by their update.

    A new snapshot is a candidate. It counts as healthy once the updates after it have gone well.

    Args:
        directory: None for a short-lived learner, of which only the first state is kept, in memory.
    """

    def __init__(self, directory: Path | None, kept: int, warn: Callable[[str], None]) -> None:
        self._directory, self._kept, self._warn = directory, kept, warn
        self._in_memory: dict[str, Any] | None = None

    def start(self, learner_state: Mapping[str, Any], levels: Levels) -> None:
        """Deletes snapshots newer than the starting state, and stores that if none is left."""
        if not self._directory:
            self._in_memory = {"learner": learner_state, "levels": dict(levels)}
            return
        storage.remove_unfinished(self._directory)
        now = learner_state["updates"]
        for path in (*self._paths(_HEALTHY), *self._paths(_CANDIDATE)):
            update = int(path.stem)
            if not now and update and path.suffix == _HEALTHY:
                kept = storage.set_aside(path, suffix=".orphan")
                self._warn(f"Training starts from scratch. Earlier weights are kept in {kept}.")
            elif update > now or not now:  # An earlier start may have had other weights.
                path.unlink()
        if not self._paths(_HEALTHY):
            self._write(_HEALTHY, learner_state, levels)

    def propose(self, learner_state: Mapping[str, Any], levels: Levels) -> None:
        self.discard_candidate()
        self._write(_CANDIDATE, learner_state, levels)

    def promote(self) -> None:
        for path in self._paths(_CANDIDATE):
            path.replace(path.with_suffix(_HEALTHY))
        for stale in self._paths(_HEALTHY)[: -self._kept]:
            stale.unlink()

    def discard_candidate(self) -> None:
        for path in self._paths(_CANDIDATE):
            path.unlink()

    def distrust(self, update: int) -> None:
        """Drops the newest healthy snapshot if it is that of `update`, and not the only one."""
        paths = self._paths(_HEALTHY)
        if len(paths) > 1 and int(paths[-1].stem) == update:
            paths[-1].unlink()

    def newest_healthy(self) -> dict[str, Any] | None:
        """Reads the newest healthy `learner` and `levels`, unless all files are damaged or gone."""
        for path in reversed(self._paths(_HEALTHY)):
            try:
                return checkpoints.read(path)
            except storage.DamagedFile as error:
                self._warn(f"The snapshot {path} is damaged ({error}).")
                storage.set_aside(path)
        return self._in_memory

    def _paths(self, suffix: str) -> list[Path]:
        found = self._directory.glob(f"*{suffix}") if self._directory else ()
        return sorted((path for path in found if path.stem.isdecimal()), key=lambda x: int(x.stem))

    def _write(self, suffix: str, learner_state: Mapping[str, Any], levels: Levels) -> None:
        if self._directory:
            path = self._directory / f"{learner_state['updates']:09d}{suffix}"
            self._directory.mkdir(parents=True, exist_ok=True)
            checkpoints.write(path, {"learner": learner_state, "levels": levels})
