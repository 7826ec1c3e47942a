"""The one wiring of SAC, SQL and XQC, and what the trainer of `dreamer --agent` needs besides."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from dreamer_tf import seeds
from dreamer_tf.engine.loop.method import Method, Schedule
from dreamer_tf.engine.updates import Batch
from dreamer_tf.envs.goals import ScoreGoals
from dreamer_tf.envs.spec import Spec
from dreamer_tf.guard.update.acting import Policy
from dreamer_tf.replay.episode_files import field
from dreamer_tf.replay.episodes import EpisodeCache
from softlearning_tf.algorithms.actor_critic import Acting, Blueprint
from softlearning_tf.algorithms.config import AgentConfig, SACConfig, XQCConfig
from softlearning_tf.algorithms.flags import SoftFlags, TransitionFlags
from softlearning_tf.algorithms.hindsight import ACHIEVED, DESIRED
from softlearning_tf.algorithms.pool import DISCOUNTS, NEXT_OBSERVATIONS, OBSERVATIONS
from softlearning_tf.algorithms.replay import RecordedTransitions, ReturnScale, TransitionReplay
from softlearning_tf.algorithms.sac import SAC
from softlearning_tf.algorithms.sql import SQL
from softlearning_tf.algorithms.xqc import XQC

_CALIBRATION_EPISODES = 200


def algorithm_of(config: AgentConfig) -> type[SAC | SQL | XQC]:
    algorithm = config.algorithm
    return (
        SAC
        if isinstance(algorithm, SACConfig)
        else XQC
        if isinstance(algorithm, XQCConfig)
        else SQL
    )


class SoftMethod:
    """SAC, SQL or XQC with its policies, in the current precision. It learns from `Transitions`.

    `dreamer --agent` and softlearning's trials both train it, each by its own schedule.

    Args:
        spec: As `Blueprint` takes it.
    """

    def __init__(self, config: AgentConfig, spec: Spec) -> None:
        self.agent = agent = algorithm_of(config)(Blueprint(config, spec))
        self.sampling_policy: Policy = Acting(agent.policy, False, agent.inputs)
        self.training_policy: Policy = self.sampling_policy
        self.evaluation_policy: Policy = Acting(agent.policy, True, agent.inputs)


class PerAction(Schedule):
    """Schedules `updates_per_action` updates for each action from `prefill` to `steps`.

    A step earns them once, however often a run resumes. So episodes that were stored after the
    last checkpoint are made up for, and the steps of a lost episode earn none a second time.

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

    def __init__(self, config: TransitionFlags) -> None:
        self._config = config
        self.schedule = PerAction(config, lambda: bool(config.dataset) or self._replay.can_sample)
        self._scales: list[ReturnScale] = []

    def replay(self, store: EpisodeCache, score: ScoreGoals | None = None) -> TransitionReplay:
        self._replay = TransitionReplay(store, self._config, score, self._scales)
        return self._replay

    def recorded(
        self, store: EpisodeCache, score: ScoreGoals | None = None, is_held_out: bool = False
    ) -> TransitionReplay:
        return RecordedTransitions(store, self._config, score, self._scales, is_held_out)

    def batch_of(self, steps: Callable[..., Batch]) -> Batch:
        size = self._config.batch_size
        now, following = steps(size), steps(size)
        batch = {"action": now.pop("action"), "reward": now.pop("reward")}
        for key, values in now.items():
            batch |= {OBSERVATIONS + key: values, NEXT_OBSERVATIONS + key: following[key]}
        batch[DISCOUNTS] = np.full(size, self._config.discount, np.float32)
        flags = dict.fromkeys(self._config.update_flags(0), np.ones(size, bool))
        return batch | flags | {"is_terminal": np.zeros(size, bool)}


class FlagMethod(SoftMethod, TransitionMethod):
    """The `Method` of `--agent sac`, `sql` and `xqc`."""

    agent: SAC | SQL | XQC

    def __init__(self, config: SoftFlags, spec: Spec) -> None:
        stored = {
            field(key): dataclasses.replace(
                each,
                shape=each.prepared_shape,
                dtype="uint8" if each.is_image else "float32",
                height_axis=0,
            )
            for key, each in spec.observations.items()
        }
        SoftMethod.__init__(self, config.agent_config, Spec(stored, spec.actions))
        TransitionMethod.__init__(self, config)

    def calibrate(self, store: EpisodeCache) -> None:
        """Fits the scaler to the store's files, since the pool has taken the store's memory."""
        if not (scaler := self.agent.scaler):
            return
        files, vectors = store.files, self.agent.vectors
        order = seeds.generator(self._config.seed, "calibration").permutation(len(files.entries))
        episodes = (files.read(files.entries[i], [*vectors]) for i in order[:_CALIBRATION_EPISODES])
        # Hindsight puts achieved goals in the place of desired ones, which may never vary.
        goals = [k for k in (ACHIEVED, DESIRED) if k in vectors and vectors[k].kind == "numbers"]
        is_pair = len({vectors[name].size for name in goals}) == 1
        bounded = map(store.bounds.apply, filter(None, episodes))
        scaler.calibrate(bounded, goals if is_pair else ())
