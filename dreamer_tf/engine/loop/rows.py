"""Collects episodes as the rows that are stored: an observation, and what led to it."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from dreamer_tf import seeds
from dreamer_tf.engine.collector import Act, PoolCollector, Trajectory
from dreamer_tf.engine.evaluation import last_scalars
from dreamer_tf.envs.goals import INFO, encoded_info
from dreamer_tf.envs.pool import EnvironmentPool, Observation, Outcome
from dreamer_tf.envs.sensors import ObservationSpec, Sides
from dreamer_tf.guard.update.program import Refused
from dreamer_tf.replay.episode_files import Episode, field


class Row(dict[str, np.ndarray]):
    """A row of an episode, by field. It is also the collector's step.

    Attributes:
        raw: The observation as the environment gave it, if that is kept.
        is_flawed: As in `Outcome`.
    """

    def __init__(self, observation: Observation, action: np.ndarray, outcome: Outcome) -> None:
        transition = {"action": action, "reward": outcome.reward, "discount": outcome.discount}
        if outcome.is_flawed:  # float32 may not hold its reward, and nothing learns from it.
            transition["reward"] = 0
        super().__init__(
            observation, **{k: np.asarray(v, np.float32) for k, v in transition.items()}
        )
        self.observation, self.reward, self.is_last = observation, outcome.reward, outcome.is_last
        self.info, self.is_flawed = last_scalars([outcome.info]), outcome.is_flawed
        self.raw: Observation = {}


def collector_of_rows(
    pool: EnvironmentPool,
    image_sides: Sides,
    act: Act,
    seed: int,
    counters: Callable[[], tuple[int, ...]],
    recover: Callable[[Refused], None] | None = None,
    episodes: float = math.inf,
    watch: Callable[[int, Outcome], None] = lambda index, outcome: None,
    keeps_raw: bool = False,
    keeps_info: bool = False,
) -> PoolCollector:
    """A collector whose steps are `Row`s.

    Args:
        counters: Decide a step's random numbers, so they must differ from step to step.
        watch: Gets the index and the raw outcome of an environment after each of its moves.
        keeps_info: Whether rows hold each step's whole `info`, as hindsight needs it.
    """
    sensors = {
        key: ObservationSpec.of(key, s, image_sides) for key, s in pool.observation_spaces.items()
    }

    def row(index: int, outcome: Outcome, action: np.ndarray | None) -> Row:
        watch(index, outcome)
        raw = outcome.observation
        seen = {field(key): sensor.prepared(raw[key][None])[0] for key, sensor in sensors.items()}
        made = Row(seen, np.zeros(pool.actions.size) if action is None else action, outcome)
        made.raw = raw if keeps_raw else {}
        if keeps_info:
            made[INFO] = np.array(encoded_info(outcome.info))
        return made

    return PoolCollector(
        pool,
        act,
        lambda index: seeds.integer(seed, f"{pool.role} episode", index, *counters()),
        lambda: seeds.key(seed, f"{pool.role} action", *counters()),
        row,
        recover,
        episodes,
    )


def episode_of(trajectory: Trajectory[Any]) -> Episode:
    return {key: np.stack([row[key] for row in trajectory.steps]) for key in trajectory.steps[0]}
