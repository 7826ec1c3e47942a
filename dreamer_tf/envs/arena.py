"""Copies of an environment as a collector sees them, with a check on all that goes in or out."""

import abc
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from dreamer_tf.envs.actions import Actions
from dreamer_tf.envs.faults.readings import ConstantCheck, FiniteCheck, flaw_in, flawed_rows
from dreamer_tf.envs.images import height_axis
from dreamer_tf.envs.spec import MASK
from dreamer_tf.envs.steps import Info, Steps, has_any, scalars_of
from dreamer_tf.errors import NumericalFault, SimulatorError, Unrecoverable, UsageError

SeedFor = Callable[[int], int]  # The seed of the episode that the copy of this id begins now.
KeepInfo = Callable[[Info], Info]  # What to keep of an `info`, which may change or be large.

USEFUL_STEPS = 10  # An episode that is cut after so many ends a streak of faults.
_ALL_TOLD, _THEN_EVERY = 20, 100  # Faults that get a warning.


class FaultStreaks:
    """Counts the episodes in a row that each of `size` environments has spoilt.

    Args:
        limit: One more stops the run.

    Attributes:
        latest: What was said of the newest fault.
        listener: Hears of each that the run outlives.
    """

    def __init__(self, size: int, limit: int, warn: Callable[[str], None]) -> None:
        self._counts, self._limit, self._warn = np.zeros(size, int), limit, warn
        self._total, self.latest = 0, ""
        self.listener: Callable[[str], None] = lambda _: None

    def add(self, index: int, blame: str, consequence: str, crash: str | None = None) -> None:
        """Counts a spoilt episode. `crash` is the traceback, or "", if the simulator has failed."""
        self._counts[index] += 1
        self.latest = blame
        if self._counts[index] > self._limit:
            message = (
                f"{blame} Stopped, since it has spoilt {self._counts[index]} episodes in a row "
                "(max_env_faults). Mend it, then resume."
            )
            if crash is None:
                raise Unrecoverable(message)
            raise SimulatorError(f"{message}\n{crash}".rstrip())
        self.tell(blame, consequence)

    def tell(self, blame: str, consequence: str) -> None:
        """Warns of a fault. A flaky sensor must not drown the log, so later ones are sampled."""
        self._total, self.latest = self._total + 1, blame
        self.listener(f"{blame} {consequence}")
        if self._total < _ALL_TOLD:
            self._warn(f"{blame} {consequence}")
        elif self._total == _ALL_TOLD or self._total % _THEN_EVERY == 0:
            more = f"That makes {self._total}; from now on, every {_THEN_EVERY}th is printed."
            self._warn(f"{blame} {consequence} {more}")

    def end(self, index: int | np.ndarray) -> None:
        self._counts[index] = 0


