"""The SAC family's replay: n-step or relabelled transitions, with stacks and bounded outliers."""

import collections
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dreamer_tf import seeds
from dreamer_tf.agents.frames import SINGLE_FRAMES, FrameStack, stacked
from dreamer_tf.envs.goals import INFO, ScoreGoals
from dreamer_tf.replay.bounds import REWARD, OutlierBounds
from dreamer_tf.replay.episode_files import TRANSITION_KEYS, Entry, Episode
from dreamer_tf.replay.episodes import EpisodeCache, EpisodeStore, StoreReplay
from softlearning_tf.algorithms.config import VALUE_BOUND
from softlearning_tf.algorithms.flags import TransitionFlags
from softlearning_tf.algorithms.hindsight import Hindsight, require_goals
from softlearning_tf.algorithms.pool import (
    ACTION_SEQUENCE,
    DISCOUNTS,
    NEXT_OBSERVATIONS,
    OBSERVATIONS,
    Arrays,
    ReplayPool,
)

_ENV_DISCOUNTS = "env_discounts"  # The environment's own. In a terminal row it is 1, and unused.
_WINDOW = 1000  # Episodes with a reward.
_RARE = 200  # What comes in fewer than one of so many episodes does not count as recurring.
_SPIKE = 3  # Times the largest return that recurs.


