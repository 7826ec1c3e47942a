"""A simulated robot that runs by the clock: a point on a plane, pushed towards a goal at 20 Hz.

It keeps moving under its last command whether or not the next has come, as a real one would.
"""

import math
import time
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np

PERIOD, STEPS = 0.05, 60
_FORCE, _DRAG = 6.0, 3.0


class Robot(gym.Env[np.ndarray, np.ndarray]):
    """Pays up to 1 a step for being near the goal.

    A command is late if it comes more than a period after the observation that it answers was due.
    `info` counts the late ones of the episode.

    Args:
        clocked: Without it, steps take no time and none is late.
    """

    metadata: ClassVar[dict[str, Any]] = {"render_modes": []}  # type: ignore[misc]

    def __init__(self, clocked: bool = True) -> None:
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (4,))
        self.action_space = gym.spaces.Box(-1, 1, (2,))
        self._clocked = clocked

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, Any]:
        super().reset(seed=seed)
        self._offset, self._speed = self.np_random.uniform(-1, 1, 2), np.zeros(2)
        self._command, self._late, self._tick = np.zeros(2), 0, time.monotonic()
        return self._observation(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        missed = math.floor((time.monotonic() - self._tick) / PERIOD) if self._clocked else 0
        for _ in range(missed):
            self._advance()
        self._command, self._late = action, self._late + (missed > 0)
        self._advance()
        if self._clocked:
            time.sleep(max(0, self._tick - time.monotonic()))
        reward = math.exp(-3 * float(np.linalg.norm(self._offset)))
        return self._observation(), reward, False, False, {"late": self._late}

    def _advance(self) -> None:
        self._speed += PERIOD * (_FORCE * self._command - _DRAG * self._speed)
        self._offset += PERIOD * self._speed
        self._tick += PERIOD

    def _observation(self) -> np.ndarray:
        return np.concatenate([self._offset, self._speed], dtype=np.float32)


def make(clocked: bool = True) -> gym.Env[np.ndarray, np.ndarray]:
    return gym.wrappers.TimeLimit(Robot(clocked), STEPS)