class Arena(abc.ABC):
    """`size` copies of an environment, whose ids count from 0. `_describe` completes it.

    Args:
        role: Such as `training`; part of each copy's name in messages. In `evaluation`, an episode
            goes on after a reading that is not finite.
        max_faults: Episodes in a row that a copy may spoil; one more stops the run.
        checked: Whether observations and rewards must be finite. Actions always must.
        has_rewards: Whether anything reads the rewards. If not, they may be anything.
        first_number: That of the first copy in messages, if other arenas share the role.
        is_robot: Then no action follows a flawed reading, even in evaluation.

    Attributes:
        lost: The episodes that faults have spoilt.
        constant_check, streaks: What is known of the readings, and of their faults.
    """

    def __init__(
        self,
        role: str,
        *,
        warn: Callable[[str], None],
        max_faults: int = 10,
        checked: bool = True,
        has_rewards: bool = True,
        first_number: int = 0,
        is_robot: bool = False,
    ) -> None:
        self.role, self.lost, self._clock = role, 0, 0
        self._warn, self._max_faults = warn, max_faults
        self._kind, self._first_number = f"{role} environment", first_number
        self._checked, self._has_rewards, self._is_robot = checked, has_rewards, is_robot
        self._check = self._finite_check()

    @property
    def faults(self) -> int:
        """The flawed readings, broken physics, crashes and hangs so far."""
        return self.lost

    @abc.abstractmethod
    def begin(
        self, ids: Sequence[int] | np.ndarray, seed_for: SeedFor, most: int | None = None
    ) -> Steps:
        """Begins episodes in the `most` first of these idle copies that can, and returns them."""

    def step(self, ids: Any, actions: np.ndarray, keep: KeepInfo = scalars_of) -> Steps:
        """Advances the copies `ids`, in ascending order, by actions `[N, A]`.

        A copy must `begin` again after a row that is last or lost.

        Raises:
            NumericalFault: An action is not finite. Then no copy advances.
            Unrecoverable: A copy has spoilt too many episodes in a row.
            SimulatorError: The last of those was a crash, or it gives no answer.
        """
        ids = np.asarray(ids)
        for row in flawed_rows([actions]):
            flaw = flaw_in({"the action": actions[row]})
            raise NumericalFault(f"{self._place(ids[row])}, {flaw}.")
        self._clock += 1
        if len(ids) < self.size:  # The others' episodes get no longer.
            self._starts += np.bincount(ids, minlength=self.size) == 0
        steps = self._judged(self._advance(ids, actions, keep))
        if has_any(steps.is_last):
            self.streaks.end(ids[steps.is_last & ~steps.is_flawed])
        return steps

    @abc.abstractmethod
    def close(self) -> None: ...

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Lends these copies to an evaluation. It is judged as by an arena of its own."""
        before, self.role = (self.role, self._check), "evaluation"
        self._check = self._finite_check()
        try:
            yield
        finally:
            self.role, self._check = before

    @abc.abstractmethod
    def _advance(self, ids: np.ndarray, actions: np.ndarray, keep: KeepInfo) -> Steps:
        """Returns a row for each id, unchecked."""

    def _describe(
        self, size: int, observations: Mapping[str, Any], actions: gym.Space[Any]
    ) -> None:
        """Takes the number of copies and the spaces of one, once they are known."""
        self.size, self.streaks = size, FaultStreaks(size, self._max_faults, self._warn)
        self._starts = np.zeros(size, int)  # The clock, which counts steps, as episodes began.
        self.observation_spaces: Mapping[str, Any] = dict(observations)
        self.actions = Actions.from_gym(actions)
        images = [key for key, space in observations.items() if height_axis(space) is not None]
        self.constant_check = ConstantCheck(images, has_rewards=self._has_rewards)

    def _first_rows(self, ids: Any, observation: dict[str, np.ndarray]) -> Steps:
        self._starts[ids] = self._clock
        action = np.zeros((len(ids), self.actions.size), np.float32)
        is_first = np.ones(len(ids), bool)
        return self._judged(Steps.of(ids, observation, action=action, is_first=is_first))

    def _finite_check(self) -> FiniteCheck:
        return FiniteCheck(self.role == "evaluation", not self._is_robot, self._has_rewards)

    def _judged(self, steps: Steps) -> Steps:
        if has_any(steps.is_lost):  # Such rows hold no readings.
            parts = steps[steps.is_lost], self._judged(steps[~steps.is_lost])
            return (steps := Steps.concatenate(parts))[np.argsort(steps.id)]
        if MASK in steps.observation:
            self._require_choice(steps)
        if not self._checked:
            return steps
        self.constant_check.look(steps)
        steps, faults = self._check(steps)
        for fault in faults:
            id = steps.id[fault.row]
            self.lost += 1
            if fault.outcome == "mended":
                self.streaks.tell(self._blame(id, fault.flaw), fault.consequence)
                continue
            if self._clock - self._starts[id] > USEFUL_STEPS:
                self.streaks.end(id)
            self.streaks.add(id, self._blame(id, fault.flaw), fault.consequence)
        return steps

    def _require_choice(self, steps: Steps) -> None:
        """Refuses a mask that leaves a branch no action, unless the episode is over."""
        for branch in self.actions.branches(steps.observation[MASK]):
            if has_any(is_stuck := ~(branch.any(axis=1) | steps.is_last)):
                raise UsageError(
                    f"{self._place(steps.id[is_stuck][0])}, the action mask allows no action. "
                    "Allow one, such as waiting, or end the episode there."
                )

    def _blame(self, id: int, flaw: str) -> str:
        return f"{self._place(id)}, {flaw}. The fault is the simulator's, not the agent's."

    def _name(self, id: int) -> str:
        return f"{self._kind} {self._first_number + id}"

    def _place(self, id: int) -> str:
        return f"In the {self._name(id)}, at step {self._clock - self._starts[id]} of an episode"
