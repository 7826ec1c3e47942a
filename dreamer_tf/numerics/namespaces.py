"""Imports each name in TensorFlow's namespaces, such as `tf.lite.Optimize`, when it is first used.

A run needs few of them, and the others take more than half of the time of the import.

This is safe because the namespaces are generated files that only gather names: whoever asks for one
gets the same object as ever. The code behind it is imported as usual, so what that registers is
there before any of it can be called.
"""

import ast
import functools
import importlib
import re
import sys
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


def defer() -> None:
    """Applies to the namespaces that this process has not imported yet."""
    if _Loader not in sys.meta_path:
        sys.meta_path.insert(0, _Loader)


class _Loader(SourceFileLoader):
    """Finds the namespaces, and leaves each of their imports until its name is asked for."""

    @classmethod
    def find_spec(cls, name: str, path: Sequence[str] | None, _: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if _NAMESPACE.fullmatch(name) else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = cls(name, spec.loader.path)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        def get(name: str) -> Any:
            if name == "__all__":
                return [each for each in self._origins if not each.startswith("_")]
            if name not in self._origins:
                raise AttributeError(f"module {self.name!r} has no attribute {name!r}")
            origin, original = self._origins[name]
            if origin == self.name:
                return importlib.import_module(f"{origin}.{original}")
            value = getattr(__import__(origin, fromlist=[original]), original)
            return vars(module).setdefault(name, value)

        if self.name in _FIRST:
            importlib.import_module(_FIRST[self.name])
        vars(module).update(__getattr__=get, __dir__=lambda: {*vars(module), *self._origins})

    @functools.cached_property
    def _origins(self) -> dict[str, tuple[str, str]]:
        """For each name, the module from which it comes, and its name there."""
        lines = ast.parse(self.get_data(self.path)).body
        imports = ((x.module or "", x.names) for x in lines if isinstance(x, ast.ImportFrom))
        return {x.asname or x.name: (origin, x.name) for origin, names in imports for x in names}
