"""Gymnasium wrappers that give every environment the interface that agents expect."""

from typing import Any

import gymnasium as gym
import numpy as np


class ActionRepeat(gym.Wrapper[Any, Any, Any, Any]):
    """Holds each action for `count` steps, or until the episode ends, and sums the rewards."""

    def __init__(self, env: gym.Env[Any, Any], count: int) -> None:
        super().__init__(env)
        self._count = count

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        total = 0.0
        for _ in range(self._count):
            observation, reward, terminated, truncated, info = self.env.step(action)
            total += float(reward)
            if terminated or truncated:
                break
        return observation, total, terminated, truncated, info


class RenderedImage(gym.ObservationWrapper[Any, Any, Any]):
    """Adds a frame as `image`. Outside `ActionRepeat`, it renders only the frames that are used."""

    def __init__(self, env: gym.Env[Any, Any], side: int) -> None:
        super().__init__(env)
        assert isinstance(env.observation_space, gym.spaces.Dict)
        image = gym.spaces.Box(0, 255, (side, side, 3), np.uint8)
        self.observation_space = gym.spaces.Dict({**env.observation_space.spaces, "image": image})

    def observation(self, observation: dict[str, np.ndarray]) -> dict[str, Any]:
        return observation | {"image": self.env.render()}


class VectorActions(gym.ActionWrapper[Any, np.ndarray, Any]):
    """Takes float vectors: one-hot for a `Discrete` space, and otherwise in [-1, 1].

    That range maps linearly to finite bounds. Entries without such bounds pass through.
    """

    def action(self, action: np.ndarray) -> Any:
        space = self.env.action_space
        if isinstance(space, gym.spaces.Discrete):
            return int(space.start + np.argmax(action))
        assert isinstance(space, gym.spaces.Box)
        bounded = np.isfinite(space.low) & np.isfinite(space.high)
        low, high = np.where(bounded, space.low, -1), np.where(bounded, space.high, 1)
        return ((high + low) / 2 + action.reshape(space.shape) * (high - low) / 2).astype(
            space.dtype
        )
