"""Writes an export's folder atomically. It replaces nothing but an earlier export."""

import contextlib
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dreamer_tf.errors import UsageError
from dreamer_tf.runs import storage
from dreamer_tf.runs.migrations import EXPORT

DESCRIPTION = "policy.json"  # Its version covers the signatures too.
FILES = {"onnx": "policy.onnx", "litert": "policy.tflite"}  # By format.
_PARTS = re.compile(
    r"policy\.json|saved_model\.pb|fingerprint\.pb|variables/variables\.(index|data-\d+-of-\d+)"
)
_FOLDERS = ("assets", "variables")


def description_in(directory: Path) -> dict[str, Any]:
    """Returns the up-to-date description of the export in `directory`, or `{}` if there is none."""
    try:
        description = storage.read_json(directory / DESCRIPTION, EXPORT, dict)
    except storage.UnknownVersion:
        raise
    except (storage.DamagedFile, UsageError):
        return {}
    return description if {"inputs", "action_space", "chosen", "files"} <= set(description) else {}


def is_chosen(directory: Path) -> bool:
    """Whether `directory` holds an export for which the user gave any option."""
    return bool((description := description_in(directory)) and description["chosen"])


def require_free(directory: Path) -> None:
    """Refuses a folder in which anything, at any depth, is not part of an export."""
    is_export = bool(description_in(directory))  # A newer format is not replaced.
    if not directory.exists():
        return
    ours = set(_parts_in(directory)) if is_export else set()
    others = (path for path in directory.rglob("*") if path not in ours)
    if other := next(others, None) if directory.is_dir() else directory:
        raise UsageError(
            f"{directory} holds other things than an export, such as {other}. Move them away, or "
            "name another folder."
        )
    if directory.samefile("."):
        raise UsageError("An export replaces its folder, so it cannot be the current one.")


def remove(directory: Path) -> None:
    """Deletes the export in `directory`, and leaves whatever else is there."""
    if description_in(directory):
        for path in (*sorted(_parts_in(directory), reverse=True), directory):
            with contextlib.suppress(OSError):  # A folder that is not empty stays.
                path.rmdir() if path.is_dir() else path.unlink()


@contextlib.contextmanager
def replacing(directory: Path) -> Iterator[Path]:
    """Yields a new folder, which takes the place of `directory` if the block succeeds."""
    require_free(directory)
    directory = directory.resolve()
    directory.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=f".{directory.name}-", dir=directory.parent))
    new, old = scratch / "new", scratch / "old"
    try:
        yield new
        require_free(directory)  # Writing takes seconds.
        if directory.exists():
            directory.rename(old)
        new.rename(directory)
    finally:
        if old.exists() and not directory.exists():
            old.rename(directory)
        shutil.rmtree(scratch)


def _parts_in(directory: Path) -> Iterator[Path]:
    """Yields the files and folders that belong to the export in `directory`."""
    converted = description_in(directory)["files"]  # A user may have made such files too.
    for path in directory.rglob("*"):
        name = path.relative_to(directory).as_posix()
        is_ours = _PARTS.fullmatch(name) or (name in FILES.values() and name in converted)
        if (name in _FOLDERS if path.is_dir() else is_ours) and not path.is_symlink():
            yield path
