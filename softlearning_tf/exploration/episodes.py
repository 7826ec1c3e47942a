"""MAX's real episodes, whose rewards are those of a task and never the environment's."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dreamer_tf.engine.collector import PoolCollector, Trajectory
from dreamer_tf.envs.pool import EnvironmentPool, Outcome
from softlearning_tf.exploration.environments import STATE

_NO_KEY = np.zeros(2, np.int64)


class Transition(NamedTuple):
    state: np.ndarray
    action: np.ndarray
    following: np.ndarray


def collector_of(
    env: EnvironmentPool,
    act: Callable[[np.ndarray], np.ndarray | None],
    seed: Callable[[], int],
    frames: list[np.ndarray] | None = None,
    score: Callable[..., tuple[float, bool]] | None = None,
) -> PoolCollector:
    """Collects from one environment.

    Args:
        act: From a state to an action, or to None, which ends the episode.
        seed: That of the episode which begins now.
        frames: Gets those of the newest episode.
        score: From a state, an action and the next state, to the reward and whether it is the last.
    """

    def convert(_: int, outcome: Outcome, action: np.ndarray | None) -> Outcome:
        if frames is not None:
            frames[0 if action is None else len(frames) :] = [env.render(0)]
        if action is None or not score:
            return outcome
        reward, ends = score(state_of(collector), action, outcome.observation[STATE])
        reward = np.nan if outcome.is_flawed else reward  # It would be that of a stand-in.
        return outcome._replace(reward=reward, is_last=outcome.is_last or ends)

    collector = PoolCollector(
        env,
        lambda seen, *_: None if (action := act(seen[STATE][0])) is None else action[None],
        lambda _: seed(),
        lambda: _NO_KEY,
        convert,
    )
    return collector


def state_of(collector: PoolCollector) -> np.ndarray:
    """The present one. It begins an episode if none is under way."""
    collector.receive()
    assert collector.first
    return collector.first.steps[-1].observation[STATE]


def last_transition(episode: Trajectory[Outcome]) -> Transition:
    before, after = (step.observation[STATE] for step in episode.steps[-2:])
    return Transition(before, episode.actions[-1], after)
