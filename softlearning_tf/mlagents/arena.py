"""Steps a run's games together, and checks what they report.

A game cannot reset one agent. So after a NaN, the rest of that agent's episode is discarded, and it
gets default actions until the end.
"""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol

import numpy as np

from dreamer_tf.envs.faults.readings import ConstantCheck, Fault, FiniteCheck, flaw_in
from dreamer_tf.envs.faults.streaks import USEFUL_STEPS, FaultStreaks
from dreamer_tf.envs.spec import Spec
from dreamer_tf.envs.steps import Steps, Trajectory, grown, has_any
from dreamer_tf.errors import NumericalFault, UsageError
from dreamer_tf.symptoms import Symptoms
from softlearning_tf.mlagents.games import AGENT_ID, GAME, TEAM, Game, Statistic, split_name
from softlearning_tf.mlagents.groups import Groups, ungrouped
from softlearning_tf.mlagents.rows import MASKS

if TYPE_CHECKING:
    from dreamer_tf.engine.collector import Collector

_MOST_IGNORED = 1000  # Decisions of a discarded episode, after which a new one is assumed.
_LABEL = "observation {}"
_Part = tuple[int, int, str, Steps]  # A game's index, a team, its full name, and their rows.
_Flaw = tuple[str, int, Fault]  # With the agent's name, and the step of its episode.


class Controller(Protocol):
    """Acts for one behaviour through its collector, and takes the trajectories."""

    collector: "Collector"

    def take(self, trajectory: Trajectory) -> None: ...


class Behavior:
    """Tracks the agents of one behaviour in all games and teams, under small reusable ids.

    Attributes:
        teams: By number, the full name of each on which it has appeared.
        needs_rewards: Whether the game's rewards are all that it learns from.
    """

    def __init__(self, spec: Spec, is_scored: bool) -> None:
        self.spec, self.teams, self.needs_rewards = spec, dict[int, str](), True
        self.constant_check = ConstantCheck(spec.images, _LABEL)
        self._finite_check, self.groups = FiniteCheck(is_scored, label=_LABEL), Groups()
        # By game, team and the game's own id.
        self._ids = collections.defaultdict[tuple[int, int, int], int](self._new_id)
        self._free_ids: list[int] = []
        # By id: the episode's rows so far, or minus those that were discarded; the last action.
        self._times, self._actions = np.zeros(0, int), np.zeros((0, spec.actions.size), np.float32)

    def read(self, parts: Sequence[_Part]) -> Steps:
        """Joins and completes the rows of each game and team, without discarded episodes."""
        steps = Steps.concatenate([part[-1] for part in parts])
        agents = [(game, team, agent) for game, team, _, x in parts for agent in x.id.tolist()]
        found, ended = [], []
        for agent, is_last in zip(agents, steps.is_last.tolist(), strict=True):
            found.append(self._ids[agent])
            if is_last:
                ended.append(self._ids.pop(agent))
        self._free_ids += ended  # Only now, so that no id has two rows.
        ids, named = np.array(found), zip((GAME, TEAM, AGENT_ID), np.array(agents).T, strict=True)
        times, steps.extras = self._times[ids], ungrouped(len(ids)) | steps.extras | dict(named)
        steps.id, steps.is_first, steps.action = ids, times == 0, self._actions[ids]
        self._waiting = steps[~steps.is_last] if ended else steps
        if not has_any(is_discarded := times < 0):
            self._times[ids] = times + 1
            return steps
        self._times[ids] = np.where(is_discarded, times - 1, times + 1)
        self._times[self._times <= -_MOST_IGNORED] = 0
        return steps[~is_discarded]

    def check(self, steps: Steps, flaws: dict[int, list[_Flaw]]) -> Steps:
        """Marks or repairs the rows that are not finite, and lists them in `flaws` by game."""
        self.constant_check.look(steps)
        steps, faults = self._finite_check(steps)
        for fault in faults:
            game, team, agent = (steps.extras[key][fault.row] for key in (GAME, TEAM, AGENT_ID))
            id = steps.id[fault.row]
            flaws[game].append((f"agent {agent} of {self.teams[team]}", self._times[id] - 1, fault))
            if fault.outcome != "mended":
                self._discard(id)
        # A task's image that is not finite cannot be bytes, and makes floats of the rows beside it.
        for key, image in self.spec.images.items():
            if (values := steps.observation[key]).dtype != image.dtype:
                pixels = np.nan_to_num(values).clip(0, 255).astype(image.dtype)
                steps = steps.replace(observation=steps.observation | {key: pixels})
        return steps

    def answer(self, collector: "Collector") -> np.ndarray:
        """Returns an action for each row of the last `read` that awaits one."""
        asking, decision, ids = collector.waiting, collector.decide(), self._waiting.id
        if asking and decision:
            self._actions[asking.id] = decision[1]
            self.groups.note(asking, decision[1])
        elif asking:
            self._discard(asking.id)
        actions = self._actions[ids]
        # A discarded episode gets zeros, and in each branch the first choice that is allowed.
        if has_any(is_idle := self._times[ids] <= 0):
            actions[is_idle, self.spec.actions.continuous :] = self._waiting.extras[MASKS][is_idle]
        return actions

    def lose(self, game: int) -> Steps:
        """Returns a lost row for each episode that is open in a game, and forgets them."""
        ids = [self._ids.pop(agent) for agent in list(self._ids) if agent[0] == game]
        self._free_ids += ids
        self.groups.drop(ids)
        return Steps.of(ids, {}, is_lost=np.ones(len(ids), bool))

    def _new_id(self) -> int:
        id = self._free_ids.pop() if self._free_ids else len(self._times)
        self._times, self._actions = grown(self._times, id + 1), grown(self._actions, id + 1)
        self._times[id] = self._actions[id] = 0
        return id

    def _discard(self, ids: np.ndarray) -> None:
        self._times[ids], self._actions[ids] = -1, 0


