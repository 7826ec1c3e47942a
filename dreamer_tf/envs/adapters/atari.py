"""Atari games as the original plays them, through ale-py.

Gymnasium's own preprocessing would need OpenCV, and resizes where an export could not follow.
"""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from dreamer_tf.errors import UsageError, suggestion

_MOST_NOOPS = 30


def check_name(game: str) -> None:
    try:
        from ale_py import roms
    except ModuleNotFoundError:
        raise UsageError(
            "Atari needs the extra atari: run pip install '.[atari]' in the checkout."
        ) from None
    known = [f"atari_{name}" for name in roms.get_all_rom_ids()]
    if f"atari_{game}" not in known:
        raise UsageError(f"Unknown task atari_{game}.{suggestion(f'atari_{game}', known)}")


def load(game: str, options: Mapping[str, Any]) -> gym.Env[Any, Any]:
    """Opens a game at one frame a step, with sticky actions and the minimal action set."""
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    settings = {
        "frameskip": 1,
        "repeat_action_probability": 0.25,
        "full_action_space": False,
        **options,
    }
    one_life = bool(settings.pop("one_life", True))
    return _Rules(ale_py.AtariEnv(game, **settings), one_life)


class _Rules(gym.Wrapper[Any, Any, Any, Any]):
    """Starts after some no-ops, may end with a life, and joins frames, as sprites flicker."""

    def __init__(self, env: gym.Env[Any, Any], one_life: bool) -> None:
        super().__init__(env)
        self._one_life = one_life

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        self._frame, info = self.env.reset(**options)
        self._lives = info["lives"]
        for _ in range(self.np_random.integers(1, _MOST_NOOPS + 1)):
            observation, _, ended, _, info = self.step(0)
            if ended:
                return self.reset()
        return observation, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        before, lives = self._frame, self._lives
        self._frame, reward, terminated, truncated, info = self.env.step(action)
        self._lives = info["lives"]
        observation = np.maximum(before, self._frame) if before.ndim > 1 else self._frame
        terminated |= self._one_life and self._lives < lives
        return observation, float(reward), terminated, truncated, {}
