"""What a behaviour observes and does, and what passes between a game and its trainer."""

import dataclasses
import re
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import pydantic

from dreamer_tf.envs.actions import Actions
from softlearning_tf.mlagents.parameters import Sampler

FRAME = "rendered frame"


@dataclasses.dataclass(frozen=True)
class ObservationSpec:
    """A float32 vector, entities `[N, F]`, or an image `[H, W, C]`: float32 in [0, 1], or uint8.

    An entity that is absent is a row of zeros.
    """

    shape: tuple[int, ...]
    dtype: str = "float32"
    is_goal: bool = False

    @property
    def is_image(self) -> bool:
        return len(self.shape) == 3


@dataclasses.dataclass(frozen=True)
class Behavior:
    """An action is one flat float32 vector: `continuous` values, then a one-hot for each branch.

    Attributes:
        env_actions: For a Gymnasium task, its own.
        barracuda: Whether the player's package is older than 3, and so runs ONNX in Barracuda.
    """

    sensors: tuple[ObservationSpec, ...]
    continuous: int
    branches: tuple[int, ...]
    env_actions: Actions | None = None
    barracuda: bool = False

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Behavior":
        return pydantic.TypeAdapter(cls).validate_python(stored)

    def stored(self) -> dict[str, Any]:
        return pydantic.TypeAdapter(Behavior).dump_python(self, mode="json")

    @property
    def action_size(self) -> int:
        return self.continuous + sum(self.branches)

    @property
    def outline(self) -> str:
        """All that weights and demonstrations must share with it."""
        shapes = ", ".join(str(list(sensor.shape)) for sensor in self.sensors)
        return (
            f"the observations {shapes}, {self.continuous} continuous actions and the branches "
            f"{list(self.branches)}"
        )

    def flat_action(self, values: Sequence[float], choices: Sequence[int]) -> np.ndarray:
        parts = (np.arange(n) == choice for n, choice in zip(self.branches, choices, strict=True))
        return np.concatenate([values, *parts]).astype(np.float32)

    def choices(self, scores: np.ndarray) -> list[int]:
        """The highest in each branch, of an action or a mask."""
        parts = np.split(scores[len(scores) - sum(self.branches) :], np.cumsum(self.branches))
        return [int(part.argmax()) for part in parts[: len(self.branches)]]

    def idle(self, allowed: np.ndarray) -> np.ndarray:
        """A stand-in action: zeros, and each branch's first allowed choice."""
        return self.flat_action([0.0] * self.continuous, self.choices(allowed))


class Mate(NamedTuple):
    """Another member of an agent's group, during that agent's last decision.

    Attributes:
        observations, action: Those of the mate's own decision.
        following: Its newest observations.
    """

    observations: list[np.ndarray]
    action: np.ndarray
    following: list[np.ndarray]
    done: bool


class Entry(NamedTuple):
    """One agent's report. Unless it is `done`, it awaits an action.

    Attributes:
        reward: All that it learns from, since its last decision.
        interrupted: Whether a time limit ended the episode.
        allowed: bool `[sum(branches)]`.
        group_reward: The part of `reward` that was paid to its group.
        info: The scalars in a task's own, and while it is filmed, its `FRAME`.
        group: Its group's id, or 0.
        mates_reward: The own rewards of the `mates`, since its last decision.
        is_flawed: As in an environment's `Outcome`.
    """

    agent: int
    observations: list[np.ndarray]
    reward: float
    done: bool
    interrupted: bool
    allowed: np.ndarray
    group_reward: float = 0.0
    info: Mapping[str, Any] = types.MappingProxyType({})
    group: int = 0
    mates: tuple[Mate, ...] = ()
    mates_reward: float = 0.0
    is_flawed: bool = False

    @property
    def mates_are_done(self) -> bool:
        return all(mate.done for mate in self.mates)

    @property
    def is_last(self) -> bool:
        return self.done

    @property
    def own_reward(self) -> float:
        return self.reward - self.group_reward


class Statistic(NamedTuple):
    """A game's own. `kind` is `mean`, `latest`, `sum` or `histogram`."""

    name: str
    value: float
    kind: str


class Report(NamedTuple):
    """One step of a game, by full behaviour name, such as `3DBall?team=0`.

    Attributes:
        is_fresh: Whether the game has started anew, so that its open episodes are lost.
    """

    entries: Mapping[str, Sequence[Entry]]
    statistics: Sequence[Statistic] = ()
    is_fresh: bool = False


class Game(Protocol):
    """`receive` comes first, and then after each `send`.

    Attributes:
        behaviors: By full name, those that have reported so far.
        spaces: By their index, the vector sensors' Boxes. Unity declares none.
    """

    name: str
    spaces: Mapping[str, Any]
    behaviors: dict[str, Behavior]

    @property
    def faults(self) -> int:
        """How often it has lost its open episodes."""

    def receive(self, while_waiting: Callable[[], None]) -> Report: ...

    def send(self, actions: Mapping[str, np.ndarray]) -> None:
        """A row for each entry that awaits one, in their order."""

    def set_parameters(self, changed: Mapping[str, Sampler]) -> None:
        """They go to the game with the next answer."""

    def reset(self) -> None:
        """Has all agents start anew, so that the next report is fresh."""

    def close(self) -> None: ...


def short_name(full_name: str) -> str:
    """The YAML's key. Teams share a trainer."""
    return full_name.partition("?")[0]


def team_of(full_name: str) -> int:
    found = re.search(r"[?&]team=(-?\d{1,10})", full_name)
    return int(found[1]) if found else 0
