"""Self-play: one team learns at a time, against snapshots of the policy, and is rated by Elo."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from dreamer_tf import seeds
from dreamer_tf.engine.collector import Trajectory
from dreamer_tf.guard.update.program import Refused
from dreamer_tf.guard.update.watched import weights_of
from softlearning_tf.mlagents.acting import Acting
from softlearning_tf.mlagents.behavior import Entry, team_of
from softlearning_tf.mlagents.config import SelfPlaySettings

Weights = dict[str, np.ndarray]


@dataclasses.dataclass(eq=False)
class Rating:
    elo: float


@dataclasses.dataclass(eq=False)
class Snapshot:
    """A policy's weights. A copy of the latest policy shares the learner's `rating`."""

    weights: Weights
    rating: Rating


@dataclasses.dataclass
class _Marks:
    """Rows that the opponents have played, and the count at which each event last happened."""

    ghost_steps: int = 0
    swaps: int = 0
    swapped_at: int = 0
    saved_at: int = 0
    changed_at: int = 0


class League:
    """A run's teams, in the order in which they get to learn.

    Args:
        teams_of: Those on which a behaviour has appeared so far.
    """

    def __init__(self, teams_of: Callable[[str], Iterable[int]]) -> None:
        self.teams_of = teams_of
        self.members: dict[str, SelfPlay] = {}
        self._queue: list[int] = []

    @property
    def learning(self) -> int:
        seen = {team for name in self.members for team in self.teams_of(name)}
        self._queue += sorted(seen.difference(self._queue))
        return next((team for team in self._queue if team in seen), 0)

    def opposing(self) -> Rating | None:
        """The rating of whoever plays against the learning team now."""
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

    def restore(self, state: Mapping[str, Any]) -> None:
        self._queue = list(state["teams"])


class SelfPlay:
    """One behaviour's part in a league.

    Args:
        learner: Acts for the learning team.
        new_ghost: Makes an `Acting` with a policy of its own.
        step: The steps that the behaviour has learnt from.

    Attributes:
        opponents: What plays for each of its teams that is not learning.
    """

    def __init__(
        self,
        name: str,
        settings: SelfPlaySettings,
        league: League,
        learner: Acting,
        new_ghost: Callable[[], Acting],
        step: Callable[[], int],
        seed: int,
    ) -> None:
        self._name, self._settings, self._league, self._seed = name, settings, league, seed
        self._learner, self._step = learner, step
        self._ghosts = collections.defaultdict[int, Acting](new_ghost)
        self.rating, self._marks = Rating(settings.initial_elo), _Marks()
        self.snapshots = collections.deque[Snapshot](maxlen=settings.window)
        self.opponents: dict[int, Snapshot] = {}
        self._faced = collections.defaultdict[int, collections.Counter[Rating]](collections.Counter)
        self._refused: Snapshot | None = None

    def start(self) -> None:
        """Call it once the learner has the weights that it starts or resumes with."""
        self._league.members[self._name] = self
        if not self.snapshots:
            self._marks.changed_at = self._step()
            self._take_snapshot()

    def act(self, trajectories: Sequence[Trajectory[Entry]], key: np.ndarray) -> np.ndarray:
        teams = np.array([team_of(trajectory.seat.agent[0]) for trajectory in trajectories])
        learning, opposing = self._league.learning, self._league.opposing()
        actions = np.zeros((len(teams), self._learner.policy.behavior.action_size), np.float32)
        for number, team in enumerate(sorted(set(teams.tolist()))):
            some = [trajectories[row] for row in np.flatnonzero(teams == team).tolist()]
            if team != learning and team not in self.opponents:
                self._swap(team)
            acting = self._learner if team == learning else self._ghosts[team]
            try:
                actions[teams == team] = acting(some, key ^ [number, 0])
            except Refused:
                self._refused = self.opponents.get(team)
                raise
            if team == learning and opposing:
                for trajectory in some:
                    self._faced[trajectory.episode][opposing] += 1
        return actions

    def is_learnt_from(self, trajectory: Trajectory[Entry]) -> bool:
        """Whether it is the learning team's. If it is, and ends a match, that is rated."""
        if team_of(trajectory.seat.agent[0]) != self._league.learning:
            self._marks.ghost_steps += len(trajectory.actions)
            return False
        last, faced = trajectory.steps[-1], self._faced.get(trajectory.episode)
        if faced and last.done and not last.interrupted and last.mates_are_done:
            [(opposing, _)] = faced.most_common(1)  # It may have been swapped since.
            if opposing is not self.rating:
                lead = np.clip((opposing.elo - self.rating.elo) / 400, -30, 30)
                change = float((np.sign(last.reward) + 1) / 2 - 1 / (1 + 10**lead))
                self.rating.elo, opposing.elo = self.rating.elo + change, opposing.elo - change
        return True

    def forget(self, episode: int) -> None:
        self._faced.pop(episode, None)
        for ghost in self._ghosts.values():
            ghost.forget(episode)

    def has_had_its_turn(self) -> bool:
        if is_over := self._step() - self._marks.changed_at > self._settings.steps_for_each_team:
            self._marks.changed_at = self._step()
        return is_over

    def advance(self, teams_changed: bool) -> None:
        marks, refused, self._refused = self._marks, self._refused, None
        if refused and refused in self.snapshots:
            self.snapshots.remove(refused)
        if not self.snapshots or self._step() - marks.saved_at > self._settings.save_steps:
            self._take_snapshot()
        is_due = marks.ghost_steps - marks.swapped_at > self._settings.swap_steps
        if teams_changed or refused or is_due:
            marks.swapped_at, self.opponents = marks.ghost_steps, {}
            for team in sorted(set(self._league.teams_of(self._name)) - {self._league.learning}):
                self._swap(team)

    def state(self) -> dict[str, Any]:
        """An opponent is stored as its place among the snapshots, or else whole."""

        def stored(snapshot: Snapshot) -> dict[str, Any]:
            is_latest = snapshot.rating is self.rating
            return {"weights": snapshot.weights, "elo": None if is_latest else snapshot.rating.elo}

        ring = list(self.snapshots)
        return {
            "elo": self.rating.elo,
            "marks": dataclasses.asdict(self._marks),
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

        self.rating.elo, self._marks = state["elo"], _Marks(**state["marks"])
        self.snapshots.extend(ring := list(map(snapshot, state["snapshots"].values())))
        for team, stored in state["opponents"].items():
            self._field(int(team), ring[stored] if isinstance(stored, int) else snapshot(stored))

    def _latest(self) -> Weights:
        return {k: weight.numpy() for k, weight in weights_of(self._learner.policy.modules).items()}

    def _take_snapshot(self) -> None:
        self._marks.saved_at = self._step()
        self.snapshots.append(Snapshot(self._latest(), Rating(self.rating.elo)))

    def _swap(self, team: int) -> None:
        self._marks.swaps += 1
        rng = seeds.generator(self._seed, "opponent", self._marks.swaps)
        if rng.random() < self._settings.play_against_latest_model_ratio:
            self._field(team, Snapshot(self._latest(), self.rating))
        else:
            self._field(team, self.snapshots[rng.integers(len(self.snapshots))])

    def _field(self, team: int, opponent: Snapshot) -> None:
        self.opponents[team] = opponent
        for name, weight in weights_of(self._ghosts[team].policy.modules).items():
            weight.assign(opponent.weights[name])
