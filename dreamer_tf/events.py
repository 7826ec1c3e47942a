"""The events that a callback of `Agent.train` receives. Each has the run's `step`."""

import dataclasses
import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from dreamer_tf.errors import RunError

__all__ = ["Episode", "Evaluation", "Event", "Fault", "Save", "Update"]


@dataclasses.dataclass(frozen=True)
class Event:
    step: int


@dataclasses.dataclass(frozen=True)
class Episode(Event):
    """A training episode has ended, after `length` actions and with the return `score`.

    An episode that a fault has cut short has no score, and is reported as a `Fault`.

    Attributes:
        info: The last value of each scalar in the environment's `info`.
    """

    score: float
    length: int
    info: Mapping[str, float]


@dataclasses.dataclass(frozen=True)
class Update(Event):
    """A gradient update has been applied."""

    metrics: Mapping[str, float]


@dataclasses.dataclass(frozen=True)
class Evaluation(Event):
    """The evaluation episodes have been played, and each has a score.

    Attributes:
        returns: The return of each episode.
        info: The mean of each scalar in the environment's `info`.
    """

    returns: Sequence[float]
    info: Mapping[str, float]

    @property
    def score(self) -> float:
        """The mean return."""
        return statistics.fmean(self.returns)


@dataclasses.dataclass(frozen=True)
class Fault(Event):
    """The run has met a fault, such as a NaN, and handled it.

    Attributes:
        action: `skip`, `rollback`, `remedy`, `stop` or `abandon`; or `end episode`,
            if the environment was at fault.
        message: What was found and done, as printed on the console.
    """

    action: str
    message: str


@dataclasses.dataclass(frozen=True)
class Save(Event):
    """The checkpoint at `path` has been written."""

    path: Path


Callback = Callable[[Event], object]


class Halted(RunError):
    """A callback has returned False."""


class Callbacks:
    """Calls the user's callbacks with each event, and stops the run if one returns False."""

    def __init__(self, functions: Sequence[Callback] = ()) -> None:
        self._functions, self._is_halted = functions, False

    def __bool__(self) -> bool:
        return bool(self._functions)

    def tell(self, event: Event) -> None:
        for function in self._functions:
            answer = function(event)
            self._is_halted |= isinstance(answer, bool | np.bool_) and not answer

    def check_stop(self) -> None:
        if self._is_halted:
            raise Halted("A callback has stopped the run.")
