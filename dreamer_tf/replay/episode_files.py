"""A run's episodes on disk: one file each, in the original's format, and an index of them.

Row t of an episode holds an observation, with the `action`, `reward` and `discount` that led to
it. Row 0 has zero action and reward, and discount 1.
"""

import concurrent.futures
import contextlib
import datetime
import functools
import re
import urllib.parse
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from dreamer_tf.envs.goals import INFO
from dreamer_tf.envs.steps import Steps
from dreamer_tf.errors import UsageError
from dreamer_tf.runs import migrations, storage

VERSION = migrations.version_of(migrations.EPISODE)
TRANSITION_KEYS = ("action", "reward", "discount")

RESERVED = (*TRANSITION_KEYS, "is_first", "is_last", "is_terminal", "valid")
_MOST_UNWRITTEN = 8
_UNINDEXED_SHARE = 1 / 64  # Of the episodes. Resuming opens those that the index lacks.

Episode = dict[str, np.ndarray]


@functools.cache
def field(key: str) -> str:
    """Returns an observation's name in episodes: its key, escaped if it is reserved or unusual."""
    if key not in RESERVED and re.fullmatch(r"(?!obs_)\w+", key, re.ASCII):
        return key
    return "obs_" + urllib.parse.quote(key, safe="")


def key_of(name: str) -> str:
    """Inverts `field`."""
    return urllib.parse.unquote(name[4:]) if name.startswith("obs_") else name


def episode_of(steps: Steps) -> Episode:
    """Returns the rows as they are stored. Their observations must be prepared, and by field."""
    reward = np.where(steps.is_flawed, 0, steps.reward)  # It may not be finite in float32.
    columns = zip(TRANSITION_KEYS, (steps.action, reward, steps.discount), strict=True)
    episode = steps.observation | {key: np.asarray(x, np.float32) for key, x in columns}
    if INFO in steps.info[-1]:
        episode[INFO] = np.array([info.get(INFO, b"{}") for info in steps.info])
    return episode


class Entry(NamedTuple):
    """An episode's file. `number` is its order of collection, or 0 for the original's files."""

    number: int
    name: str
    rows: int


class Episodes(Protocol):
    """Episodes that are read one at a time, as a run stores them."""

    @property
    def entries(self) -> Sequence[Entry]: ...

    @property
    def directory(self) -> Path | str: ...

    def read(self, entry: Entry, keys: Sequence[str]) -> Episode | None: ...


