"""Steps games, asks for actions, and joins each agent's reports into trajectories."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from dreamer_tf.envs.faults import FaultStreaks, flaw_in
from dreamer_tf.errors import NumericalFault, UsageError
from softlearning_tf.mlagents.behavior import Behavior, Entry, Game, Statistic, short_name

_MOST_IGNORED = 1000  # Decisions of a spoilt episode, after which another is taken to begin.


@dataclasses.dataclass
class Trajectory:
    """Part of an episode: each report but the last was answered with an action.

    Attributes:
        episode: A number that its other parts share.
        score, length: The return and the steps of the episode so far.
        own_score: That return without the group's rewards.
    """

    episode: int
    entries: list[Entry]
    actions: list[np.ndarray] = dataclasses.field(default_factory=list)
    score: float = 0.0
    length: int = 0
    ignored: int = 0  # Reports since a fault spoilt the episode.
    own_score: float = 0.0


class Controller(Protocol):
    """What acts for a behaviour, and takes its experience."""

    behavior: Behavior
    time_horizon: float

    def act(self, entries: Sequence[Entry]) -> np.ndarray | None:
        """A row for each, or None if the guard has refused them."""

    def take(self, trajectory: Trajectory) -> None: ...

    def forget(self, episode: int) -> None:
        """No more of it will come."""


_Key = tuple[int, str, int]  # A game, a full behaviour name and an agent.


class Collector:
    """All games step together, so the same seed gives the same order of experience.

    Args:
        open_controller: Called when a behaviour first reports, with its short name.
        max_faults: Steps in a row on which a game may spoil episodes; one more stops the run.
            None leaves its numbers unchecked.
    """

    def __init__(
        self,
        games: Sequence[Game],
        open_controller: Callable[[str, Behavior], Controller],
        warn: Callable[[str], None],
        max_faults: int | None,
    ) -> None:
        self._games, self._open_controller = games, open_controller
        self._checks_reports = max_faults is not None
        self.controllers: dict[str, Controller] = {}
        self._open: dict[_Key, Trajectory] = {}
        self._serials = itertools.count()
        self._streaks = FaultStreaks(len(games), max_faults or 0, warn)
        self._checked: set[tuple[int, str]] = set()

    def step(self, while_waiting: Callable[[], None]) -> list[Statistic]:
        """Takes each game's reports, and answers them. Returns the games' own statistics."""
        waiting: dict[str, list[tuple[_Key, Entry]]] = {}
        statistics: list[Statistic] = []
        for index, game in enumerate(self._games):
            report, flaws = game.receive(while_waiting), []
            statistics += [x for x in report.statistics if index == 0 or x.kind != "latest"]
            for key in [key for key in self._open if key[0] == index] if report.is_fresh else ():
                self._controller(key).forget(self._open.pop(key).episode)
            for name, entries in report.entries.items():
                self._introduce(index, name)
                # An id may end one episode and begin the next in the same step.
                for entry in sorted(entries, key=lambda entry: not entry.done):
                    flaws.append(self._note(key := (index, name, entry.agent), entry))
                    if not entry.done:
                        waiting.setdefault(short_name(name), []).append((key, entry))
            self._count_faults(index, [flaw for flaw in flaws if flaw])

        answers: list[dict[str, list[np.ndarray]]] = [{} for _ in self._games]
        for name, agents in waiting.items():
            for (key, _), action in zip(agents, self._decide(name, agents), strict=True):
                answers[key[0]].setdefault(key[1], []).append(action)
        for game, rows in zip(self._games, answers, strict=True):
            game.send({name: np.array(actions) for name, actions in rows.items()})
        return statistics

    def open_episodes(self, name: str) -> list[int]:
        parts = (part for key, part in self._open.items() if short_name(key[1]) == name)
        return [part.episode for part in parts if not part.ignored]

    def _controller(self, key: _Key) -> Controller:
        return self.controllers[short_name(key[1])]

    def _introduce(self, index: int, full_name: str) -> None:
        if (index, full_name) in self._checked:
            return
        self._checked.add((index, full_name))
        name, behavior = short_name(full_name), self._games[index].behaviors[full_name]
        if name not in self.controllers:
            self.controllers[name] = self._open_controller(name, behavior)
        known = self.controllers[name].behavior
        if (behavior.outline, behavior.sensors) != (known.outline, known.sensors):
            raise UsageError(f"{full_name} has {behavior.outline}; other agents {known.outline}.")

    def _note(self, key: _Key, entry: Entry) -> str | None:
        """Returns what is wrong with `entry`, if it is the first to spoil its episode."""
        controller, part = self._controller(key), self._open.pop(key, None)
        if part and 0 < part.ignored < _MOST_IGNORED:
            part.ignored += 1
            if not entry.done:
                self._open[key] = part
            return None
        if not part or part.ignored or len(part.actions) < len(part.entries):
            part = Trajectory(next(self._serials), [])
        part.entries.append(entry)
        if not entry.done:
            self._open[key] = part
        named = {f"observation {i}": values for i, values in enumerate(entry.observations)}
        if self._checks_reports and (flaw := flaw_in(named | {"the reward": entry.reward})):
            self._spoil(key, part)
            return f"agent {entry.agent} of {key[1]}, at step {part.length} of an episode: {flaw}"
        if part.actions:
            part.score, part.length = part.score + entry.reward, part.length + 1
            part.own_score += entry.own_reward
            if entry.done or len(part.actions) >= controller.time_horizon:
                controller.take(dataclasses.replace(part))
                part.entries, part.actions = [entry], []
                self._streaks.end(key[0])
        return None

    def _spoil(self, key: _Key, part: Trajectory) -> None:
        part.ignored = 1
        self._controller(key).forget(part.episode)

    def _count_faults(self, index: int, flaws: Sequence[str]) -> None:
        if not flaws:
            return
        others = f" (and {len(flaws) - 1} more)" if flaws[1:] else ""
        blame = f"In {self._games[index].name}, {flaws[0]}{others}. The fault is the game's."
        self._streaks.add(index, blame, "What is left of the episode is dropped.")

    def _decide(self, name: str, agents: Sequence[tuple[_Key, Entry]]) -> list[np.ndarray]:
        """An agent whose episode is spoilt still needs an action, and gets an idle one."""
        controller, parts = self.controllers[name], [self._open[key] for key, _ in agents]
        sound = [i for i, part in enumerate(parts) if not part.ignored]
        rows = controller.act([agents[i][1] for i in sound]) if sound else None
        if rows is not None and (flaw := flaw_in({"an action": rows})):
            raise NumericalFault(f"For {name}, {flaw}.")
        chosen = {} if rows is None else dict(zip(sound, rows, strict=True))
        for i in sound:
            if rows is None:
                self._spoil(agents[i][0], parts[i])
            else:
                parts[i].actions.append(chosen[i])
        idle = controller.behavior.idle
        return [chosen[i] if i in chosen else idle(e.allowed) for i, (_, e) in enumerate(agents)]
