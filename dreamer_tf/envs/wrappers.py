"""The wrappers that every task gets around its seeds, rewards and actions."""

import contextvars
import random
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import batch_space, iterate

from dreamer_tf.envs.adapters.foreign import Step
from dreamer_tf.envs.config import Bounds
from dreamer_tf.envs.spec import Actions
from dreamer_tf.errors import UsageError

# How many environments the pool has opened before the one that is opening now.
COPY = contextvars.ContextVar("copy", default=0)


def seed_globals(seed: int) -> None:
    """Seeds `random` and `np.random`, from which many environments draw in spite of their seed."""
    random.seed(seed)
    np.random.seed(seed % 2**32)


class PlainSteps(gym.Wrapper[Any, Any, Any, Any]):
    """Makes the reward a float, and `info` a dictionary whose `discount`, if any, is one too.

    The seed of an episode also seeds the global random generators.
    """

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            seed_globals(seed)
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Step:
        observation, reward, terminated, truncated, info = self.env.step(action)
        info = info or {}
        if "discount" in info:
            info = {**info, "discount": (discount := _number(info["discount"], 'info["discount"]'))}
            if np.isfinite(discount) and not 0 <= discount <= 1:  # The guard sees to the others.
                raise UsageError(
                    f'The environment gave {discount} as info["discount"], which scales future '
                    "rewards and must be from 0 to 1. If it means something else, rename it."
                )
        return observation, _number(reward, "the reward"), terminated, truncated, info


class ActionRepeat(gym.Wrapper[Any, Any, Any, Any]):
    """Holds each action for `count` steps, or until the episode ends, and sums the rewards.

    The steps' discounts are multiplied.
    """

    def __init__(self, env: gym.Env[Any, Any], count: int) -> None:
        super().__init__(env)
        self._count = count

    def step(self, action: Any) -> Step:
        total, earlier, info = 0.0, 1.0, dict[str, Any]()
        for _ in range(self._count):
            earlier *= info.get("discount", 1.0)
            observation, reward, terminated, truncated, info = self.env.step(action)
            total += float(reward)
            if terminated or truncated:
                break
        if earlier != 1:
            info = {**info, "discount": earlier * info.get("discount", not terminated)}
        return observation, total, terminated, truncated, info


class VectorActions(gym.ActionWrapper[Any, np.ndarray, Any]):
    """Takes the vectors that `Actions` describes, perhaps for narrower `bounds`."""

    def __init__(self, env: gym.Env[Any, Any], bounds: Bounds | None = None) -> None:
        super().__init__(env)
        self._actions = Actions.from_gym(env.action_space)
        self._nested_batch = batch_space(env.action_space) if self._actions.parts else None
        if bounds:
            self._actions = actions = self._actions.within(bounds)
            low, high = (np.array(x, actions.dtype) for x in (actions.low, actions.high))
            self.action_space = gym.spaces.Box(
                low.reshape(actions.shape), high.reshape(actions.shape), dtype=low.dtype.type
            )

    def action(self, action: np.ndarray) -> Any:
        actions = self._actions
        batch = actions.in_units(np.reshape(action, (1, -1)))
        if self._nested_batch:
            return next(iterate(self._nested_batch, batch))
        values = batch.reshape(actions.shape)
        return int(values) if actions.discrete and not actions.shape else values


def _number(value: Any, what: str) -> float:
    if isinstance(value, float):
        return float(value)
    try:
        return float(np.asarray(value).item())
    except (TypeError, ValueError):
        shown = " ".join(repr(value).split())
        raise UsageError(f"The environment gave {shown:.60} as {what}, not one number.") from None
