"""What the loop needs from a world-model agent."""

from collections.abc import Mapping
from pathlib import Path
from typing import Protocol, TypeVar

import numpy as np

from dreamer_tf.agents.config import LoopConfig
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

    def updates_in(self, steps: int) -> int:
        """About how many updates so many more steps will earn."""


class Method(Protocol):
    """An agent with its own way of acting, replaying and scheduling."""

    @property
    def agent(self) -> Agent: ...

    @property
    def replay(self) -> Replay: ...

    @property
    def schedule(self) -> Schedule: ...

    @property
    def training_policy(self) -> Policy: ...

    @property
    def evaluation_policy(self) -> Policy: ...

    @property
    def initial_metrics(self) -> Mapping[str, float]:
        """What `explore` reports, for log lines from before the first action."""

    def explore(self, step: int) -> Mapping[str, float]:
        """Readies the training policy for `step`, and returns metrics on its exploration."""

    def videos(self, batch: Batch, key: np.ndarray) -> dict[str, np.ndarray]:
        """What the model predicts, as uint8 `[T, H, W, 3]` by name."""

    def inherit(self, logdir: Path) -> tuple[int, Mapping[str, np.ndarray]] | None:
        """Takes over the original program's run, if there is one: returns its step and weights."""
