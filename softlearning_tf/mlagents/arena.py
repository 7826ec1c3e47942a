"""Steps a run's games together. A game cannot be reset, so a spoilt episode is played out idly."""

import collections
import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol

import numpy as np

from dreamer_tf.envs.arena import USEFUL_STEPS, FaultStreaks
from dreamer_tf.envs.faults.readings import ConstantCheck, Fault, FiniteCheck, flaw_in
from dreamer_tf.envs.spec import Spec
from dreamer_tf.envs.steps import Steps, Trajectory, grown
from dreamer_tf.errors import NumericalFault, UsageError
from dreamer_tf.symptoms import Symptoms
from softlearning_tf.mlagents.games import AGENT_ID, TEAM, Game, Statistic, short_name, team_of
from softlearning_tf.mlagents.groups import GROUP, Groups, ungrouped

if TYPE_CHECKING:
    from dreamer_tf.engine.collector import Collector

_MOST_IGNORED = 1000  # Decisions of a spoilt episode, after which another is taken to begin.
_LABEL = "observation {}"


class Actor(Protocol):
    """Acts for one behaviour through its collector, and takes the trajectories."""

    collector: "Collector"

    def take(self, trajectory: Trajectory) -> None: ...


class Behavior:
    """The agents of one behaviour, in all games and teams, under small ids that are used again.

    Attributes:
        teams: Those on which it has appeared.
        needs_rewards: Whether the game's rewards are all that it learns from.
        times: By id, the rows of the episode so far. If that is spoilt, minus those since then.
        actions: By id, the latest.
    """

    def __init__(self, spec: Spec, is_scored: bool) -> None:
        self.spec, self.teams, self.needs_rewards = spec, set[int](), True
        self.finite_check = FiniteCheck(is_scored, label=_LABEL)
        self.constant_check = ConstantCheck(spec.images, _LABEL)
        self.times, self.actions = np.zeros(0, int), np.zeros((0, spec.actions.size), np.float32)
        self.free_ids: list[int] = []
        self._new_ids = itertools.count()

    def new_id(self) -> int:
        id = self.free_ids.pop() if self.free_ids else next(self._new_ids)
        self.times, self.actions = grown(self.times, id + 1), grown(self.actions, id + 1)
        self.times[id] = self.actions[id] = 0
        return id

    def decide(self, collector: "Collector") -> None:
        """Asks for the actions of those who wait. Without any, their episodes are spoilt."""
        if waiting := collector.waiting:
            if decision := collector.decide():
                self.actions[waiting.id] = decision[1]
            else:
                self.times[waiting.id] = -1


class _Team:
    """The agents that one game reports under one full name."""

    def __init__(self, behavior: Behavior, number: int) -> None:
        self.behavior, self._number, self.groups = behavior, number, Groups()
        self._ids = collections.defaultdict[int, int](behavior.new_id)  # By the game's own.
        self._waiting: Steps | None = None
        behavior.teams.add(number)

    def read(self, steps: Steps) -> Steps:
        """Completes a game's rows, with the last ones first. Those of spoilt episodes go."""
        if ends := np.count_nonzero(steps.is_last):
            steps = steps[np.argsort(~steps.is_last, kind="stable")]
        behavior, agents = self.behavior, steps.id.tolist()
        ended = [self._ids.pop(x) if x in self._ids else behavior.new_id() for x in agents[:ends]]
        ids = np.array(ended + [self._ids[agent] for agent in agents[ends:]])
        times = behavior.times[ids]
        named = {AGENT_ID: steps.id, TEAM: np.full(len(ids), self._number)}
        is_spoilt, is_first = (times < 0) & (times > -_MOST_IGNORED), times <= 0
        steps = steps.replace(
            id=ids,
            is_first=is_first,
            action=np.where(is_first[:, None], 0, behavior.actions[ids]),
            extras=ungrouped(len(ids)) | steps.extras | named,
        )
        behavior.times[ids] = np.where(is_spoilt, times - 1, np.maximum(times, 0) + 1)
        behavior.free_ids += ended
        self._waiting = steps[ends:] if ends else steps
        return steps[~is_spoilt] if np.count_nonzero(is_spoilt) else steps

    def answer(self) -> np.ndarray | None:
        """Returns the actions for its last report. Idle ones take the first choice allowed."""
        steps, self._waiting = self._waiting, None
        if not steps:
            return None
        actions, is_idle = self.behavior.actions[steps.id], self.behavior.times[steps.id] < 0
        if np.count_nonzero(steps.extras[GROUP]):
            self.groups.note(steps[~is_idle], actions[~is_idle])
        if np.count_nonzero(is_idle):
            zeros = np.zeros((len(steps), self.behavior.spec.actions.continuous))
            actions[is_idle] = np.hstack([zeros, steps.mask])[is_idle]
        return actions

    def lose(self) -> Steps:
        """Returns a lost row for each open episode, and forgets them."""
        ids = list(self._ids.values())
        self.behavior.free_ids += ids
        self._ids.clear()
        self.groups.pending.clear()
        return Steps.of(ids, {}, is_lost=np.ones(len(ids), bool))


