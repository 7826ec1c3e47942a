"""Dreamer, assembled for the shared loop."""

import functools
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import tensorflow as tf

from dreamer_tf.agents.episodes import EpisodeStore
from dreamer_tf.agents.method import Batch
from dreamer_tf.agents.v1 import legacy, video
from dreamer_tf.agents.v1.agent import Dreamer
from dreamer_tf.agents.v1.config import DreamerConfig
from dreamer_tf.agents.v1.policy import DreamerPolicy, exploration_amount
from dreamer_tf.agents.v1.replay import SequenceReplay
from dreamer_tf.agents.v1.schedule import Rounds
from dreamer_tf.envs.pool import Actions
from dreamer_tf.guard.watched import weights_of


class DreamerMethod:
    """Implements `Method`."""

    def __init__(self, config: DreamerConfig, actions: Actions, store: EpisodeStore) -> None:
        self.agent = Dreamer(config, actions.size)
        self.replay = SequenceReplay(
            store, config.batch_size, config.batch_length, config.dataset_balance
        )
        self.schedule = Rounds(config)
        self.initial_metrics = {"expl_amount": 0.0}
        self._amount = tf.Variable(0.0, trainable=False)
        policy = functools.partial(DreamerPolicy, self.agent, discrete=actions.discrete)
        self.training_policy = policy(sample=True, amount=self._amount)
        self.evaluation_policy = policy(sample=False, amount=config.eval_noise or None)
        self._open_loop = tf.function(
            functools.partial(video.open_loop_video, self.agent), autograph=False
        )

    def explore(self, step: int) -> Mapping[str, float]:
        amount = exploration_amount(self.agent.config, step)
        self._amount.assign(amount, read_value=False)
        return {"expl_amount": amount}

    def videos(self, batch: Batch, key: np.ndarray) -> dict[str, np.ndarray]:
        images, actions = (batch[name][: video.SEQUENCES] for name in ("image", "action"))
        return {"openl": self._open_loop(images, actions, key).numpy()}

    def inherit(self, logdir: Path) -> tuple[int, Mapping[str, np.ndarray]] | None:
        path = logdir / "variables.pkl"
        if not path.exists():
            return None
        shapes = {name: tuple(w.shape) for name, w in weights_of(self.agent.modules).items()}
        step, weights = legacy.read_variables(path, self.agent.config, shapes)
        self.schedule.inherit(step)
        return step, weights
