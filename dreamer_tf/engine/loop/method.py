"""What the trainer of `--agent` needs from an agent."""

import abc
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from dreamer_tf.deploy.serving import Dynamics
from dreamer_tf.engine import updates
from dreamer_tf.envs.goals import ScoreGoals
from dreamer_tf.envs.steps import Steps
from dreamer_tf.errors import UsageError
from dreamer_tf.guard.update.acting import Policy
from dreamer_tf.guard.update.learner import Trainable
from dreamer_tf.registry import DEFAULT_AGENT
from dreamer_tf.replay.episode_files import Episode
from dreamer_tf.replay.episodes import EpisodeCache
from dreamer_tf.runs.checkpoints import Stateful

Batch = updates.Batch


class Replay(updates.Batches, Stateful, Protocol):
    """An agent's replay. Its batches are bounded by its store's `bounds`."""

    @property
    def can_sample(self) -> bool: ...

    def sample(self, rng: np.random.Generator, count: int = 0) -> Batch:
        """Draws a batch, of `count` rows if that is given."""

    def add(self, steps: Steps, state: Any) -> None:
        """Sees episodes grow, before the store has them. First rows come in calls of their own.

        Args:
            state: The policy's, `[envs, S]`, after the actions; None if they were random.
        """

    def add_episode(self, id: int, name: str, episode: Episode) -> None:
        """Gets the episode that the store has just taken from environment `id`, and its file."""


class Schedule(Stateful):
    """Decides how many updates the collected steps have earned.

    Attributes:
        owed: Updates that are due. The trainer counts it down.
        has_rounds: Whether they come seldom enough to be announced.
        end: The step at which training ends, for now.
    """

    has_rounds = False
    end: int
    owed: int

    @abc.abstractmethod
    def advance(self, step: int) -> None:
        """Adds what has fallen due up to `step`."""

    @abc.abstractmethod
    def updates_in(self, steps: int) -> int:
        """Estimates how many updates so many more steps will earn."""

    def rewind(self, step: int) -> None:
        """Moves the schedule back, so that the steps after `step` earn updates again."""

    def inherit(self, step: int) -> None:
        """Continues from the original program's checkpoint of `step`."""


class Method(abc.ABC):
    """An agent with its own way of acting, replaying and scheduling.

    Attributes:
        sampling_policy: Samples the actor, without exploration. It is the one that is exported.
        dynamics: The world model, if there is one.
        trainer: The class of its own `AgentTrainer`, if it has no replay and no `schedule`.
        initial_metrics: Those of `explore`, for log lines from before the first action.
    """

    agent: Trainable
    schedule: Schedule
    training_policy: Policy
    evaluation_policy: Policy
    sampling_policy: Policy
    dynamics: Dynamics | None = None
    trainer: Callable[..., Any] | None = None
    initial_metrics: Mapping[str, float] = {}

    def replay(self, store: EpisodeCache, score: ScoreGoals | None = None) -> Replay:
        """Builds the replay of the run's own episodes, which the schedule looks at."""
        raise NotImplementedError

    def recorded(
        self, store: EpisodeCache, score: ScoreGoals | None = None, is_held_out: bool = False
    ) -> Replay:
        """Builds a replay of episodes to which none are added. Held-out ones feed no statistic."""
        raise NotImplementedError

    @abc.abstractmethod
    def batch_of(self, steps: Callable[..., Batch]) -> Batch:
        """Builds a batch without a replay. `steps` gives random rows of any leading shape."""

    def calibrate(self, store: EpisodeCache) -> None:  # noqa: B027
        """Fits new weights to the scale of the first episodes."""

    def explore(self, step: int) -> Mapping[str, float]:
        """Readies the training policy for `step`, and returns metrics on its exploration."""
        return {}

    def videos(self, batch: Batch, key: np.ndarray) -> dict[str, np.ndarray]:
        """Renders the model's predictions, as uint8 `[T, H, W, 3]` by name."""
        return {}

    def original_weights(self, path: Path) -> tuple[int, Mapping[str, np.ndarray]]:
        """Reads the original program's checkpoint: returns its step and weights."""
        raise UsageError(f"{path} is of the original Dreamer, which is --agent {DEFAULT_AGENT}.")
