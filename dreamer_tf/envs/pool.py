"""Several environments side by side, with a check on all that crosses to or from them."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from dreamer_tf.envs.workers import Opener, Worker, start_worker
from dreamer_tf.errors import NumericalFault

Observation = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Actions:
    """The vectors that an environment takes: one-hot if `discrete`, and otherwise in [-1, 1]."""

    size: int
    discrete: bool

    def random(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Uniform actions, `[count, size]`."""
        if self.discrete:
            return np.eye(self.size, dtype=np.float32)[rng.integers(self.size, size=count)]
        return rng.uniform(-1, 1, (count, self.size)).astype(np.float32)


class Outcome(NamedTuple):
    """What followed an action. `discount` is the environment's own, or else 0 at a real end."""

    observation: Observation
    reward: float
    discount: float
    is_last: bool


class EnvironmentPool:
    """`size` copies of an environment, addressed by index.

    Args:
        role: Such as `training`; part of each environment's name in messages.
        parallel: `none`, `thread` or `process`.
        timeout: Seconds to wait for a thread or process.
        check_stop: Called each second of such a wait, which it may end by raising.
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
    ) -> None:
        self._check_stop = check_stop
        self.role, self.size = role, size
        self._warn: Callable[[str], None] | None = warn
        self._steps = [0] * size
        self._workers: list[Worker] = []
        with contextlib.ExitStack() as stack:
            for index in range(size):
                worker = start_worker(opener, f"{role} environment {index}", parallel, timeout)
                stack.callback(worker.close)
                self._workers.append(worker)
                worker.send("open")
            (observations, space), *_ = [
                worker.receive(self._check_stop) for worker in self._workers
            ]
            self.close = stack.pop_all().close
        self.observation_shapes = {key: part.shape for key, part in observations.items()}
        discrete = isinstance(space, gym.spaces.Discrete)
        self.actions = Actions(int(space.n) if discrete else math.prod(space.shape), discrete)

    def reset(self, seeds: Mapping[int, int]) -> dict[int, Observation]:
        """Starts an episode in each environment that has a seed."""
        observations = {}
        for index, (observation, _) in self._ask("reset", seeds).items():
            self._steps[index] = 0
            observations[index] = self._checked(index, observation)
        return observations

    def step(self, actions: Mapping[int, np.ndarray]) -> dict[int, Outcome]:
        """Advances each environment that has an action. If one is not finite, none advances."""
        for index, action in actions.items():
            self._require_finite(index, "the action", action)
        outcomes = {}
        for index, reply in self._ask("step", actions).items():
            observation, reward, terminated, truncated, info = reply
            self._steps[index] += 1
            discount = float(info.get("discount", not terminated))
            self._require_finite(index, "the reward", reward)
            self._require_finite(index, "the discount", discount)
            observation = self._checked(index, observation)
            outcomes[index] = Outcome(observation, reward, discount, terminated or truncated)
        return outcomes

    def _ask(self, request: str, arguments: Mapping[int, Any]) -> dict[int, Any]:
        for index, argument in arguments.items():
            self._workers[index].send(request, argument)
        return {index: self._workers[index].receive(self._check_stop) for index in arguments}

    def _checked(self, index: int, observation: Observation) -> Observation:
        # A copy, since an environment may write its next observation into the same arrays.
        observation = {key: np.array(value) for key, value in observation.items()}
        for key, value in observation.items():
            if value.dtype.kind == "f":
                self._require_finite(index, f"the observation {key}", value)
        if self._warn and "image" in observation and not np.ptp(observation["image"]):
            self._warn(
                f"The {self._workers[index].name} gave a blank frame. If the renderer is at fault, "
                "nothing can be learnt; try another MUJOCO_GL, such as osmesa."
            )
            self._warn = None
        return observation

    def _require_finite(self, index: int, what: str, value: np.ndarray | float) -> None:
        good = np.abs(np.ravel(value)) <= np.finfo(np.float32).max  # Replay stores float32.
        if not good.all():
            entry = int(np.argmin(good))
            raise NumericalFault(
                f"In the {self._workers[index].name}, at step {self._steps[index]} of an episode, "
                f"{what} is not finite: entry {entry} is {np.ravel(value)[entry]}."
            )
