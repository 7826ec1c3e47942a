"""DreamerV3, assembled for the shared trainer."""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import tensorflow as tf

from dreamer_tf.agents.dreamer import video
from dreamer_tf.agents.dreamer.v3 import preprocessing
from dreamer_tf.agents.dreamer.v3.agent import DreamerV3
from dreamer_tf.agents.dreamer.v3.config import DreamerV3Config
from dreamer_tf.agents.dreamer.v3.dynamics import DreamerV3Dynamics
from dreamer_tf.agents.dreamer.v3.policy import DreamerV3Policy
from dreamer_tf.agents.dreamer.v3.replay import StreamReplay
from dreamer_tf.agents.dreamer.v3.schedule import Ratio
from dreamer_tf.engine.loop.method import Batch
from dreamer_tf.envs.goals import ScoreGoals
from dreamer_tf.envs.spec import Spec
from dreamer_tf.errors import UsageError
from dreamer_tf.guard.update.learner import Tensors
from dreamer_tf.numerics.noise import Noise
from dreamer_tf.replay.episodes import EpisodeCache


class DreamerV3Method:
    """Implements `Method`."""

    def __init__(self, config: DreamerV3Config, spaces: Spec) -> None:
        self.agent = DreamerV3(config, spaces)
        self.dynamics = DreamerV3Dynamics(self.agent)
        self.schedule = Ratio(config, lambda: self._replay.rows)
        self.initial_metrics: Mapping[str, float] = {}
        policy = DreamerV3Policy(self.agent)
        self.training_policy = self.evaluation_policy = self.sampling_policy = policy
        self._video = video.Recorder(self._open_loop)

    def replay(self, store: EpisodeCache, score: ScoreGoals | None = None) -> StreamReplay:
        self._replay = self.recorded(store)
        return self._replay

    def recorded(
        self, store: EpisodeCache, score: ScoreGoals | None = None, is_held_out: bool = False
    ) -> StreamReplay:
        config = self.agent.config
        latent_size = config.deter_size + config.stoch_size
        return StreamReplay(store, config.batch_size, config.batch_length, latent_size)

    def batch_of(self, steps: Callable[..., Batch]) -> Batch:
        config = self.agent.config
        never = np.zeros((config.batch_size, config.batch_length), bool)
        context = np.ones((config.batch_size, config.deter_size + config.stoch_size), np.float32)
        flags = {"is_first": never, "is_last": never, "discount": np.ones(never.shape, np.float32)}
        return steps(*never.shape) | flags | {"replay/context": context}

    def calibrate(self, store: EpisodeCache) -> None:
        """Symlog needs no statistics."""

    def explore(self, step: int) -> Mapping[str, float]:
        return {}

    def videos(self, batch: Batch, key: np.ndarray) -> dict[str, np.ndarray]:
        return self._video(batch, key) if self.agent.decoder else {}

    def original_weights(self, path: Path) -> tuple[int, Mapping[str, np.ndarray]]:
        raise UsageError(f"{path} is of the original Dreamer, which is --agent v1.")

    def _open_loop(self, batch: Tensors, key: tf.Tensor) -> tf.Tensor:
        agent, rssm = self.agent, self.agent.rssm
        assert agent.decoder
        sensed = preprocessing.sensed(agent.fields, batch)
        seen, _, _ = rssm.observe(
            rssm.unpacked(batch["replay/context"]),
            batch["action"][:, : video.SEEN],
            agent.embed({name: rows[:, : video.SEEN] for name, rows in sensed.items()}),
            batch["is_first"][:, : video.SEEN],
            Noise(key),
        )
        features = video.continued(seen, rssm.imagine, batch["action"], key)
        return video.panels(sensed["image"], tf.sigmoid(agent.decoder(features)))
