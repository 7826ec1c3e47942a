"""Self-play: one team learns at a time, against snapshots of the policy, and is rated by Elo."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from dreamer_tf import seeds
from dreamer_tf.envs.steps import Steps, Trajectory
from dreamer_tf.guard.update.program import Refused
from dreamer_tf.guard.update.watched import weights_of
from softlearning_tf.mlagents.config import SelfPlaySettings
from softlearning_tf.mlagents.games import TEAM
from softlearning_tf.mlagents.groups import mates_are_done
from softlearning_tf.mlagents.policy import BatchedPolicy

Weights = dict[str, np.ndarray]
OPPONENT = "opponent"  # Among the `extras` of steps: the `Rating` that a decision was up against.


@dataclasses.dataclass(eq=False)
class Rating:
    elo: float


@dataclasses.dataclass(eq=False)
class Snapshot:
    """A policy's weights. A copy of the latest policy shares the learner's `rating`."""

    weights: Weights
    rating: Rating


@dataclasses.dataclass
class _Counters:
    """Rows that the opponents have played, and the count at which each event last happened."""

    ghost_steps: int = 0
    swaps: int = 0
    swapped_at: int = 0
    saved_at: int = 0
    changed_at: int = 0


class League:
    """A run's teams, in the order in which they get to learn.

    Args:
        teams_of: Returns the teams on which a behaviour has appeared so far.
        queue: The order that a resumed run had.
    """

    def __init__(self, teams_of: Callable[[str], Iterable[int]], queue: Sequence[int]) -> None:
        self.teams_of, self._queue = teams_of, list(queue)
        self.members: dict[str, SelfPlay] = {}

    @property
    def learning(self) -> int:
        seen = {team for name in self.members for team in self.teams_of(name)}
        self._queue += sorted(seen.difference(self._queue))
        return next((team for team in self._queue if team in seen), 0)

    def opposing(self) -> Rating | None:
        """Returns the rating of the learning team's present opponent."""
        pairs = (pair for member in self.members.values() for pair in member.opponents.items())
        return next((opponent.rating for team, opponent in pairs if team != self.learning), None)

    def advance(self) -> bool:
        """Changes teams, takes snapshots and swaps opponents. Returns whether it did the first."""
        changes = [member.has_had_its_turn() for member in self.members.values()]
        if any(changes):
            self._queue.append(self._queue.pop(self._queue.index(self.learning)))
        for member in self.members.values():
            member.advance(any(changes))
        return any(changes)

    def state(self) -> dict[str, Any]:
        return {"teams": list(self._queue)}


