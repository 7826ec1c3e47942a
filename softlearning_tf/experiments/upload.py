"""Mirrors a trial's folder to `--upload-dir`, through the pyarrow that Ray brings."""

import os
from pathlib import Path
from typing import Any

from dreamer_tf.errors import UsageError

_LEVELS = 5  # Universe, domain, task, experiment and trial.


def target_of(place: str) -> tuple[Any, str]:
    """The file system and the path that a URI or a folder names."""
    from pyarrow import fs

    if "://" not in place:
        return fs.LocalFileSystem(), os.path.abspath(os.path.expanduser(place))
    try:
        return fs.FileSystem.from_uri(place)
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot use --upload-dir {place}: {error}") from None


def mirror(trial: Path, place: str) -> None:
    from pyarrow import fs

    remote, root = target_of(place)
    path = Path(root, *trial.parts[-_LEVELS:])
    for folder in filter(Path.is_dir, (trial, *trial.rglob("*"))):
        remote.create_dir(str(path / folder.relative_to(trial)))
    fs.copy_files(str(trial), str(path), destination_filesystem=remote)
