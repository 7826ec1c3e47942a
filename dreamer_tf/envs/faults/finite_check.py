"""Finds the readings that are not finite, and decides what becomes of their episodes."""

import collections
import dataclasses
import math
from collections.abc import Hashable, Mapping
from typing import Any, Literal, NamedTuple

from dreamer_tf.envs.faults.tolerance import flaw_in

REWARD = "the reward"
Readings = Mapping[str, Any]  # By their names in messages, such as `the observation velocity`.

MOST_MENDED = 3  # Steps in a row.


class Fault(NamedTuple):
    """A step with a reading that is not finite.

    Attributes:
        outcome: `cut` keeps the episode's earlier steps, and `dropped` has none to keep. With
            `mended`, an evaluation goes on from `readings`; with `ended`, they are its last.
        sound_steps: Those of the episode before it.
    """

    flaw: str
    outcome: Literal["cut", "dropped", "mended", "ended"]
    sound_steps: int
    readings: Readings

    @property
    def consequence(self) -> str:
        if self.outcome == "mended" and not math.isfinite(self.readings.get(REWARD, 0)):
            return "The episode goes on, but has no score."
        return {
            "cut": "The episode is cut before that step, and has no score.",
            "dropped": "The episode is dropped.",
            "mended": "The episode goes on, with the last sound observation for a flawed one.",
            "ended": "The episode ends there, and has no score.",
        }[self.outcome]


@dataclasses.dataclass
class _Episode:
    last: Readings = dataclasses.field(default_factory=dict)
    steps: int = -1
    mended: int = 0


class FiniteCheck:
    """Checks each step of each episode under way. It never changes a finite reading.

    Args:
        is_scored: Whether episodes are played for their score, so that they should go on.
        most_mended: Steps in a row for which the last sound observation then stands in.
    """

    def __init__(self, is_scored: bool = False, most_mended: int = MOST_MENDED) -> None:
        self._is_scored, self._most_mended = is_scored, most_mended
        self._episodes = collections.defaultdict[Hashable, _Episode](_Episode)

    def look(self, seat: Hashable, readings: Readings, is_last: bool = False) -> Fault | None:
        """Judges the next step of the episode at `seat`. The readings must not change later."""
        episode = self._episodes[seat]
        episode.steps += 1
        fault = None
        if flaw := flaw_in(readings):
            fault = self._answer(episode, readings, flaw, is_last)
        else:
            episode.last, episode.mended = readings, 0
        if is_last or (fault and fault.outcome != "mended"):
            self.forget(seat)
        return fault

    def forget(self, seat: Hashable) -> None:
        """The next step at `seat` begins an episode."""
        self._episodes.pop(seat, None)

    def _answer(self, episode: _Episode, readings: Readings, flaw: str, is_last: bool) -> Fault:
        if (steps := episode.steps - 1) < 0:
            return Fault(flaw, "dropped", 0, readings)
        if not self._is_scored:
            return Fault(flaw, "cut", steps, readings)
        flawed = (name for name, x in readings.items() if name != REWARD and flaw_in({name: x}))
        stand_ins = {name: episode.last.get(name, 1.0) for name in flawed}
        episode.mended += bool(stand_ins)
        if episode.mended > self._most_mended and not is_last:
            return Fault(flaw, "ended", steps, {**readings, **stand_ins, REWARD: math.nan})
        return Fault(flaw, "mended", steps, {**readings, **stand_ins})
