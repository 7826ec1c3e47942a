"""A point in a plane with four goals, which shows whether a policy keeps several modes."""

from typing import Any

import gymnasium as gym
import numpy as np

GOALS = np.array([[5, 0], [-5, 0], [0, 5], [0, -5]], np.float32)
EDGE = 7.0
REACH = 1.0


class MultiGoal(gym.Env[np.ndarray, np.ndarray]):
    """The observation is the position, and the action its change."""

    def __init__(
        self,
        goal_reward: float = 10,
        actuation_cost_coeff: float = 30,
        distance_cost_coeff: float = 1,
        init_sigma: float = 0.1,
    ) -> None:
        self.observation_space = gym.spaces.Box(-EDGE, EDGE, (2,), np.float32)
        self.action_space = gym.spaces.Box(-1, 1, (2,), np.float32)
        self._goal_reward, self._init_sigma = goal_reward, init_sigma
        self._actuation_cost, self._distance_cost = actuation_cost_coeff, distance_cost_coeff

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        return self._move_to(self.np_random.normal(0, self._init_sigma, 2)), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        action = np.clip(action, -1, 1)
        position = self._move_to(self._position + action)
        distance = float(np.linalg.norm(GOALS - position, axis=1).min())
        cost = self._actuation_cost * float(action @ action) + self._distance_cost * distance**2
        reached = distance < REACH
        return position, self._goal_reward * reached - cost, reached, False, {"pos": position}

    def _move_to(self, position: np.ndarray) -> np.ndarray:
        self._position = np.clip(position, -EDGE, EDGE).astype(np.float32)
        return self._position
