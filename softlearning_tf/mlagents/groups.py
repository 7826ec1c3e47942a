"""What the other members of an agent's group did during its decisions. Imports no TensorFlow."""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from dreamer_tf.envs.spec import Spec
from dreamer_tf.envs.steps import Steps, objects
from softlearning_tf.algorithms.pool import Arrays
from softlearning_tf.mlagents.games import GAME, TEAM

# Among the `extras` of steps: the group's id or 0, and the part of the reward that was paid to it.
GROUP, GROUP_REWARD = "group", "group_reward"
# And there too: a tuple of `Mate`s, and their own rewards since the agent's last decision.
MATES, MATES_REWARD = "mates", "mates_reward"
MATE = "mates/"  # In a batch, before these keys and those of observations. All are `[N, K, ...]`.
MATE_ACTIONS, PRESENT = f"{MATE}actions", f"{MATE}present"


class Mate(NamedTuple):
    """Another member of an agent's group, during that agent's last decision.

    Attributes:
        observation, action: Those of the mate's own decision.
        following: Its newest observation.
    """

    observation: Arrays
    action: np.ndarray
    following: Arrays
    done: bool


@dataclasses.dataclass
class _Decision:
    """A decision that has been sent, and on whose outcome its agent has not reported yet."""

    group: tuple[int, ...]
    mate: Mate
    mates_reward: float = 0.0


class Groups:
    """A behaviour's groups. Mates share a game, a team and a group, and have a decision pending."""

    def __init__(self) -> None:
        self._pending: dict[int, _Decision] = {}  # By id.

    def note(self, steps: Steps, actions: np.ndarray) -> None:
        """Records the observations and the actions of the agents that are in a group."""
        for row in np.flatnonzero(steps.extras[GROUP]).tolist():
            seen = _observation_in(steps, row)
            group = tuple(steps.extras[key][row] for key in (GAME, TEAM, GROUP))
            self._pending[steps.id[row]] = _Decision(group, Mate(seen, actions[row], seen, False))

    def drop(self, ids: Iterable[int]) -> None:
        for id in ids:
            self._pending.pop(id, None)

    def with_mates(self, steps: Steps) -> Steps:
        """Adds each row's mates and their rewards. A mate's reward counts once, at any pace."""
        if not (pending := self._pending):
            return steps
        self.drop(steps.id[steps.is_lost])
        members = collections.defaultdict[tuple[int, ...], list[int]](list)
        for id, decision in pending.items():
            members[decision.group].append(id)
        rows = {id: row for row, id in enumerate(steps.id) if id in pending}
        others = {id: [x for x in members[pending[id].group] if x != id] for id in rows}
        own_rewards = steps.reward - steps.extras[GROUP_REWARD]
        for id, row in rows.items():
            following, done = _observation_in(steps, row), steps.is_last[row]
            pending[id].mate = pending[id].mate._replace(following=following, done=done)
            for other in others[id]:
                pending[other].mates_reward += own_rewards[row]
        mates, rewards = steps.extras[MATES].copy(), np.zeros(len(steps))
        for id, row in rows.items():
            mates[row] = tuple(pending[other].mate for other in others[id])
        for id, row in rows.items():
            rewards[row] = pending.pop(id).mates_reward
        return steps.replace(extras=steps.extras | {MATES: mates, MATES_REWARD: rewards})


@functools.lru_cache(256)
def ungrouped(count: int) -> Arrays:
    """Returns the `extras` of `count` agents that are in no group."""
    rewards = dict.fromkeys((GROUP_REWARD, MATES_REWARD), np.zeros(count))
    return rewards | {GROUP: np.zeros(count, int), MATES: objects([()] * count)}


def mates_are_done(steps: Steps) -> bool:
    """Whether all of the agent's mates are done after the last of its `steps`."""
    return all(mate.done for mate in steps.extras[MATES][-1])


def mate_columns(mates: Sequence[Sequence[Mate]], spec: Spec, places: int) -> Arrays:
    """Returns a row for the mates of each decision, and one for what followed the last.

    Args:
        places: `K`, the number of slots for mates. Unused slots are zeros.
    """
    rows = [*mates, [mate._replace(observation=mate.following) for mate in mates[-1]]]
    shape = len(rows), places
    seen = {MATE + k: np.zeros((*shape, *s.shape), s.dtype) for k, s in spec.observations.items()}
    actions, present = np.zeros((*shape, spec.actions.size), "f"), np.zeros(shape, "f")
    for row, group in enumerate(rows):
        for place, mate in enumerate(group):
            actions[row, place], present[row, place] = mate.action, 1
            for key, values in mate.observation.items():
                seen[MATE + key][row, place] = values
    return seen | {MATE_ACTIONS: actions, PRESENT: present}


def with_equal_places(parts: Sequence[Arrays]) -> list[Arrays]:
    """Pads every part to as many slots for mates as the widest has."""
    places = max(part[PRESENT].shape[1] if PRESENT in part else 0 for part in parts)

    def padded(key: str, values: np.ndarray) -> np.ndarray:
        if not key.startswith(MATE) or values.shape[1] == places:
            return values
        widths = [(0, 0), (0, places - values.shape[1]), *[(0, 0)] * (values.ndim - 2)]
        return np.pad(values, widths)

    return [{key: padded(key, values) for key, values in part.items()} for part in parts]


def _observation_in(steps: Steps, row: int) -> Arrays:
    return {key: values[row] for key, values in steps.observation.items()}
