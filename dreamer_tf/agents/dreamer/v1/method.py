"""Dreamer, assembled for the shared trainer."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import tensorflow as tf

from dreamer_tf import seeds
from dreamer_tf.agents.dreamer.v1 import legacy, video
from dreamer_tf.agents.dreamer.v1.agent import Dreamer
from dreamer_tf.agents.dreamer.v1.config import DreamerConfig
from dreamer_tf.agents.dreamer.v1.dynamics import DreamerDynamics
from dreamer_tf.agents.dreamer.v1.policy import DreamerPolicy, exploration_amount
from dreamer_tf.agents.dreamer.v1.replay import SequenceReplay
from dreamer_tf.agents.dreamer.v1.schedule import Rounds
from dreamer_tf.agents.dreamer.video import Recorder
from dreamer_tf.engine.loop.method import Batch
from dreamer_tf.envs.goals import ScoreGoals
from dreamer_tf.envs.spec import Spec
from dreamer_tf.guard.update.watched import weights_of
from dreamer_tf.replay.episodes import EpisodeCache

_CALIBRATION_EPISODES = 200


class DreamerMethod:
    """Implements `Method`."""

    def __init__(self, config: DreamerConfig, spaces: Spec) -> None:
        self.agent = Dreamer(config, spaces)
        self.dynamics = DreamerDynamics(self.agent)
        self.schedule = Rounds(config)
        self.initial_metrics = {"expl_amount": 0.0}
        self._amount = tf.Variable(0.0, trainable=False)
        policy = functools.partial(DreamerPolicy, self.agent)
        self.training_policy = policy(sample=True, amount=self._amount)
        self.evaluation_policy = policy(sample=False, amount=config.eval_noise or None)
        self.sampling_policy = policy(sample=True, amount=None)
        self._video = Recorder(functools.partial(video.open_loop_video, self.agent))

    def recorded(
        self, store: EpisodeCache, score: ScoreGoals | None = None, is_held_out: bool = False
    ) -> SequenceReplay:
        config = self.agent.config
        return SequenceReplay(store, config.batch_size, config.batch_length, config.dataset_balance)

    replay = recorded

    def batch_of(self, steps: Callable[..., Batch]) -> Batch:
        valid = np.ones((self.agent.config.batch_size, self.agent.config.batch_length), bool)
        flags = {
            "valid": valid,
            "is_first": ~valid,
            "is_terminal": ~valid,
            "discount": valid.astype(np.float32),
        }
        return steps(*valid.shape) | flags

    def calibrate(self, store: EpisodeCache) -> None:
        rng = seeds.generator(self.agent.config.seed, "calibration")
        self.agent.senses.calibrate(store.sample(rng) for _ in range(_CALIBRATION_EPISODES))

    def explore(self, step: int) -> Mapping[str, float]:
        amount = exploration_amount(self.agent.config, step)
        self._amount.assign(amount, read_value=False)
        return {"expl_amount": amount}

    def videos(self, batch: Batch, key: np.ndarray) -> dict[str, np.ndarray]:
        return self._video(batch, key) if self.agent.decoder else {}

    def original_weights(self, path: Path) -> tuple[int, Mapping[str, np.ndarray]]:
        shapes = {name: tuple(w.shape) for name, w in weights_of(self.agent.modules).items()}
        return legacy.read_variables(path, self.agent.config, shapes)
