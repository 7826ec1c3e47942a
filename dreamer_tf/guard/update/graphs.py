"""Traced graphs. They hold precisions and learning rates as constants, which a remedy changes."""

import weakref
from typing import Any

_caches: weakref.WeakValueDictionary[int, "Graphs"] = weakref.WeakValueDictionary()


class Graphs(dict[Any, Any]):
    """A cache that `forget_all` empties."""

    def __init__(self) -> None:
        super().__init__()
        _caches[id(self)] = self


def forget_all() -> None:
    """Has every update and policy traced again at its next call."""
    for cache in list(_caches.values()):
        cache.clear()