class SelfPlay:
    """One behaviour's part in a league.

    Args:
        learner: Acts for the learning team.
        new_ghost: Makes a `BatchedPolicy` with weights of its own.
        step: The steps that the behaviour has learnt from.

    Attributes:
        opponents: What plays for each of its teams that is not learning.
    """

    def __init__(
        self,
        name: str,
        settings: SelfPlaySettings,
        league: League,
        learner: BatchedPolicy,
        new_ghost: Callable[[], BatchedPolicy],
        step: Callable[[], int],
        seed: int,
    ) -> None:
        self._name, self._settings, self._league, self._seed = name, settings, league, seed
        self._learner, self._step = learner, step
        self._ghosts = collections.defaultdict[int, BatchedPolicy](new_ghost)
        self.rating, self._counters = Rating(settings.initial_elo), _Counters()
        self.snapshots = collections.deque[Snapshot](maxlen=settings.window)
        self.opponents: dict[int, Snapshot] = {}
        self._faced = collections.defaultdict[int, collections.Counter[Rating]](collections.Counter)
        self._refused: Snapshot | None = None

    def start(self) -> None:
        """Joins the league. Call it once the learner has its first or resumed weights."""
        self._league.members[self._name] = self
        if not self.snapshots:
            self._counters.changed_at = self._step()
            self._take_snapshot()

    def decide(self, steps: Steps, key: np.ndarray) -> np.ndarray:
        """Acts like `BatchedPolicy.decide`, with each team's own policy."""
        teams, learning, decisions = steps.extras[TEAM], self._league.learning, []
        for number, team in enumerate(np.unique(teams).tolist()):
            if team != learning and team not in self.opponents:
                self._swap(team)
            acting = self._learner if team == learning else self._ghosts[team]
            try:
                decisions.append(acting.decide(steps[teams == team], key ^ [number, 0]))
            except Refused:
                self._refused = self.opponents.get(team)
                raise
        return np.concatenate(decisions)[np.argsort(np.argsort(teams, kind="stable"))]

    def is_learnt_from(self, trajectory: Trajectory) -> bool:
        """Whether the trajectory is the learning team's. If it ends a match, Elo is updated."""
        steps = trajectory.steps
        if steps.extras[TEAM][0] != self._league.learning:
            self._counters.ghost_steps += len(steps) - 1
            return False
        (faced := self._faced[trajectory.episode]).update(filter(None, steps.extras[OPPONENT][1:]))
        if faced and steps.is_terminal[-1] and mates_are_done(steps):
            [(opposing, _)] = faced.most_common(1)  # It may have been swapped since.
            if opposing is not self.rating:
                lead = np.clip((opposing.elo - self.rating.elo) / 400, -30, 30)
                change = float((np.sign(steps.reward[-1]) + 1) / 2 - 1 / (1 + 10**lead))
                self.rating.elo, opposing.elo = self.rating.elo + change, opposing.elo - change
        return True

    def forget(self, episode: int) -> None:
        self._faced.pop(episode, None)

    def has_had_its_turn(self) -> bool:
        if is_over := self._step() - self._counters.changed_at > self._settings.steps_for_each_team:
            self._counters.changed_at = self._step()
        return is_over

    def advance(self, teams_changed: bool) -> None:
        counters, refused, self._refused = self._counters, self._refused, None
        if refused and refused in self.snapshots:
            self.snapshots.remove(refused)
        if not self.snapshots or self._step() - counters.saved_at > self._settings.save_steps:
            self._take_snapshot()
        is_due = counters.ghost_steps - counters.swapped_at > self._settings.swap_steps
        if teams_changed or refused or is_due:
            counters.swapped_at, self.opponents = counters.ghost_steps, {}
            for team in sorted(set(self._league.teams_of(self._name)) - {self._league.learning}):
                self._swap(team)

    def state(self) -> dict[str, Any]:
        """Returns the checkpoint's part. An opponent is its place among the snapshots, or whole."""

        def stored(snapshot: Snapshot) -> dict[str, Any]:
            is_latest = snapshot.rating is self.rating
            return {"weights": snapshot.weights, "elo": None if is_latest else snapshot.rating.elo}

        ring = list(self.snapshots)
        return {
            "elo": self.rating.elo,
            "counters": dataclasses.asdict(self._counters),
            "snapshots": {str(place): stored(snapshot) for place, snapshot in enumerate(ring)},
            "opponents": {
                str(team): ring.index(opponent) if opponent in ring else stored(opponent)
                for team, opponent in self.opponents.items()
            },
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        def snapshot(stored: Mapping[str, Any]) -> Snapshot:
            rating = self.rating if stored["elo"] is None else Rating(stored["elo"])
            return Snapshot(dict(stored["weights"]), rating)

        self.rating.elo, self._counters = state["elo"], _Counters(**state["counters"])
        self.snapshots.extend(ring := list(map(snapshot, state["snapshots"].values())))
        for team, stored in state["opponents"].items():
            self._field(int(team), ring[stored] if isinstance(stored, int) else snapshot(stored))

    def _latest(self) -> Weights:
        return {k: weight.numpy() for k, weight in weights_of(self._learner.policy.modules).items()}

    def _take_snapshot(self) -> None:
        self._counters.saved_at = self._step()
        self.snapshots.append(Snapshot(self._latest(), Rating(self.rating.elo)))

    def _swap(self, team: int) -> None:
        self._counters.swaps += 1
        rng = seeds.generator(self._seed, "opponent", self._counters.swaps)
        if rng.random() < self._settings.play_against_latest_model_ratio:
            self._field(team, Snapshot(self._latest(), self.rating))
        else:
            self._field(team, self.snapshots[rng.integers(len(self.snapshots))])

    def _field(self, team: int, opponent: Snapshot) -> None:
        self.opponents[team] = opponent
        for name, weight in weights_of(self._ghosts[team].policy.modules).items():
            weight.assign(opponent.weights[name])
