"""The SAC family's batches: n-step or relabelled transitions, with their outliers bounded."""

import numpy as np

from dreamer_tf.envs.goals import INFO
from dreamer_tf.replay.bounds import REWARD, OutlierBounds
from softlearning_tf.algorithms.hindsight import Hindsight
from softlearning_tf.algorithms.pool import (
    DISCOUNTS,
    NEXT_OBSERVATIONS,
    OBSERVATIONS,
    Arrays,
    ReplayPool,
)

_ENV_DISCOUNTS = "env_discounts"  # The environment's own. In a terminal row it is 1, and unused.


class Transitions:
    """Writes raw episodes to a pool, and samples what learning reads of them.

    A batch holds `observations/*`, `next_observations/*`, `action`, `reward`, `is_terminal`, and
    as `DISCOUNTS` the factor on the value of what follows a row that is not terminal.

    Args:
        steps: Each row of a batch stands for so many, but ends with its episode.
        hindsight: That of the same pool. It needs `steps` to be 1.
    """

    def __init__(
        self,
        pool: ReplayPool,
        bounds: OutlierBounds,
        discount: float,
        steps: int = 1,
        hindsight: Hindsight | None = None,
    ) -> None:
        self._pool, self._bounds, self._hindsight = pool, bounds, hindsight
        self._discount, self._steps = np.float32(discount), steps

    def add_episode(self, observations: Arrays, steps: Arrays) -> None:
        """`steps` has the `action`, `reward`, `discount` and any `INFO` that led to each row."""
        is_terminal = steps["discount"] == 0
        columns = {
            "action": steps["action"],
            "reward": steps["reward"],
            "is_terminal": is_terminal,
            _ENV_DISCOUNTS: np.where(is_terminal, np.float32(1), steps["discount"]),
        }
        if self._hindsight:
            columns[INFO] = steps.get(INFO, np.zeros(len(is_terminal), "S1"))
        self._pool.add_episode(observations, columns)

    def sample(self, draws: np.ndarray) -> Arrays:
        """A row for each large random number."""
        pool, bounds = self._pool, self._bounds
        first = last = pool.drawn(draws)
        later_rewards, discounts = [], self._discount * pool.column(_ENV_DISCOUNTS, first)
        for _ in range(self._steps - 1):
            goes_on = ~(pool.is_last(last) | pool.column("is_terminal", last))
            last = last + goes_on
            rewards = bounds.bounded(REWARD, pool.column("reward", last))
            later_rewards.append(np.where(goes_on, discounts * rewards, 0))
            discounts[goes_on] *= self._discount * pool.column(_ENV_DISCOUNTS, last)[goes_on]
        if self._hindsight:
            batch = self._hindsight.sample(draws)
        else:
            batch = pool.take(first, last) | {"is_terminal": pool.column("is_terminal", last)}
        batch["reward"] = sum(later_rewards, bounds.bounded(REWARD, batch["reward"]))
        batch = {key: rows for key, rows in batch.items() if key not in (_ENV_DISCOUNTS, INFO)}
        return bounds.apply(batch, OBSERVATIONS, NEXT_OBSERVATIONS) | {DISCOUNTS: discounts}
