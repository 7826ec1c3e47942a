"""A run of a system with a command of its own, which a program can act with, score and export."""

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, cast

from dreamer_tf.engine.evaluation import Scored
from dreamer_tf.engine.export import Exportable
from dreamer_tf.engine.options import EvaluationOptions, RunFlags
from dreamer_tf.errors import UsageError
from dreamer_tf.numerics import runtime
from dreamer_tf.systems import System

if TYPE_CHECKING:
    from dreamer_tf.deploy.serving import Serving

_Part = TypeVar("_Part")


class _System(Protocol):
    """A `System` that can hold a checkpoint, so that `stored` takes the place of one on disk."""

    def read(self, flags: Mapping[str, Any], checkpoint: str) -> Any: ...

    def evaluate(
        self, flags: Mapping[str, Any], options: EvaluationOptions, stored: Any = None
    ) -> Sequence[Scored]: ...

    def policies(
        self, flags: Mapping[str, Any], checkpoint: str, stored: Any = None
    ) -> Sequence[Exportable]: ...


class Foreign:
    """The checkpoint `latest` stands for the one that was loaded, however the run goes on.

    Args:
        behavior: Chooses among a run's policies: MAX's tasks, or the behaviours of ML-Agents.
    """

    def __init__(self, system: System, flags: Mapping[str, Any], behavior: str | None) -> None:
        self._system, self._flags, self._behavior = cast(_System, system), flags, behavior
        self._stored = self._system.read(flags, "latest")
        self._latest = self._wanted(self._system.policies(flags, "latest", self._stored))

    def serving_source(self) -> object:
        return self

    def serving(self) -> tuple["Serving", Mapping[str, Any]]:
        return self._built

    def evaluate(self, options: EvaluationOptions) -> Scored:
        self._chosen({policy.name: policy for policy in self._latest})  # Before any episode.
        stored = self._stored if options.checkpoint == "latest" else None
        results = self._system.evaluate(self._flags, options, stored)
        return self._chosen({result.name: result for result in results})

    def policies(self, checkpoint: str) -> Sequence[Exportable]:
        if checkpoint == "latest":
            return self._latest
        return self._wanted(self._system.policies(self._flags, checkpoint))

    @functools.cached_property
    def _built(self) -> tuple["Serving", Mapping[str, Any]]:
        policy = self._chosen({policy.name: policy for policy in self._latest})
        runtime.start()
        serving, details = policy.build()
        if "seed" in self._flags:  # `predict` samples by it.
            details = {**details, "settings": {"seed": RunFlags.alone(self._flags).seed}}
        return serving, details

    def _wanted(self, policies: Sequence[Exportable]) -> Sequence[Exportable]:
        """The policy of `behavior`, or else all."""
        if self._behavior is None:
            return policies
        return [self._chosen({policy.name: policy for policy in policies})]

    def _chosen(self, parts: Mapping[str, _Part]) -> _Part:
        if self._behavior in parts:
            return parts[str(self._behavior)]
        if self._behavior is None and len(parts) == 1:
            return next(iter(parts.values()))
        known = " or ".join(map(repr, filter(None, parts))) or "None"
        raise UsageError(f"To choose one of this run's policies, load it with behavior={known}.")
