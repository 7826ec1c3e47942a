"""Dreamer as the shared trainer runs it: how it explores, when it trains, and on what."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from dreamer_tf.numerics import runtime

with runtime.importing("tensorflow_probability"):  # Only this agent needs it.
    import tensorflow_probability  # noqa: F401

from dreamer_tf import seeds
from dreamer_tf.agents.dreamer.method import LatentPolicy, WorldModelMethod
from dreamer_tf.agents.dreamer.v1 import legacy
from dreamer_tf.agents.dreamer.v1.agent import Dreamer
from dreamer_tf.agents.dreamer.v1.config import DreamerConfig
from dreamer_tf.agents.dreamer.v1.replay import SequenceReplay
from dreamer_tf.engine.loop.method import Batch, Schedule
from dreamer_tf.envs.actions import Actions
from dreamer_tf.envs.goals import ScoreGoals
from dreamer_tf.envs.spec import Spec
from dreamer_tf.guard.update.watched import weights_of
from dreamer_tf.numerics.distributions import OneHot
from dreamer_tf.numerics.noise import Noise
from dreamer_tf.replay.episodes import EpisodeCache
from dreamer_tf.runs.every import Every

_CALIBRATION_EPISODES = 200


class DreamerMethod(WorldModelMethod):
    """Dreamer's `Method`. It explores around a sample of the actor, and evaluates its mode."""

    agent: Dreamer

    def __init__(self, config: DreamerConfig, spec: Spec) -> None:
        self.agent = self.dynamics = Dreamer(config, spec)
        super().__init__(self.agent, config)
        self.schedule = Rounds(config)
        self.initial_metrics = {"expl_amount": 0.0}
        self._amount = tf.Variable(0.0, trainable=False)
        self.evaluation_policy = LatentPolicy(self.agent, self._evaluating)

    def recorded(
        self, store: EpisodeCache, score: ScoreGoals | None = None, is_held_out: bool = False
    ) -> SequenceReplay:
        config = self.agent.config
        return SequenceReplay(store, config.batch_size, config.batch_length, config.dataset_balance)

    replay = recorded

    def batch_of(self, steps: Callable[..., Batch]) -> Batch:
        valid = np.ones((self.agent.config.batch_size, self.agent.config.batch_length), bool)
        flags = {"valid": valid, "is_first": ~valid, "is_terminal": ~valid}
        return steps(*valid.shape) | flags | {"discount": valid.astype(np.float32)}

    def calibrate(self, store: EpisodeCache) -> None:
        agent, rng = self.agent, seeds.generator(self.agent.config.seed, "calibration")
        if agent.scaler:
            agent.scaler.calibrate(store.sample(rng) for _ in range(_CALIBRATION_EPISODES))
        if agent.image_scaler:
            episodes = (store.sample(rng) for _ in range(_CALIBRATION_EPISODES))
            agent.image_scaler.calibrate(episodes, agent.fields.images)

    def explore(self, step: int) -> Mapping[str, float]:
        config = self.agent.config
        decay = math.pow(0.5, step / config.expl_decay) if config.expl_decay else 1.0
        amount = max(config.expl_min, config.expl_amount * decay)
        self._amount.assign(amount, read_value=False)
        return {"expl_amount": amount, **super().explore(step)}

    def original_weights(self, path: Path) -> tuple[int, Mapping[str, np.ndarray]]:
        shapes = {name: tuple(w.shape) for name, w in weights_of(self.agent.modules).items()}
        return legacy.read_variables(path, self.agent.config, shapes)

    def _collecting(self, latents: tf.Tensor, mask: tf.Tensor | None, noise: Noise) -> tf.Tensor:
        agent, actions = self.agent, super()._collecting(latents, mask, noise)
        return explore(agent.config.expl, actions, self._amount, noise, agent.actions, mask)

    def _evaluating(self, latents: tf.Tensor, mask: tf.Tensor | None, noise: Noise) -> tf.Tensor:
        config, actor = self.agent.config, self.agent.behavior.actor
        actions = actor.distribution(latents, mask).mode(noise)
        if not config.eval_noise:
            return actions
        return explore(config.expl, actions, config.eval_noise, noise, self.agent.actions, mask)


def explore(
    kind: str,
    actions: tf.Tensor,
    amount: tf.Variable | float,
    noise: Noise,
    space: Actions,
    mask: tf.Tensor | None = None,
) -> tf.Tensor:
    """Disturbs each row of `actions` (`[N, A]`) on its own, and each of its one-hot parts.

    A random choice is uniform among those that the `mask` allows.
    """
    shape = tf.shape(actions)
    if kind == "additive_gaussian":
        return tf.clip_by_value(actions + amount * noise.normal(shape), -1, 1)
    draws, counts = noise.uniform(shape), space.counts or (space.size,)
    chosen = OneHot(draws, counts, mask).mode(noise)
    if kind == "completely_random":
        return chosen if space.discrete else 2 * draws - 1
    replaced = tf.repeat(noise.uniform([shape[0], len(counts)]) < amount, counts, axis=1)
    return tf.where(replaced, chosen, actions)


class Rounds(Schedule):
    """Dreamer's `Schedule`: `pretrain` updates, then `train_steps` every `train_every` steps.

    Rounds that passed after a checkpoint, but whose episodes were stored, are made up.
    """

    has_rounds = True

    def __init__(self, config: DreamerConfig) -> None:
        self.owed, self.end = 0, config.steps
        self._config = config
        self._rounds = Every(config.train_every)

    def advance(self, step: int) -> None:
        size = self._config.pretrain if self._rounds.last is None else self._config.train_steps
        self.owed += size * self._rounds.take(step)

    def rewind(self, step: int) -> None:
        self._rounds.rewind(step)

    def updates_in(self, steps: int) -> int:
        return steps // self._config.train_every * self._config.train_steps

    def inherit(self, step: int) -> None:
        """Continues from the original's checkpoint as the original would: with one round."""
        self._rounds.last, self.owed = step, self._config.train_steps

    def state(self) -> dict[str, Any]:
        return {"owed": self.owed, "rounds": self._rounds.state()}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.owed = state["owed"]
        self._rounds.restore(state["rounds"])