class ReturnScale:
    """The divisor that keeps XQC's returns within its critics' support.

    It follows G ← γG + r through each episode, and is the deviation of G.
    As in FlashSAC, the divisor is also large enough to bring every G within ±`bound`. Both are
    taken over the newest 1000 episodes that had a reward. An episode is left out if its |G| is over
    three times any that recurs, in at least two episodes and in about one of 200. The critics clip
    such a G to their support, where it still attracts or deters.

    Attributes:
        episodes: How many it has seen.
    """

    def __init__(self, discount: float, bound: float) -> None:
        self._discount, self._bound = discount, bound
        self.episodes = 0
        # For each episode: its steps, the sums of G and of G², and the largest |G|.
        self._window = collections.deque[tuple[float, ...]]([(0, 0, 0, 0)], _WINDOW)
        self._divisor: float | None = None

    @property
    def divisor(self) -> float:
        if self._divisor is None:
            rows = np.array(self._window)
            peaks = np.sort(rows[rows[:, 3] > 0, 3])
            if len(peaks) > 1:
                rows = rows[rows[:, 3] <= _SPIKE * peaks[-max(len(peaks) // _RARE, 2)]]
            mean, square = rows[:, 1:3].sum(axis=0) / max(rows[:, 0].sum(), 1)
            deviation = math.sqrt(max(square - mean**2, 0) + 1e-8)
            self._divisor = max(deviation, float(rows[:, 3].max()) / self._bound)
        return self._divisor

    def add_episode(self, rewards: np.ndarray) -> None:
        self.episodes, self._divisor = self.episodes + 1, None
        returns = list(itertools.accumulate(rewards.tolist(), lambda g, r: self._discount * g + r))
        if peak := max(map(abs, returns), default=0):
            self._window.append((len(returns), sum(returns), sum(g * g for g in returns), peak))
        else:  # It pushes no episode out, or the divisor would vanish while rewards stay away.
            steps, total, squares, peak = self._window[-1]
            self._window[-1] = steps + len(returns), total, squares, peak

    def state(self) -> dict[str, Any]:
        return {"episodes": self.episodes, "window": list(map(list, self._window))}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.episodes, self._divisor = state["episodes"], None
        self._window = collections.deque(map(tuple, state["window"]), _WINDOW)


class Transitions:
    """Writes raw episodes to a pool, and samples what learning reads of them.

    A batch holds `observations/*`, `next_observations/*`, `action`, `reward`, `is_terminal`, and
    as `DISCOUNTS` the factor on the value of what follows a row that is not terminal.

    Args:
        n_step: The length of the n-step returns, which stop at an episode's end.
        hindsight: It needs `n_step` to be 1.
        scales_returns: Whether it has a `return_scale`, by which XQC's rewards must be divided.
        lists_actions: Whether a batch also has `ACTION_SEQUENCE`: all of a row's actions, joined,
            with zeros after the episode's end.
    """

    def __init__(
        self,
        capacity: int,
        bounds: OutlierBounds,
        discount: float,
        n_step: int = 1,
        hindsight: Hindsight | None = None,
        scales_returns: bool = False,
        frames: FrameStack = SINGLE_FRAMES,
        lists_actions: bool = False,
    ) -> None:
        self.pool = ReplayPool(capacity + frames.count - 1, context=frames.count - 1)
        self._bounds, self._hindsight = bounds, hindsight
        self._frames, self._lists_actions = frames, lists_actions
        self._discount, self._n_step = np.float32(discount), n_step
        self.return_scale = ReturnScale(discount, VALUE_BOUND) if scales_returns else None

    def add_episode(self, observations: Arrays, steps: Arrays) -> None:
        """Stores `T + 1` observations with `T` of `action`, `reward`, `discount` and any `INFO`."""
        is_terminal = steps["discount"] == 0
        columns = {
            "action": steps["action"],
            "reward": steps["reward"],
            "is_terminal": is_terminal,
            _ENV_DISCOUNTS: np.where(is_terminal, np.float32(1), steps["discount"]),
        }
        if self._hindsight:
            columns[INFO] = steps.get(INFO, np.zeros(len(is_terminal), "S1"))
        self.pool.add_episode(observations, columns)

    def count_returns(self, rewards: np.ndarray) -> None:
        """Adds an episode's rewards to the `return_scale`. Add them to the bounds first."""
        if self.return_scale:
            self.return_scale.add_episode(self._bounds.bounded(REWARD, rewards))

    def sample(self, draws: np.ndarray) -> Arrays:
        """Samples a row for each large random integer."""
        pool, bounds = self.pool, self._bounds
        first = last = pool.drawn(draws)
        later_rewards, discounts = [], self._discount * pool.column(_ENV_DISCOUNTS, first)
        for _ in range(self._n_step - 1):
            goes_on = ~(pool.is_last(last) | pool.column("is_terminal", last))
            last = last + goes_on
            rewards = bounds.bounded(REWARD, pool.column("reward", last))
            later_rewards.append(np.where(goes_on, discounts * rewards, 0))
            discounts[goes_on] *= self._discount * pool.column(_ENV_DISCOUNTS, last)[goes_on]
        if self._hindsight:
            batch = self._hindsight.sample(pool, draws)
        else:
            batch = pool.take(first, last) | {"is_terminal": pool.column("is_terminal", last)}
        batch["reward"] = sum(later_rewards, bounds.bounded(REWARD, batch["reward"]))
        batch = {key: rows for key, rows in batch.items() if key not in (_ENV_DISCOUNTS, INFO)}
        for key in self._frames.shapes:
            starts, _ = pool.episodes_of(first)
            for prefix, rows in ((OBSERVATIONS, first), (NEXT_OBSERVATIONS, last + 1)):
                earlier = pool.column(OBSERVATIONS + key, self._frames.earlier(rows, starts))
                batch[prefix + key] = stacked([*earlier, batch[prefix + key]])
        if self._lists_actions:
            rows = first[:, None] + np.arange(self._n_step)
            actions = np.where((rows <= last[:, None])[..., None], pool.column("action", rows), 0)
            batch[ACTION_SEQUENCE] = actions.reshape(len(rows), -1)
        return bounds.apply(batch, OBSERVATIONS, NEXT_OBSERVATIONS) | {DISCOUNTS: discounts}


class TransitionReplay(StoreReplay):
    """Keeps `Transitions` in step with the episode files of a run of `--agent`.

    Rewards are scaled here, since the guard judges gradients by those of the batch.

    Args:
        store: Its capacity goes to the pool, so that no episode is in memory twice.
        scales: XQC's return scales, of all the run's replays. The largest divisor holds for each.
        is_held_out: Whether its episodes stay out of the scales.
        options: Further arguments of `Transitions`.
    """

    def __init__(
        self,
        store: EpisodeCache,
        config: TransitionFlags,
        score: ScoreGoals | None = None,
        scales: list[ReturnScale] | None = None,
        is_held_out: bool = False,
        **options: Any,
    ) -> None:
        self._store, self._keys, self._files, self._config = store, store.keys, store.files, config
        capacity = max(1, int(store.capacity))
        store.capacity, hindsight = 0, None
        if config.hindsight and score:
            observed = [key for key in store.keys if key not in TRANSITION_KEYS]
            require_goals(observed, "Check --task and --observation_keys.")
            hindsight = Hindsight("future", config.hindsight, score)
            self._keys += (INFO,) * isinstance(store, EpisodeStore)
        is_scaled = config.agent == "xqc" and not is_held_out
        self._transitions = Transitions(
            capacity, store.bounds, config.discount, config.n_step, hindsight, is_scaled, **options
        )
        self.pool, self._returns = self._transitions.pool, self._transitions.return_scale
        self._scales = [] if scales is None else scales
        self._scales += filter(None, [self._returns])
        self._fill()

    @property
    def can_sample(self) -> bool:
        return self.pool.size > 0

    def add_episode(self, id: int, name: str, episode: Episode) -> None:
        self._add({key: episode[key] for key in self._keys})
        self._transitions.count_returns(episode["reward"][1:])

    def sample(self, rng: np.random.Generator, count: int = 0) -> Arrays:
        draws = rng.integers(2**62, size=count or self._config.batch_size)
        batch = self._transitions.sample(draws)
        divisor = max((scale.divisor for scale in self._scales), default=1)
        batch["reward"] *= self._config.reward_scale / divisor
        return batch

    def state(self) -> dict[str, Any]:
        return self._returns.state() if self._returns else {}

    def restore(self, state: Mapping[str, Any]) -> None:
        if self._returns:  # It has also seen episodes that no longer fit, and none that are newer.
            self._returns.restore(state)
            for entry in self._files.entries[self._returns.episodes :]:
                if episode := self._files.read(entry, self._keys):
                    self._transitions.count_returns(episode["reward"][1:])
            self._returns.episodes = len(self._files.entries)

    def rotate(self, sampled_rows: int) -> None:
        """Does nothing, since the pool holds the newest."""

    def _fill(self) -> None:
        for episode in self._last_that_fit(self._files.entries):
            self._add(episode)
            self._transitions.count_returns(episode["reward"][1:])

    def _last_that_fit(self, entries: Sequence[Entry]) -> Iterator[Episode]:
        first, rows = len(entries), 0
        while first and rows < self.pool.max_size:
            first -= 1
            rows += entries[first].rows - 1
        for entry in entries[first:]:
            if entry.rows > 1 and (episode := self._files.read(entry, self._keys)):
                yield episode

    def _add(self, episode: Episode) -> None:
        """Adds an episode, whose row t + 1 holds the action taken on the observation of row t."""
        steps = {key: episode[key][1:] for key in episode.keys() & {*TRANSITION_KEYS, INFO}}
        observations = {key: rows for key, rows in episode.items() if key not in steps}
        self._transitions.add_episode(observations, steps)


class RecordedTransitions(TransitionReplay):
    """A dataset's transitions. If they do not fit, episodes pass through the pool in random order.

    The pool's content depends only on the store's `turn`, so a resumed run has the same.
    """

    _place = 0  # In the ring of episodes: the next to enter the pool.

    def rotate(self, sampled_rows: int) -> None:
        if self._store.transitions > self.pool.max_size:
            self._store.rotate(sampled_rows)
            count = len(self._ring)
            passed = (int(self._store.turn * count) - self._place) % count
            coming = [self._ring[(self._place + n) % count] for n in range(passed)]
            self._place = (self._place + passed) % count
            for episode in self._last_that_fit(coming):
                self._add(episode)

    def state(self) -> dict[str, Any]:
        return {}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Follows the store's turn, which must have been restored."""
        self.rotate(0)

    def _fill(self) -> None:
        entries = self._files.entries
        order = seeds.generator(self._config.seed, "dataset order").permutation(len(entries))
        self._ring = [entries[index] for index in order]
        for entry in self._ring if self._returns else ():  # It keeps the last ones, so shuffled.
            if episode := self._files.read(entry, ["reward"]):
                self._transitions.count_returns(episode["reward"][1:])
        for episode in self._last_that_fit(self._ring):
            self._add(episode)
        self.rotate(0)
