"""What a checkpoint folder holds: `state.npz`, and perhaps the pool's newest rows."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dreamer_tf.errors import UsageError
from dreamer_tf.runs import checkpoints, storage
from softlearning_tf.parts.pool import ReplayPool

STATE, POOL = "state.npz", "replay_pool.npz"


def read_state(folder: Path) -> dict[str, Any]:
    """Of a checkpoint that the user has named, for which no other can stand in."""
    try:
        return checkpoints.read(folder / STATE)
    except storage.DamagedFile as error:
        raise UsageError(f"The checkpoint {folder} is damaged ({error}).") from None


def has_learnt(state: Mapping[str, Any]) -> bool:
    """Whether a checkpoint's weights have been updated, or are the original's, with no `state`."""
    return bool(not state or state["learner"]["updates"] or state.get("loaded"))


class PoolArchive:
    """Saves each row of a pool once: a checkpoint names the earlier ones that hold the rest."""

    def __init__(self, pool: ReplayPool) -> None:
        self._pool = pool
        self._parts: list[tuple[Path, int]] = []  # Each folder, and the rows added up to its end.

    def save(self, folder: Path) -> list[str]:
        """Returns the names of the sibling folders that make up the pool, oldest first."""
        pool, parts = self._pool, self._parts
        if not all(
            p.parent == folder.parent and p != folder and (p / POOL).exists() for p, _ in parts
        ):
            parts = []
        checkpoints.write(folder / POOL, pool.since(parts[-1][1] if parts else 0))
        needed = [(path, end) for path, end in parts if end > pool.added - pool.size]
        self._parts = [*needed, (folder, pool.added)]
        return [path.name for path, _ in needed]

    def load(self, folder: Path, earlier: list[str]) -> list[str]:
        """Loads the rows of every sound file. Returns a clause for each that is not."""
        self._parts, problems = [], []
        for part in (*(folder.parent / Path(name).name for name in earlier), folder):
            try:
                rows = checkpoints.read(part / POOL)
            except FileNotFoundError:
                problems.append(f"{part / POOL} is missing")
            except storage.DamagedFile as error:
                problems.append(f"{part / POOL} is damaged ({error})")
            else:
                # Rows after a gap move up, or they would replace those before it.
                self._pool.extend(rows | {"start": self._pool.added} if self._parts else rows)
                self._parts.append((part, self._pool.added))
        return problems
