"""Tells each member of a group what its mates did during its last decision."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from dreamer_tf.envs.arena import AgentId
from softlearning_tf.mlagents.behavior import Entry, Mate


@dataclasses.dataclass
class _Decision:
    """One that has been sent, and on whose outcome its agent has not reported yet."""

    entry: Entry
    action: np.ndarray
    mates_reward: float = 0.0


class Groups:
    """Mates share a game, a full behaviour name and a group id, and have a decision pending."""

    def __init__(self) -> None:
        self._pending: dict[AgentId, _Decision] = {}

    def note(self, seat: AgentId, entry: Entry, action: np.ndarray) -> None:
        if entry.group:
            self._pending[seat] = _Decision(entry, action)

    def with_mates(self, reports: Sequence[tuple[AgentId, Any]]) -> list[tuple[AgentId, Any]]:
        """One message's reports. Each member hears of a mate's reward once, whatever their pace."""
        if not self._pending:
            return list(reports)
        outcomes: dict[AgentId, Entry] = {}
        for seat, report in reports:  # An id's first report ends its decision; a second is new.
            if seat in self._pending and seat not in outcomes:
                if isinstance(report, Entry):
                    outcomes[seat] = report
                else:
                    del self._pending[seat]
        groups: dict[Any, dict[AgentId, Mate]] = {}
        for seat, decision in self._pending.items():
            newest = outcomes.get(seat, decision.entry)
            mate = Mate(
                decision.entry.observations, decision.action, newest.observations, newest.done
            )
            groups.setdefault(self._group_of(seat), {})[seat] = mate
        for seat, outcome in outcomes.items():
            for other in groups[self._group_of(seat)]:
                self._pending[other].mates_reward += outcome.own_reward if other != seat else 0
        joined = []
        for seat, report in reports:
            if seat in self._pending and outcomes.get(seat) is report:
                members = groups[self._group_of(seat)]
                mates = tuple(mate for other, mate in members.items() if other != seat)
                paid = self._pending.pop(seat).mates_reward
                report = outcomes[seat]._replace(mates=mates, mates_reward=paid)
            joined.append((seat, report))
        return joined

    def _group_of(self, seat: AgentId) -> tuple[int, str, int]:
        return seat.simulator, seat.agent[0], self._pending[seat].entry.group
