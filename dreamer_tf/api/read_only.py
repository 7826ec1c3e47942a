"""The run behind an `Agent` that another command than `dreamer` has trained."""

import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from dreamer_tf.engine.evaluation import Scored
from dreamer_tf.engine.export import Exportable
from dreamer_tf.engine.options import EvaluationOptions
from dreamer_tf.engine.stored_run import StoredRun
from dreamer_tf.errors import UsageError
from dreamer_tf.numerics import runtime

if TYPE_CHECKING:
    from dreamer_tf.deploy.serving import Serving

_Named = TypeVar("_Named", Scored, Exportable)


class ReadOnlyRun:
    """A run that an `Agent` can predict with, evaluate and export, but not train.

    The checkpoint `latest` means the one that was loaded, even if the run has trained on since.

    Args:
        behavior: Chooses among the policies of a run that has several.
    """

    def __init__(
        self, system: type[StoredRun], flags: Mapping[str, Any], behavior: str | None
    ) -> None:
        self._open, self._behavior = functools.partial(system, flags), behavior
        self._latest = self._open("latest")
        self._policies = self._wanted(self._latest.policies())

    def serving_source(self) -> object:
        return self

    def serving(self) -> tuple["Serving", Mapping[str, Any]]:
        return self._built

    def evaluate(self, options: EvaluationOptions) -> Scored:
        self._chosen(self._policies)  # Refuses before any episode.
        run = self._latest if options.checkpoint == "latest" else self._open(options.checkpoint)
        return self._chosen(run.evaluate(options))

    def policies(self, checkpoint: str) -> Sequence[Exportable]:
        if checkpoint == "latest":
            return self._policies
        return self._wanted(self._open(checkpoint).policies())

    @functools.cached_property
    def _built(self) -> tuple["Serving", Mapping[str, Any]]:
        policy, flags = self._chosen(self._policies), self._latest.flags
        runtime.start()
        serving, details = policy.build()
        if "seed" in flags.model_fields_set:  # It seeds the samples of `predict`.
            details = {**details, "settings": {"seed": flags.seed}}
        return serving, details

    def _wanted(self, policies: Sequence[Exportable]) -> Sequence[Exportable]:
        """Returns the policy of `behavior`, or all if there is none."""
        return policies if self._behavior is None else [self._chosen(policies)]

    def _chosen(self, parts: Sequence[_Named]) -> _Named:
        fitting = [part for part in parts if self._behavior in (None, part.name)]
        if len(fitting) == 1:
            return fitting[0]
        known = " or ".join(repr(part.name) for part in parts if part.name) or "None"
        raise UsageError(f"To choose one of this run's policies, load it with behavior={known}.")
