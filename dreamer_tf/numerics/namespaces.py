"""Imports each public namespace of TensorFlow and Keras, such as `tf.lite`, when it is first used.

A run needs few of them, and the others take half of the time of the import.

This is safe because the namespaces are generated files that only gather names: whoever asks one for
a name gets the same object as ever. The code behind them is imported as usual, so what it registers
is there before any of it can be called. `importlib.util.LazyLoader` will not do, since every
`import` statement wakes its modules, and in Python 3.11 two threads may see one half filled.
"""

import importlib
import re
import sys
import threading
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

# `compat.v1` and `compat.v2` do more than gather names. Keras finds stored layers by names that its
# namespaces register, so only those wait that hold none, and load IPython, Matplotlib or sklearn.
_NAMESPACE = re.compile(
    r"tensorflow\._api\.v2\..+(?<!\.v[12])|keras\.(saving|visualization|wrappers)"
)
# Two namespaces take the place in `tf` of a package of the same name. These must come before that.
_FIRST = {
    "tensorflow._api.v2.lite": "tensorflow.lite",
    "tensorflow._api.v2.distribute": "tensorflow.python.distribute.experimental.rpc.rpc_ops",
}
_filling = threading.RLock()


def defer() -> None:
    """Applies to the namespaces that this process has not imported yet."""
    if _Loader not in sys.meta_path:
        sys.meta_path.insert(0, _Loader)


class _Loader(SourceFileLoader):
    """Finds the namespaces, and leaves each empty until it is asked for a name."""

    @classmethod
    def find_spec(cls, name: str, path: Sequence[str] | None, _: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if _NAMESPACE.fullmatch(name) else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = cls(name, spec.loader.path)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        if self.name in _FIRST:
            importlib.import_module(_FIRST[self.name])
        pending, names = [super().exec_module], vars(module)

        def filled() -> dict[str, Any]:
            with _filling:
                if pending:
                    pending.pop()(module)
            return names

        def get(name: str) -> Any:
            if name not in filled():
                raise AttributeError(f"module {self.name!r} has no attribute {name!r}")
            return names[name]

        names.update(__getattr__=get, __dir__=lambda: list(filled()))
