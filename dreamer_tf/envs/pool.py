"""Several environments side by side, with a check on all that crosses to or from them."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from dreamer_tf import seeds
from dreamer_tf.envs.actions import Actions
from dreamer_tf.envs.faults.constant_check import ConstantCheck
from dreamer_tf.envs.faults.finite_check import MOST_MENDED, REWARD, FiniteCheck
from dreamer_tf.envs.faults.tolerance import USEFUL_STEPS, Cut, FaultStreaks, flaw_in
from dreamer_tf.envs.goals import Goals, Scores
from dreamer_tf.envs.sensors import height_axis
from dreamer_tf.envs.workers import Crashed, Diverged, Opener, Timeout, Worker, start_worker
from dreamer_tf.errors import NumericalFault, UsageError

Observation = dict[str, np.ndarray]

_DISCOUNT = "the discount"


class Outcome(NamedTuple):
    """What followed an action.

    Attributes:
        discount: The environment's own, or else 0 at a real end.
        is_flawed: Whether a reading was not finite. Only an evaluation gets such a step, with a
            stand-in for a flawed observation, and the reward as it came.
    """

    observation: Observation
    reward: float
    discount: float
    is_last: bool
    is_terminal: bool
    info: Mapping[str, Any]
    is_flawed: bool = False


class EnvironmentPool:
    """`size` copies of an environment, addressed by index.

    Args:
        role: Such as `training`; part of each environment's name in messages. In `evaluation`,
            an episode goes on after a reading that is not finite.
        parallel: `none`, `thread` or `process`.
        timeout: Seconds to wait for any one answer, before a `SimulatorError`; 0 for no limit.
        check_stop: Called during a wait of more than a second, perhaps from another thread, and
            may end it by raising a `RunError`. A deferred stop signal ends such a wait anyway.
        max_faults: Episodes in a row that an environment may spoil; one more stops the run.
        checked: Whether observations and rewards must be finite. Actions always must.
        has_rewards: Whether anything reads the rewards. If not, they may be anything.
        first_number: That of the first environment in messages, if other pools share the role.
        is_robot: Then no stop signal breaks a call off, since that may be the one which brakes, and
            no action follows a flawed reading, even in evaluation.

    Attributes:
        lost: Its `faults`, without a wait that may yet end.
        reset_infos: The `info` of each environment's last reset.
        monotony, streaks: What is known of the readings, and of their faults.
    """

    def __init__(
        self,
        opener: Opener,
        role: str,
        size: int,
        *,
        parallel: str,
        timeout: float,
        warn: Callable[[str], None],
        check_stop: Callable[[], None] = lambda: None,
        max_faults: int = 10,
        checked: bool = True,
        has_rewards: bool = True,
        first_number: int = 0,
        is_robot: bool = False,
    ) -> None:
        self._opener, self._parallel = opener, parallel
        self._copies = itertools.count()
        self._patience = Timeout(timeout, None if is_robot else check_stop)
        self.role, self.size = role, size
        self.lost, self._is_waiting = 0, False
        self.reset_infos: dict[int, Mapping[str, Any]] = {}
        self._warn, self._checked, self._has_rewards = warn, checked, has_rewards
        self._most_mended = 0 if is_robot else MOST_MENDED
        self._check = FiniteCheck(role == "evaluation", self._most_mended)
        self.streaks = FaultStreaks(size, max_faults, warn)
        self._steps = [0] * size
        self._names = [f"{role} environment {first_number + index}" for index in range(size)]
        self._workers: dict[int, Worker] = {}  # One that has crashed is absent until its reset.
        with contextlib.ExitStack() as stack:
            stack.callback(self.close)
            replies = [self._required(*item) for item in self._open(range(size)).items()]
            stack.pop_all()
        observations, space, self.metadata = replies[0]
        self.observation_spaces = dict(observations.items())
        self._labels = {key: f"the observation {key}" for key in self.observation_spaces}
        images = (key for key, part in observations.items() if height_axis(part) is not None)
        self.monotony = ConstantCheck([self._labels[key] for key in images])
        self.actions = Actions.of(space)

    @property
    def faults(self) -> int:
        """Those so far: flawed readings, broken physics, crashes, and a hang."""
        return self.lost + self._is_waiting

    def reset(self, episode_seeds: Mapping[int, int]) -> dict[int, Observation]:
        """Starts an episode in each environment that has a seed, trying others if that fails."""
        observations: dict[int, Observation] = {}
        while episode_seeds:
            for index in episode_seeds:
                self._steps[index] = 0
                self._check.forget(index)
            for index, reply in self._open(episode_seeds.keys() - self._workers.keys()).items():
                if isinstance(reply, Crashed):
                    self._note_crash(index, reply)
            ready = {index: seed for index, seed in episode_seeds.items() if index in self._workers}
            for index, reply in self._ask("reset", ready).items():
                if self._has_answered(index, reply):
                    first = Outcome(_copied(reply[0]), 0.0, 1.0, False, False, reply[1] or {})
                    if isinstance(self._checked_step(index, first), Outcome):
                        observations[index], self.reset_infos[index] = first.observation, first.info
            failed = episode_seeds.keys() - observations.keys()
            episode_seeds = {i: seeds.integer(episode_seeds[i], "again") for i in sorted(failed)}
        return observations

    def step(self, actions: Mapping[int, np.ndarray]) -> dict[int, Outcome | Cut | None]:
        """Advances each environment that has an action. If one is not finite, none advances.

        An environment must be reset after a `Cut`, and after None, which means that its whole
        episode is lost.

        Raises:
            Unrecoverable: It has spoilt too many episodes in a row.
            SimulatorError: The last of those was a crash, or it gives no answer.
        """
        for index, action in actions.items():
            if flaw := flaw_in({"the action": action}):
                raise NumericalFault(f"{self._place(index)}, {flaw}.")
        outcomes: dict[int, Outcome | Cut | None] = dict.fromkeys(actions)
        for index, reply in self._ask("step", actions).items():
            self._steps[index] += 1
            if self._has_answered(index, reply):
                observation, reward, terminated, truncated, info = reply
                discount, is_last = (
                    float(info.get("discount", not terminated)),
                    terminated or truncated,
                )
                outcome = Outcome(_copied(observation), reward, discount, is_last, terminated, info)
                outcomes[index] = checked = self._checked_step(index, outcome)
                if is_last and isinstance(checked, Outcome) and not checked.is_flawed:
                    self.streaks.end(index)
        return outcomes

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """Lends these environments to an evaluation. It is judged as by a pool of its own."""
        before = self.role, self._check
        self.role, self._check = "evaluation", FiniteCheck(True, self._most_mended)
        try:
            yield
        finally:
            self.role, self._check = before

    def halt(self, seed: int) -> None:
        """Brings every environment to rest by a reset. One that hangs or fails is closed."""
        try:
            if not self._is_waiting:
                for index, reply in self._ask("reset", dict.fromkeys(self._workers, seed)).items():
                    if not self._has_answered(index, reply) and index in self._workers:
                        self._close(index, self._warn)
        finally:
            if self._is_waiting:
                self.close()

    def render(self, index: int) -> np.ndarray:
        return self._required(index, self._ask("render", {index: None})[index])

    def score_goals(self, goals: Goals) -> Scores:
        """The first environment's `ScoreGoals`."""
        if 0 not in self._workers:
            self._required(0, self._open([0])[0])
        return self._required(0, self._ask("goals", {0: goals})[0])

    def close(self) -> None:
        """Closes every environment. One that fails to is a warning, which hides no other error."""
        with contextlib.ExitStack() as stack:
            for index in list(self._workers):
                stack.callback(self._close, index, self._warn)

    def _close(self, index: int, warn: Callable[[str], None]) -> None:
        try:
            self._workers.pop(index).close()
        except Exception as error:
            warn(f"The {self._names[index]} did not close: {error}")

    def _open(self, indices: Collection[int]) -> dict[int, Any]:
        for index in indices:
            name = self._names[index]
            self._workers[index] = start_worker(self._opener, name, self._parallel, self._patience)
        return self._ask("open", {index: next(self._copies) for index in sorted(indices)})

    def _ask(self, request: str, arguments: Mapping[int, Any]) -> dict[int, Any]:
        self._is_waiting = True  # It stays so if no answer comes, however the wait ends.
        for index, argument in arguments.items():
            self._workers[index].send(request, argument)
        replies, refusals = {}, []
        for index in arguments:
            try:
                replies[index] = self._workers[index].receive()
            except UsageError as refusal:  # It is an answer, and so no hang to count.
                refusals.append(refusal)
        self._is_waiting = False
        if refusals:
            raise refusals[0]
        return replies

    def _required(self, index: int, reply: Any) -> Any:
        if isinstance(reply, Crashed):
            raise reply.error(self._names[index])
        return reply

    def _note_crash(self, index: int, crash: Crashed) -> None:
        self.lost += 1
        self._close(index, warn=lambda _: None)
        blame = f"{self._place(index)}, the simulator {crash.event}."
        self.streaks.add(
            index, blame, "The episode is dropped, and it is opened again.", crash.traceback
        )

    def _has_answered(self, index: int, reply: Any) -> bool:
        """Whether a reset or a step gave readings. If not, it reports why."""
        if isinstance(reply, Crashed):
            self._note_crash(index, reply)
        elif isinstance(reply, Diverged):
            self.lost += 1
            blame = self._blame(index, f"the physics broke down ({reply.reason})")
            self.streaks.add(index, blame, "The episode is dropped.")
        return not isinstance(reply, Crashed | Diverged)

    def _checked_step(self, index: int, outcome: Outcome) -> Outcome | Cut | None:
        if not self._checked:
            return outcome
        readings: dict[str, Any] = {self._labels[k]: v for k, v in outcome.observation.items()}
        if self._steps[index] and self._has_rewards:
            readings[REWARD] = outcome.reward
        self.monotony.look(readings, outcome.is_terminal)
        if self._steps[index]:
            readings[_DISCOUNT] = outcome.discount
        if not (fault := self._check.look(index, readings, outcome.is_last)):
            return outcome
        self.lost += 1
        if fault.outcome == "mended":
            self.streaks.tell(self._blame(index, fault.flaw), fault.consequence)
        else:
            if fault.sound_steps >= USEFUL_STEPS:
                self.streaks.end(index)
            self.streaks.add(index, self._blame(index, fault.flaw), fault.consequence)
        if fault.outcome in ("cut", "dropped"):
            return Cut() if fault.outcome == "cut" else None
        return outcome._replace(
            observation={key: fault.readings[label] for key, label in self._labels.items()},
            reward=fault.readings.get(REWARD, outcome.reward),
            discount=fault.readings[_DISCOUNT],
            is_last=outcome.is_last or fault.outcome == "ended",
            is_flawed=True,
        )

    def _blame(self, index: int, flaw: str) -> str:
        return f"{self._place(index)}, {flaw}. The fault is the simulator's, not the agent's."

    def _place(self, index: int) -> str:
        return f"In the {self._names[index]}, at step {self._steps[index]} of an episode"


def _copied(observation: Observation) -> Observation:
    """An environment may write its next observation into the same arrays."""
    return {key: np.array(value) for key, value in observation.items()}
