"""The newest transitions of a run's episodes, in softlearning's replay pool."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dreamer_tf import seeds
from dreamer_tf.engine.loop.method import Batch, Moves
from dreamer_tf.envs.goals import INFO, ScoreGoals
from dreamer_tf.replay.bounds import REWARD
from dreamer_tf.replay.episode_files import TRANSITION_KEYS, Entry, Episode
from dreamer_tf.replay.episodes import EpisodeCache, EpisodeStore
from softlearning_tf.algorithms.config import VALUE_BOUND
from softlearning_tf.algorithms.hindsight import Hindsight, require_goals
from softlearning_tf.algorithms.plain.config import TransitionConfig
from softlearning_tf.algorithms.pool import ReplayPool
from softlearning_tf.algorithms.return_scale import ReturnScale
from softlearning_tf.algorithms.transitions import Transitions


class TransitionReplay:
    """Batches `[batch_size, ...]` of uniformly drawn transitions, from finished episodes.

    They hold `observations/<field>`, `next_observations/<field>`, `action`, `reward`,
    `discounts` and `is_terminal`, which a time limit leaves false. Rewards are scaled here, since
    the guard judges gradients by those of the batch.

    Args:
        store: Its capacity goes to the pool, so that no episode is in memory twice.
        scales: XQC's, of all the run's replays. The largest divisor holds for each.
        is_held_out: Whether its episodes stay out of the scales.
    """

    def __init__(
        self,
        store: EpisodeCache,
        config: TransitionConfig,
        score: ScoreGoals | None = None,
        scales: list[ReturnScale] | None = None,
        is_held_out: bool = False,
    ) -> None:
        self._store, self._keys, self._files, self._config = store, store.keys, store.files, config
        is_scaled = config.agent == "xqc" and not is_held_out
        self._returns = ReturnScale(config.discount, VALUE_BOUND) if is_scaled else None
        self._scales = [] if scales is None else scales
        self._scales += filter(None, [self._returns])
        self.pool = ReplayPool(max(1, int(store.capacity)))
        store.capacity, hindsight = 0, None
        if config.hindsight and score:
            observed = [key for key in store.keys if key not in TRANSITION_KEYS]
            require_goals(observed, "Check --task and --observation_keys.")
            hindsight = Hindsight(self.pool, "future", config.hindsight, score)
            self._keys += (INFO,) * isinstance(store, EpisodeStore)
        self._transitions = Transitions(
            self.pool, store.bounds, config.discount, config.n_step, hindsight
        )
        self._fill()

    @property
    def can_sample(self) -> bool:
        return self.pool.size > 0

    def follow(self, moves: Moves) -> None:
        for _, rows in moves.stored.values():
            self._add(episode := {key: np.stack([row[key] for row in rows]) for key in self._keys})
            self._scale_by(episode)

    def add(self, steps: Any, state: Any) -> None:
        """Does nothing, since an episode joins the pool when it ends."""

    def add_episode(self, id: int, name: str, episode: Episode) -> None:
        self._add(episode := {key: episode[key] for key in self._keys})
        self._scale_by(episode)

    def sample(self, rng: np.random.Generator, count: int = 0) -> Batch:
        draws = rng.integers(2**62, size=count or self._config.batch_size)
        batch = self._transitions.sample(draws)
        batch["reward"] *= self._reward_scale
        return batch

    def state(self) -> dict[str, Any]:
        return self._returns.state() if self._returns else {}

    def restore(self, state: Mapping[str, Any]) -> None:
        if self._returns:  # It has also seen episodes that no longer fit, and none that are newer.
            self._returns.restore(state)
            for entry in self._files.entries[self._returns.episodes :]:
                if episode := self._files.read(entry, self._keys):
                    self._scale_by(episode)
            self._returns.episodes = len(self._files.entries)

    def refresh(self, results: Mapping[str, Any]) -> None:
        """Does nothing, since an update changes no transition."""

    def rotate(self, sampled_rows: int) -> None:
        """Does nothing, since the pool holds the newest."""

    @property
    def _reward_scale(self) -> float:
        return self._config.reward_scale / max((s.divisor for s in self._scales), default=1)

    def _fill(self) -> None:
        for episode in self._last_that_fit(self._files.entries):
            self._add(episode)
            self._scale_by(episode)

    def _last_that_fit(self, entries: Sequence[Entry]) -> Iterator[Episode]:
        first, rows = len(entries), 0
        while first and rows < self.pool.max_size:
            first -= 1
            rows += entries[first].rows - 1
        for entry in entries[first:]:
            if entry.rows > 1 and (episode := self._files.read(entry, self._keys)):
                yield episode

    def _scale_by(self, episode: Episode) -> None:
        if self._returns:
            self._returns.add_episode(self._store.bounds.bounded(REWARD, episode["reward"][1:]))

    def _add(self, episode: Episode) -> None:
        """Row t + 1 of an episode holds the action that was taken on the observation of row t."""
        steps = {key: episode[key][1:] for key in episode.keys() & {*TRANSITION_KEYS, INFO}}
        observations = {key: rows for key, rows in episode.items() if key not in steps}
        self._transitions.add_episode(observations, steps)


class RecordedTransitions(TransitionReplay):
    """Those of a dataset. If it does not fit, its episodes pass through the pool in a random order.

    What the pool holds follows from the store's turn alone, so a resumed run has the same.
    """

    def rotate(self, sampled_rows: int) -> None:
        if self._store.transitions > self.pool.max_size:
            self._store.rotate(sampled_rows)
            self._follow_turn()

    def state(self) -> dict[str, Any]:
        return {}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Call it once the store is restored."""
        self.rotate(0)

    def _fill(self) -> None:
        entries = self._files.entries
        order = seeds.generator(self._config.seed, "dataset order").permutation(len(entries))
        self._ring, self._place = [entries[index] for index in order], 0
        for entry in self._ring if self._returns else ():  # It keeps the last ones, so shuffled.
            self._scale_by(self._files.read(entry, ["reward"]) or {})
        for episode in self._last_that_fit(self._ring):
            self._add(episode)
        self.rotate(0)

    def _follow_turn(self) -> None:
        count = len(self._ring)
        passed = (int(self._store.turn * count) - self._place) % count
        coming = [self._ring[(self._place + n) % count] for n in range(passed)]
        self._place = (self._place + passed) % count
        for episode in self._last_that_fit(coming):
            self._add(episode)
