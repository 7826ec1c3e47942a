"""DreamerV3 as the shared trainer runs it: how it acts, when it trains, and on what."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from dreamer_tf.agents.dreamer.method import WorldModelMethod
from dreamer_tf.agents.dreamer.v3.agent import DreamerV3
from dreamer_tf.agents.dreamer.v3.config import DreamerV3Config
from dreamer_tf.agents.dreamer.v3.replay import StreamReplay
from dreamer_tf.engine.loop.method import Batch, Schedule
from dreamer_tf.envs.goals import ScoreGoals
from dreamer_tf.envs.spec import Spec
from dreamer_tf.replay.episodes import EpisodeCache


class DreamerV3Method(WorldModelMethod):
    """DreamerV3's `Method`. It always samples the actor, and adds no noise."""

    agent: DreamerV3
    held_out_warm_ups = 1  # For the context, which training has from earlier updates.

    def __init__(self, config: DreamerV3Config, spec: Spec) -> None:
        self.agent = self.dynamics = DreamerV3(config, spec)
        super().__init__(self.agent, config)
        self.schedule = Ratio(config, lambda: self._replay.rows)
        self.evaluation_policy = self.sampling_policy

    def replay(self, store: EpisodeCache, score: ScoreGoals | None = None) -> StreamReplay:
        self._replay = self.recorded(store)
        return self._replay

    def recorded(
        self, store: EpisodeCache, score: ScoreGoals | None = None, is_held_out: bool = False
    ) -> StreamReplay:
        config, latent_size = self.agent.config, self.agent.rssm.packed_size
        return StreamReplay(store, config.batch_size, config.batch_length, latent_size, is_held_out)

    def batch_of(self, steps: Callable[..., Batch]) -> Batch:
        config = self.agent.config
        never = np.zeros((config.batch_size, config.batch_length), bool)
        context = np.ones((config.batch_size, self.agent.rssm.packed_size), np.float32)
        flags = {"is_first": never, "is_last": never, "discount": np.ones(never.shape, np.float32)}
        return steps(*never.shape) | flags | {"replay/context": context}


class Ratio(Schedule):
    """DreamerV3's `Schedule`: `train_ratio` rows are replayed for each one that is collected.

    Updates start once there is a window for each batch row, with no catching up; with a dataset, at
    once. Steps beyond the run's `steps`, which only finish its last episodes, earn nothing.

    Args:
        rows: Counts the rows that can be replayed, the first of each episode included.
    """

    def __init__(self, config: DreamerV3Config, rows: Callable[[], int]) -> None:
        self.owed, self.end = 0, config.steps
        self._config, self._rows = config, rows
        self._batch = config.batch_size * config.batch_length
        self._counted: int | None = None
        self._earned = 0.0  # Rows to replay, short of a batch.
        self._may_be_behind = False

    def advance(self, step: int) -> None:
        """Adds the updates that are due. It notices missing rows, so it needs no `rewind`."""
        config = self._config
        rows = self._rows() - max(0, step - self.end) // config.action_repeat
        first = 1 if config.dataset else self._batch + config.envs * config.batch_length
        if self._may_be_behind:  # Episodes that were stored after the checkpoint earn theirs.
            self._counted, self._may_be_behind = first - 1, False
        if rows < first:
            self.owed, self._counted = 0, None
            return
        new = 1 if self._counted is None else max(0, rows - self._counted)
        batches, self._earned = divmod(self._earned + new * config.train_ratio, self._batch)
        self.owed, self._counted = self.owed + int(batches), rows

    def updates_in(self, steps: int) -> int:
        return int(steps / self._config.action_repeat * self._config.train_ratio / self._batch)

    def state(self) -> dict[str, Any]:
        return {"owed": self.owed, "counted": self._counted, "earned": self._earned}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.owed, self._counted, self._earned = state["owed"], state["counted"], state["earned"]
        self._may_be_behind = self._counted is None
