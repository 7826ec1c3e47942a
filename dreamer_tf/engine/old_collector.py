"""Steps an arena, asks for actions, and joins each agent's steps into trajectories."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Generic

import numpy as np

from dreamer_tf.envs.faults.tolerance import Cut
from dreamer_tf.envs.old_arena import AgentId, AnyStep, Arena, PoolArena
from dreamer_tf.envs.pool import EnvironmentPool, Outcome
from dreamer_tf.envs.steps import scalars_of
from dreamer_tf.guard.update.program import Refused

# Observations `[N, ...]` by name, `is_first` `[N]` and a noise key, to actions `[N, A]`.
Act = Callable[[Mapping[str, np.ndarray], np.ndarray, np.ndarray], np.ndarray | None]


@dataclasses.dataclass
class Trajectory(Generic[AnyStep]):
    """An episode, or a part of one. Each step but the last was answered with an action.

    Attributes:
        episode: Its number in the order in which episodes began. Its other parts share it.
        score, length: The return and the actions of the whole episode so far. Every return that a
            run shows is this sum of the environment's own rewards.
        is_cut: Whether a flawed reading followed its last step, and so ended the episode.
        extras: What the actor has appended with each action, such as its log-probability.
    """

    seat: AgentId
    episode: int
    steps: list[AnyStep]
    actions: list[np.ndarray] = dataclasses.field(default_factory=list)
    score: float = 0.0
    length: int = 0
    is_cut: bool = False
    extras: list[Any] = dataclasses.field(default_factory=list)

    @property
    def info(self) -> dict[str, float]:
        return {k: v for step in self.steps for k, v in scalars_of(step.info).items()}

    @property
    def has_score(self) -> bool:
        """False if the episode was cut short, or a reward was not finite."""
        return not self.is_cut and math.isfinite(self.score)


@dataclasses.dataclass(frozen=True)
class Actor(Generic[AnyStep]):
    """What acts for one behaviour, and takes its experience.

    Attributes:
        act: Returns an action for the last step of each trajectory, or None to give them up.
        take: Gets each episode as it ends, or in parts of `horizon` actions.
        recover: Answers an action that the guard has refused. Without it, that ends the run.
        forget: Gets the number of an episode of which no more will come.
    """

    act: Callable[[Sequence[Trajectory[AnyStep]]], Any]
    take: Callable[[Trajectory[AnyStep]], None]
    recover: Callable[[Refused], None] | None = None
    forget: Callable[[int], None] = lambda episode: None
    horizon: float = math.inf


class Collector(Generic[AnyStep]):
    """All simulators step together, so the same seed gives the same order of experience.

    Args:
        actor_for: Called once for each behaviour, when it first reports.

    Attributes:
        open: The episodes under way.
        moved: Those that the last `step` advanced or ended.
        count: Calls of `step` so far.
    """

    def __init__(self, arena: Arena[AnyStep], actor_for: Callable[[str], Actor[AnyStep]]) -> None:
        self._arena, self._actor_for = arena, actor_for
        self.actors: dict[str, Actor[AnyStep]] = {}
        self.open: dict[AgentId, Trajectory[AnyStep]] = {}
        self.moved: list[Trajectory[AnyStep]] = []
        self.count = 0
        self._serials = itertools.count()

    def step(self) -> None:
        """Gives an action to every agent that awaits one."""
        self.moved = []
        self.receive()
        waiting: dict[str, list[Trajectory[AnyStep]]] = {}
        for trajectory in self.open.values():
            if len(trajectory.actions) < len(trajectory.steps):
                waiting.setdefault(trajectory.seat.behavior, []).append(trajectory)
        actions: dict[AgentId, np.ndarray] = {}
        for behavior, trajectories in waiting.items():
            actions |= self._decided(self.actors[behavior], trajectories)
        self._note(self._send(actions))
        self.count += 1

    def receive(self) -> None:
        """Notes what the arena has to report. In a pool, that begins the episodes that are due."""
        self._note(self._arena.receive())

    def abandon(self, seats: Collection[AgentId]) -> None:
        self._arena.abandon(seats)
        self._note([(seat, None) for seat in seats])

    def _decided(
        self, actor: Actor[AnyStep], trajectories: Sequence[Trajectory[AnyStep]]
    ) -> dict[AgentId, np.ndarray]:
        seats = [trajectory.seat for trajectory in trajectories]
        try:
            if (actions := actor.act(trajectories)) is not None:
                return dict(zip(seats, actions, strict=True))
            self.abandon(seats)
        except Refused as refused:
            self.abandon(seats)
            if not actor.recover:
                raise
            actor.recover(refused)
        return {}

    def _send(
        self, actions: Mapping[AgentId, np.ndarray]
    ) -> Sequence[tuple[AgentId, AnyStep | Cut | None]]:
        for seat, action in actions.items():
            self.open[seat].actions.append(action)
        try:
            return self._arena.send(actions)
        except BaseException:
            self.abandon(list(actions))  # Or a resumed run would repeat what led to the failure.
            raise

    def _note(self, reports: Sequence[tuple[AgentId, AnyStep | Cut | None]]) -> None:
        for seat, step in reports:
            if not (actor := self.actors.get(seat.behavior)):
                actor = self.actors[seat.behavior] = self._actor_for(seat.behavior)
            part = self.open.pop(seat, None)
            if step is None or isinstance(step, Cut):
                if part and step and len(part.steps) > 1:
                    part.actions, part.is_cut = part.actions[: len(part.steps) - 1], True
                    actor.take(part)
                elif part:
                    actor.forget(part.episode)
                continue
            if part and len(part.actions) < len(part.steps):
                actor.forget(part.episode)
                part = None
            part = part or Trajectory(seat, next(self._serials), [])
            part.steps.append(step)
            if not step.is_last:
                self.open[seat] = part
            if part.actions:
                part.score, part.length = part.score + step.reward, part.length + 1
                self.moved.append(part)
                if step.is_last:
                    actor.take(part)
                elif len(part.actions) >= actor.horizon:
                    self.open[seat] = dataclasses.replace(part, steps=[step], actions=[], extras=[])
                    actor.take(part)


class PoolCollector(Collector[Any]):
    """Collects from a pool with a policy that has one row for each environment.

    Args:
        seed_for: The seed of the episode that the environment of this index begins now.
        key: The noise key for the actions of this step.
        convert, episodes: As for `PoolArena`. A step must have an `observation`.

    Attributes:
        ended: The episodes that the last `step` ended or cut.
    """

    def __init__(
        self,
        pool: EnvironmentPool,
        act: Act,
        seed_for: Callable[[int], int],
        key: Callable[[], np.ndarray],
        convert: Callable[[int, Outcome, np.ndarray | None], Any] = lambda _, outcome, __: outcome,
        recover: Callable[[Refused], None] | None = None,
        episodes: float = math.inf,
    ) -> None:
        self._pool_arena = PoolArena(pool, seed_for, convert, episodes)
        self.pool, self.act, self._key = pool, act, key
        self.ended: list[Trajectory[Any]] = []
        actor = Actor(self._actions_for, self.ended.append, recover)
        super().__init__(self._pool_arena, lambda _: actor)

    @property
    def first(self) -> Trajectory[Any] | None:
        """The episode under way in environment 0."""
        return self.open.get(AgentId(0))

    def step(self) -> None:
        self.ended.clear()
        super().step()

    def state(self) -> dict[str, Any]:
        """The seed and actions of `first`, which stand in for its simulator's state."""
        if not self.first or len(self.first.actions) == len(self.first.steps):  # Or it is stuck.
            return {}
        actions = np.array(self.first.actions, np.float32)
        return {"seed": self._pool_arena.seeds[0], "actions": actions}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Repeats the episode. If the environment ignores its seed, it may end early."""
        if state:
            self._note(self._pool_arena.begin({0: state["seed"]}))
            for action in state["actions"]:
                if self.first:
                    self._note(self._send({AgentId(0): action}))

    def _actions_for(self, trajectories: Sequence[Trajectory[Any]]) -> list[np.ndarray] | None:
        rows = [trajectories[0]] * self.pool.size  # An idle environment's row is not used.
        for trajectory in trajectories:
            rows[trajectory.seat.simulator] = trajectory
        seen = [row.steps[-1].observation for row in rows]
        batch = {name: np.array([observation[name] for observation in seen]) for name in seen[0]}
        actions = self.act(batch, np.array([not row.actions for row in rows]), self._key())
        return None if actions is None else [actions[t.seat.simulator] for t in trajectories]
