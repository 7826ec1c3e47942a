"""A run of a system with a command of its own, which a program can act with, score and export."""

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from dreamer_tf.engine.evaluation import Scored
from dreamer_tf.engine.export import Exportable
from dreamer_tf.engine.options import EvaluationOptions
from dreamer_tf.errors import UsageError
from dreamer_tf.numerics import runtime
from dreamer_tf.systems import System

if TYPE_CHECKING:
    from dreamer_tf.deploy.serving import Serving

_Part = TypeVar("_Part")


class Foreign:
    """`behavior` chooses among a run's policies: MAX's tasks, or the behaviours of ML-Agents."""

    def __init__(self, system: System, flags: Mapping[str, Any], behavior: str | None) -> None:
        self._system, self._flags, self._behavior = system, flags, behavior
        self._latest = system.policies(flags, "latest")

    def serving_source(self) -> object:
        return self

    def serving(self) -> tuple["Serving", Mapping[str, Any]]:
        return self._built

    def evaluate(self, options: EvaluationOptions) -> Scored:
        self._chosen({policy.name: policy for policy in self._latest})  # Before any episode.
        results = self._system.evaluate(self._flags, options)
        return self._chosen({result.name: result for result in results})

    def policies(self, checkpoint: str) -> Sequence[Exportable]:
        return (
            self._latest
            if checkpoint == "latest"
            else self._system.policies(self._flags, checkpoint)
        )

    @functools.cached_property
    def _built(self) -> tuple["Serving", Mapping[str, Any]]:
        policy = self._chosen({policy.name: policy for policy in self._latest})
        runtime.start()
        return policy.build()

    def _chosen(self, parts: Mapping[str, _Part]) -> _Part:
        if self._behavior in parts:
            return parts[str(self._behavior)]
        if self._behavior is None and len(parts) == 1:
            return next(iter(parts.values()))
        known = " or ".join(map(repr, filter(None, parts))) or "None"
        raise UsageError(f"To choose one of this run's policies, load it with behavior={known}.")
