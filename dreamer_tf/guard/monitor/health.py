"""Tracks gradient norms, to detect a divergence in which all numbers stay finite."""

import collections
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dreamer_tf.guard.config import GuardConfig

PATIENCE = 50  # Updates for which a norm must stay too high.
_STEADY = 1.5  # A median that grows faster than this from one stretch to the next is not trusted.
_DRIFT = 1000  # Nor is one this far above the run's first norm, however slowly it got there.
_HISTORY = 1000

Levels = dict[str, float]  # A typical gradient norm for each optimiser.


class Health:
    """Decides how large each optimiser's gradient norm may be in the next update.

    Attributes:
        history: Recent rows `[update, norms, loss scales]`, with None for what was not finite.
        largest_reward: The largest magnitude of a reward in the accepted batches.
        levels: The median norms at the last healthy snapshot, or else the first ones seen.
    """

    def __init__(self, optimizers: Sequence[str], config: GuardConfig) -> None:
        self.optimizers, self._config = list(optimizers), config
        self.history = collections.deque[list[Any]](maxlen=max(_HISTORY, config.snapshot_every))
        self.levels: Levels = {}
        self._first: Levels = {}
        self.largest_reward = 0.0
        self._too_high = dict.fromkeys(optimizers, 0)  # Updates in a row.

    def note_rewards(self, rewards: np.ndarray) -> None:
        """Tracks the largest reward, since large rewards rightly make large gradients."""
        self.largest_reward = max(self.largest_reward, float(np.abs(rewards).max()))

    def limits(self) -> np.ndarray:
        """Returns the largest gradient norm that each optimiser may have next, as float32."""
        ceiling = self._config.divergence_norm
        limits = [
            min(ceiling, self._threshold(name)) if count >= PATIENCE - 1 else ceiling
            for name, count in self._too_high.items()
        ]
        return np.array(limits, np.float32)

    def has_lasted(self) -> bool:
        """Whether some norm has been too high for so long that its limit is lowered."""
        return max(self._too_high.values()) >= PATIENCE - 1

    def record(self, update: int, norms_and_scales: np.ndarray, accepted: bool) -> None:
        rows = norms_and_scales.tolist()
        norms, scales = ([v if math.isfinite(v) else None for v in row] for row in rows)
        self.history.append([update, norms, scales])
        for name, norm in zip(self.optimizers, norms, strict=True):
            if accepted and norm is not None:
                self._first.setdefault(name, norm)
                self.levels.setdefault(name, norm)
                too_high = norm > self._threshold(name)
                self._too_high[name] = self._too_high[name] + 1 if too_high else 0

    def medians(self, updates: int) -> Levels:
        """Returns each optimiser's median gradient norm over the last `updates`.

        An optimiser that always overflowed is left out. One that never ran keeps its level.
        """
        rows, levels = list(self.history)[-updates:], {}
        for index, name in enumerate(self.optimizers):
            if norms := [row[1][index] for row in rows if row[1][index] is not None]:
                levels[name] = statistics.median(norms)
            elif all(row[2][index] is None for row in rows):
                levels[name] = self.levels.get(name, 0)
        return levels

    def is_steady(self, before: Levels, after: Levels) -> bool:
        """Whether the median norms have stayed level from the stretch `before` to `after`."""
        for name in self.optimizers:
            earlier, later = before.get(name, 0), after.get(name, math.inf)
            ceiling = min(self._threshold(name), _DRIFT * self._usual(self._first.get(name, 0)))
            if later > _STEADY * self._usual(earlier) or max(earlier, later) > ceiling:
                return False
        return True

    def start_from(self, levels: Levels) -> None:
        """Takes over a snapshot's levels after a rollback."""
        self.levels = dict(levels)
        self._too_high = dict.fromkeys(self.optimizers, 0)

    def state(self) -> dict[str, Any]:
        return {
            "history": list(self.history),
            "levels": dict(self.levels),
            "first": dict(self._first),
            "largest_reward": self.largest_reward,
            "too_high": dict(self._too_high),
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        self.history.clear()
        self.history.extend(state["history"])
        self.levels, self.largest_reward = dict(state["levels"]), state["largest_reward"]
        self._first = dict(state["first"])
        self._too_high = {name: state["too_high"][name] for name in self.optimizers}

    def _usual(self, level: float) -> float:
        return max(1.0, level, self.largest_reward**2)

    def _threshold(self, name: str) -> float:
        return self._config.divergence_factor * self._usual(self.levels.get(name, 0))
