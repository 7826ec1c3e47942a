"""The table of systems, by the agent's name in their run folders and incidents."""

import functools
import importlib
import types
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from dreamer_tf import registry
from dreamer_tf.engine.diagnosis import Rebuilt, SmokeTests
from dreamer_tf.engine.evaluation import Scored
from dreamer_tf.engine.export import Exportable
from dreamer_tf.engine.loop import versions
from dreamer_tf.engine.options import EvaluationOptions
from dreamer_tf.errors import UsageError
from dreamer_tf.runs.folder import RunFolder, holds_a_trial

EXAMPLES = "softlearning_tf.experiments.examples"  # Loads the module that `--example` names.
_MODULES = {
    **dict.fromkeys(versions.CONFIGS, "dreamer_tf.engine.loop.system"),
    "softlearning": "softlearning_tf.experiments.system",
    "max": "softlearning_tf.exploration.system",
    "mlagents": "softlearning_tf.mlagents.system",
}


class System(Protocol):
    """A module that opens its stored runs. `flags` hold the folder, and what else was given."""

    def evaluate(
        self, flags: Mapping[str, Any], options: EvaluationOptions
    ) -> Sequence[Scored]: ...

    def policies(self, flags: Mapping[str, Any], checkpoint: str) -> Sequence[Exportable]: ...

    def rebuild(self, incident: Mapping[str, Any]) -> Rebuilt: ...

    def smoke_tests(self) -> SmokeTests: ...


def named(agent: str) -> System:
    """Imports it, which imports no TensorFlow."""
    agent = agent if agent in _MODULES or not versions.is_users(agent) else versions.DEFAULT
    if agent not in _MODULES:
        raise UsageError(f"This version knows no agent {agent}. Upgrade dreamer-tf to open it.")
    module: Any = importlib.import_module(_MODULES[agent])
    kind = getattr(module, registry.SYSTEMS[registry.system_of(agent)].partition(":")[2], None)
    return _opening(kind) if kind else module


@functools.cache
def _opening(kind: Any) -> Any:
    return types.SimpleNamespace(
        read=kind,
        evaluate=lambda flags, options, stored=None: (
            stored or kind(flags, options.checkpoint)
        ).evaluate(options),
        policies=lambda flags, name, stored=None: (stored or kind(flags, name)).policies(),
        rebuild=kind.rebuild,
        smoke_tests=kind.smoke_tests,
    )


def smoke_tests() -> SmokeTests:
    """Those of all systems."""
    return {name: make for agent in _MODULES for name, make in named(agent).smoke_tests().items()}


def of_run(*folders: Path) -> System:
    """The system of the first of `folders` with a run. The original Dreamer's has no settings."""
    for folder in folders:
        if agent := RunFolder(folder).saved()[0] or (holds_a_trial(folder) and "softlearning"):
            return named(agent)
    return named(versions.DEFAULT)
