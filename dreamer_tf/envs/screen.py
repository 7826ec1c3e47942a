"""Tells an environment's sound readings from those that are not finite, or are wild."""

import collections
import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from dreamer_tf.envs.faults import flaw_in
from dreamer_tf.numerics.outliers import limit_after

REWARD = "the reward"
Readings = Mapping[str, Any]  # By their names in messages, such as `the observation velocity`.

_FIRST_REWARDS = 3  # So many set the scale, since one alone may be small by chance.
_FIRST_STEPS = 10  # Their readings are trusted before any episode has ended.
_RUN_UP = 100  # A fault that follows such growth is taken for a simulation that blew up.
_SETTLING = 25  # Steps. Growth that has stood still for twice as long was a change of level.
_LASTING, _WINDOW = 5, 20  # So many wild readings within so many steps are a new scale.
_JACKPOTS = 3  # A wild reward is data once it has come so often.
MOST_MENDED = 3  # Steps in a row.


class Fault(NamedTuple):
    """A flawed step.

    Attributes:
        outcome: `cut` keeps the episode's earlier steps, and `dropped` does not. With `mended`, the
            episode goes on from `readings`.
        sound_steps: Those of the episode before it.
    """

    flaw: str
    outcome: Literal["cut", "dropped", "mended"]
    sound_steps: int
    readings: Readings

    @property
    def consequence(self) -> str:
        return {
            "cut": "The episode is cut before that step.",
            "dropped": "The episode is dropped.",
            "mended": "The last sound observation stands in, and a flawed reward counts as 0.",
        }[self.outcome]


@dataclasses.dataclass
class _Episode:
    largest: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)  # Its new records.
    earlier: tuple[Readings, Readings] = ({}, {})  # Those at the last two marks of `_SETTLING`.
    last: Readings = dataclasses.field(default_factory=dict)
    steps: int = -1
    mended: int = 0


