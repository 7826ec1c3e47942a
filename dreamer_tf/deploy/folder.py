"""An export's folder, which appears whole and replaces nothing but an earlier export."""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dreamer_tf.errors import UsageError
from dreamer_tf.runs import storage

DESCRIPTION = "policy.json"
VERSION = 1  # Of the description, and with it of the signatures.
_CONTENT = {DESCRIPTION, "saved_model.pb", "fingerprint.pb", "variables", "assets"}


def description_in(directory: Path) -> dict[str, Any]:
    """Empty if there is none that can be read."""
    try:
        description = dict(json.loads((directory / DESCRIPTION).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}
    storage.require_version(directory / DESCRIPTION, description.get("version", 0), VERSION)
    return description


def require_free(directory: Path) -> None:
    description_in(directory)  # A newer format is not replaced.
    if directory.exists():
        names = set(os.listdir(directory)) if directory.is_dir() else {""}
        if names and not (DESCRIPTION in names and names <= _CONTENT):
            raise UsageError(f"{directory} holds other things than an export. Name another folder.")
        if directory.samefile("."):
            raise UsageError("An export replaces its folder, so it cannot be the current one.")


@contextlib.contextmanager
def replacing(directory: Path) -> Iterator[Path]:
    """Yields a new folder, which takes the place of `directory` if the block succeeds."""
    require_free(directory)
    directory = directory.resolve()
    directory.parent.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=f".{directory.name}-", dir=directory.parent))
    try:
        yield scratch / "new"
        if directory.exists():
            directory.rename(scratch / "old")
        (scratch / "new").rename(directory)
    finally:
        shutil.rmtree(scratch)
