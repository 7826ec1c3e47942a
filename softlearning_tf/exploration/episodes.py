"""Collects real transitions from MAX's one environment."""

from collections.abc import Callable

import numpy as np

from dreamer_tf.engine.collector import ArenaCollector
from dreamer_tf.engine.evaluation import Film
from softlearning_tf.exploration.buffer import STATE
from softlearning_tf.exploration.environments import MaxEnvironment


class TransitionCollector(ArenaCollector):
    """Steps the environment one transition at a time, and films it if `record` is set.

    Args:
        act: From a state to an action, or to None, which ends the episode.
        seed: Returns the seed of the episode which begins now.
    """

    def __init__(
        self,
        env: MaxEnvironment,
        act: Callable[[np.ndarray], np.ndarray | None],
        seed: Callable[[], int],
        record: bool = False,
    ) -> None:
        self.film = Film(env)
        super().__init__(
            env,
            lambda seen, *_: None if (action := act(seen[STATE][0])) is None else action[None],
            lambda _: seed(),
            lambda: np.zeros(2, np.int64),  # No action draws from the key.
            convert=self.film if record else None,
        )

    def current_state(self) -> np.ndarray:
        """Returns the state that awaits an action. It begins an episode if none is under way."""
        self.begin()
        assert self.waiting
        return self.waiting.observation[STATE][0]

    def transition(self) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
        """Steps, and returns the state, action and next state, unless a fault ends the episode."""
        state, steps = self.current_state(), self.step()
        return (state, steps.action[0], steps.observation[STATE][0]) if steps else None
