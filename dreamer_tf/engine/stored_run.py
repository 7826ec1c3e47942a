"""Opens a stored run or an incident of any system. It changes no file, and takes no lock."""

import abc
import dataclasses
import functools
import os
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from dreamer_tf import registry
from dreamer_tf.engine.evaluation import Scored
from dreamer_tf.engine.export import Exportable
from dreamer_tf.engine.options import EvaluationOptions, RunFlags
from dreamer_tf.envs.spec import Spec
from dreamer_tf.errors import UsageError
from dreamer_tf.replay.bounds import OutlierBounds
from dreamer_tf.runs import checkpoints
from dreamer_tf.runs.console import Console
from dreamer_tf.runs.folder import RunFolder, holds_a_trial

if TYPE_CHECKING:
    from dreamer_tf.guard.update.learner import Learner, Trainable
    from dreamer_tf.guard.update.program import Program


class Rebuilt(NamedTuple):
    """An incident's agent, built anew.

    Attributes:
        programs: The other compiled functions in which the fault may lie, such as policies.
        flag_name: How the system's users write a setting.
    """

    learner: "Learner"
    programs: Sequence["Program"]
    flag_name: Callable[[str], str]


class SmokeTest(NamedTuple):
    """An agent in the current Keras precision, and a random batch on which it can be updated."""

    agent: "Trainable"
    batch: Mapping[str, np.ndarray]


SmokeTests = Mapping[str, Callable[[], SmokeTest]]  # Small ones, by name.


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """What a `TrainingState` has stored. The `state` of an original program's file is empty."""

    path: Path
    state: Mapping[str, Any]

    @classmethod
    def read(cls, path: Path, system: str) -> Self:
        """Raises `DamagedFile` unless it is whole, and refuses a file of anything but `system`."""
        state = checkpoints.read(path)
        if state.get("system") != system:
            raise UsageError(f"{path} is no checkpoint that {system} has written.")
        return cls(path, state)

    @classmethod
    def chosen(cls, series: checkpoints.Series, choice: str, system: str) -> Self:
        """The checkpoint that `--checkpoint` names: `latest`, `best` or a file."""
        return series.chosen(choice, Console().warn, functools.partial(cls.read, system=system))

    @classmethod
    def to_resume(
        cls, series: checkpoints.Series, system: str, warn: Callable[[str], None]
    ) -> Self | None:
        """The newest sound checkpoint, or None if there is none. Refuses if all are damaged."""
        return series.to_resume(warn, functools.partial(cls.read, system=system))

    @property
    def weights(self) -> Mapping[str, np.ndarray]:
        return self.state["learner"]["weights"]

    @property
    def spec(self) -> Spec | None:
        """None if the checkpoint does not describe its environment."""
        stored = self.state and self.state["spaces"]
        return Spec.from_json(stored) if stored else None

    @property
    def has_learnt(self) -> bool:
        """Whether the weights have been updated, or came from a run in which they were."""
        return not self.state or self.state["learner"]["updates"] > 0 or self.state["loaded"]

    def bounds(self, factor: float | None = None) -> OutlierBounds:
        """The bounds through which the policy reads, with their own factor unless one is given."""
        if not self.state:
            return OutlierBounds(0)
        return OutlierBounds.from_state(self.state["bounds"], factor)

    def require_spec(self, spec: Spec) -> None:
        """Refuses an environment that the weights cannot serve."""
        if own := self.spec:
            spec.require_compatible(own, f"the weights in {self.path} are for")

    def require_weights_of(self, learner: "Learner") -> None:
        """Refuses weights with other names or shapes than the learner's."""
        shapes = {name: tuple(weight.shape) for name, weight in learner.weights.items()}
        checkpoints.require_same_weights(self.weights, shapes, self.path)


class StoredRun(abc.ABC):
    """A run's policies at one checkpoint, which are in memory however the run goes on.

    Each system has a subclass, which imports TensorFlow only after its checks.

    Args:
        flags: The folder as `logdir`, and what else was given. Each is used or refused.
        checkpoint: `latest`, `best`, or the path of a checkpoint or of another run's folder.
    """

    CAN_RECORD = False  # Whether an evaluation can write its episodes as a dataset.

    def __init__(self, flags: Mapping[str, Any], checkpoint: str = "latest") -> None:
        if others := sorted(flags.keys() - RunFlags.model_fields):
            raise UsageError(f"--{others[0]} is only for runs that `dreamer` has trained.")
        self.flags = RunFlags.from_values(flags)
        self.folder, path = RunFolder(self.flags.logdir), Path(os.path.expanduser(checkpoint))
        if checkpoint not in ("latest", "best") and path.is_dir():
            self.read(path, "latest")
        else:
            self.read(self.flags.logdir, checkpoint)

    @abc.abstractmethod
    def read(self, folder: Path, choice: str) -> None:
        """Loads the checkpoint `choice` of `folder`, which is `latest`, `best` or a file."""

    @abc.abstractmethod
    def play(self, options: EvaluationOptions) -> Sequence[Scored]:
        """Plays each policy in the environment that it was trained on."""

    @abc.abstractmethod
    def policies(self) -> Sequence[Exportable]:
        """Each policy. An environment is opened only if the checkpoint does not describe it."""

    @staticmethod
    @abc.abstractmethod
    def rebuild(incident: Mapping[str, Any]) -> Rebuilt:
        """Builds the agent of an incident anew, from its recipe."""

    @staticmethod
    def smoke_tests() -> SmokeTests:
        """The system's own agents at small sizes, for the doctor."""
        return {}

    def evaluate(self, options: EvaluationOptions) -> Sequence[Scored]:
        """Plays each policy, unless the system cannot use one of the options."""
        if options.record and not self.CAN_RECORD:
            raise UsageError("--record is only for runs that `dreamer` has trained.")
        return self.play(options)


def system_of(agent: str) -> type[StoredRun]:
    """The system whose run folders and incidents name that agent."""
    return pkgutil.resolve_name(registry.SYSTEMS[registry.system_of(agent)])


def system_in(*folders: Path) -> type[StoredRun]:
    """The system of the first of `folders` with a run. The original Dreamer's has no settings."""
    for folder in folders:
        if agent := RunFolder(folder).saved()[0] or (holds_a_trial(folder) and registry.TRIALS):
            return system_of(agent)
    return system_of(registry.DEFAULT_AGENT)


def smoke_tests() -> SmokeTests:
    """The small agents of all systems."""
    return {
        k: make for name in registry.SYSTEMS for k, make in system_of(name).smoke_tests().items()
    }
