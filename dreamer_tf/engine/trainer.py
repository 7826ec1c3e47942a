"""The base of every system's trainer. It counts faults, runs updates and builds checkpoints."""

import abc
import collections
from collections.abc import Collection, Generator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from dreamer_tf.envs.pool import EnvironmentPool
from dreamer_tf.runs.checkpoints import Stateful
from dreamer_tf.runs.metrics import Means
from dreamer_tf.symptoms import Symptoms

if TYPE_CHECKING:
    from dreamer_tf.guard.recover.recovery import Guard
    from dreamer_tf.guard.update.program import Refused


class Simulators(Protocol):
    """What a trainer reports about a run's environments."""

    @property
    def faults(self) -> int:
        """The number of episodes that faults have ended since this start."""

    @property
    def latest_fault(self) -> str:
        """The message of the last fault, or ""."""

    def symptoms(self, is_final: bool) -> Symptoms:
        """Returns signs that nothing can be learnt. At the run's end, fewer steps suffice."""


class Environments(NamedTuple):
    """A run's pools. An offline run has none for training, and one robot may serve as all three.

    Attributes:
        goals: Computes the rewards of other goals, for hindsight replay.
    """

    training: EnvironmentPool | None = None
    evaluation: EnvironmentPool | None = None
    goals: EnvironmentPool | None = None

    @property
    def pools(self) -> list[EnvironmentPool]:
        return list(dict.fromkeys(filter(None, self)))

    def with_goals(self, pool: EnvironmentPool, seed: int) -> "Environments":
        """Adds `pool` as `goals`, after the reset that some environments need first."""
        pool.begin([0], lambda _: seed)
        return self._replace(goals=pool)

    @property
    def faults(self) -> int:
        return sum(pool.faults for pool in self.pools)

    @property
    def latest_fault(self) -> str:
        return next((pool.streaks.latest for pool in self.pools if pool.streaks.latest), "")

    def symptoms(self, is_final: bool) -> Symptoms:
        return self.training.constant_check.symptoms(is_final) if self.training else {}


class TrainingState(abc.ABC):
    """The guarded learners that one series of checkpoints holds, with their counters.

    Args:
        system: The system's name in the registry, which every checkpoint records.
        guards: By name. A single guard is named "", and is stored as `learner` and `guard`.
        parts: Whatever else a checkpoint holds, by its key there.

    Attributes:
        means: The metrics of the updates since they were last taken. A checkpoint holds them only
            if they are added to `parts`.
        has_loaded_weights: Whether the run began with the trained weights of another run.
    """

    def __init__(
        self, system: str, guards: Mapping[str, "Guard"], envs: Simulators, **parts: Stateful
    ) -> None:
        self.system, self.guards, self.simulators, self.means = system, guards, envs, Means()
        self.parts = parts
        if lone := guards.get(""):
            self.parts = {"learner": lone.learner, "guard": lone, **parts}
        self.earlier_env_faults, self.has_loaded_weights = 0, False

    @property
    @abc.abstractmethod
    def step(self) -> int:
        """The progress, in the system's own steps."""

    @property
    def env_faults(self) -> int:
        """The number of episodes that faults have ended in the whole run."""
        return self.earlier_env_faults + self.simulators.faults

    def fault_counts(self) -> dict[str, int]:
        """Counts the guards' interventions so far, and `env_faults`."""
        counts = collections.Counter[str]()
        for guard in self.guards.values():
            counts.update(guard.counts())
        return {**counts, "env_faults": self.env_faults}

    def update(self, batches: Sequence[Mapping[str, np.ndarray]]) -> list[dict[str, Any]]:
        """Trains the single learner on the batches. It is the `update` of `run_updates`."""
        rewards = [self.rewards_of(batch) for batch in batches]
        results = self.guards[""].update_all(batches, self.step, rewards)
        for metrics in filter(None, results):
            self.note_metrics(metrics)
        return results

    def rewards_of(self, batch: Mapping[str, np.ndarray]) -> np.ndarray:
        """Returns the rewards as the loss sees them. The guard judges gradients by their size."""
        return batch["reward"]

    def note_metrics(self, metrics: Mapping[str, Any]) -> None:
        """Adds the metrics of an accepted update to the means."""
        self.means.add(metrics)

    def recover(self, refused: "Refused") -> None:
        """Lets the single guard recover from a refused action."""
        self.guards[""].recover(refused, self.step)

    def state(self) -> dict[str, Any]:
        """Returns the checkpoint. A system adds its settings, its `spaces` and its counters."""
        parts = {name: part.state() for name, part in self.parts.items()}
        own = {"env_faults": self.env_faults, "loaded": self.has_loaded_weights}
        return {"system": self.system} | parts | own

    def restore(self, state: Mapping[str, Any], fresh: Collection[str] = ()) -> None:
        """Restores every part except those in `fresh`, which keep their present state."""
        self.earlier_env_faults, self.has_loaded_weights = state["env_faults"], state["loaded"]
        for name, part in self.parts.items():
            if name not in fresh:
                part.restore(state[name])


class Trainer(TrainingState):
    """A system's replay and schedule, which the driver advances.

    Attributes:
        may_write: Whether `status.json` may be written now.
    """

    may_write = True

    @property
    @abc.abstractmethod
    def end(self) -> int:
        """The `step` at which the run is done."""

    @property
    def is_done(self) -> bool:
        """Whether nothing more is to be collected."""
        return self.step >= self.end

    @abc.abstractmethod
    def collect(self) -> None:
        """Collects one step or, on a robot, a whole episode."""

    @abc.abstractmethod
    def due(self) -> Generator[str, None, None]:
        """Does the updates, evaluations, reports and scheduled checkpoints that have fallen due.

        It yields at each safe point, as the driver's `Work` does.
        """

    @abc.abstractmethod
    def save(self, cause: Exception | None = None) -> None:
        """Writes an extra checkpoint with the replay: periodically, or because of `cause`."""
