"""The interface between a game and its trainer."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from dreamer_tf.envs.actions import Actions
from dreamer_tf.envs.spec import ObservationSpec, Spec
from dreamer_tf.envs.steps import Steps
from softlearning_tf.mlagents.config import ImageOrder
from softlearning_tf.mlagents.parameters import Sampler

GAME, TEAM, AGENT_ID = "game", "team", "agent"  # Among the `extras` of steps: who an agent is.
FRAME = "rendered frame"  # In the `info` of a task's steps, while it is on video.


class Statistic(NamedTuple):
    """A number that a game has logged. `kind` is `mean`, `latest`, `sum` or `histogram`."""

    name: str
    value: float
    kind: str


class GameStep(NamedTuple):
    """One step of a game.

    Attributes:
        steps: By full behaviour name, such as `3DBall?team=0`, with the game's own ids. An agent
            may end an episode, and then begin the next. The arena sets `action` and `is_first`.
        is_fresh: Whether the game has been reset, so that its open episodes are lost.
    """

    steps: Mapping[str, Steps]
    statistics: Sequence[Statistic] = ()
    is_fresh: bool = False


class Game(Protocol):
    """A Unity player or a task. `receive` comes first, and then after each `send`.

    Attributes:
        specs: The spaces of each behaviour that has reported so far, by full name.
        boxes: By key, the declared bounds of the vector observations. Unity declares none.
        barracuda: Whether the player's package is older than 3, and so runs ONNX in Barracuda.
        image_order: The order in which it writes an uncompressed image.
    """

    name: str
    specs: dict[str, Spec]
    boxes: Mapping[str, Any]
    barracuda: bool
    image_order: ImageOrder

    @property
    def faults(self) -> int:
        """How often it has lost its open episodes."""

    def receive(self, while_waiting: Callable[[], None]) -> GameStep: ...

    def send(self, actions: Mapping[str, np.ndarray]) -> None:
        """Takes a vector for each row that is not last. A branch's highest entry is its choice."""

    def change(self, parameters: Mapping[str, Sampler], reset: bool) -> None:
        """Sends new values with the next answer. After a `reset`, the next report is fresh."""

    def close(self) -> None: ...


def sensor(
    shape: tuple[int, ...], dtype: str = "float32", is_goal: bool = False
) -> ObservationSpec:
    """Describes a vector, entities `[N, F]`, or an image `[H, W, C]`: float32 in [0, 1], or uint8.

    An entity that is absent is a row of zeros.
    """
    if len(shape) == 3:
        white = 255 if dtype == "uint8" else 1
        return ObservationSpec("image", shape, dtype, white=white, is_goal=is_goal)
    return ObservationSpec("numbers", shape, dtype, is_goal=is_goal)


def spec_of(sensors: Iterable[ObservationSpec], actions: Actions) -> Spec:
    """Describes a behaviour. Its observations are named by their index."""
    observations = {str(index): each for index, each in enumerate(sensors)}
    return Spec(observations, actions, has_mask=bool(actions.counts))


def has_entities(spec: Spec) -> bool:
    """Whether the behaviour has a buffer sensor."""
    return any(len(each.shape) == 2 for each in spec.observations.values())


def split_name(full_name: str) -> tuple[str, int]:
    """Returns a behaviour's key in the YAML, and its team. Teams share a trainer."""
    team = re.search(r"[?&]team=(-?\d{1,10})", full_name)
    return full_name.partition("?")[0], int(team[1]) if team else 0