class EpisodeFiles:
    """Reads and writes a folder of episodes. A damaged file is skipped with a warning.

    Args:
        index: A file that lists the episodes, so that resuming need not open each.

    Attributes:
        entries: In the order of collection: the random part of a name must not decide what is
            sampled. The original's files come first, by their time stamps.
    """

    def __init__(self, directory: Path, index: Path, warn: Callable[[str], None]) -> None:
        self.directory, self._index, self._warn = directory, index, warn
        self._writer = concurrent.futures.ThreadPoolExecutor(1, "episodes")
        self._unwritten: dict[str, concurrent.futures.Future[None]] = {}
        self._sizes = {path.name: path.stat().st_size for path in directory.glob("*.npz")}
        known = self._indexed()
        found = (known.get(item) or self._entry(item[0]) for item in sorted(self._sizes.items()))
        self.entries = sorted(filter(None, found))
        self._indexed_count = sum((e.name, self._sizes[e.name]) in known for e in self.entries)

    def require(self, shapes: Mapping[str, tuple[int, ...]], action_size: int) -> None:
        """Refuses a folder whose newest episode has other observations or actions than the task."""
        for entry in self.entries[-1:]:
            with contextlib.suppress(storage.DamagedFile):  # Sampling will warn of it.
                _, episode = storage.read_arrays(path := self.directory / entry.name, VERSION)
                if episode["action"].shape[1:] != (action_size,):
                    raise UsageError(
                        f"{path} has actions of size {episode['action'].shape[-1]}, but --task has "
                        f"{action_size}. Give this run's task, or another --logdir."
                    )
                others = *TRANSITION_KEYS, INFO
                stored = {k: v.shape[1:] for k, v in episode.items() if k not in others}
                if stored != shapes:
                    raise UsageError(
                        f"{path} holds other observations than --task gives ({', '.join(stored)}). "
                        "Give this run's task and --observation, or another --logdir."
                    )

    def add(self, episode: Episode) -> Entry:
        """Writes an episode in the background. A later call, or `flush`, raises any error."""
        self._wait(_MOST_UNWRITTEN - 1)
        rows = len(episode["reward"])
        name = f"{datetime.datetime.now():%Y%m%dT%H%M%S}-{uuid.uuid4().hex}-{rows}.npz"
        entry = Entry(self.entries[-1].number + 1 if self.entries else 1, name, rows)
        self._unwritten[name] = self._writer.submit(self._write, entry, episode)
        self.entries.append(entry)
        return entry

    def read(self, entry: Entry, keys: Sequence[str]) -> Episode | None:
        """Reads an episode, with floats as float32. A damaged one gives a warning and None.

        `INFO` is left out if the file has none.
        """
        if writing := self._unwritten.get(entry.name):
            writing.result()
        found = self._read(entry.name, keys)
        return found[1] if found else None

    def flush(self) -> None:
        """Waits until every episode is on disk, and rewrites the index if it lacks enough of them.

        Rewriting takes time in proportion to all episodes, so the more there are, the rarer it is.
        """
        self._wait(0)
        if len(self.entries) - self._indexed_count > _UNINDEXED_SHARE * len(self.entries):
            rows = [(*entry, self._sizes[entry.name]) for entry in self.entries]
            columns = map(np.array, zip(*rows, strict=True))
            arrays = dict(zip((*Entry._fields, "size"), columns, strict=True))
            storage.write_arrays(self._index, {"version": VERSION}, arrays, compress=True)
            self._indexed_count = len(self.entries)

    def close(self) -> None:
        """Waits for pending episode writes, ignoring their errors."""
        concurrent.futures.wait(self._unwritten.values())

    def _wait(self, most_unwritten: int) -> None:
        for name, writing in list(self._unwritten.items()):
            if writing.done() or len(self._unwritten) > most_unwritten:
                writing.result()
                del self._unwritten[name]

    def _write(self, entry: Entry, episode: Episode) -> None:
        self.directory.mkdir(exist_ok=True)
        path, header = self.directory / entry.name, {"version": VERSION, "number": entry.number}
        storage.write_arrays(path, header, episode, compress=True)
        self._sizes[entry.name] = path.stat().st_size

    def _indexed(self) -> dict[tuple[str, int], Entry]:
        """Reads the index's entries, by file name and size."""
        try:
            _, arrays = storage.read_arrays(self._index, VERSION, (*Entry._fields, "size"))
        except (storage.DamagedFile, FileNotFoundError):
            return {}
        rows = zip(*(column.tolist() for column in arrays.values()), strict=True)
        return {(name, size): Entry(number, name, length) for number, name, length, size in rows}

    def _entry(self, name: str) -> Entry | None:
        found = self._read(name, TRANSITION_KEYS)  # Images wait until they are sampled.
        return Entry(found[0], name, len(found[1]["reward"])) if found else None

    def _read(self, name: str, keys: Sequence[str]) -> tuple[int, Episode] | None:
        try:
            header, episode = storage.read_arrays(self.directory / name, VERSION, keys, [INFO])
            lengths = {array.shape[:1] for array in episode.values()}
            if len(lengths) != 1 or lengths & {(), (0,)}:
                raise storage.DamagedFile("its arrays are empty or differ in length")
            for key, array in episode.items():
                if array.dtype.kind == "f":
                    episode[key] = array.astype(np.float32, copy=False)
                    if not np.isfinite(episode[key]).all():
                        raise storage.DamagedFile(f"its {key} is not finite")
        except (storage.DamagedFile, FileNotFoundError) as error:
            self._warn(f"Left out the episode {self.directory / name}: {error}.")
            return None
        return header.get("number", 0), episode
