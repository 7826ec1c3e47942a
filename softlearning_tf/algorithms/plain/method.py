"""SAC, SQL or XQC, assembled for the shared trainer."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from dreamer_tf.agents.episodes import EpisodeStore
from dreamer_tf.agents.method import Batch
from dreamer_tf.envs.spaces import Spaces
from dreamer_tf.errors import UsageError
from softlearning_tf.algorithms.plain.agent import PlainAgent, PlainPolicy
from softlearning_tf.algorithms.plain.config import PlainConfig
from softlearning_tf.algorithms.plain.replay import TransitionReplay
from softlearning_tf.algorithms.plain.schedule import PerAction


class PlainMethod:
    """Implements `Method`."""

    def __init__(self, config: PlainConfig, spaces: Spaces) -> None:
        self._config = config
        self.agent = PlainAgent(config, spaces)
        self.schedule = PerAction(config, lambda: self._replay.pool.size > 0)
        self.initial_metrics: Mapping[str, float] = {}
        self.training_policy = self.sampling_policy = PlainPolicy(self.agent, deterministic=False)
        self.evaluation_policy = PlainPolicy(self.agent, deterministic=True)

    def replay(self, store: EpisodeStore) -> TransitionReplay:
        self._replay = TransitionReplay(store, self._config)
        return self._replay

    def calibrate(self, store: EpisodeStore) -> None:
        """Does nothing, since observations are not normalised."""

    def explore(self, step: int) -> Mapping[str, float]:
        return {}

    def videos(self, batch: Batch, key: np.ndarray) -> dict[str, np.ndarray]:
        return {}

    def original_weights(self, path: Path) -> tuple[int, Mapping[str, np.ndarray]]:
        raise UsageError(f"{path} is of the original Dreamer, which is --agent v1.")
