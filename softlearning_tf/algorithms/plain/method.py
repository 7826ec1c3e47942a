"""SAC, SQL or XQC, assembled for the shared trainer."""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from dreamer_tf import seeds
from dreamer_tf.engine.loop.method import Batch
from dreamer_tf.envs.goals import ScoreGoals
from dreamer_tf.envs.spec import Spec
from dreamer_tf.errors import UsageError
from dreamer_tf.replay.episodes import EpisodeCache
from softlearning_tf.algorithms.hindsight import ACHIEVED, DESIRED
from softlearning_tf.algorithms.plain.agent import PlainAgent, PlainPolicy
from softlearning_tf.algorithms.plain.config import PlainConfig, TransitionConfig
from softlearning_tf.algorithms.plain.replay import RecordedTransitions, TransitionReplay
from softlearning_tf.algorithms.plain.schedule import PerAction
from softlearning_tf.algorithms.pool import NEXT_OBSERVATIONS, OBSERVATIONS
from softlearning_tf.algorithms.return_scale import ReturnScale

_CALIBRATION_EPISODES = 200


class TransitionMethod:
    """The part of a `Method` that every agent which learns from single transitions shares."""

    dynamics = None

    def __init__(self, config: TransitionConfig) -> None:
        self._config = config
        self.schedule = PerAction(config, lambda: bool(config.dataset) or self._replay.can_sample)
        self._scales: list[ReturnScale] = []
        self.initial_metrics: Mapping[str, float] = {}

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
        marks = dict.fromkeys(self._config.marks_of(0), np.ones(size, bool))
        return batch | marks | {"is_terminal": np.zeros(size, bool)}

    def calibrate(self, store: EpisodeCache) -> None:
        """Does nothing, unless the agent normalises its observations."""

    def explore(self, step: int) -> Mapping[str, float]:
        return {}

    def videos(self, batch: Batch, key: np.ndarray) -> dict[str, np.ndarray]:
        return {}

    def original_weights(self, path: Path) -> tuple[int, Mapping[str, np.ndarray]]:
        raise UsageError(f"{path} is of the original Dreamer, which is --agent v1.")


class PlainMethod(TransitionMethod):
    """Implements `Method`."""

    def __init__(self, config: PlainConfig, spaces: Spec) -> None:
        super().__init__(config)
        self.agent = PlainAgent(config, spaces)
        self.training_policy = self.sampling_policy = PlainPolicy(self.agent, deterministic=False)
        self.evaluation_policy = PlainPolicy(self.agent, deterministic=True)

    def calibrate(self, store: EpisodeCache) -> None:
        """Fits the scaler to the store's files, since the pool has taken the store's memory."""
        if not self.agent.scaler:
            return
        files, sensors = store.files, self.agent.fields.others
        order = seeds.generator(self._config.seed, "calibration").permutation(len(files.entries))
        episodes = (files.read(files.entries[i], [*sensors]) for i in order[:_CALIBRATION_EPISODES])
        # Hindsight puts achieved goals in the place of desired ones, which may never vary.
        goals = [k for k in (ACHIEVED, DESIRED) if k in sensors and sensors[k].kind == "numbers"]
        is_pair = len({sensors[name].size for name in goals}) == 1
        bounded = map(store.bounds.apply, filter(None, episodes))
        self.agent.scaler.calibrate(bounded, goals if is_pair else ())
