"""Steps a pool of environments under a policy, and assembles their episodes."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from dreamer_tf import seeds
from dreamer_tf.agents.episode_files import Episode, field
from dreamer_tf.envs.pool import EnvironmentPool, Observation
from dreamer_tf.envs.sensors import Sensor, Sides

# Observations `[N, ...]` by field, `is_first` `[N]` and a noise key, to actions `[N, A]`.
Act = Callable[[Mapping[str, np.ndarray], np.ndarray, np.ndarray], np.ndarray]

_NOT_FOR_LOGS = ("discount", "TimeLimit.truncated")
_LARGEST = 3e38  # TensorBoard takes float32.


class Finished(NamedTuple):
    """An episode of the environment `source`, and the last value of each scalar in its `info`."""

    source: int
    episode: Episode
    info: dict[str, float]

    @property
    def score(self) -> float:
        return float(self.episode["reward"].sum(dtype=np.float64))


@dataclasses.dataclass
class _Open:
    rows: list[Episode] = dataclasses.field(default_factory=list)
    info: dict[str, float] = dataclasses.field(default_factory=dict)


class Collector:
    """Every environment starts a new episode at the first `step`, and after losing one.

    Args:
        episodes: No more than these are started, so that short ones are not favoured. At least one
            for each environment.
        watch: Gets the index and the raw observation of an environment after each of its moves.

    Attributes:
        moved: By environment, the rows of each episode that the last `step` advanced or ended.
    """

    def __init__(
        self,
        pool: EnvironmentPool,
        image_sides: Sides,
        act: Act,
        seed: int,
        episodes: float = np.inf,
        watch: Callable[[int, Observation], None] = lambda index, observation: None,
    ) -> None:
        self._pool, self._act, self._seed, self._wanted = pool, act, seed, episodes
        self._watch = watch
        self._sensors = {
            key: Sensor.of(key, s, image_sides) for key, s in pool.observation_spaces.items()
        }
        self.moved: dict[int, list[Episode]] = {}
        self._open: dict[int, _Open] = {}
        self._observations: dict[int, Observation] = {}

    @property
    def is_done(self) -> bool:
        return self._wanted <= 0

    @property
    def open_transitions(self) -> int:
        """Actions in the episodes under way."""
        return sum(len(episode.rows) - 1 for episode in self._open.values())

    def abandon(self) -> None:
        """Drops the episodes under way."""
        self._open.clear()

    def step(self, *counters: int) -> list[Finished]:
        """Takes one action in each environment, and returns the episodes that this ends.

        Args:
            counters: Decide this step's random numbers; they must differ from step to step.
        """
        pool, indices = self._pool, range(self._pool.size)
        self.moved = {}
        idle = [index for index in indices if index not in self._open]
        starting = idle[: int(min(pool.size, self._wanted - len(self._open)))]
        episode_seeds = {
            index: seeds.integer(self._seed, f"{pool.role} episode", index, *counters)
            for index in starting
        }
        for index, observation in pool.reset(episode_seeds).items():
            self._open[index] = _Open()
            self._record(index, observation, np.zeros(pool.actions.size), 0.0, 1.0)

        batch = {
            key: np.stack([self._observations[index][key] for index in indices])
            for key in self._observations[0]
        }
        is_first = np.array([index in starting for index in indices])
        actions = self._act(
            batch, is_first, seeds.key(self._seed, f"{pool.role} action", *counters)
        )

        finished = []
        for index, outcome in pool.step({i: actions[i] for i in sorted(self._open)}).items():
            if outcome is None:
                del self._open[index]
                continue
            self._record(
                index, outcome.observation, actions[index], outcome.reward, outcome.discount
            )
            self.moved[index] = self._open[index].rows
            self._open[index].info |= _scalars(outcome.info)
            if outcome.is_last:
                rows, info = vars(self._open.pop(index)).values()
                self._wanted -= 1
                episode = {key: np.stack([row[key] for row in rows]) for key in rows[0]}
                finished.append(Finished(index, episode, info))
        return finished

    def _record(
        self, index: int, raw: Observation, action: np.ndarray, reward: float, discount: float
    ) -> None:
        self._watch(index, raw)
        observation = self._observations[index] = {
            field(key): sensor.prepared(raw[key][None])[0] for key, sensor in self._sensors.items()
        }
        transition = {"action": action, "reward": reward, "discount": discount}
        self._open[index].rows.append(
            observation | {key: np.asarray(value, np.float32) for key, value in transition.items()}
        )


def _scalars(info: Mapping[str, Any]) -> dict[str, float]:
    numbers = int | float | np.bool_ | np.integer | np.floating
    values = {k: v[()] if isinstance(v, np.ndarray) else v for k, v in info.items()}
    return {
        str(key): float(value)
        for key, value in values.items()
        if isinstance(value, numbers) and key not in _NOT_FOR_LOGS and abs(float(value)) < _LARGEST
    }
