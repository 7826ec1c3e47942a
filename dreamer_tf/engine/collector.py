"""Asks a policy for actions, and joins each agent's steps into trajectories.

This is the only place that sums rewards into a score. Python runs once for each batch and for each
trajectory that ends, and never for each agent.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from dreamer_tf.envs.pool import EnvironmentPool, KeepInfo, SeedFor
from dreamer_tf.envs.steps import (
    OpenEpisodes,
    Steps,
    Trajectory,
    grown,
    has_any,
    objects,
    scalars_of,
)
from dreamer_tf.guard.update.program import Refused

# Observations `[N, ...]` by name, `is_first` `[N]` and a noise key, to actions `[N, A]`.
Act = Callable[[Mapping[str, np.ndarray], np.ndarray, np.ndarray], np.ndarray | None]
Convert = Callable[[Steps], Steps]

_NO_ROWS = Steps.of([0], {})


class Collector:
    """Collects trajectories for one policy, from agents that may come and go.

    Args:
        act: Returns an action for each row, or None to abandon their episodes.
        recover: Handles an action that the guard has refused. Without it, the error is raised.
        convert: Changes or inspects the rows that are not lost, before anything else sees them.
        forget: Is called with the number of a lost episode, for which no trajectory will follow.
        horizon: The most actions in a trajectory. A longer episode is split.
        keeps_rows: If false, a trajectory is a whole episode, and its `steps` hold only `info`.

    Attributes:
        is_open, episodes: By id, whether an episode is under way, and its number.
        open_actions: The number of actions so far in the episodes that are under way.
        voided: The ids whose episodes were lost in the last `decide` or since.
    """

    def __init__(
        self,
        act: Callable[[Steps], np.ndarray | None],
        recover: Callable[[Refused], None] | None = None,
        convert: Convert | None = None,
        forget: Callable[[int], None] = lambda episode: None,
        horizon: float = math.inf,
        keeps_rows: bool = True,
    ) -> None:
        self._act, self._recover, self._convert = act, recover, convert
        self._forget, self._horizon, self._keeps_rows = forget, horizon, keeps_rows
        self.is_open, self.episodes, self.open_actions = np.zeros(0, bool), np.zeros(0, int), 0
        self._scores, self._lengths = np.zeros(0), np.zeros(0, int)  # By id.
        self._rows, self._begun = OpenEpisodes(), 0
        self._infos: dict[int, dict[str, Any]] = {}  # By id, in place of the rows.
        self._waiting: list[Steps] = []
        self.voided: list[int] = []

    @property
    def waiting(self) -> Steps | None:
        """The rows that await an action."""
        if self._waiting[1:]:
            self._waiting = [Steps.concatenate(self._waiting)]
        return self._waiting[0] if self._waiting else None

    def add(self, steps: Steps) -> tuple[Steps, list[Trajectory]]:
        """Adds at most one row for each id. Unless it is first or lost, it must follow an action.

        Returns:
            The rows that are not lost, converted, and the trajectories that have ended.
        """
        has_losses = has_any(steps.is_lost)
        sound = steps[~steps.is_lost] if has_losses else steps
        if len(sound):
            sound = self._join(self._convert(sound) if self._convert else sound)
        is_due = sound.is_last
        if self._rows.most_rows > self._horizon:
            is_due = is_due | (self._rows.counts[sound.id] > self._horizon)
        if not (has_losses or has_any(is_due)):
            return sound, []
        is_over, is_last = steps.is_lost.copy(), steps.is_lost.copy()
        is_over[~steps.is_lost], is_last[~steps.is_lost] = is_due, sound.is_last
        flags = (x[is_over].tolist() for x in (steps.id, is_last, steps.is_lost, steps.is_flawed))
        return sound, list(filter(None, map(self._end, *flags)))

    def decide(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Returns the ids that were `waiting` and their actions, or None if they get none."""
        self.voided = []
        if (waiting := self.waiting) is None:
            return None
        try:
            actions = self._act(waiting)
        except Refused as refused:
            self.abandon(waiting.id)
            if not self._recover:
                raise
            self._recover(refused)
            return None
        if actions is None:
            self.abandon(waiting.id)
            return None
        self._waiting = []
        return waiting.id, actions

    def abandon(self, ids: np.ndarray | None = None) -> None:
        """Drops the open episodes of these ids, or all of them."""
        ids = np.flatnonzero(self.is_open) if ids is None else ids
        for id in ids.tolist():
            self._end(id, is_last=True, is_lost=True, is_flawed=False)

    def _join(self, steps: Steps) -> Steps:
        ids = steps.id
        if has_firsts := has_any(steps.is_first):
            self._begin(firsts := ids[steps.is_first])
        self.open_actions += len(ids)
        self._lengths[ids] += 1
        if has_any(steps.is_flawed):  # Set to NaN first, since inf - inf would warn.
            self._scores[ids[~np.isfinite(steps.reward)]] = math.nan
        self._scores[ids] += steps.reward
        if has_firsts:
            self._scores[firsts] = self._lengths[firsts] = 0
        if self._keeps_rows:
            self._rows.add(ids, steps.columns())
        else:
            for row in steps.info.nonzero()[0].tolist():
                self._infos.setdefault(ids.item(row), {}).update(steps.info[row])
        if not has_any(steps.is_last):
            self._waiting.append(steps)
        elif len(rows := np.flatnonzero(~steps.is_last)):
            self._waiting.append(steps[rows])
        return steps

    def _begin(self, ids: np.ndarray) -> None:
        if (size := max(ids.tolist()) + 1) > len(self.episodes):
            self.is_open, self.episodes = grown(self.is_open, size), grown(self.episodes, size)
            self._lengths, self._scores = grown(self._lengths, size), grown(self._scores, size)
        self.abandon(ids[self.is_open[ids]])
        self.is_open[ids], self.episodes[ids] = True, np.arange(self._begun, self._begun + len(ids))
        self._begun += len(ids)
        self.open_actions -= len(ids)

    def _end(self, id: int, is_last: bool, is_lost: bool, is_flawed: bool) -> Trajectory | None:
        if id >= len(self.is_open) or not self.is_open[id]:
            return None
        episode, length = self.episodes.item(id), self._lengths.item(id)
        steps = self._take_rows(id, is_last, is_wanted=length > 0 and (is_flawed or not is_lost))
        if is_last:
            self.is_open[id] = False
            self.open_actions -= length
        if is_lost:
            others = (part[part.id != id] if id in part.id else part for part in self._waiting)
            self._waiting = list(filter(None, others))
        if steps:
            return Trajectory(id, episode, steps, self._scores.item(id), length, is_lost)
        self._forget(episode)
        self.voided.append(id)
        return None

    def _take_rows(self, id: int, is_last: bool, is_wanted: bool) -> Steps | None:
        """Frees a trajectory's rows, and returns them if they are wanted and hold an action."""
        if not self._keeps_rows:
            info = self._infos.pop(id, None)
            steps = _NO_ROWS.replace(info=objects([info])) if info else _NO_ROWS
            return steps if is_wanted else None
        has_action = is_wanted and self._rows.counts.item(id) > 1
        rows = Steps.from_columns(self._rows.read(id)) if has_action else None
        self._rows.drop(id, keeps_last=not is_last)
        return rows


