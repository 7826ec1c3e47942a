"""softlearning's SAC and SQL on TensorFlow 2 and Keras 3.

The supported interface is the `softlearning` command, the files that it writes, and these names,
from which a user's own example is built. Every module of this package is internal.
"""

import pkgutil
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from softlearning_tf.experiments.examples.development import get_variant_spec
    from softlearning_tf.experiments.flags import get_parser
    from softlearning_tf.experiments.runner import ExperimentRunner
    from softlearning_tf.experiments.search import grid_search, sample_from

__all__ = ["ExperimentRunner", "get_parser", "get_variant_spec", "grid_search", "sample_from"]
_MODULES = "runner", "flags", "examples.development", "search", "search"  # In the same order.


def __getattr__(name: str) -> Any:
    """Imports a name on first use, since `dreamer` imports this package too."""
    if module := dict(zip(__all__, _MODULES, strict=True)).get(name):
        return pkgutil.resolve_name(f"{__name__}.experiments.{module}:{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
