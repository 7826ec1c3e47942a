"""World-model and actor-critic agents on TensorFlow 2 and Keras 3.

The supported interface is the `dreamer` command, the files that it writes, and the names in
`__all__`. Every other module of this package is internal.
"""

from typing import TYPE_CHECKING, Any

from dreamer_tf import events
from dreamer_tf.errors import RunError
from dreamer_tf.version import __version__ as __version__

if TYPE_CHECKING:
    from dreamer_tf.api.agent import Agent
    from dreamer_tf.guard.algorithm import Algorithm

__all__ = ["Agent", "Algorithm", "RunError", "events"]


def __getattr__(name: str) -> Any:
    """Imports `Agent` and `Algorithm` on first use, so that worker processes start quickly."""
    if name == "Agent":
        from dreamer_tf.api.agent import Agent

        return Agent
    if name == "Algorithm":
        from dreamer_tf.numerics import runtime

        runtime.import_tensorflow()
        from dreamer_tf.guard.algorithm import Algorithm

        return Algorithm
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
