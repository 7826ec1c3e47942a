"""What the loop needs from a world-model agent."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Protocol, TypeVar

import numpy as np

from dreamer_tf.agents.config import LoopConfig
from dreamer_tf.agents.episodes import EpisodeStore
from dreamer_tf.envs.spaces import Spaces
from dreamer_tf.guard.acting import Policy
from dreamer_tf.guard.learner import Agent
from dreamer_tf.runs.checkpoints import Stateful

Batch = dict[str, np.ndarray]
Config = TypeVar("Config", bound=LoopConfig)


class Replay(Protocol):
    def sample(self, rng: np.random.Generator) -> Batch:
        """Sequences `[B, T, ...]`, with `is_first`, `is_last`, `is_terminal` and `valid`."""


class Schedule(Stateful, Protocol):
    """Decides how many updates the collected steps have earned.

    Attributes:
        owed: Updates that are due. The loop counts it down.
    """

    owed: int

    def advance(self, step: int) -> None:
        """Adds what has fallen due up to `step`."""

    def rewind(self, step: int) -> None:
        """Lets the steps after `step` earn updates again."""

    def inherit(self, step: int) -> None:
        """Continues from the original program's checkpoint of `step`."""

    def updates_in(self, steps: int) -> int:
        """About how many updates so many more steps will earn."""


class Method(Protocol):
    """An agent with its own way of acting, replaying and scheduling."""

    @property
    def agent(self) -> Agent: ...

    @property
    def schedule(self) -> Schedule: ...

    @property
    def training_policy(self) -> Policy: ...

    @property
    def evaluation_policy(self) -> Policy: ...

    @property
    def sampling_policy(self) -> Policy:
        """Samples the actor, without exploration. It is the one that is exported."""

    @property
    def initial_metrics(self) -> Mapping[str, float]:
        """What `explore` reports, for log lines from before the first action."""

    def replay(self, store: EpisodeStore) -> Replay: ...

    def calibrate(self, store: EpisodeStore) -> None:
        """Fits new weights to the scale of the first episodes."""

    def explore(self, step: int) -> Mapping[str, float]:
        """Readies the training policy for `step`, and returns metrics on its exploration."""

    def videos(self, batch: Batch, key: np.ndarray) -> dict[str, np.ndarray]:
        """What the model predicts, as uint8 `[T, H, W, 3]` by name."""

    def original_weights(self, path: Path) -> tuple[int, Mapping[str, np.ndarray]]:
        """Reads the original program's checkpoint: returns its step and weights."""


Build = Callable[[Config, Spaces], Method]
