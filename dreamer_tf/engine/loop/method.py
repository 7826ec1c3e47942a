"""What the trainer of `--agent` needs from an agent."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from dreamer_tf.deploy.serving import Dynamics
from dreamer_tf.engine import updates
from dreamer_tf.engine.loop.config import LoopConfig
from dreamer_tf.envs.goals import ScoreGoals
from dreamer_tf.envs.steps import Steps
from dreamer_tf.guard.update.acting import Policy
from dreamer_tf.guard.update.learner import Trainable
from dreamer_tf.replay.episode_files import Episode
from dreamer_tf.replay.episodes import EpisodeCache
from dreamer_tf.runs.checkpoints import Stateful

Batch = dict[str, np.ndarray]
Config = TypeVar("Config", bound=LoopConfig)


class Moves(NamedTuple):
    """One step of the training environments, by their indices.

    Attributes:
        episodes: The rows so far of each that has moved: one list for as long as an episode lasts.
        stored: The file name and the rows of each that has ended, or was cut without moving.
        state: The policy's, `[envs, S]`, after it has acted; None for random actions.
    """

    episodes: Mapping[int, Sequence[Episode]]
    stored: Mapping[int, tuple[str, Sequence[Episode]]]
    state: Any


class Batches(updates.Replay, Protocol):
    """A source of batches for updates."""

    def sample(self, rng: np.random.Generator) -> Batch:
        """Sequences `[B, T, ...]` or transitions `[B, ...]`, with their rewards as `reward`."""


class Replay(Batches, Stateful, Protocol):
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


class Schedule(Stateful, Protocol):
    """Decides how many updates the collected steps have earned.

    Attributes:
        owed: Updates that are due. The trainer counts it down.
        has_rounds: Whether they come seldom enough to be announced.
        end: The step at which training ends, for now.
    """

    has_rounds: bool
    end: int
    owed: int

    def advance(self, step: int) -> None:
        """Adds what has fallen due up to `step`."""

    def rewind(self, step: int) -> None:
        """Moves the schedule back, so that the steps after `step` earn updates again."""

    def inherit(self, step: int) -> None:
        """Continues from the original program's checkpoint of `step`."""

    def updates_in(self, steps: int) -> int:
        """About how many updates so many more steps will earn."""


class Method(Protocol):
    """An agent with its own way of acting, replaying and scheduling."""

    @property
    def agent(self) -> Trainable: ...

    @property
    def schedule(self) -> Schedule: ...

    @property
    def training_policy(self) -> Policy: ...

    @property
    def evaluation_policy(self) -> Policy: ...

    @property
    def sampling_policy(self) -> Policy:
        """The policy that is exported: it samples the actor, without exploration."""

    @property
    def dynamics(self) -> Dynamics | None:
        """The agent's world model, if it has one."""

    @property
    def initial_metrics(self) -> Mapping[str, float]:
        """The metrics of `explore`, for log lines from before the first action."""

    def replay(self, store: EpisodeCache, score: ScoreGoals | None = None) -> Replay:
        """Builds the replay of the run's own episodes, which the schedule looks at."""

    def recorded(
        self, store: EpisodeCache, score: ScoreGoals | None = None, is_held_out: bool = False
    ) -> Replay:
        """A replay of episodes to which none are added. Held-out ones feed no statistic."""

    def batch_of(self, steps: Callable[..., Batch]) -> Batch:
        """A batch with no replay. `steps` gives observations, actions and rewards of any shape."""

    def calibrate(self, store: EpisodeCache) -> None:
        """Fits new weights to the scale of the first episodes."""

    def explore(self, step: int) -> Mapping[str, float]:
        """Readies the training policy for `step`, and returns metrics on its exploration."""

    def videos(self, batch: Batch, key: np.ndarray) -> dict[str, np.ndarray]:
        """Renders the model's predictions, as uint8 `[T, H, W, 3]` by name."""

    def original_weights(self, path: Path) -> tuple[int, Mapping[str, np.ndarray]]:
        """Reads the original program's checkpoint: returns its step and weights."""
