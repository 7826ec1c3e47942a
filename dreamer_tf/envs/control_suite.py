"""The DeepMind Control Suite as a Gymnasium environment. Choose a renderer before importing it."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from dm_control import suite

_IMAGE_SIDE = 64
_UNBOUNDED = 1e10  # MuJoCo's stand-in for "no limit".

Observation = dict[str, np.ndarray]


def tasks() -> dict[str, tuple[str, str]]:
    """Domain and task for each name. `cup` is the original's short form of `ball_in_cup`."""
    named = {f"dmc_{domain}_{task}": (domain, task) for domain, task in suite.ALL_TASKS}
    return named | {name.replace("ball_in_cup", "cup"): pair for name, pair in named.items()}


class ControlSuite(gym.Env[Any, np.ndarray]):
    """One task, observed through its state. `render` draws a frame on demand.

    Args:
        seed: Fixes what the suite draws once, such as the `lqr` systems. `reset` seeds episodes.
        options: The task's keyword arguments.
        view: Replaces `height`, `width` (64) and `camera_id` (0; quadruped: 2).
    """

    render_mode = "rgb_array"

    def __init__(
        self,
        domain: str,
        task: str,
        seed: int,
        options: Mapping[str, Any] | None = None,
        view: Mapping[str, Any] | None = None,
    ) -> None:
        self._env = suite.load(domain, task, task_kwargs={"random": seed, **(options or {})})
        camera = 2 if domain == "quadruped" else 0
        self._view = {
            "height": _IMAGE_SIDE,
            "width": _IMAGE_SIDE,
            "camera_id": camera,
            **(view or {}),
        }
        rate = round(1 / self._env.control_timestep())
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": rate}
        self.observation_space = gym.spaces.Dict(
            {
                key: gym.spaces.Box(-np.inf, np.inf, spec.shape, np.float32)
                for key, spec in self._env.observation_spec().items()
            }
        )
        spec = self._env.action_spec()
        low = np.where(spec.minimum <= -_UNBOUNDED, -np.inf, spec.minimum)
        high = np.where(spec.maximum >= _UNBOUNDED, np.inf, spec.maximum)
        self.action_space = gym.spaces.Box(low, high, spec.shape, np.float64)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        if seed is not None:
            self._env.task.random.seed(seed)
        return _as_float32(self._env.reset().observation), {}

    def step(self, action: np.ndarray) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        result = self._env.step(action)
        terminated = result.last() and result.discount == 0  # The suite's time limit reports 1.
        truncated = result.last() and not terminated
        info = {"discount": result.discount}
        return _as_float32(result.observation), float(result.reward), terminated, truncated, info

    def render(self) -> Any:
        return self._env.physics.render(**self._view)

    def close(self) -> None:
        self._env.physics.free()  # OSMesa throws at exit unless its context has been freed.


def _as_float32(observation: Observation) -> Observation:
    return {key: np.array(value, np.float32) for key, value in observation.items()}
