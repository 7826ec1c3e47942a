"""A run's episodes: one file each, in the original's format, with the recently used in memory.

Row t of an episode holds an observation, with the `action`, `reward` and `discount` that led to
it. Row 0 has zero action and reward, and discount 1.
"""

import collections
import contextlib
import datetime
import functools
import re
import urllib.parse
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from dreamer_tf.errors import RunError, UsageError
from dreamer_tf.runs import storage

VERSION = 1
_TRANSITION_KEYS = ("action", "reward", "discount")

_RESERVED = (*_TRANSITION_KEYS, "is_first", "is_last", "is_terminal", "valid")

Episode = dict[str, np.ndarray]


@functools.cache
def field(key: str) -> str:
    """An observation's name in episodes and batches: its key, unless that could be mistaken."""
    if key not in _RESERVED and re.fullmatch(r"(?!obs_)\w+", key, re.ASCII):
        return key
    return "obs_" + urllib.parse.quote(key, safe="")


class EpisodeStore:
    """Lists the folder once. Files that are damaged or not finite are named, left out and kept.

    Args:
        observation_keys: The fields that `sample` returns. The files hold all.
        memory: Bytes of episodes to keep loaded.

    Attributes:
        count: Episodes so far.
        transitions: Actions in them.
    """

    def __init__(
        self,
        directory: Path,
        observation_keys: Sequence[str],
        action_size: int,
        memory: float,
        warn: Callable[[str], None],
    ) -> None:
        self.count = self.transitions = 0
        self._directory, self._memory, self._warn = directory, memory, warn
        self._keys = (*observation_keys, *_TRANSITION_KEYS)
        self._loaded: collections.OrderedDict[Path, Episode] = collections.OrderedDict()
        self._loaded_bytes = 0

        numbered = []
        for path in sorted(directory.glob("*.npz")):
            if found := self._read(path, _TRANSITION_KEYS):  # Images wait until they are sampled.
                number, episode = found
                if episode["action"].shape[1:] != (action_size,):
                    raise UsageError(
                        f"{path} has actions of size {episode['action'].shape[-1]}, but --task has "
                        f"{action_size}. Give this run's task, or another --logdir."
                    )
                numbered.append((number, path))
                self._count(episode)
        # The order is that of collection: the random part of a name must not decide what is
        # sampled. The original's files have no number, and come first by their time stamps.
        numbered.sort()
        self._paths = [path for _, path in numbered]
        self._last_number = numbered[-1][0] if numbered else 0

    def require_observations(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Refuses a folder whose newest episode shows other things than the task at hand."""
        for path in self._paths[-1:]:
            with contextlib.suppress(storage.DamagedFile):  # It is named when it is sampled.
                _, episode = storage.read_arrays(path, VERSION)
                stored = {k: v.shape[1:] for k, v in episode.items() if k not in _TRANSITION_KEYS}
                if stored != shapes:
                    raise UsageError(
                        f"{path} holds other observations than --task gives ({', '.join(stored)}). "
                        "Give this run's task and --observation, or another --logdir."
                    )

    def add(self, episode: Episode) -> None:
        now = datetime.datetime.now()
        name = f"{now:%Y%m%dT%H%M%S}-{uuid.uuid4().hex}-{len(episode['reward'])}.npz"
        path = self._directory / name
        self._directory.mkdir(exist_ok=True)
        header = {"version": VERSION, "number": self._last_number + 1}
        storage.write_arrays(path, header, episode, compress=True)
        self._last_number += 1
        self._paths.append(path)
        self._count(episode)
        self._keep(path, {key: episode[key] for key in self._keys})

    def sample(self, rng: np.random.Generator) -> Episode:
        """A uniformly drawn episode, with floats as float32, whatever happens to be in memory."""
        while self._paths:
            path = self._paths[rng.integers(len(self._paths))]
            if path in self._loaded:
                self._loaded.move_to_end(path)
                return self._loaded[path]
            if found := self._read(path, self._keys):
                self._keep(path, found[1])
                return found[1]
            self._paths.remove(path)
        raise RunError(
            f"No episode in {self._directory} can be read. Move them away to start anew."
        )

    def _count(self, episode: Episode) -> None:
        self.count += 1
        self.transitions += len(episode["reward"]) - 1

    def _keep(self, path: Path, episode: Episode) -> None:
        self._loaded[path] = episode
        self._loaded_bytes += _size(episode)
        while self._loaded_bytes > self._memory:
            self._loaded_bytes -= _size(self._loaded.popitem(last=False)[1])

    def _read(self, path: Path, keys: Sequence[str]) -> tuple[int, Episode] | None:
        """The episode's number and arrays, or else a warning."""
        try:
            header, episode = storage.read_arrays(path, VERSION, keys)
            if (
                len({array.shape[:1] for array in episode.values()}) != 1
                or not episode["reward"].size
            ):
                raise storage.DamagedFile("its arrays are empty or differ in length")
            for key, array in episode.items():
                if array.dtype.kind == "f":
                    episode[key] = array.astype(np.float32, copy=False)
                    if not np.isfinite(episode[key]).all():
                        raise storage.DamagedFile(f"its {key} is not finite")
        except (storage.DamagedFile, FileNotFoundError) as error:
            self._warn(f"Left out the episode {path}: {error}.")
            return None
        return header.get("number", 0), episode


def _size(episode: Episode) -> int:
    return sum(array.nbytes for array in episode.values())
