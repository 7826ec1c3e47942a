"""The checkpoint folders of a trial, and the JSON files beside them."""

import json
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dreamer_tf.errors import UsageError
from dreamer_tf.runs import storage
from dreamer_tf.runs.checkpoints import Series
from dreamer_tf.runs.folder import EXPERIMENT_VERSION
from dreamer_tf.settings.files import parse_json, read_text

VERSION = EXPERIMENT_VERSION
PARAMS, STATE, POOL = "params.json", "state.npz", "replay_pool.npz"
RECORD = "trial.json"  # Written last, so a checkpoint without it is unfinished.
FINISHED = ".finished"  # In a trial's folder.

_CHECKPOINT = re.compile(r"checkpoint_(\d+)(?:_stop(\d+))?")


def read_json(path: Path) -> dict[str, Any]:
    try:
        document = parse_json(read_text(path))
    except ValueError as error:
        raise UsageError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(document, dict):
        raise UsageError(f"{path} should hold a JSON object.")
    return document


def read_versioned(path: Path, *keys: str) -> dict[str, Any]:
    """The file must hold `keys`."""
    document = read_json(path)
    storage.require_version(path, document.get("version", 0), VERSION)
    if missing := [key for key in keys if key not in document]:
        raise UsageError(f"Cannot read {path}: it lacks {missing[0]!r}.")
    return document


def read_record(checkpoint: Path) -> tuple[int, float]:
    """The iterations and the seconds up to a checkpoint of ours."""
    try:
        record = read_json(checkpoint / RECORD)
    except UsageError as error:
        raise storage.DamagedFile(str(error)) from None
    storage.require_version(checkpoint / RECORD, record.get("version", 0), VERSION)
    if not {"iteration", "seconds"} <= record.keys():
        raise storage.DamagedFile(f"{RECORD} lacks its iteration or seconds")
    return record["iteration"], record["seconds"]


def write_json(path: Path, document: Mapping[str, Any]) -> None:
    """Writes JSON in the form of the original's `params.json`. Any other value is shown as text."""
    with storage.atomic(path) as file:
        file.write(json.dumps(document, indent=2, sort_keys=True, default=repr).encode() + b"\n")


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
        """Leaves so many extra ones, and any with an export or rows that later ones may need."""
        extra = [path for path in self.paths() if "_stop" in path.name]
        folders = self.directory.glob("checkpoint_*_stop*")
        unfinished = [p for p in folders if _CHECKPOINT.fullmatch(p.name) and p not in extra]
        for stale in (*unfinished, *extra[: max(0, len(extra) - kept)]):
            if not any((stale / name).exists() for name in (POOL, "export")):
                shutil.rmtree(stale)


def is_checkpoint(folder: Path) -> bool:
    """Whether the folder is a checkpoint, ours or the original's."""
    return (folder / RECORD).is_file() or (folder / "policy.index").is_file()


def variant_of(checkpoint: Path) -> dict[str, Any]:
    """A checkpoint's variant. Ours hold `params.json`; the original's have it in their parent."""
    if not is_checkpoint(checkpoint):
        trials = [checkpoint, *sorted(path.parent for path in checkpoint.glob(f"*/{PARAMS}"))]
        inside = next(filter(None, (TrialCheckpoints(trial).paths() for trial in trials)), None)
        hint = f" Did you mean {inside[-1]}?" if inside else ""
        raise UsageError(f"{checkpoint} is not a checkpoint folder.{hint}")
    if (checkpoint / RECORD).is_file():
        read_versioned(checkpoint / RECORD)
    own = checkpoint / PARAMS
    return read_json(own if own.is_file() else checkpoint.resolve().parent / PARAMS)
