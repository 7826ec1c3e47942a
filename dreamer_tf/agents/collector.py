"""Steps a pool of environments under a policy, and assembles their episodes."""

from collections.abc import Callable, Mapping

import numpy as np

from dreamer_tf import seeds
from dreamer_tf.agents.episodes import Episode
from dreamer_tf.envs.pool import EnvironmentPool, Observation

# Observations `[N, ...]`, `is_first` `[N]` and a noise key, to actions `[N, A]`.
Act = Callable[[Mapping[str, np.ndarray], np.ndarray, np.ndarray], np.ndarray]


class Collector:
    """Every environment starts a new episode at the first `step`, and after losing one.

    Args:
        once: Whether an environment rests after it has finished an episode.
    """

    def __init__(self, pool: EnvironmentPool, act: Act, seed: int, *, once: bool = False) -> None:
        self._pool, self._act, self._seed, self._once = pool, act, seed, once
        self._rows: dict[int, list[Episode]] = {}  # Of the episodes under way, by environment.
        self._observations: dict[int, Observation] = {}
        self._resting: set[int] = set()

    @property
    def is_done(self) -> bool:
        return len(self._resting) == self._pool.size

    @property
    def open_transitions(self) -> int:
        """Actions in the episodes under way."""
        return sum(len(rows) - 1 for rows in self._rows.values())

    def abandon(self) -> None:
        """Drops the episodes under way."""
        self._rows.clear()

    def step(self, *counters: int) -> list[Episode]:
        """Takes one action in each environment, and returns the episodes that this ends.

        Args:
            counters: Decide this step's random numbers; they must differ from step to step.
        """
        pool, indices = self._pool, range(self._pool.size)
        is_first = np.array([i not in self._rows and i not in self._resting for i in indices])
        episode_seeds = {
            index: seeds.integer(self._seed, f"{pool.role} episode", index, *counters)
            for index in indices
            if is_first[index]
        }
        for index, observation in pool.reset(episode_seeds).items():
            self._rows[index] = []
            self._record(index, observation, np.zeros(pool.actions.size), 0.0, 1.0)

        batch = {
            key: np.stack([self._observations[index][key] for index in indices])
            for key in self._observations[0]
        }
        actions = self._act(
            batch, is_first, seeds.key(self._seed, f"{pool.role} action", *counters)
        )

        finished = []
        for index, outcome in pool.step({i: actions[i] for i in sorted(self._rows)}).items():
            if outcome is None:
                del self._rows[index]
                continue
            self._record(
                index, outcome.observation, actions[index], outcome.reward, outcome.discount
            )
            if outcome.is_last:
                rows = self._rows.pop(index)
                if self._once:
                    self._resting.add(index)
                finished.append({key: np.stack([row[key] for row in rows]) for key in rows[0]})
        return finished

    def _record(
        self,
        index: int,
        observation: Observation,
        action: np.ndarray,
        reward: float,
        discount: float,
    ) -> None:
        self._observations[index] = observation
        transition = {"action": action, "reward": reward, "discount": discount}
        self._rows[index].append(
            observation | {key: np.asarray(value, np.float32) for key, value in transition.items()}
        )
