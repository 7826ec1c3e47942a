"""Real episodes. An open one is stored as its seed and its actions."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dreamer_tf.envs.pool import EnvironmentPool
from dreamer_tf.runs.video import write_video
from softlearning_tf.exploration.environments import STATE


class Transition(NamedTuple):
    state: np.ndarray
    action: np.ndarray
    following: np.ndarray


class Episode:
    """One episode of `env`, from its reset on.

    Attributes:
        state: The present one.
    """

    def __init__(self, env: EnvironmentPool, seed: int, filmed: bool) -> None:
        self._env, self._seed, self._filmed = env, seed, filmed
        self.state = env.reset({0: seed})[0][STATE]
        self.is_over = False
        self.actions: list[np.ndarray] = []
        self._frames = [env.render(0)] if filmed else []

    def step(self, action: np.ndarray | None) -> Transition | None:
        """Without an action, or if the simulator breaks, the episode is over and gives nothing."""
        outcome = None if action is None else self._env.step({0: action})[0]
        if action is None or outcome is None:
            self.is_over = True
            return None
        transition = Transition(self.state, action, outcome.observation[STATE])
        self.state, self.is_over = transition.following, outcome.is_last
        self.actions.append(action)
        if self._filmed:
            self._frames.append(self._env.render(0))
        return transition

    def save_video(self, path: Path) -> None:
        if self._filmed:
            write_video(path, self._frames, self._env.metadata.get("render_fps"))

    def stored(self) -> dict[str, Any]:
        return {"seed": self._seed, "actions": np.array(self.actions), "state": self.state}

    @classmethod
    def resumed(
        cls, env: EnvironmentPool, stored: Mapping[str, Any], filmed: bool
    ) -> "Episode | None":
        """None if the same actions lead elsewhere, as in an environment that ignores its seed."""
        episode = cls(env, stored["seed"], filmed)
        for action in stored["actions"]:
            episode.step(action)
            if episode.is_over:
                return None
        return episode if np.array_equal(episode.state, stored["state"]) else None
