"""SAC's episodes: how they are seeded and filmed, and their form in the pool."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from dreamer_tf.engine.collector import Act, PoolCollector, Trajectory
from dreamer_tf.engine.driver import Work
from dreamer_tf.engine.evaluation import play
from dreamer_tf.envs.goals import INFO, encoded_info
from dreamer_tf.envs.pool import EnvironmentPool, Outcome
from dreamer_tf.guard.update.program import Refused

Episode = Trajectory[Outcome]


def collector_of(
    env: EnvironmentPool,
    act: Act,
    key: Callable[[], np.ndarray],
    recover: Callable[[Refused], None] | None = None,
    episodes: float = math.inf,
    frames: list[np.ndarray] | None = None,
    keeps_info: bool = False,
) -> PoolCollector:
    """A step's `key` also seeds an episode that it starts. `frames` gets those of the newest.

    Args:
        keeps_info: Whether a step's `info` also holds itself whole, as hindsight needs it.
    """

    def convert(_: int, outcome: Outcome, action: np.ndarray | None) -> Outcome:
        if frames is not None:
            frames.clear() if action is None else frames.append(env.render(0))
        whole = {INFO: encoded_info(outcome.info)} if keeps_info else {}
        return outcome._replace(info=_numbers(outcome.info) | whole)

    return PoolCollector(env, act, lambda _: int(key()[0] % 2**31), key, convert, recover, episodes)


def rollout(
    env: EnvironmentPool,
    act: Act,
    key_at: Callable[[int], np.ndarray],
    recover: Callable[[Refused], None] | None = None,
    frames: list[np.ndarray] | None = None,
) -> Work[Episode]:
    """One whole episode. One that is lost starts again, with the keys of later steps."""
    collector: PoolCollector = collector_of(
        env, act, lambda: key_at(collector.count), recover, 1, frames
    )
    [episode] = yield from play(collector, 1)
    return episode


def arrays_of(episode: Episode) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """An episode's observations and transitions, as `Transitions.add_episode` takes them."""
    rows, following = [step.observation for step in episode.steps], episode.steps[1:]
    discounts = [0 if step.is_terminal else step.discount for step in following]
    infos = (
        {INFO: np.array([step.info[INFO] for step in following])}
        if INFO in following[0].info
        else {}
    )
    return {key: np.stack([row[key] for row in rows]) for key in rows[0]}, infos | {
        "action": np.array(episode.actions, np.float32),
        "reward": np.array([step.reward for step in following], np.float32),
        "discount": np.array(discounts, np.float32),
    }


def _numbers(info: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    numbers: dict[str, Any] = {}
    for key, value in info.items():
        if isinstance(value, Mapping):
            numbers |= _numbers(value, f"{prefix}{key}/")
        elif isinstance(value, int | float | np.generic | np.ndarray):
            array = np.array(value).ravel()
            if array.size and array.dtype.kind in "biuf":
                numbers[f"{prefix}{key}"] = array
    return numbers