class Screen:
    """Remembers the largest magnitude of each entry. A reading `factor` times beyond it is wild.

    An episode's records count for other episodes only once it has ended without blowing up, so that
    a simulation that diverges cannot raise the limits.

    Args:
        factor: 0 lets every finite reading pass.
        mends: Whether episodes are played for their score, which a cut would falsify.
        most_mended: Steps in a row for which the last sound one then stands in.

    Attributes:
        steps: Those that it has judged.
        leader: For an evaluation, the screen of training, whose limits it shares. With none, it
            cannot tell a jackpot from a spike, and counts it.
    """

    def __init__(self, factor: float, mends: bool = False, most_mended: int = MOST_MENDED) -> None:
        self._factor, self._mends, self._most_mended = factor, mends, most_mended
        self.leader: Screen | None = None
        self.steps = 0
        self._largest: dict[str, np.ndarray] = {}
        self._episodes = collections.defaultdict[Hashable, _Episode](_Episode)
        self._wild: dict[str, list[list[float]]] = {}  # The step and the value of the latest.

    def look(self, seat: Hashable, readings: Readings, is_last: bool = False) -> Fault | None:
        """Judges the next step of the episode at `seat`. The readings must not change later."""
        episode = self._episodes[seat]
        episode.steps += 1
        self.steps += episode.steps > 0
        if not episode.steps % _SETTLING:
            episode.earlier = episode.earlier[1], dict(episode.largest)
        flaws = {}
        for name, values in readings.items():
            if flaw := self._flaw_in(name, values, episode):
                flaws[name] = flaw
        fault = self._answer(episode, readings, flaws) if flaws else None
        if not fault:
            episode.last, episode.mended = readings, 0
        ends = is_last or (fault and fault.outcome != "mended")
        if (ends or self.steps <= _FIRST_STEPS) and not (fault and fault.outcome == "dropped"):
            for name, largest in episode.largest.items():
                self._largest[name] = np.maximum(largest, self._largest.get(name, 0))
        if ends:
            self.forget(seat)
        return fault

    def forget(self, seat: Hashable) -> None:
        """The next step at `seat` begins an episode."""
        self._episodes.pop(seat, None)

    def state(self) -> dict[str, Any]:
        """Another thread may be judging a step, so it goes through copies."""
        largest = dict(self._largest)
        for episode in list(self._episodes.values()):
            if not self._has_run_up(episode):
                records = list(episode.largest.items())
                largest |= {k: np.maximum(v, largest.get(k, 0)) for k, v in records}
        wild = {name: list(seen) for name, seen in list(self._wild.items())}
        return {"steps": self.steps, "largest": largest, "wild": wild}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.steps, self._wild = state["steps"], dict(state["wild"])
        self._largest |= state["largest"]

    def _flaw_in(self, name: str, values: Any, episode: _Episode) -> str | None:
        known = episode.largest.get(name, self._largest.get(name))
        if isinstance(values, float):  # NumPy is slow on one number.
            if known is not None and abs(values) <= known[0]:
                return None
        elif getattr(values, "itemsize", 0) == 1:  # Pixels and flags have no room to be wild.
            return None
        sizes = np.abs(np.ravel(values), dtype=float)
        if known is None or known.shape != sizes.shape:
            known = self._largest[name] = np.zeros_like(sizes)
        elif (sizes <= known).all():
            return None
        if flaw := flaw_in({name: values}):
            return flaw
        known = np.maximum(known, self._largest[name])
        if self.leader and (shared := self.leader._largest.get(name)) is not None:
            known = np.maximum(known, shared)
        has_scale = name != REWARD or self.steps > _FIRST_REWARDS
        if self._factor and (wild := sizes > limit_after(known * has_scale, self._factor)).any():
            entry = int(np.argmax(wild))
            value, before = float(np.ravel(values)[entry]), known[entry] * has_scale
            if not self._keeps_coming(name, value, before):
                return (
                    f"{name} is wild: entry {entry} is {value:.3g}, and has never been beyond "
                    f"±{known[entry]:.3g}"
                )
            self._largest[name] = np.maximum(self._largest[name], sizes)
        # The pixels of an image share one scale, or nearly each frame would set a record.
        episode.largest[name] = np.maximum(known, sizes.max() if np.ndim(values) > 2 else sizes)
        return None

    def _keeps_coming(self, name: str, value: float, before: float) -> bool:
        """Whether wild readings are this environment's nature. A sensor's error code is not."""
        seen = self._wild[name] = [*self._wild.get(name, []), [self.steps, value]][-_LASTING:]
        limit = self._factor**2 * max(1, before)
        if before and abs(value) > limit:
            return False
        if name == REWARD and abs(value) <= limit:
            is_alone = self._mends and not self.leader
            if is_alone or sum(abs(x) <= limit for _, x in seen) >= _JACKPOTS:
                return True
        recent = [x for step, x in seen if self.steps - step <= _WINDOW]
        return len(set(recent) if before else recent) == _LASTING

    def _answer(self, episode: _Episode, readings: Readings, flaws: Mapping[str, str]) -> Fault:
        flaw, steps = f"{next(iter(flaws.values()))} (step {self.steps} in all)", episode.steps - 1
        if steps < 0 or self._has_run_up(episode):
            return Fault(flaw, "dropped", 0, readings)
        if not self._mends:
            return Fault(flaw, "cut", steps, readings)
        if episode.mended == self._most_mended:
            return Fault(flaw, "dropped", 0, readings)
        episode.mended += 1
        stand_ins = {name: 0.0 if name == REWARD else episode.last.get(name, 1.0) for name in flaws}
        return Fault(flaw, "mended", steps, {**readings, **stand_ins})

    def _has_run_up(self, episode: _Episode) -> bool:
        def runs_up(name: str) -> bool:
            new, old = episode.largest[name], self._largest[name]
            is_growing = new > 2 * episode.earlier[0].get(name, 0)
            return bool(((new > _RUN_UP * np.maximum(old, 1)) & (old > 0) & is_growing).any())

        return any(map(runs_up, episode.largest.keys() - {REWARD}))
