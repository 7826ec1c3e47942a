"""Several environments side by side, with a check on all that crosses to or from them."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from dreamer_tf import seeds
from dreamer_tf.envs.actions import Actions
from dreamer_tf.envs.faults import FaultStreaks, FrameWatch, flaw_in
from dreamer_tf.envs.workers import Crashed, Diverged, Opener, Patience, Worker, start_worker
from dreamer_tf.errors import NumericalFault

Observation = dict[str, np.ndarray]


class Outcome(NamedTuple):
    """What followed an action. `discount` is the environment's own, or else 0 at a real end."""

    observation: Observation
    reward: float
    discount: float
    is_last: bool
    is_terminal: bool
    info: Mapping[str, Any]


class EnvironmentPool:
    """`size` copies of an environment, addressed by index.

    Args:
        role: Such as `training`; part of each environment's name in messages.
        parallel: `none`, `thread` or `process`.
        timeout: Seconds to wait for any one answer, before a `SimulatorError`; 0 for no limit.
        check_stop: Called during a wait of more than a second, perhaps from another thread, and
            may end it by raising a `RunError`. A deferred stop signal ends such a wait anyway.
        max_faults: Episodes in a row that an environment may spoil; one more stops the run.
        checked: Whether observations and rewards must be finite. Actions always must.
        first_number: That of the first environment in messages, if other pools share the role.

    Attributes:
        reset_infos: The `info` of each environment's last reset.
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
        first_number: int = 0,
    ) -> None:
        self._opener, self._parallel = opener, parallel
        self._copies = itertools.count()
        self._patience = Patience(timeout, check_stop)
        self.role, self.size = role, size
        self._lost, self._is_waiting = 0, False
        self.reset_infos: dict[int, Mapping[str, Any]] = {}
        self._warn, self._checked = warn, checked
        self._streaks = FaultStreaks(size, max_faults, warn)
        self._steps = [0] * size
        self._names = [f"{role} environment {first_number + index}" for index in range(size)]
        self._workers: dict[int, Worker] = {}  # One that has crashed is absent until its reset.
        with contextlib.ExitStack() as stack:
            stack.callback(self.close)
            replies = [self._required(*item) for item in self._open(range(size)).items()]
            stack.pop_all()
        observations, space, self.metadata = replies[0]
        self.observation_spaces = dict(observations.items())
        self._frames = FrameWatch(self.observation_spaces, warn)
        self.actions = Actions.of(space)

    @property
    def faults(self) -> int:
        """Episodes lost so far: to non-finite numbers, broken physics, a crash, or a hang."""
        return self._lost + self._is_waiting

    def reset(self, episode_seeds: Mapping[int, int]) -> dict[int, Observation]:
        """Starts an episode in each environment that has a seed, trying others if that fails."""
        observations: dict[int, Observation] = {}
        while episode_seeds:
            for index in episode_seeds:
                self._steps[index] = 0
            for index, reply in self._open(episode_seeds.keys() - self._workers.keys()).items():
                if isinstance(reply, Crashed):
                    self._note_crash(index, reply)
            ready = {index: seed for index, seed in episode_seeds.items() if index in self._workers}
            for index, reply in self._ask("reset", ready).items():
                if self._is_sound(index, reply):
                    observations[index] = self._copied(index, reply[0])
                    self.reset_infos[index] = reply[1] or {}
            failed = episode_seeds.keys() - observations.keys()
            episode_seeds = {i: seeds.integer(episode_seeds[i], "again") for i in sorted(failed)}
        return observations

    def step(self, actions: Mapping[int, np.ndarray]) -> dict[int, Outcome | None]:
        """Advances each environment that has an action. If one is not finite, none advances.

        An environment that spoils its episode, or crashes, gives None and must be reset.

        Raises:
            Unrecoverable: It has spoilt too many episodes in a row.
            SimulatorError: The last of those was a crash, or it gives no answer.
        """
        for index, action in actions.items():
            if flaw := flaw_in({"the action": action}):
                raise NumericalFault(f"{self._place(index)}, {flaw}.")
        outcomes: dict[int, Outcome | None] = dict.fromkeys(actions)
        for index, reply in self._ask("step", actions).items():
            self._steps[index] += 1
            if self._is_sound(index, reply):
                observation, reward, terminated, truncated, info = reply
                discount, is_last = (
                    float(info.get("discount", not terminated)),
                    terminated or truncated,
                )
                outcomes[index] = Outcome(
                    self._copied(index, observation), reward, discount, is_last, terminated, info
                )
                if is_last:
                    self._streaks.end(index)
        return outcomes

    def render(self, index: int) -> np.ndarray:
        return self._required(index, self._ask("render", {index: None})[index])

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
        replies = {index: self._workers[index].receive() for index in arguments}
        self._is_waiting = False
        return replies

    def _required(self, index: int, reply: Any) -> Any:
        if isinstance(reply, Crashed):
            raise reply.error(self._names[index])
        return reply

    def _note_crash(self, index: int, crash: Crashed) -> None:
        self._lost += 1
        self._close(index, warn=lambda _: None)
        blame = f"{self._place(index)}, the simulator {crash.event}."
        self._streaks.add(
            index, blame, "The episode is dropped, and it is opened again.", crash.traceback
        )

    def _is_sound(self, index: int, reply: Any) -> bool:
        """Judges the reply to a reset or a step, and reports what is wrong with it."""
        if isinstance(reply, Crashed):
            self._note_crash(index, reply)
            return False
        if isinstance(reply, Diverged):
            flaw: str | None = f"the physics broke down ({reply.reason})"
        elif self._checked:
            observation, *rest, info = reply
            values = {f"the observation {key}": value for key, value in observation.items()}
            if rest:
                values |= {"the reward": rest[0], "the discount": info.get("discount", 1)}
            flaw = flaw_in(values)
        else:
            return True
        if flaw is None:
            return True
        self._lost += 1
        blame = f"{self._place(index)}, {flaw}. The fault is the simulator's, not the agent's."
        self._streaks.add(index, blame, "The episode is dropped.")
        return False

    def _place(self, index: int) -> str:
        return f"In the {self._names[index]}, at step {self._steps[index]} of an episode"

    def _copied(self, index: int, observation: Observation) -> Observation:
        """An environment may write its next observation into the same arrays."""
        observation = {key: np.array(value) for key, value in observation.items()}
        self._frames.look(self._names[index], observation)
        return observation
