"""The built-in examples, and the loading of a user's own."""

import importlib
import importlib.util
import os
import sys
import types

from dreamer_tf.envs.simulators import module_name
from dreamer_tf.errors import UsageError, suggestion

_HERE = "softlearning_tf.experiments"
# The original's module names, which users' examples import too.
_ALIASES = {
    "examples.utils": f"{_HERE}.flags",
    "examples.development": f"{_HERE}.examples.development",
    "examples.development.main": f"{_HERE}.examples.development",
    "examples.development.variants": f"{_HERE}.examples.development",
    "examples.multi_goal": f"{_HERE}.examples.multi_goal",
    "examples.multi_goal.main": f"{_HERE}.examples.multi_goal",
}
_FUNCTIONS = ("get_parser", "get_variant_spec", "get_trainable_class")


def load(name: str) -> types.ModuleType:
    """Imports a built-in example, or a module on Python's path or in the current folder."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    if "examples" not in sys.modules and importlib.util.find_spec("examples") is None:
        sys.modules["examples"] = types.ModuleType("examples")
        sys.modules["examples"].__path__ = []
    for alias, real in _ALIASES.items():
        parent, _, child = alias.rpartition(".")
        module = sys.modules[alias] = importlib.import_module(real)
        setattr(importlib.import_module(parent), child, module)
    if name in _ALIASES and os.path.isdir(own := name.replace(".", "/")):
        print(f"{name} is the built-in example. To run your own {own}, rename it.")
    try:
        module = importlib.import_module(module_name(name))
    except ModuleNotFoundError as error:
        hint = suggestion(name, ("examples.development", "examples.multi_goal"))
        raise UsageError(f"Cannot import the example {name}: {error}.{hint}") from None
    if missing := [function for function in _FUNCTIONS if not hasattr(module, function)]:
        raise UsageError(f"The example {name} lacks {', '.join(missing)}.")
    return module
