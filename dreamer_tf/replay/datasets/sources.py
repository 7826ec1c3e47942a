"""Reads recorded episodes from `.npz` files, another run or Minari, and changes none of them."""

import contextlib
import importlib.util
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from dreamer_tf.envs.observations import flat_key
from dreamer_tf.envs.spaces import ArraySpace, at, leaves
from dreamer_tf.envs.spec import Spec
from dreamer_tf.errors import UsageError
from dreamer_tf.replay import episode_files
from dreamer_tf.runs import storage
from dreamer_tf.runs.checkpoints import Checkpoints
from dreamer_tf.runs.console import Console
from dreamer_tf.runs.folder import RunFolder

MINARI = "minari:"  # Begins the name of a source that is no path.


class Recorded(NamedTuple):
    """A file as it was read, with nothing checked.

    Attributes:
        is_stored: Whether a run wrote it, so with resized images and actions as vectors.
        action_repeat: None if unknown.
        is_plain: Whether a user's logger wrote it, so that only names tell what its arrays are.
            Any other file is one episode, and all but its `TRANSITION_KEYS` are observations.
    """

    arrays: dict[str, np.ndarray]
    is_stored: bool = False
    action_repeat: int | None = None
    is_plain: bool = False


class Source(Protocol):
    """A list of files, each with one episode or several.

    Attributes:
        names: The files' names.
        spec: None unless the source declares its spaces.
        declared: The Gymnasium spaces of its observations, if it has them.
        done: The value of `--dataset_done`.
    """

    names: Sequence[str]
    spec: Spec | None
    declared: Mapping[str, Any]
    done: str | None

    def keys(self, name: str) -> Collection[str]: ...

    def read(self, name: str, keys: Collection[str]) -> Recorded: ...


def open_source(name: str, done: str | None, say: Callable[[str], None]) -> Source:
    return _Minari(name, done) if name.startswith(MINARI) else _Files(Path(name), done, say)


def files_of(sources: Sequence[Source]) -> list[tuple[Source, str]]:
    """Each file with its source. One that several sources or links lead to is listed once."""
    files = {os.path.realpath(name): (source, name) for source in sources for name in source.names}
    return list(files.values())


def npz_files(top: Path, say: Callable[[str], None] = lambda _: None) -> list[Path]:
    """The `.npz` files under a folder, sorted. Links are followed, and hidden names skipped."""
    seen = set(top.resolve().parents)  # A link that leads above the folder is a cycle too.

    def under(folder: Path) -> Iterator[Path]:
        seen.add(folder.resolve())
        with _naming_damage(str(folder)):
            for path in sorted(path for path in folder.iterdir() if path.name[0] != "."):
                if path.is_dir():
                    yield from () if path.resolve() in seen else under(path)
                elif path.suffix.lower() == ".npz":
                    yield path
                elif not path.exists():
                    say(f"The link {path} leads nowhere, and is left out.")

    return list(under(top))


def run_of(path: Path) -> RunFolder | None:
    """The run to which `path` leads, as its folder or its folder of episodes, or None."""
    folder = RunFolder(path.parent if path.name == "episodes" else path)
    return folder if folder.metrics.is_file() or folder.saved()[0] else None


class _Files(Source):
    def __init__(self, path: Path, done: str | None, say: Callable[[str], None]) -> None:
        if not path.exists():
            raise UsageError(f"There is no --dataset {path}.")
        self.spec, self.declared, self.done = None, {}, done
        self._run, self._repeat = run_of(path), None
        if run := self._run:
            path, self._repeat = run.episodes, run.saved_settings().get("action_repeat")
            state = Checkpoints(run.checkpoints).newest(Console().warn)
            self.spec = Spec.from_json(state["spaces"]) if state and state["spaces"] else None
        files = npz_files(path, say) if path.is_dir() else [path] * path.exists()
        self.names = list(map(str, files))
        if not files:
            raise UsageError(f"The --dataset {path} holds no .npz file of an episode.")

    def keys(self, name: str) -> list[str]:
        with _naming_damage(name):
            return storage.array_names(Path(name))

    def read(self, name: str, keys: Collection[str]) -> Recorded:
        with _naming_damage(name):
            header, arrays = storage.read_arrays(Path(name), episode_files.VERSION, keys)
        is_stored = bool(self._run) or "number" in header
        is_plain = not (is_stored or "version" in header)
        return Recorded(arrays, is_stored, header.get("action_repeat", self._repeat), is_plain)


class _Minari(Source):
    def __init__(self, name: str, done: str | None) -> None:
        if not importlib.util.find_spec("minari"):
            raise UsageError(f"{name} needs an extra: pip install '.[minari]' in the checkout.")
        import minari
        from minari.storage import get_dataset_path

        identifier = name.removeprefix(MINARI)
        if not (folder := get_dataset_path(identifier) / "data").is_dir():
            raise UsageError(f"There is no {name} in {get_dataset_path()}. Download it first.")
        with _naming_damage(name):
            described = minari.dataset.minari_storage.MinariStorage.read_raw_metadata(folder)
            if not {"observation_space", "action_space"} <= described.keys():
                # Minari would import and open whatever environment the file names.
                raise UsageError(f"{name} does not describe its spaces. Save it anew with them.")
            self._data = data = minari.load_dataset(identifier)
        parts = [(flat_key(*leaf), *leaf) for leaf in leaves(data.observation_space)]
        self._paths = {key: path for key, path, _ in parts}
        self.declared = {key: space for key, _, space in parts if isinstance(space, ArraySpace)}
        self.spec = Spec.from_gym(self.declared, data.action_space)
        self._indices = {f"{name}, episode {index}": index for index in range(len(data))}
        self.names, self.done = list(self._indices), done
        if not self.names:
            raise UsageError(f"{name} holds no episode.")

    def keys(self, name: str) -> list[str]:
        return [*map(episode_files.field, self._paths), *episode_files.TRANSITION_KEYS]

    def read(self, name: str, keys: Collection[str]) -> Recorded:
        """Reads an episode. Minari has one action fewer than observations, so zeros go first."""
        with _naming_damage(name):
            episode = self._data[self._indices[name]]
        arrays = {
            episode_files.field(key): at(episode.observations, path)
            for key, path in self._paths.items()
        }
        for key, rows in (("action", episode.actions), ("reward", episode.rewards)):
            arrays[key] = np.concatenate([np.zeros_like(rows[:1]), rows])
        arrays["discount"] = np.append(1.0, np.logical_not(episode.terminations))
        return Recorded({key: np.asarray(arrays[key]) for key in keys})


@contextlib.contextmanager
def _naming_damage(name: str) -> Iterator[None]:
    try:
        yield
    except (storage.DamagedFile, OSError, ValueError, KeyError, ImportError) as error:
        raise UsageError(f"Cannot read {name}: {str(error).rstrip('.')}.") from None
