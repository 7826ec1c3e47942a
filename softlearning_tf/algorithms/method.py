"""Builds SAC, SQL or XQC, and gives `dreamer --agent` their schedule, replay and policies."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dreamer_tf import seeds
from dreamer_tf.agents.frames import stacked
from dreamer_tf.agents.stacked_policy import StackedPolicy
from dreamer_tf.engine.loop.method import Method, Schedule
from dreamer_tf.engine.updates import Batch
from dreamer_tf.envs.goals import ScoreGoals
from dreamer_tf.envs.spec import Spec
from dreamer_tf.replay.episode_files import Episode, field
from dreamer_tf.replay.episodes import EpisodeCache
from softlearning_tf.algorithms.actor_critic import Blueprint
from softlearning_tf.algorithms.config import AgentConfig, SACConfig, XQCConfig
from softlearning_tf.algorithms.discrete_xqc import DiscreteXQC
from softlearning_tf.algorithms.flags import SoftFlags, TransitionFlags, XQCFlags
from softlearning_tf.algorithms.hindsight import ACHIEVED, DESIRED
from softlearning_tf.algorithms.pool import (
    ACTION_SEQUENCE,
    DISCOUNTS,
    NEXT_OBSERVATIONS,
    OBSERVATIONS,
)
from softlearning_tf.algorithms.replay import RecordedTransitions, ReturnScale, TransitionReplay
from softlearning_tf.algorithms.sac import SAC
from softlearning_tf.algorithms.shared_encoder import SharedEncoder, with_features
from softlearning_tf.algorithms.sql import SQL
from softlearning_tf.algorithms.xqc import XQC

_CALIBRATION_EPISODES = 200


def algorithm_of(config: AgentConfig, spec: Spec) -> type[SAC | SQL | XQC]:
    if isinstance(config.algorithm, SACConfig):
        return SAC
    if isinstance(config.algorithm, XQCConfig):
        return DiscreteXQC if spec.actions.discrete else XQC
    return SQL


def build_algorithm(config: AgentConfig, spec: Spec) -> SAC | SQL | XQC:
    """Builds the algorithm in the current precision, for `--agent` or a softlearning trial."""
    return algorithm_of(config, spec)(Blueprint(config, spec))


class PerAction(Schedule):
    """Schedules `updates_per_action` updates for each action from `prefill` to `steps`.

    Each step counts once, however often a run resumes. So a resumed run catches up on episodes that
    were stored after the last checkpoint, and does not count a lost episode's steps twice.

    Args:
        can_sample: Whether replay holds a transition. Until it does, updates are put off.
    """

    def __init__(self, config: TransitionFlags, can_sample: Callable[[], bool]) -> None:
        self.owed, self.end = 0, config.steps
        self._config, self._can_sample = config, can_sample
        self._counted = config.prefill_steps  # The last step that has earned its updates.
        self._credit = 0.0  # Updates that are earned but not yet owed, times the action repeat.

    def advance(self, step: int) -> None:
        config = self._config
        new = max(0, min(step, self.end) - self._counted)
        self._counted += new
        self._credit += self.owed * config.action_repeat + new * config.updates_per_action
        due = int(self._credit // config.action_repeat) if self._can_sample() else 0
        self.owed = due if due >= config.update_burst or step >= self.end else 0
        self._credit -= self.owed * config.action_repeat

    def rewind(self, step: int) -> None:
        self._counted = min(self._counted, step)

    def updates_in(self, steps: int) -> int:
        return int(steps / self._config.action_repeat * self._config.updates_per_action)

    def state(self) -> dict[str, Any]:
        return {"owed": self.owed, "counted": self._counted, "credit": self._credit}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.owed, self._counted, self._credit = state["owed"], state["counted"], state["credit"]


class TransitionMethod(Method):
    """The schedule and replay of `--agent`, for every agent that learns from transitions."""

    def __init__(self, config: TransitionFlags, spec: Spec) -> None:
        self._config, self._frames = config, config.frames_of(spec)
        self._shares_encoder = config.shares_encoder(spec)
        self.schedule = PerAction(config, lambda: bool(config.dataset) or self._replay.can_sample)
        self._options: dict[str, Any] = {
            "scales": list[ReturnScale](),
            "frames": self._frames,
            "lists_actions": self._shares_encoder,
        }

    def replay(self, store: EpisodeCache, score: ScoreGoals | None = None) -> TransitionReplay:
        self._replay = TransitionReplay(store, self._config, score, **self._options)
        return self._replay

    def recorded(
        self, store: EpisodeCache, score: ScoreGoals | None = None, is_held_out: bool = False
    ) -> TransitionReplay:
        return RecordedTransitions(
            store, self._config, score, is_held_out=is_held_out, **self._options
        )

    def batch_of(self, steps: Callable[..., Batch]) -> Batch:
        size = self._config.batch_size
        now, following = steps(size), steps(size)
        batch = {"action": now.pop("action"), "reward": now.pop("reward")}
        for key, values in now.items():
            for prefix, rows in ((OBSERVATIONS, values), (NEXT_OBSERVATIONS, following[key])):
                is_stacked = key in self._frames.shapes
                batch[prefix + key] = stacked([rows] * self._frames.count) if is_stacked else rows
        if self._shares_encoder:
            batch[ACTION_SEQUENCE] = np.tile(batch["action"], self._config.n_step)
        batch[DISCOUNTS] = np.full(size, self._config.discount, np.float32)
        flags = dict.fromkeys(self._config.update_flags(0), np.ones(size, bool))
        return batch | flags | {"is_terminal": np.zeros(size, bool)}


class FlagMethod(TransitionMethod):
    """The `Method` of `--agent sac`, `sql` and `xqc`."""

    agent: SAC | SQL | XQC | SharedEncoder

    def __init__(self, config: SoftFlags, spec: Spec) -> None:
        super().__init__(config, spec)
        stored = {
            field(key): dataclasses.replace(
                each,
                shape=each.prepared_shape,
                dtype="uint8" if each.is_image else "float32",
                height_axis=0,
            )
            for key, each in self._frames.widened(spec).observations.items()
        }
        seen = dataclasses.replace(spec, observations=stored)
        if isinstance(config, XQCFlags) and self._shares_encoder:
            networks = build_algorithm(config.agent_config, with_features(seen, config.latent_size))
            assert isinstance(networks, XQC)
            self.agent = SharedEncoder(networks, config, seen)
        else:
            self.agent = networks = build_algorithm(config.agent_config, seen)
        self._networks = networks
        self.sampling_policy = StackedPolicy(self.agent.as_policy(False), self._frames)
        self.evaluation_policy = StackedPolicy(self.agent.as_policy(True), self._frames)
        self.training_policy = self.sampling_policy

    def calibrate(self, store: EpisodeCache) -> None:
        """Fits the normalisers to the episode files. The store holds no episodes in memory."""
        files, vectors = store.files, self._networks.vectors
        order = seeds.generator(self._config.seed, "calibration").permutation(len(files.entries))

        def episodes(keys: Sequence[str]) -> Iterator[Episode]:
            read = (files.read(files.entries[i], keys) for i in order[:_CALIBRATION_EPISODES])
            return map(store.bounds.apply, filter(None, read))

        if isinstance(self.agent, SharedEncoder):
            self.agent.encoder.calibrate(episodes(self.agent.encoder.keys))
        if scaler := self._networks.scaler:
            # Hindsight puts achieved goals in the place of desired ones, which may never vary.
            goals = [
                k for k in (ACHIEVED, DESIRED) if k in vectors and vectors[k].kind == "numbers"
            ]
            is_pair = len({vectors[name].size for name in goals}) == 1
            scaler.calibrate(episodes([*vectors]), goals if is_pair else ())
