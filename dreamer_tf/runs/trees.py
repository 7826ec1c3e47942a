"""Nested dictionaries of arrays and JSON values, in one `.npz` file."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dreamer_tf.runs import migrations, storage


def write(path: Path, version: int, tree: Mapping[str, Any], *, compress: bool = False) -> None:
    arrays: dict[str, np.ndarray] = {}
    rest = _without_arrays(tree, "", arrays)
    arrays["tree"] = np.array(json.dumps(rest, allow_nan=False))
    storage.write_arrays(path, {"version": version}, arrays, compress=compress)


def read(path: Path, steps: migrations.Migrations = ()) -> dict[str, Any]:
    """Reads a tree in its format's newest version. Raises `DamagedFile` unless it is whole."""
    header, arrays = storage.read_arrays(path, migrations.version_of(steps))

    def with_array(node: dict[str, Any]) -> Any:
        return arrays[node["$array"]] if "$array" in node else node

    try:
        tree = json.loads(arrays["tree"].item(), object_hook=with_array)
        return migrations.upgraded(tree, header.get("version", 1), steps)
    except KeyError as missing:
        raise storage.DamagedFile(f"{missing} is missing") from None


def first_non_finite(tree: Mapping[str, Any]) -> str | None:
    """Returns the path of the first array that holds a NaN or an infinity."""
    arrays: dict[str, np.ndarray] = {}
    _without_arrays(tree, "", arrays)
    floats = ((name, array) for name, array in arrays.items() if array.dtype.kind == "f")
    return next((name for name, array in floats if not np.isfinite(array).all()), None)


def _without_arrays(node: Any, name: str, arrays: dict[str, np.ndarray]) -> Any:
    """Moves the tree's arrays into `arrays`, each under its path, and leaves references."""
    if isinstance(node, Mapping):
        prefix = f"{name}/" if name else ""
        return {key: _without_arrays(value, prefix + key, arrays) for key, value in node.items()}
    if hasattr(node, "__array__"):
        arrays[name] = np.asarray(node)
        return {"$array": name}
    return node
