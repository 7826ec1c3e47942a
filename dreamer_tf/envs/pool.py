"""Several environments side by side, with a check on all that crosses to or from them."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from dreamer_tf import seeds
from dreamer_tf.envs.actions import Actions
from dreamer_tf.envs.faults import FaultStreaks, flaw_in
from dreamer_tf.envs.workers import Diverged, Opener, Worker, start_worker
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
        timeout: Seconds to wait for a thread or process.
        check_stop: Called each second of such a wait, which it may end by raising.
        max_faults: Episodes in a row that an environment may spoil; one more stops the run.
        checked: Whether observations and rewards must be finite. Actions always must.

    Attributes:
        faults: Episodes lost so far, to non-finite numbers or to physics that broke down.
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
    ) -> None:
        self._check_stop = check_stop
        self.role, self.size = role, size
        self.faults = 0
        self._warn, self._checked = warn, checked
        self._warned_of_blank_frame = False
        self._streaks = FaultStreaks(size, max_faults, warn)
        self._steps = [0] * size
        self._workers: list[Worker] = []
        with contextlib.ExitStack() as stack:
            for index in range(size):
                worker = start_worker(opener, f"{role} environment {index}", parallel, timeout)
                stack.callback(worker.close)
                self._workers.append(worker)
                worker.send("open")
            (observations, space, self.metadata), *_ = [
                worker.receive(self._check_stop) for worker in self._workers
            ]
            self.close = stack.pop_all().close
        self.observation_spaces = dict(observations.items())
        self.actions = Actions.of(space)

    def reset(self, episode_seeds: Mapping[int, int]) -> dict[int, Observation]:
        """Starts an episode in each environment that has a seed, trying others if that fails."""
        observations: dict[int, Observation] = {}
        while episode_seeds:
            for index, reply in self._ask("reset", episode_seeds).items():
                self._steps[index] = 0
                if self._is_sound(index, reply):
                    observations[index] = self._copied(index, reply[0])
            failed = episode_seeds.keys() - observations.keys()
            episode_seeds = {i: seeds.integer(episode_seeds[i], "again") for i in sorted(failed)}
        return observations

    def step(self, actions: Mapping[int, np.ndarray]) -> dict[int, Outcome | None]:
        """Advances each environment that has an action. If one is not finite, none advances.

        An environment that spoils its episode gives None, and must be reset.

        Raises:
            Unrecoverable: It has done so too often.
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
        return self._ask("render", {index: None})[index]

    def _ask(self, request: str, arguments: Mapping[int, Any]) -> dict[int, Any]:
        for index, argument in arguments.items():
            self._workers[index].send(request, argument)
        return {index: self._workers[index].receive(self._check_stop) for index in arguments}

    def _is_sound(self, index: int, reply: Any) -> bool:
        """Judges the reply to a reset or a step, and reports what is wrong with it."""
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
        self.faults += 1
        blame = f"{self._place(index)}, {flaw}. The fault is the simulator's, not the agent's."
        self._streaks.add(index, blame, "The episode is dropped.")
        return False

    def _place(self, index: int) -> str:
        return f"In the {self._workers[index].name}, at step {self._steps[index]} of an episode"

    def _copied(self, index: int, observation: Observation) -> Observation:
        """An environment may write its next observation into the same arrays."""
        observation = {key: np.array(value) for key, value in observation.items()}
        image = observation.get("image", np.zeros(0))
        if image.ndim > 1 and not (self._warned_of_blank_frame or image.min() < image.max()):
            self._warn(
                f"The {self._workers[index].name} gave a blank frame. If the renderer is at fault, "
                "nothing can be learnt; try another MUJOCO_GL, such as osmesa."
            )
            self._warned_of_blank_frame = True
        return observation
