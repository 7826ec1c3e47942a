"""What a checkpoint folder holds: `state.npz`, and perhaps the pool's newest rows."""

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

    def load(self, folder: Path, earlier: list[str]) -> list[Path]:
        """Returns the earlier files that are missing. Only the rows after the last are loaded."""
        parts = [folder.parent / Path(name).name for name in earlier]
        missing = [part for part in parts if not (part / POOL).is_file()]
        self._parts = []
        for part in (*parts[parts.index(missing[-1]) + 1 if missing else 0 :], folder):
            self._pool.extend(checkpoints.read(part / POOL))
            self._parts.append((part, self._pool.added))
        return [part / POOL for part in missing]
