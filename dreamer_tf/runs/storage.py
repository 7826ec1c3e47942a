"""How files are stored: atomically, with a format version, and never as a pickle."""

import contextlib
import errno
import io
import itertools
import json
import os
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np

from dreamer_tf.errors import UsageError
from dreamer_tf.runs.migrations import Migrations, upgraded, version_of
from dreamer_tf.settings.files import parse_json, read_text

_Content = TypeVar("_Content")
_UNFINISHED = ".unfinished"
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError, RuntimeError)


class DamagedFile(Exception):
    """A file is cut short, or does not hold what was written."""


class UnknownVersion(UsageError):
    """A file's format version is not one that this release reads."""


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[IO[bytes]]:
    """Opens a file that appears under `path` whole or not at all."""
    unfinished = path.with_name(path.name + _UNFINISHED)
    try:
        with unfinished.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    except OSError as error:
        # The error of a failed write names no file.
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        unfinished.unlink(missing_ok=True)


def remove_unfinished(directory: Path) -> None:
    """Removes the partial files that a killed process has left."""
    for path in directory.glob(f"*{_UNFINISHED}"):
        path.unlink()


def set_aside(path: Path, stem: str = "", suffix: str = ".damaged") -> Path:
    """Renames a file or folder, with a number if that name is taken, and returns its new path."""
    numbers = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    names = (path.with_name(f"{stem or path.stem}{number}{suffix}") for number in numbers)
    return path.rename(next(name for name in names if not name.exists()))


def require_version(path: Path, found: Any, supported: int) -> None:
    if not isinstance(found, int):
        raise UnknownVersion(f"{path} has the format version {found!r}, which is not an integer.")
    if found > supported:
        raise UnknownVersion(
            f"{path} has format version {found}, but this dreamer-tf reads up to version "
            f"{supported}. Upgrade it to open this run."
        )


def write_json(
    path: Path, migrations: Migrations, content: Mapping[str, Any], indent: int | None = 2
) -> None:
    """Writes a JSON object atomically, with the version that `migrations` lead to."""
    document = {"version": version_of(migrations), **content}
    with atomic(path) as file:
        file.write(json.dumps(document, indent=indent).encode() + b"\n")


def read_json(
    path: Path, migrations: Migrations, parse: Callable[[dict[str, Any]], _Content]
) -> _Content:
    """Returns what `parse` makes of a `write_json` file, once it is brought up to date.

    Args:
        parse: Gets the content without its version. It may index and validate freely.

    Raises:
        DamagedFile: The file is not a JSON object, or a migration or `parse` finds it wrong.
        UsageError: The file cannot be read, or its format is newer.
    """
    try:
        if not isinstance(content := parse_json(read_text(path)), dict):
            raise ValueError("it is not a JSON object")
        require_version(path, version := content.pop("version"), version_of(migrations))
        return parse(upgraded(content, version, migrations))
    except KeyError as error:
        raise DamagedFile(f"it lacks {error}") from None
    except (ValueError, TypeError) as error:
        raise DamagedFile(str(error)) from None


def write_arrays(
    path: Path, header: Mapping[str, Any], arrays: Mapping[str, np.ndarray], *, compress: bool
) -> None:
    """Writes an `.npz` file. The header is JSON in the zip comment, which `np.load` ignores."""
    method = zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED
    with atomic(path) as file, zipfile.ZipFile(file, "w", method) as archive:
        archive.comment = json.dumps(header).encode()
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def read_arrays(
    path: Path, version: int, names: Iterable[str] | None = None, optional: Collection[str] = ()
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Returns the header, which is empty in a plain `.npz` file, and the named or else all arrays.

    Raises:
        DamagedFile: An array that is not `optional` is missing, or one fails its checksum.
        UsageError: The file's format is newer than `version`.
    """
    with _archive(path) as archive:
        header = json.loads(archive.comment or b"{}")
        if not isinstance(header, dict):
            raise DamagedFile("its zip comment is not a JSON object")
        require_version(path, header.get("version", 0), version)
        present = [member.removesuffix(".npy") for member in archive.namelist()]
        names = (x for x in names or present if x in present or x not in optional)
        # Whole members, since zipfile compares the checksum only at a member's end.
        members = ((name, io.BytesIO(archive.read(f"{name}.npy"))) for name in names)
        return header, {name: np.load(data, allow_pickle=False) for name, data in members}


@contextlib.contextmanager
def _archive(path: Path) -> Iterator[zipfile.ZipFile]:
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                yield archive
        except _DAMAGE as error:
            raise DamagedFile(str(error)) from error
        except OSError as error:
            if error.errno == errno.EINVAL:  # A damaged offset led before the start of the file.
                raise DamagedFile(str(error)) from error
            raise
