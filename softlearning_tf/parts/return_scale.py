"""The divisor that keeps XQC's returns within its critics' support."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np


class ReturnScale:
    """Follows G ← γG + r through each episode, and divides by G's deviation.

    As in FlashSAC, the divisor is also large enough to bring every G so far within ±`bound`.

    Attributes:
        episodes: Those that it has seen.
    """

    def __init__(self, discount: float, bound: float) -> None:
        self._discount, self._bound = discount, bound
        self.episodes, self._count = 0, 0
        self._mean, self._squares, self._largest = 0.0, 0.0, 0.0

    @property
    def divisor(self) -> float:
        deviation = math.sqrt(self._squares / max(self._count, 1) + 1e-8)
        return max(deviation, self._largest / self._bound)

    def add_episode(self, rewards: np.ndarray) -> None:
        self.episodes += 1
        for value in itertools.accumulate(rewards.tolist(), lambda g, r: self._discount * g + r):
            self._count += 1
            gap = value - self._mean
            self._mean += gap / self._count
            self._squares += gap * (value - self._mean)
            self._largest = max(self._largest, abs(value))

    def state(self) -> dict[str, Any]:
        sums = [self._count, self._mean, self._squares, self._largest]
        return {"episodes": self.episodes, "sums": sums}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.episodes = state["episodes"]
        self._count, self._mean, self._squares, self._largest = state["sums"]
