"""The divisor that keeps XQC's returns within its critics' support."""

import collections
import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

_WINDOW = 1000  # Episodes with a reward.
_RARE = 200  # What comes in fewer than one of so many episodes does not count as recurring.
_SPIKE = 3  # Times the largest return that recurs.


class ReturnScale:
    """Follows G ← γG + r through each episode, and divides by G's deviation.

    As in FlashSAC, the divisor is also large enough to bring every G within ±`bound`. Both are
    taken over the newest episodes that had a reward, without those whose G is a lone spike. The
    critics clip such a G to their support, where it still attracts or deters.

    Attributes:
        episodes: Those that it has seen.
    """

    def __init__(self, discount: float, bound: float) -> None:
        self._discount, self._bound = discount, bound
        self.episodes = 0
        # For each episode: its steps, the sums of G and of G², and the largest |G|.
        self._window = collections.deque[tuple[float, ...]]([(0, 0, 0, 0)], _WINDOW)
        self._divisor: float | None = None

    @property
    def divisor(self) -> float:
        if self._divisor is None:
            rows = np.array(self._window)
            peaks = np.sort(rows[rows[:, 3] > 0, 3])
            if len(peaks) > 1:
                rows = rows[rows[:, 3] <= _SPIKE * peaks[-max(len(peaks) // _RARE, 2)]]
            mean, square = rows[:, 1:3].sum(axis=0) / max(rows[:, 0].sum(), 1)
            deviation = math.sqrt(max(square - mean**2, 0) + 1e-8)
            self._divisor = max(deviation, float(rows[:, 3].max()) / self._bound)
        return self._divisor

    def add_episode(self, rewards: np.ndarray) -> None:
        self.episodes, self._divisor = self.episodes + 1, None
        returns = list(itertools.accumulate(rewards.tolist(), lambda g, r: self._discount * g + r))
        if peak := max(map(abs, returns), default=0):
            self._window.append((len(returns), sum(returns), sum(g * g for g in returns), peak))
        else:  # It pushes no episode out, or the divisor would vanish while rewards stay away.
            steps, total, squares, peak = self._window[-1]
            self._window[-1] = steps + len(returns), total, squares, peak

    def state(self) -> dict[str, Any]:
        return {"episodes": self.episodes, "window": list(map(list, self._window))}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.episodes, self._divisor = state["episodes"], None
        self._window = collections.deque(map(tuple, state["window"]), _WINDOW)
