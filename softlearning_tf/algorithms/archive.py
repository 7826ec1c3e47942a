"""A replay pool on disk, in files that each hold the rows since the one before."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from dreamer_tf.runs import checkpoints, storage
from softlearning_tf.algorithms.pool import ReplayPool

_CHUNKS = "replay"


class _Part(NamedTuple):
    path: Path
    end: int  # The rows that had been added when it was written.


class PoolArchive:
    """Saves each row of a pool once, so a save costs time only for what is new.

    Extra checkpoints keep their rows as chunks in `replay/`, which go once the pool has overwritten
    them. A file that a scheduled checkpoint asks for lasts, and never rests on a chunk.
    """

    def __init__(self, pool: ReplayPool) -> None:
        self._pool = pool
        self._parts: list[_Part] = []

    @property
    def has_chunks(self) -> bool:
        return any(part.path.parent.name == _CHUNKS for part in self._parts)

    def save(self, root: Path, lasting: Path | None = None) -> list[str]:
        """Writes a chunk, or `lasting`. Returns the pool's files below `root`, oldest first."""
        pool, parts = self._pool, self._parts
        if not all(p.parent.parent == root and p != lasting and p.exists() for p, _ in parts):
            parts = []
        chunks = {*root.glob(f"{_CHUNKS}/[0-9]*_*-*.npz")}
        # Row numbers alone can recur, since a damaged file takes them back.
        serial = 1 + max((int(chunk.name.partition("_")[0]) for chunk in chunks), default=0)
        for chunk in chunks - {path for path, _ in parts}:
            chunk.unlink()  # Not even the last checkpoint needs it.
        parts = [part for part in parts if not lasting or part.path.parent.name != _CHUNKS]
        start = parts[-1].end if parts else 0
        parts = [part for part in parts if part.end > pool.added - pool.size]
        if lasting or start < pool.added:
            path = lasting or root / _CHUNKS / f"{serial}_{start}-{pool.added}.npz"
            path.parent.mkdir(exist_ok=True)
            checkpoints.write(path, pool.since(start))
            parts.append(_Part(path, pool.added))
        self._parts = parts
        return [os.path.relpath(path, root) for path, _ in parts]

    def load(self, root: Path, names: Sequence[str]) -> list[str]:
        """Loads the rows of every sound file. Returns a clause for each that is not."""
        self._parts, problems = [], []
        for path in (root / Path(name).parent.name / Path(name).name for name in names):
            try:
                rows = checkpoints.read(path)
            except FileNotFoundError:
                problems.append(f"{path} is missing")
            except storage.DamagedFile as error:
                problems.append(f"{path} is damaged ({error})")
            else:
                # Rows after a gap move up, or they would replace those before it.
                self._pool.extend(rows | {"start": self._pool.added} if self._parts else rows)
                self._parts.append(_Part(path, self._pool.added))
        return [
            f"{problem}. The pool keeps its other {self._pool.size} rows." for problem in problems
        ]


def remove_chunks(root: Path) -> None:
    """Removes the chunks of extra checkpoints, which a finished run does not need."""
    if (root / _CHUNKS).is_dir():
        shutil.rmtree(root / _CHUNKS)
