"""Dreamer on TensorFlow 2 and Keras 3.

The supported interface is the `dreamer` command, the files that it writes, and these two names.
Every module of this package is internal.
"""

from typing import TYPE_CHECKING, Any

from dreamer_tf.errors import RunError

if TYPE_CHECKING:
    from dreamer_tf.api import Agent

__all__ = ["Agent", "RunError"]


def __getattr__(name: str) -> Any:
    """Workers and softlearning import this package too, and need no agent."""
    if name != "Agent":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from dreamer_tf.api import Agent

    return Agent