class GameArena:
    """Checks what the games report, hands it to each behaviour's controller, and sends actions.

    Args:
        max_faults: Steps in a row on which a game may give a NaN; one more stops the run.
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
        self.count = self._flawed = 0
        self._introduced = functools.cache(self._introduce)
        self._received: list[tuple[str, Steps]] | None = None
        self._parts: dict[str, list[_Part]] = {}  # Of those reports, by short name.

    @property
    def faults(self) -> int:
        """The number of episodes with a reading that was not finite, plus that of crashes."""
        return self._flawed + sum(game.faults for game in self.games)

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

    def receive(self) -> list[tuple[str, Steps]]:
        """Waits for the reports of the next `step`, and returns their rows by short name."""
        if self._received is not None:
            return self._received
        self.statistics, self._parts, found = [], {}, []
        for index, game in enumerate(self.games):
            report = game.receive(self._while_waiting)
            self.statistics += [x for x in report.statistics if index == 0 or x.kind != "latest"]
            if report.is_fresh:
                found += [(name, each.lose(index)) for name, each in self.behaviors.items()]
            for full_name, rows in report.steps.items():
                name, team = self._introduced(index, full_name)
                self._parts.setdefault(name, []).append((index, team, full_name, rows))
        flaws = collections.defaultdict[int, list[_Flaw]](list)
        for name, parts in self._parts.items():
            behavior = self.behaviors[name]
            if (steps := behavior.read(parts)) and self._is_checked:
                steps = behavior.check(steps, flaws)
            found.append((name, behavior.groups.with_mates(steps)))
        for index in sorted(flaws):
            self._tell(index, flaws[index])
        self._received = [(name, steps) for name, steps in found if steps]
        return self._received

    def step(self, controller_for: Callable[[str], Controller]) -> None:
        """Gives an action to every agent that awaits one."""
        received, self._received = self.receive(), None
        for name, steps in received:
            controller = controller_for(name)
            for trajectory in controller.collector.add(steps)[1]:
                controller.take(trajectory)
                if not trajectory.is_cut:  # Its game has given experience again.
                    self._streaks.end(trajectory.steps.extras[GAME][0])
        answers: list[dict[str, np.ndarray]] = [{} for _ in self.games]
        for name, parts in self._parts.items():
            actions, end = self.behaviors[name].answer(controller_for(name).collector), 0
            for index, _, full_name, rows in parts:
                start, end = end, end + rows.is_last.tolist().count(False)
                if start < end:
                    answers[index][full_name] = actions[start:end]
            if flaw := flaw_in({f"For {name}, an action": actions}):
                raise NumericalFault(f"{flaw}.")
        for game, answer in zip(self.games, answers, strict=True):
            game.send(answer)
        self.count += 1

    def _tell(self, index: int, flaws: Sequence[_Flaw]) -> None:
        self._flawed += len(flaws)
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

    def _introduce(self, index: int, full_name: str) -> tuple[str, int]:
        """Returns the short name and the team of a behaviour that a game shows first."""
        spec, (name, team) = self.games[index].specs[full_name], split_name(full_name)
        known = self.behaviors.setdefault(name, Behavior(spec, self._is_scored))
        if spec != known.spec:
            raise UsageError(f"{full_name} has {spec.outline}; other agents {known.spec.outline}.")
        known.teams[team] = full_name
        return name, team