class ArenaCollector(Collector):
    """Steps all copies of an environment with a policy that has one row for each copy.

    All copies step together, so the same seed gives the same order of experience.

    Args:
        key: Returns the noise key for the actions of this step.
        episodes: The number to play. No others are begun, so that short ones are not favoured.

    Attributes:
        count: Calls of `step` so far.
        began, ended: The first rows of the episodes that the last call began, and the trajectories
            that it ended.
    """

    def __init__(
        self,
        arena: EnvironmentPool,
        act: Act,
        seed_for: SeedFor,
        key: Callable[[], np.ndarray],
        *,
        recover: Callable[[Refused], None] | None = None,
        convert: Convert | None = None,
        keep_info: KeepInfo = scalars_of,
        episodes: float = math.inf,
        keeps_rows: bool = True,
    ) -> None:
        super().__init__(self._act_for_all, recover, convert, keeps_rows=keeps_rows)
        self.arena, self._policy, self._seed_for, self._key = arena, act, seed_for, key
        self._keep_info, self._wanted = keep_info, episodes
        self.is_open = np.zeros(arena.size, bool)
        self._everyone, self._first_seed = np.arange(arena.size).tobytes(), 0
        self.count = 0
        self.began: Steps | None = None
        self.ended: list[Trajectory] = []

    def begin(self) -> Steps | None:
        """Begins the episodes that are due, and returns their first rows. `step` does it too."""
        room = min(self.arena.size, self._wanted) - self.is_open.tobytes().count(1)
        if room <= 0:
            return None
        idle = np.flatnonzero(~self.is_open)
        return self.add(self.arena.begin(idle, self._noted_seed, int(room)))[0] or None

    def step(self) -> Steps | None:
        """Advances every episode, and returns the rows that follow, unless all are lost."""
        self.ended = []
        self.began = self.begin()
        decision = self.decide()
        steps = self._advance(*decision) if decision else None
        self.count += 1
        return steps or None

    def state(self) -> dict[str, Any]:
        """Returns the seed and actions of copy 0's episode, in place of its simulator's state."""
        if not (self.is_open[0] and self._waiting):  # With no row waiting, it is stuck in a step.
            return {}
        actions = self._rows.read(0, start=1)["action"].astype(np.float32)
        return {"seed": self._first_seed, "actions": actions}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Replays the stored episode. If the environment ignores its seed, it may end early."""
        if state:
            self._first_seed = state["seed"]
            self.add(self.arena.begin([0], lambda _: self._first_seed))
            for action in state["actions"]:
                if self.is_open[0]:
                    self._waiting = []
                    self._advance(np.zeros(1, int), action[None])

    def for_all_copies(self, steps: Steps) -> tuple[Mapping[str, np.ndarray], np.ndarray]:
        """Returns the observations and `is_first` by id. A copy without a row gets a stand-in."""
        if steps.id.tobytes() == self._everyone:
            return steps.observation, steps.is_first
        rows = np.zeros(self.arena.size, int)
        rows[steps.id] = np.arange(len(steps))
        return {key: x.take(rows, 0) for key, x in steps.observation.items()}, steps.is_first[rows]

    def _noted_seed(self, id: int) -> int:
        seed = self._seed_for(id)
        if id == 0:
            self._first_seed = seed
        return seed

    def _act_for_all(self, steps: Steps) -> np.ndarray | None:
        actions = self._policy(*self.for_all_copies(steps), self._key())
        return None if actions is None else actions.take(steps.id, 0)

    def _advance(self, ids: np.ndarray, actions: np.ndarray) -> Steps:
        if len(ids) > 1:
            ids, actions = ids[order := np.argsort(ids, kind="stable")], actions[order]
        try:
            steps = self.arena.step(ids, actions, self._keep_info)
        except BaseException:
            self.abandon(ids)  # Or a resumed run would repeat what led to the failure.
            raise
        steps, self.ended = self.add(steps)
        for episode in self.ended:
            self._wanted -= not episode.is_cut
        return steps
