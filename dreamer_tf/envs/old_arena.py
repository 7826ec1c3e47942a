"""Simulators as a collector sees them: agents that report steps and await actions."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from dreamer_tf.envs.arena import AgentId as AgentId
from dreamer_tf.envs.faults.tolerance import Cut
from dreamer_tf.envs.pool import EnvironmentPool, Outcome


class Step(Protocol):
    """What an agent reports. Unless it is the last of its episode, it awaits an action."""

    @property
    def reward(self) -> float: ...

    @property
    def is_last(self) -> bool: ...

    @property
    def info(self) -> Mapping[str, Any]: ...


AnyStep = TypeVar("AnyStep", bound=Step)
_Reported = TypeVar("_Reported", bound=Step, covariant=True)


class Arena(Protocol[_Reported]):
    """`receive` and `send` take turns. In a report, None means that the seat's episode is lost."""

    def receive(self) -> Sequence[tuple[AgentId, _Reported | Cut | None]]:
        """The steps that have come since `send`, the first ones of new episodes among them."""

    def send(
        self, actions: Mapping[AgentId, np.ndarray]
    ) -> Sequence[tuple[AgentId, _Reported | Cut | None]]:
        """Returns the steps that follow, if they are known at once."""

    def abandon(self, seats: Collection[AgentId]) -> None:
        """Gives up these seats' episodes, for which no action will come."""


class PoolArena(Generic[AnyStep]):
    """A pool of environments. Each begins an episode whenever it has none.

    Args:
        seed_for: The seed of the episode that the environment of this index begins now.
        convert: Makes a step from an index, an outcome, and the action that led to it, if any.
        episodes: No more are completed or under way, so that short ones are not favoured.

    Attributes:
        seeds: By index, the seed of each episode under way.
    """

    def __init__(
        self,
        pool: EnvironmentPool,
        seed_for: Callable[[int], int],
        convert: Callable[[int, Outcome, np.ndarray | None], AnyStep],
        episodes: float = np.inf,
    ) -> None:
        self._pool, self._seed_for, self._convert, self._wanted = pool, seed_for, convert, episodes
        self.seeds: dict[int, int] = {}

    def receive(self) -> list[tuple[AgentId, AnyStep | None]]:
        if (room := min(self._pool.size, self._wanted) - len(self.seeds)) <= 0:
            return []
        idle = [index for index in range(self._pool.size) if index not in self.seeds]
        return self.begin({index: self._seed_for(index) for index in idle[: int(room)]})

    def begin(self, seeds: Mapping[int, int]) -> list[tuple[AgentId, AnyStep | None]]:
        observations = self._pool.reset(seeds)
        self.seeds |= seeds
        return [
            (AgentId(index), self._convert(index, Outcome(seen, 0.0, 1.0, False, False, {}), None))
            for index, seen in observations.items()
        ]

    def send(
        self, actions: Mapping[AgentId, np.ndarray]
    ) -> list[tuple[AgentId, AnyStep | Cut | None]]:
        by_index = {seat.simulator: actions[seat] for seat in sorted(actions)}
        reports: list[tuple[AgentId, AnyStep | Cut | None]] = []
        for index, outcome in self._pool.step(by_index).items():
            if not isinstance(outcome, Outcome):
                del self.seeds[index]
                reports.append((AgentId(index), outcome))
                continue
            step = self._convert(index, outcome, by_index[index])
            if step.is_last:
                del self.seeds[index]
                self._wanted -= 1
            reports.append((AgentId(index), step))
        return reports

    def abandon(self, seats: Collection[AgentId]) -> None:
        for seat in seats:
            self.seeds.pop(seat.simulator, None)
