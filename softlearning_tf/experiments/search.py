"""Resolves a variant's overrides, grids and samples. Ray Tune's own markers work too."""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dreamer_tf.errors import UsageError, suggestion

Key = tuple[str | int, ...]
Spec = dict[str, Any]


@dataclasses.dataclass(frozen=True, repr=False)
class _Sampled:
    func: Callable[[Any], Any]

    def __repr__(self) -> str:
        return "<sampled>"


def sample_from(function: Callable[[Any], Any]) -> Any:
    """Marks a value that each trial computes. `function` gets the variant, also as `.config`."""
    return _Sampled(function)


def grid_search(values: Sequence[Any]) -> dict[str, Any]:
    """Marks a value that takes each of `values` in a trial of its own."""
    return {"grid_search": list(values)}


def count_of(value: Any) -> int:
    """Reads a whole number above 0. One that cannot work gives 1, and validation names it."""
    try:
        return max(1, int(float(value)))
    except (TypeError, ValueError, ArithmeticError):
        return 1


def assigned(tree: Any, key: Key, value: Any, may_add: bool = True, before: Key = ()) -> Any:
    """Returns a copy of `tree` with `value` at `key`, even below a grid or a sampled value.

    Args:
        may_add: Whether keys may be new. Those below `kwargs` always may.
    """
    if not key:
        return value
    if _is_grid(tree):
        return grid_search([assigned(v, key, value, may_add, before) for v in tree["grid_search"]])
    if _is_sampled(tree):
        return sample_from(lambda spec: assigned(_draw(tree, spec), key, value, may_add, before))
    name, place = key[0], ".".join(map(str, (*before, key[0])))
    changed: Any
    if isinstance(tree, list | tuple) and str(name).isdecimal() and int(name) < len(tree):
        changed, name = list(tree), int(name)
    elif isinstance(tree, Mapping) or tree is None:
        changed = dict(tree or {})
        if name not in changed and not (may_add or "kwargs" in before):
            raise UsageError(f"Unknown key {place}.{suggestion(str(name), changed)}")
        changed.setdefault(name, None)
    else:
        raise UsageError(f"Unknown key {place}: its parent is {tree!r}, which has no keys.")
    changed[name] = assigned(changed[name], key[1:], value, may_add, (*before, name))
    return changed


def grid_points(spec: Spec) -> Iterator[tuple[Spec, dict[Key, Any]]]:
    """Yields each combination of the grids in `spec`, with the values that were chosen."""
    grids = dict(_grids(spec, ()))
    for values in itertools.product(*grids.values()):
        point, chosen = spec, dict(zip(grids, values, strict=True))
        for key, value in chosen.items():
            point = assigned(point, key, value)
        yield point, chosen


def resolved(point: Spec, seed: int) -> Spec:
    """Draws every sampled value, from NumPy's global generator, as the original's variants do."""
    state = np.random.get_state()
    np.random.seed(seed)
    try:
        root = _View(dict(point), None)
        return _plain(root, root)
    finally:
        np.random.set_state(state)


class _View(Mapping[str, Any]):
    """A dictionary whose sampled values are drawn when they are first read."""

    def __init__(self, values: dict[str, Any], root: "_View | None") -> None:
        self._values, self._root = values, self if root is None else root

    def __getitem__(self, key: str) -> Any:
        if key == "config" and self is self._root and key not in self._values:
            return self
        value = self._values[key]
        if _is_sampled(value):
            value = _draw(value, self._root)
        if isinstance(value, dict):
            value = _View(dict(value), self._root)
        self._values[key] = value
        return value

    def __getattr__(self, key: str) -> Any:
        if key.startswith("_") or key not in self:
            raise AttributeError(key)
        return self[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __deepcopy__(self, memo: Any) -> Any:
        return copy.deepcopy(_plain(self, self._root), memo)


def _plain(value: Any, root: _View) -> Any:
    if _is_sampled(value):
        return _draw(value, root)
    if isinstance(value, Mapping):
        return {key: _plain(value[key], root) for key in value}
    if isinstance(value, list | tuple):
        return [_plain(entry, root) for entry in value]
    return value.item() if isinstance(value, np.generic) else value


def _draw(value: Any, root: _View) -> Any:
    return _plain(value.func(root) if hasattr(value, "func") else value.sample(), root)


def _is_sampled(value: Any) -> bool:
    return isinstance(value, _Sampled) or type(value).__module__ == "ray.tune.search.sample"


def _is_grid(value: Any) -> bool:
    return isinstance(value, dict) and list(value) == ["grid_search"]


def _grids(tree: Any, key: Key) -> Iterator[tuple[Key, Sequence[Any]]]:
    if _is_grid(tree):
        yield key, tree["grid_search"]
    elif isinstance(tree, dict | list | tuple):
        for name, child in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from _grids(child, (*key, name))
