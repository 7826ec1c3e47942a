"""Finds the files of a `--dataset`: in a folder, in another run, or in Minari."""

import functools
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dreamer_tf.envs.observations import flat_key
from dreamer_tf.envs.spaces import ArraySpace, at, leaves
from dreamer_tf.envs.spec import Spec
from dreamer_tf.errors import UsageError, require_extra
from dreamer_tf.replay.datasets import formats
from dreamer_tf.replay.datasets.config import MINARI
from dreamer_tf.replay.datasets.formats import File, Format, listed, naming_damage
from dreamer_tf.replay.episode_files import field
from dreamer_tf.runs.checkpoints import Checkpoints
from dreamer_tf.runs.console import Console
from dreamer_tf.runs.folder import RunFolder


class Source(NamedTuple):
    """The files of one `--dataset`.

    Attributes:
        names: The files by real path, so that a file counts once however many links it has.
        reader: Opens a file by its name.
        spec: None unless the source declares its spaces.
        declared: The Gymnasium spaces of its observations, if it has them.
    """

    names: Mapping[str, str]
    reader: Callable[[str], Iterator[File]]
    spec: Spec | None = None
    declared: Mapping[str, Any] = {}


def open_source(name: str, say: Callable[[str], None], tick: Callable[[], None]) -> Source:
    """Lists a source's files. If a folder has several formats, the first in `readers` is read."""
    if name.startswith(MINARI):
        return _minari(name)
    if not (path := Path(name)).exists():
        raise UsageError(f"There is no --dataset {path}.")
    stored, spec = None, None
    if run := run_of(path):
        path, repeat = run.episodes, run.saved_settings().get("action_repeat")
        stored = formats.NPZ._replace(origin="stored", action_repeat=repeat)
        state = Checkpoints(run.checkpoints).newest(Console().warn)
        spec = Spec.from_json(state["spaces"]) if state and state["spaces"] else None
    readers: dict[tuple[str, ...], Callable[[str], Iterator[File]]] = {
        (".npz",): functools.partial(formats.npz, stored=stored),
        ("/meta/info.json",): formats.lerobot,
        (".hdf5", ".h5"): formats.hdf5,
        (".parquet",): formats.parquet,
        (".csv", ".tsv"): functools.partial(formats.csv, tick=tick),
    }
    files = _files_under(path, say) if path.is_dir() else [str(path)] * path.exists()
    files = [file for file in files if file.lower().endswith(sum(readers, ()))]
    for endings, reader in readers.items():
        if found := [file for file in files if file.lower().endswith(endings)]:
            if reader != formats.lerobot and (others := sorted({*files} - {*found})):
                say(f"Skipped the {listed('file', others, 3)}: a folder is read in one format.")
            return Source({os.path.realpath(file): file for file in found}, reader, spec)
    raise UsageError(
        f"The --dataset {path} holds no .npz, .csv, .hdf5 or .parquet file, and no LeRobot dataset."
    )


def npz_files(top: Path) -> list[Path]:
    return [Path(file) for file in _files_under(top) if file.lower().endswith(".npz")]


def _files_under(top: Path, say: Callable[[str], None] = lambda _: None) -> list[str]:
    """Lists the files under a folder, sorted. Links are followed, and hidden names skipped."""
    seen = set(top.resolve().parents)  # A link that leads above the folder is a cycle too.

    def under(folder: Path) -> Iterator[str]:
        seen.add(folder.resolve())
        with naming_damage(str(folder)):
            for name in sorted(name for name in os.listdir(folder) if name[0] != "."):
                if os.path.isfile(path := f"{folder}/{name}"):
                    yield path
                elif os.path.isdir(path):
                    yield from () if Path(path).resolve() in seen else under(Path(path))
                else:
                    say(f"The link {path} is broken, and is skipped.")

    return list(under(top))


def run_of(path: Path) -> RunFolder | None:
    """Returns the run whose folder, or folder of episodes, is `path`, or None."""
    folder = RunFolder(path.parent if path.name == "episodes" else path)
    return folder if folder.metrics.is_file() or folder.saved()[0] else None


def _minari(name: str) -> Source:
    require_extra(name, "minari", "minari")
    import minari
    from minari.storage import get_dataset_path

    identifier = name.removeprefix(MINARI)
    if not (folder := get_dataset_path(identifier) / "data").is_dir():
        raise UsageError(f"There is no {name} in {get_dataset_path()}. Download it first.")
    with naming_damage(name):
        described = minari.dataset.minari_storage.MinariStorage.read_raw_metadata(folder)
        if not {"observation_space", "action_space"} <= described.keys():
            # Minari would import and open whatever environment the file names.
            raise UsageError(f"{name} does not describe its spaces. Save it again with them.")
        data = minari.load_dataset(identifier)
    parts = [(flat_key(*leaf), *leaf) for leaf in leaves(data.observation_space)]
    declared = {key: space for key, _, space in parts if isinstance(space, ArraySpace)}
    spec = Spec.from_gym(declared, data.action_space)
    indices = {f"{name}, episode {index}": index for index in range(len(data))}

    def reader(name: str) -> Iterator[File]:
        """Reads an episode. Minari has one action fewer than observations, so zeros go first."""
        actions = (episode := data[indices[name]]).actions
        if spec.actions.parts:
            actions = spec.actions.columns(spec.actions.as_vectors(actions))
        arrays = {field(key): at(episode.observations, path) for key, path, _ in parts}
        for key, rows in (("action", actions), ("reward", episode.rewards)):
            arrays[key] = np.insert(rows, 0, 0, axis=0)
        arrays["discount"] = np.append(1.0, np.logical_not(episode.terminations))
        form = Format("Minari", "next_row", "recorded")
        yield File(name, form, list(arrays), lambda key: np.asarray(arrays[key]))

    return Source({name: name for name in indices}, reader, spec, declared)
