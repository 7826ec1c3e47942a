"""The interface between an agent and the trainer of `--agent`."""

import abc
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from dreamer_tf.deploy.serving import Dynamics
from dreamer_tf.engine import updates
from dreamer_tf.envs.goals import ScoreGoals
from dreamer_tf.envs.spec import Spec
from dreamer_tf.envs.steps import Steps
from dreamer_tf.errors import UsageError
from dreamer_tf.guard.update.acting import Policy
from dreamer_tf.guard.update.learner import Trainable
from dreamer_tf.registry import DEFAULT_AGENT
from dreamer_tf.replay.episode_files import Episode, field
from dreamer_tf.replay.episodes import EpisodeCache
from dreamer_tf.runs.checkpoints import Stateful

Batch = updates.Batch


class Replay(updates.Batches, Stateful, Protocol):
    """An agent's replay. It applies its store's outlier `bounds` to every batch."""

    @property
    def can_sample(self) -> bool: ...

    def sample(self, rng: np.random.Generator, count: int = 0) -> Batch:
        """Draws a batch, of `count` rows if that is given."""

    def add(self, steps: Steps, state: Any) -> None:
        """Receives the steps of unfinished episodes. First rows come in separate calls.

        Args:
            state: The policy's state `[envs, S]` after the actions, or None if they were random.
        """

    def add_episode(self, id: int, name: str, episode: Episode) -> None:
        """Receives the episode of environment `id` that was just stored as the file `name`."""


class Schedule(Stateful):
    """Decides how many updates are due for the steps collected so far.

    Attributes:
        owed: The number of updates that are due. The trainer counts it down.
        has_rounds: Whether updates come in large rounds, each of which is announced.
        end: The step at which training ends, for now.
    """

    has_rounds = False
    end: int
    owed: int

    @abc.abstractmethod
    def advance(self, step: int) -> None:
        """Adds to `owed` the updates for the steps up to `step`."""

    @abc.abstractmethod
    def updates_in(self, steps: int) -> int:
        """Estimates the number of updates for `steps` further steps."""

    def rewind(self, step: int) -> None:
        """Moves the schedule back, so that the steps after `step` count again."""

    def inherit(self, step: int) -> None:
        """Continues from the original program's checkpoint of `step`."""


class Method(abc.ABC):
    """An agent with its own way of acting, replaying and scheduling.

    Attributes:
        sampling_policy: Samples the actor, without exploration. It is the one that is exported.
        dynamics: The world model, if there is one.
        trainer: A subclass of `AgentTrainer`, for an agent with no replay and no `schedule`.
        initial_metrics: The metrics of `explore`, for log lines from before the first action.
        held_out_warm_ups: The batches of a held-out replay that only prepare for the next one.
    """

    agent: Trainable
    schedule: Schedule
    training_policy: Policy
    evaluation_policy: Policy
    sampling_policy: Policy
    dynamics: Dynamics | None = None
    trainer: Callable[..., Any] | None = None
    initial_metrics: Mapping[str, float] = {}
    held_out_warm_ups = 0

    def replay(self, store: EpisodeCache, score: ScoreGoals | None = None) -> Replay:
        """Builds the replay of the run's own episodes, which the schedule looks at."""
        raise NotImplementedError

    def recorded(
        self, store: EpisodeCache, score: ScoreGoals | None = None, is_held_out: bool = False
    ) -> Replay:
        """Builds the replay of a fixed dataset. Held-out episodes must affect no statistic."""
        raise NotImplementedError

    @abc.abstractmethod
    def batch_of(self, steps: Callable[..., Batch]) -> Batch:
        """Builds a batch without a replay. `steps` gives random rows of any leading shape."""

    def calibrate(self, store: EpisodeCache) -> None:  # noqa: B027
        """Fits new weights to the scale of the first episodes."""

    def explore(self, step: int) -> Mapping[str, float]:
        """Sets the training policy's exploration for `step`, and returns metrics on it."""
        return {}

    def videos(self, batch: Batch, key: np.ndarray) -> dict[str, np.ndarray]:
        """Renders the model's predictions, as uint8 `[T, H, W, 3]` by name."""
        return {}

    def original_weights(self, path: Path) -> tuple[int, Mapping[str, np.ndarray]]:
        """Reads the original program's checkpoint: returns its step and weights."""
        raise UsageError(f"{path} is from the original Dreamer. Use --agent {DEFAULT_AGENT}.")


def blank_steps(spec: Spec, *rows: int) -> Batch:
    """Returns zeros `[*rows, ...]` for each observation, the action and the reward, as stored."""
    blank = {
        field(key): np.zeros((*rows, *each.prepared_shape), "uint8" if each.is_image else "f4")
        for key, each in spec.observations.items()
    }
    action = np.zeros((*rows, spec.actions.size), "f4")
    return blank | {"action": action, "reward": np.zeros(rows, "f4")}