class GameArena:
    """Checks what the games report, hands it to each behaviour's actor, and answers them.

    Args:
        max_faults: Steps in a row on which a game may spoil episodes; one more stops the run.
            None leaves its numbers unchecked.
        while_waiting: Called while a game keeps us waiting, which it may end by raising.
        is_scored: Whether episodes are played for their score, so that none may be cut.

    Attributes:
        behaviors: By short name, those that have reported so far.
        statistics: The games' own, of the last step.
        count: Calls of `step` so far.
    """

    def __init__(
        self,
        games: Sequence[Game],
        warn: Callable[[str], None],
        max_faults: int | None,
        while_waiting: Callable[[], None] = lambda: None,
        is_scored: bool = False,
    ) -> None:
        self.games, self._while_waiting, self._is_scored = games, while_waiting, is_scored
        self._is_checked = max_faults is not None
        self._streaks = FaultStreaks(len(games), max_faults or 0, warn)
        self.behaviors: dict[str, Behavior] = {}
        self.statistics: list[Statistic] = []
        self.count = self._spoilt = 0
        self._teams: list[dict[str, _Team]] = [{} for _ in games]  # By full name.
        self._received: list[tuple[int, str, Steps]] | None = None

    @property
    def faults(self) -> int:
        """Episodes that a game has spoilt, and times that one has crashed."""
        return self._spoilt + sum(game.faults for game in self.games)

    @property
    def latest_fault(self) -> str:
        return self._streaks.latest

    def symptoms(self, is_final: bool) -> Symptoms:
        found: Symptoms = {}
        for name, behavior in self.behaviors.items():
            for key, symptom in behavior.constant_check.symptoms(is_final).items():
                if key != "constant_reward" or behavior.needs_rewards:
                    named = symptom and symptom._replace(evidence=f"{name}: {symptom.evidence}")
                    found[key] = found.get(key) or named
        return found

    def receive(self) -> list[tuple[int, str, Steps]]:
        """Waits for the reports of the next `step`: each game's index, a short name, and rows."""
        if self._received is None:
            self.statistics = []
            self._received = [x for index in range(len(self.games)) for x in self._read(index)]
        return self._received

    def step(self, actor_for: Callable[[str], Actor]) -> None:
        """Gives an action to every agent that awaits one."""
        received, self._received = self.receive(), None
        for index, name, steps in received:
            actor = actor_for(name)
            for trajectory in actor.collector.add(steps)[1]:
                actor.take(trajectory)
                if not trajectory.is_cut:  # The game has given experience again.
                    self._streaks.end(index)
        for name in dict.fromkeys(name for _, name, steps in received if not steps.is_last.all()):
            self.behaviors[name].decide(actor_for(name).collector)
        answers = [
            {name: rows for name, team in teams.items() if (rows := team.answer()) is not None}
            for teams in self._teams
        ]
        for answer in answers:
            if flaw := flaw_in({f"For {name}, an action": rows for name, rows in answer.items()}):
                raise NumericalFault(f"{flaw}.")
        for game, answer in zip(self.games, answers, strict=True):
            game.send(answer)
        self.count += 1

    def _read(self, index: int) -> list[tuple[int, str, Steps]]:
        report, teams = self.games[index].receive(self._while_waiting), self._teams[index]
        self.statistics += [x for x in report.statistics if index == 0 or x.kind != "latest"]
        found = [(name, team.lose()) for name, team in teams.items()] if report.is_fresh else []
        flaws: list[tuple[str, int, Fault]] = []
        for name, rows in report.steps.items():
            team = teams.get(name) or self._introduce(index, name)
            if (steps := team.read(rows)) and self._is_checked:
                steps = _checked(steps, team.behavior, name, flaws)
            found.append((name, team.groups.with_mates(steps)))
        if flaws:
            self._tell(index, flaws)
        return [(index, short_name(name), steps) for name, steps in found if steps]

    def _tell(self, index: int, flaws: Sequence[tuple[str, int, Fault]]) -> None:
        self._spoilt += len(flaws)
        (agent, time, fault), others = flaws[0], f" (and {len(flaws) - 1} more)" * (len(flaws) > 1)
        blame = (
            f"In {self.games[index].name}, {agent}, at step {time} of an episode: "
            f"{fault.flaw}{others}. The fault is the game's."
        )
        if fault.outcome == "mended":
            return self._streaks.tell(blame, fault.consequence)
        if any(time > USEFUL_STEPS for _, time, _ in flaws):
            self._streaks.end(index)
        self._streaks.add(index, blame, fault.consequence)

    def _introduce(self, index: int, full_name: str) -> _Team:
        spec, name = self.games[index].specs[full_name], short_name(full_name)
        behavior = self.behaviors.setdefault(name, Behavior(spec, self._is_scored))
        if spec != behavior.spec:
            raise UsageError(
                f"{full_name} has {spec.outline}; other agents {behavior.spec.outline}."
            )
        return self._teams[index].setdefault(full_name, _Team(behavior, team_of(full_name)))


def _checked(
    steps: Steps, behavior: Behavior, name: str, flaws: list[tuple[str, int, Fault]]
) -> Steps:
    """Returns the rows, with flawed ones lost or mended. Adds those to `flaws`, with their time."""
    behavior.constant_check.look(steps)
    steps, faults = behavior.finite_check(steps)
    for fault in faults:
        id, agent = steps.id[fault.row], steps.extras[AGENT_ID][fault.row]
        flaws.append((f"agent {agent} of {name}", behavior.times[id] - 1, fault))
        if fault.outcome != "mended":
            behavior.times[id] = -1
    # A task's image that is not finite cannot be bytes, and makes floats of the rows beside it.
    for key, image in behavior.spec.images.items():
        if (values := steps.observation[key]).dtype != image.dtype:
            pixels = np.nan_to_num(values).clip(0, 255).astype(image.dtype)
            steps = steps.replace(observation=steps.observation | {key: pixels})
    return steps
