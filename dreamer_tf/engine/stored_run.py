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
    """The agent of an incident, built again for `diagnose`.

    Attributes:
        programs: The other compiled functions in which the fault may lie, such as policies.
        flag_name: Returns the system's flag for a setting.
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
    """A stored `TrainingState`. `state` is empty for a file that an original program wrote."""

    path: Path
    state: Mapping[str, Any]

    @classmethod
    def read(cls, path: Path, system: str) -> Self:
        """Reads a checkpoint of `system`. Raises `DamagedFile` if the file is damaged."""
        state = checkpoints.read(path)
        if state.get("system") != system:
            raise UsageError(f"{path} is not a checkpoint of {system}.")
        return cls(path, state)

    @classmethod
    def chosen(cls, series: checkpoints.Series, choice: str, system: str) -> Self:
        """Reads the checkpoint that `--checkpoint` names: `latest`, `best` or a file."""
        return series.chosen(choice, Console().warn, functools.partial(cls.read, system=system))

    @classmethod
    def to_resume(
        cls, series: checkpoints.Series, system: str, warn: Callable[[str], None]
    ) -> Self | None:
        """Reads the newest undamaged checkpoint, if any. Refuses if all are damaged."""
        return series.to_resume(warn, functools.partial(cls.read, system=system))

    @property
    def weights(self) -> Mapping[str, np.ndarray]:
        return self.state["learner"]["weights"]

    @property
    def spec(self) -> Spec | None:
        """The environment's spaces, or None if the checkpoint does not describe them."""
        stored = self.state and self.state["spaces"]
        return Spec.from_json(stored) if stored else None

    @property
    def has_learnt(self) -> bool:
        """Whether the weights have been updated, or came from a run in which they were."""
        return not self.state or self.state["learner"]["updates"] > 0 or self.state["loaded"]

    def bounds(self, factor: float | None = None) -> OutlierBounds:
        """Returns the policy's outlier bounds, with the stored factor unless one is given."""
        if not self.state:
            return OutlierBounds(0)
        return OutlierBounds.from_state(self.state["bounds"], factor)

    def require_spec(self, spec: Spec) -> None:
        """Refuses an environment whose spaces do not fit the weights."""
        if own := self.spec:
            spec.require_compatible(own, f"the weights in {self.path} are for")

    def require_weights_of(self, learner: "Learner") -> None:
        """Refuses weights with other names or shapes than the learner's."""
        shapes = {name: tuple(weight.shape) for name, weight in learner.weights.items()}
        checkpoints.require_same_weights(self.weights, shapes, self.path)


class StoredRun(abc.ABC):
    """A run's policies at one checkpoint. They stay in memory, even if the run trains on.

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
        """Lists the policies. Opens an environment only if the checkpoint lacks its spaces."""

    @staticmethod
    @abc.abstractmethod
    def rebuild(incident: Mapping[str, Any]) -> Rebuilt:
        """Builds the agent of an incident again, from its recipe."""

    @staticmethod
    def smoke_tests() -> SmokeTests:
        """Returns the system's agents at small sizes, for `doctor`."""
        return {}

    def evaluate(self, options: EvaluationOptions) -> Sequence[Scored]:
        """Plays each policy, unless the system cannot use one of the options."""
        if options.record and not self.CAN_RECORD:
            raise UsageError("--record is only for runs that `dreamer` has trained.")
        return self.play(options)


def system_of(agent: str) -> type[StoredRun]:
    """Returns the system whose run folders and incidents name that agent."""
    return pkgutil.resolve_name(registry.SYSTEMS[registry.system_of(agent)])


def system_in(*folders: Path) -> type[StoredRun]:
    """Returns the system of the first of `folders` with saved settings, or else the default."""
    for folder in folders:
        if agent := RunFolder(folder).saved()[0] or (holds_a_trial(folder) and registry.TRIALS):
            return system_of(agent)
    return system_of(registry.DEFAULT_AGENT)


def smoke_tests() -> SmokeTests:
    """Returns the small agents of all systems."""
    return {
        k: make for name in registry.SYSTEMS for k, make in system_of(name).smoke_tests().items()
    }
