"""Hindsight experience replay (Andrychowicz et al., 2017): relabels transitions' goals."""

from collections.abc import Collection
from typing import Literal

import numpy as np

from dreamer_tf.envs.goals import INFO, Goals, ScoreGoals, Scores
from dreamer_tf.errors import UsageError
from softlearning_tf.algorithms.pool import NEXT_OBSERVATIONS, OBSERVATIONS, Arrays, ReplayPool

Strategy = Literal["future", "final", "episode", "random"]

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
# Rows whose computed reward is not the usual one. A sparse task's usual row tells nothing.
_LEAST_EVIDENCE, _ENOUGH = 10, 1000


def require_goals(observed: Collection[str], advice: str) -> None:
    if missing := [key for key in (ACHIEVED, DESIRED) if key not in observed]:
        raise UsageError(
            f"Hindsight needs the observation {missing[0]}, but there are only "
            f"{', '.join(observed)}. {advice}"
        )


class Hindsight:
    """Samples a pool, and gives a `share` of the rows another goal. The pool stays as it is.

    Only the goal's part of a reward changes: `compute_reward` for the new goal replaces that for
    the old one. A penalty for a crash or for effort stays, as does a termination by another cause.

    Args:
        strategy: The goal is what was achieved after this row or a later one of its episode, after
            its last, after any of its rows, or after any row of the pool.
    """

    def __init__(self, strategy: Strategy, share: float, score: ScoreGoals) -> None:
        self._strategy, self._share, self._score = strategy, share, score
        self._evidence, self._products = 0, np.zeros((3, 3))

    def sample(self, pool: ReplayPool, draws: np.ndarray) -> Arrays:
        """Returns a row for each large random number, as `ReplayPool.sample` does."""
        rng = np.random.default_rng(draws[:4].tolist())
        batch = pool.take(numbers := pool.drawn(draws))
        first, last = pool.episodes_of(numbers)
        if self._strategy == "random":
            first[:], last[:] = pool.added - pool.size, pool.added - 1
        first = {"future": numbers, "final": last}.get(self._strategy, first)
        sources = rng.integers(first, last + 1)
        if not (rows := np.flatnonzero(rng.random(len(numbers)) < self._share)).size:
            return batch
        chosen = {key: values[rows] for key, values in batch.items()}
        achieved = chosen[NEXT_OBSERVATIONS + ACHIEVED]
        infos = chosen.get(INFO, np.zeros(len(rows), "S1"))
        paid, ended = self._real_scores(chosen, achieved, infos)
        self._check(paid, others := chosen["reward"] - paid)
        goals = pool.following(sources[rows], OBSERVATIONS + ACHIEVED)
        rewards, ends = self._score(Goals(achieved, goals, infos))
        batch[OBSERVATIONS + DESIRED][rows] = batch[NEXT_OBSERVATIONS + DESIRED][rows] = goals
        batch["reward"][rows] = rewards + others
        if ends is not None and ended is not None:
            batch["is_terminal"][rows] = ends | (chosen["is_terminal"] & ~ended)
        return batch

    def _real_scores(self, batch: Arrays, achieved: np.ndarray, infos: np.ndarray) -> Scores:
        """Scores the real goal. If a step changed it, uses the one that explains the reward."""
        before, after = batch[OBSERVATIONS + DESIRED], batch[NEXT_OBSERVATIONS + DESIRED]
        paid, ended = self._score(Goals(achieved, before, infos))
        if (moved := np.flatnonzero((before != after).reshape(len(paid), -1).any(axis=1))).size:
            other, _ = self._score(Goals(achieved[moved], after[moved], infos[moved]))
            errors = np.abs(np.stack([other, paid[moved]]) - batch["reward"][moved])
            paid[moved] = np.where(errors[0] < errors[1], other, paid[moved])
        return paid, ended

    def _check(self, paid: np.ndarray, others: np.ndarray) -> None:
        """Refuses rewards whose remainder depends on the goal, as when a wrapper scales them."""
        if self._evidence > _ENOUGH:
            return
        self._evidence += int((paid != np.median(paid)).sum())
        rows = np.stack([np.ones_like(paid), paid, others], dtype=float)
        self._products += rows @ rows.T
        moments = self._products / self._products[0, 0]
        (own, shared), (_, further) = moments[1:, 1:] - np.outer(moments[0, 1:], moments[0, 1:])
        is_certain = self._evidence >= _LEAST_EVIDENCE and further > 1e-4 * own  # Beyond rounding.
        if is_certain and shared**2 > 0.98 * own * further:
            row = np.argmax(np.abs(others))
            raise UsageError(
                f"The environment's compute_reward gives {paid[row]:.4g} for a step whose reward "
                f"was {paid[row] + others[row]:.4g}, and the difference depends on the goal. "
                "Hindsight needs compute_reward to return all of the goal's reward."
            )
