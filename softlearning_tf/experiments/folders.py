"""A trial's folder: the session that writes it, its checkpoints, and their JSON files."""

import json
import os
import re
import shutil
from collections.abc import Mapping
from operator import itemgetter
from pathlib import Path
from typing import Any

from dreamer_tf import registry
from dreamer_tf.engine.session import Session
from dreamer_tf.engine.stored_run import Checkpoint
from dreamer_tf.errors import UsageError
from dreamer_tf.runs import storage
from dreamer_tf.runs.checkpoints import Series
from dreamer_tf.runs.folder import RunFolder
from dreamer_tf.runs.migrations import EXPERIMENT
from dreamer_tf.runs.sweeps import Link
from dreamer_tf.settings.files import parse_json, read_text
from softlearning_tf.experiments.variant import Variant

PARAMS, STATE, POOL = "params.json", "state.npz", "replay_pool.npz"
RECORD = "trial.json"  # Written last, so a checkpoint without it is unfinished.
FINISHED = ".finished"  # In a trial's folder.

_LEVELS = 5  # Universe, domain, task, experiment and trial.
_CHECKPOINT = re.compile(r"checkpoint_(\d+)(?:_stop(\d+))?")


class TrialSession(Session):
    """The session in which a runner trains. A trial's subclass also writes extra checkpoints.

    An extra checkpoint is one made within an epoch, by the clock or when the run stops.

    Attributes:
        saves_extra: Whether the checkpoint that is being written is an extra one.
        old_episodes: Whether a pool from another environment is kept or dropped.
    """

    saves_extra = False
    old_episodes: str | None = None

    def __init__(self, folder: Path, link: Link | None = None) -> None:
        advice = "Lower the batch_size, the networks' sizes or the pool's."
        super().__init__(RunFolder(folder), link=link, memory_advice=advice)

    def save_extra(self, cause: Exception | None) -> None:
        """Saves within an epoch, with the replay and under a name of its own."""


def read_params(path: Path) -> dict[str, Any]:
    """Reads a variant, which has the original's form and so no version."""
    try:
        document = parse_json(read_text(path))
    except ValueError as error:
        raise UsageError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(document, dict):
        raise UsageError(f"{path} should hold a JSON object.")
    return document


def as_stored(variant: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the variant as `params.json` holds it, with non-JSON values as text."""
    return json.loads(json.dumps(variant, default=repr))


def write_params(path: Path, variant: Mapping[str, Any]) -> None:
    with storage.atomic(path) as file:
        file.write(json.dumps(variant, indent=2, sort_keys=True, default=repr).encode() + b"\n")


def read_record(checkpoint: Path) -> tuple[int, float]:
    """Returns the iterations and the seconds up to a checkpoint of ours."""
    return storage.read_json(checkpoint / RECORD, EXPERIMENT, itemgetter("iteration", "seconds"))


class TrialCheckpoints(Series):
    """A trial's finished checkpoint folders: scheduled ones, and extra ones within an epoch."""

    def paths(self) -> list[Path]:
        records = self.directory.glob(f"*/{RECORD}")
        matches = ((_CHECKPOINT.fullmatch(p.parent.name), p.parent) for p in records)
        found = sorted((int(m[1]), int(m[2] or 0), path) for m, path in matches if m)
        return [path for *_, path in found]

    def next_folder(self, iteration: int, extra: bool) -> Path:
        folder = self.directory / f"checkpoint_{iteration}"
        names = (_CHECKPOINT.fullmatch(p.name) for p in self.directory.glob(f"{folder.name}_stop*"))
        number = 1 + max((int(name[2]) for name in names if name), default=0)
        return folder.with_name(f"{folder.name}_stop{number}") if extra else folder

    def prune_extra(self, kept: int) -> None:
        """Removes extra checkpoints, except the newest `kept` and any with an export or a pool."""
        extra = [path for path in self.paths() if "_stop" in path.name]
        folders = self.directory.glob("checkpoint_*_stop*")
        unfinished = [p for p in folders if _CHECKPOINT.fullmatch(p.name) and p not in extra]
        for stale in (*unfinished, *extra[: max(0, len(extra) - kept)]):
            if not any((stale / name).exists() for name in (POOL, "export")):
                shutil.rmtree(stale)


def is_original(checkpoint: Path) -> bool:
    return (checkpoint / "policy.index").is_file()


def require_checkpoint(folder: Path) -> None:
    """Refuses a folder that is not a checkpoint, ours or the original's, or is too new."""
    if (folder / RECORD).is_file():
        try:
            read_record(folder)
        except storage.DamagedFile as error:
            raise UsageError(f"Cannot read {folder / RECORD}: {error}.") from None
    elif not is_original(folder):
        trials = [folder, *sorted(path.parent for path in folder.glob(f"*/{PARAMS}"))]
        inside = next(filter(None, (TrialCheckpoints(trial).paths() for trial in trials)), None)
        hint = f" Did you mean {inside[-1]}?" if inside else ""
        raise UsageError(f"{folder} is not a checkpoint folder.{hint}")


def read_checkpoint(folder: Path) -> Checkpoint:
    """Reads a checkpoint, or raises `DamagedFile`. One of the original has an empty state."""
    state = {} if is_original(folder) else Checkpoint.read(folder / STATE, registry.TRIALS).state
    return Checkpoint(folder, state)


def params_of(checkpoint: Path) -> dict[str, Any]:
    """Reads a checkpoint's variant. The original keeps `params.json` in the parent folder."""
    require_checkpoint(checkpoint)
    own = checkpoint / PARAMS
    return read_params(own if own.is_file() else checkpoint.resolve().parent / PARAMS)


def stored_variant(checkpoint: Checkpoint) -> Variant:
    """Returns the variant of a checkpoint's networks. The original adds no convnet by itself."""
    variant = Variant.from_values(params_of(checkpoint.path))
    if checkpoint.state and checkpoint.state["finds_images"]:
        return variant
    run = variant.run_params.model_copy(update={"find_images": False})
    return variant.model_copy(update={"run_params": run})


def upload_target(place: str) -> tuple[Any, str]:
    """Returns the pyarrow file system and the path that `--upload-dir` names."""
    from pyarrow import fs

    if "://" not in place:
        return fs.LocalFileSystem(), os.path.abspath(os.path.expanduser(place))
    try:
        return fs.FileSystem.from_uri(place)
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot use --upload-dir {place}: {error}") from None


def upload(trial: Path, place: str) -> None:
    """Copies a trial's folder below `place`."""
    from pyarrow import fs

    remote, root = upload_target(place)
    path = Path(root, *trial.parts[-_LEVELS:])
    for folder in filter(Path.is_dir, (trial, *trial.rglob("*"))):
        remote.create_dir(str(path / folder.relative_to(trial)))
    fs.copy_files(str(trial), str(path), destination_filesystem=remote)
