"""Games as an arena. A game cannot be reset, so a spoilt episode is played out idly."""

import collections
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from dreamer_tf.envs.arena import AgentId
from dreamer_tf.envs.faults.constant_check import ConstantCheck
from dreamer_tf.envs.faults.finite_check import REWARD, Fault, FiniteCheck
from dreamer_tf.envs.faults.tolerance import USEFUL_STEPS, Cut, FaultStreaks, flaw_in
from dreamer_tf.errors import NumericalFault, UsageError
from softlearning_tf.mlagents.behavior import Behavior, Entry, Game, Statistic, short_name, team_of
from softlearning_tf.mlagents.groups import Groups
from softlearning_tf.mlagents.parameters import Sampler

_MOST_IGNORED = 1000  # Decisions of a spoilt episode, after which another is taken to begin.

_Reports = list[tuple[AgentId, Entry | Cut | None]]


class GameArena:
    """A seat's behaviour is the short name, and its agent the full name with the agent's id.

    Args:
        max_faults: Steps in a row on which a game may spoil episodes; one more stops the run.
            None leaves its numbers unchecked.
        while_waiting: Called while a game keeps us waiting, which it may end by raising.
        is_scored: Whether episodes are played for their score, so that none may be cut.

    Attributes:
        behaviors: By short name, those that have reported so far.
        teams: Those on which each has appeared.
        monotonies: What is known of each one's readings.
        statistics: The games' own, of the last `receive`.
    """

    def __init__(
        self,
        games: Sequence[Game],
        warn: Callable[[str], None],
        max_faults: int | None,
        while_waiting: Callable[[], None] = lambda: None,
        is_scored: bool = False,
    ) -> None:
        self._games, self._while_waiting = games, while_waiting
        self._checks_reports = max_faults is not None
        self.streaks = FaultStreaks(len(games), max_faults or 0, warn)
        self._check = FiniteCheck(is_scored)
        self.monotonies: dict[str, ConstantCheck] = {}
        self.behaviors: dict[str, Behavior] = {}
        self.teams = collections.defaultdict[str, set[int]](set)
        self.statistics: list[Statistic] = []
        self._groups = Groups()
        self._spoilt = 0
        self._introduced: set[tuple[int, str]] = set()
        self._lengths: dict[AgentId, int] = {}  # The decisions of each sound episode.
        self._ignored: dict[AgentId, int] = {}  # And those of each spoilt one, since its fault.
        self._waiting: list[tuple[AgentId, Entry]] = []
        self._received: _Reports | None = None

    @property
    def faults(self) -> int:
        """Episodes that a game has spoilt, and times that one has crashed."""
        return self._spoilt + sum(game.faults for game in self._games)

    @property
    def spaces(self) -> Mapping[str, Any]:
        """The games' `spaces`, which they all share."""
        return self._games[0].spaces

    def look_ahead(self) -> None:
        """Waits for the games' first reports, so that `behaviors` is known, and keeps them."""
        self._received = self.receive()

    def receive(self) -> _Reports:
        if self._received is not None:
            reports, self._received = self._received, None
            return reports
        self.statistics = []
        return [report for index in range(len(self._games)) for report in self._read(index)]

    def send(self, actions: Mapping[AgentId, np.ndarray]) -> _Reports:
        """An agent that has no action here gets an idle one."""
        answers: list[dict[str, list[np.ndarray]]] = [{} for _ in self._games]
        for seat, entry in self._waiting:
            if (action := actions.get(seat)) is None:
                action = self.behaviors[seat.behavior].idle(entry.allowed)
            else:
                self._groups.note(seat, entry, action)
            answers[seat.simulator].setdefault(seat.agent[0], []).append(action)
        self._waiting = []
        stacked = [{name: np.array(rows) for name, rows in answer.items()} for answer in answers]
        for answer in stacked:
            if flaw := flaw_in({f"For {name}, an action": rows for name, rows in answer.items()}):
                raise NumericalFault(f"{flaw}.")
        for game, answer in zip(self._games, stacked, strict=True):
            game.send(answer)
        return []

    def abandon(self, seats: Collection[AgentId]) -> None:
        for seat in seats:
            self._lengths.pop(seat, None)
            self._ignored[seat] = 1
            self._check.forget(seat)

    def change(self, parameters: Mapping[str, Sampler], reset: bool) -> None:
        """Sends new values to every game. A `reset` costs all open episodes."""
        for game in self._games:
            game.set_parameters(parameters)
            if reset:
                game.reset()

    def note_sound(self, seat: AgentId) -> None:
        """Ends its game's streak of faults, since that has given experience again."""
        self.streaks.end(seat.simulator)

    def _read(self, index: int) -> _Reports:
        report = self._games[index].receive(self._while_waiting)
        flaws: list[tuple[str, Fault]] = []
        self.statistics += [x for x in report.statistics if index == 0 or x.kind != "latest"]
        reports: _Reports = []
        if report.is_fresh:
            reports += [(seat, None) for seat in self._lengths if seat.simulator == index]
            for seat, _ in reports:
                self._check.forget(seat)
            self._lengths = {s: n for s, n in self._lengths.items() if s.simulator != index}
            self._ignored = {s: n for s, n in self._ignored.items() if s.simulator != index}
        for name, entries in report.entries.items():
            self._introduce(index, name)
            # An id may end one episode and begin the next in the same step.
            for entry in sorted(entries, key=lambda entry: not entry.done):
                seat = AgentId(index, short_name(name), (name, entry.agent))
                length, ignored = self._lengths.get(seat, 0), self._ignored.pop(seat, 0)
                counts, count = self._lengths, length + 1
                if 0 < ignored < _MOST_IGNORED:
                    counts, count = self._ignored, ignored + 1
                elif fault := self._fault_in(seat, entry):
                    flaws.append((f"agent {entry.agent} of {name}, at step {length}", fault))
                    reports.append((seat, _in_place_of(entry, fault)))
                    if fault.outcome != "mended":
                        counts, count = self._ignored, 1
                else:
                    reports.append((seat, entry))
                self._lengths.pop(seat, None)
                if not entry.done:
                    counts[seat] = count
                    self._waiting.append((seat, entry))
        if flaws:
            self._tell(index, flaws)
        return self._groups.with_mates(reports)

    def _fault_in(self, seat: AgentId, entry: Entry) -> Fault | None:
        if not self._checks_reports:
            return None
        readings: dict[str, Any] = {_label(i): x for i, x in enumerate(entry.observations)}
        if seat in self._lengths or entry.reward:  # An episode's first report has no reward.
            readings[REWARD] = entry.reward
        self.monotonies[seat.behavior].look(readings, entry.done and not entry.interrupted)
        return self._check.look(seat, readings, entry.done)

    def _tell(self, index: int, flaws: Sequence[tuple[str, Fault]]) -> None:
        self._spoilt += len(flaws)
        (place, fault), others = flaws[0], f" (and {len(flaws) - 1} more)" if flaws[1:] else ""
        blame = (
            f"In {self._games[index].name}, {place} of an episode: {fault.flaw}{others}. The fault "
            "is the game's."
        )
        if fault.outcome == "mended":
            return self.streaks.tell(blame, fault.consequence)
        if any(fault.sound_steps >= USEFUL_STEPS for _, fault in flaws):
            self.streaks.end(index)
        self.streaks.add(index, blame, fault.consequence)

    def _introduce(self, index: int, full_name: str) -> None:
        if (index, full_name) not in self._introduced:
            self._introduced.add((index, full_name))
            self.teams[short_name(full_name)].add(team_of(full_name))
            behavior = self._games[index].behaviors[full_name]
            known = self.behaviors.setdefault(short_name(full_name), behavior)
            images = [_label(i) for i, sensor in enumerate(behavior.sensors) if sensor.is_image]
            self.monotonies.setdefault(short_name(full_name), ConstantCheck(images))
            if (behavior.outline, behavior.sensors) != (known.outline, known.sensors):
                raise UsageError(
                    f"{full_name} has {behavior.outline}; other agents {known.outline}."
                )


def _label(sensor: int) -> str:
    return f"observation {sensor}"


def _in_place_of(entry: Entry, fault: Fault) -> Entry | Cut | None:
    if fault.outcome in ("cut", "dropped"):
        return Cut() if fault.outcome == "cut" else None
    observations = [fault.readings[_label(index)] for index in range(len(entry.observations))]
    reward, done = fault.readings.get(REWARD, 0.0), entry.done or fault.outcome == "ended"
    return entry._replace(observations=observations, reward=reward, done=done, is_flawed=True)
