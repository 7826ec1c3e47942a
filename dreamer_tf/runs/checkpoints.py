"""Numbered checkpoints: a tree of arrays and plain values in one `.npz` file."""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from dreamer_tf.errors import NumericalFault
from dreamer_tf.runs import storage

VERSION = 1
KEPT = 3
_NAME = re.compile(r"(\d+)-step\d+\.npz")


class Stateful(Protocol):
    """Something that a checkpoint holds: nested dictionaries of arrays and JSON values."""

    def state(self) -> dict[str, Any]: ...

    def restore(self, state: Mapping[str, Any]) -> None: ...


class Checkpoints:
    """The newest few checkpoints of a run."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._damaged: list[Path] = []

    def paths(self) -> list[Path]:
        """Oldest first. They go by serial number, since a resumed run's step can fall back."""
        found = (path for path in self._directory.glob("*") if _NAME.fullmatch(path.name))
        return sorted(found, key=_serial)

    def save(self, step: int, state: Mapping[str, Any]) -> None:
        """Raises a `NumericalFault`, and writes nothing, if an array is not finite."""
        arrays: dict[str, np.ndarray] = {}
        tree = _without_arrays(state, "", arrays)
        if name := _first_non_finite(arrays):
            raise NumericalFault(f"Refused to save a checkpoint: {name} is not finite.")
        arrays["tree"] = np.array(json.dumps(tree, allow_nan=False))
        self._directory.mkdir(exist_ok=True)
        older = self.paths()
        serial = _serial(older[-1]) + 1 if older else 1
        path = self._directory / f"{serial:06d}-step{step}.npz"
        storage.write_arrays(path, {"version": VERSION}, arrays, compress=False)
        while self._damaged:  # They must not count among those that are kept.
            damaged = self._damaged.pop()
            damaged.replace(damaged.with_suffix(".damaged"))
        for stale in self.paths()[:-KEPT]:
            stale.unlink()

    def newest(self, warn: Callable[[str], None]) -> dict[str, Any] | None:
        """The state in the newest sound checkpoint. Changes no file."""
        self._damaged = []
        for path in reversed(self.paths()):
            try:
                return read(path)
            except storage.DamagedFile as error:
                warn(f"The checkpoint {path} is damaged ({error}).")
                self._damaged.append(path)
        return None


def read(path: Path) -> dict[str, Any]:
    """Raises `DamagedFile` unless the checkpoint is whole and finite."""
    _, arrays = storage.read_arrays(path, VERSION)
    if name := _first_non_finite(arrays):
        raise storage.DamagedFile(f"{name} is not finite")

    def with_array(node: dict[str, Any]) -> Any:
        return arrays[node["$array"]] if "$array" in node else node

    try:
        state: dict[str, Any] = json.loads(arrays["tree"].item(), object_hook=with_array)
    except KeyError as missing:
        raise storage.DamagedFile(f"{missing} is missing") from None
    return state


def _serial(path: Path) -> int:
    return int(path.name.partition("-")[0])


def _without_arrays(node: Any, name: str, arrays: dict[str, np.ndarray]) -> Any:
    """Moves the tree's arrays into `arrays`, each under its path, and leaves references."""
    if isinstance(node, Mapping):
        prefix = f"{name}/" if name else ""
        return {key: _without_arrays(value, prefix + key, arrays) for key, value in node.items()}
    if isinstance(node, np.ndarray | np.generic):
        arrays[name] = np.asarray(node)
        return {"$array": name}
    return node


def _first_non_finite(arrays: Mapping[str, np.ndarray]) -> str | None:
    floats = ((name, array) for name, array in arrays.items() if array.dtype.kind == "f")
    return next((name for name, array in floats if not np.isfinite(array).all()), None)
