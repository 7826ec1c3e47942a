"""A pixel task that needs memory, for `scripts/learn v3_recall`."""

from typing import Any

import gymnasium as gym
import numpy as np

SIDE = 48
DELAY = 4


class Recall(gym.Env[np.ndarray, Any]):
    """The first frame is red or green. Four steps later, naming that colour pays 1.

    The frames in between show only the time, whatever the colour and the actions. So the last
    action of a policy without memory is independent of the colour, and earns 1/2 on average.
    """

    def __init__(self) -> None:
        self.observation_space = gym.spaces.Box(0, 255, (SIDE, SIDE, 3), np.uint8)
        self.action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, Any]:
        super().reset(seed=seed)
        self._colour, self._time = int(self.np_random.integers(2)), 0
        return self._frame(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self._time += 1
        is_over = self._time > DELAY
        return self._frame(), float(is_over and action == self._colour), is_over, False, {}

    def _frame(self) -> np.ndarray:
        frame = np.zeros((SIDE, SIDE, 3), np.uint8)
        frame[:, : 8 * self._time, 2] = 255
        if self._time == 0:
            frame[8:-8, 8:-8, self._colour] = 255
        return frame
