"""The wrappers that every task gets, from the simulator outwards."""

import contextvars
import random
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import batch_space, iterate

from dreamer_tf.envs.actions import Actions
from dreamer_tf.envs.adapters.foreign import Step, is_wrapper, layers
from dreamer_tf.envs.masks import METHOD, MaskSource
from dreamer_tf.envs.observations import FlatObservations
from dreamer_tf.envs.spec import MASK
from dreamer_tf.errors import UsageError

# How many environments the pool has opened before the one that is opening now.
COPY = contextvars.ContextVar("copy", default=0)


def seed_globals(seed: int) -> None:
    """Seeds `random` and `np.random`, from which many environments draw in spite of their seed."""
    random.seed(seed)
    np.random.seed(seed % 2**32)


class PlainSteps(gym.Wrapper[Any, Any, Any, Any]):
    """Makes the reward a float, and `info` a dictionary with the `discount` and flat mask, if any.

    An episode's seed also seeds the global random generators.

    Args:
        seed: For a first reset, to see whether `info` has a mask. With None, one is expected.
    """

    def __init__(self, env: gym.Env[Any, Any], name: str, seed: int | None) -> None:
        super().__init__(env)
        self.actions = Actions.from_gym(env.action_space)
        first_info = None if seed is None else lambda: env.reset(seed=seed)[1]
        spaces = env.observation_space, self.actions
        self.masks = MaskSource(name, *spaces, _method_of(env), first_info)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            seed_globals(seed)
        observation, info = self.env.reset(seed=seed, options=options)
        return observation, self._with_mask(observation, info or {}, is_terminal=False)

    def step(self, action: Any) -> Step:
        observation, reward, terminated, truncated, info = self.env.step(action)
        info = info or {}
        if "discount" in info:
            info = {**info, "discount": _number(info["discount"], 'info["discount"]')}
            require_discount(info["discount"])
        reward = reward if type(reward) is float else _number(reward, "the reward")
        if info or self.masks.choices:
            info = self._with_mask(observation, info, terminated)
        return observation, reward, terminated, truncated, info

    def _with_mask(self, observation: Any, info: dict[str, Any], is_terminal: bool) -> Any:
        given = self.masks.given(observation, info, is_terminal)
        return {**info, MASK: self.actions.flat_mask(given)} if self.masks.choices else info


class ActionRepeat(gym.Wrapper[Any, Any, Any, Any]):
    """Repeats each action `count` times, sums the rewards and multiplies the discounts.

    It stops early if the episode ends, or the mask forbids the action.
    """

    def __init__(self, env: gym.Env[Any, Any], count: int, actions: Actions) -> None:
        super().__init__(env)
        self._count, self._actions = count, actions

    def step(self, action: Any) -> Step:
        total, earlier, info = 0.0, 1.0, dict[str, Any]()
        for _ in range(self._count):
            earlier *= info.get("discount", 1.0)
            observation, reward, terminated, truncated, info = self.env.step(action)
            total += float(reward)
            if terminated or truncated or self._is_forbidden(action, info.get(MASK)):
                break
        if earlier != 1:
            info = {**info, "discount": earlier * info.get("discount", not terminated)}
        return observation, total, terminated, truncated, info

    def _is_forbidden(self, action: Any, mask: np.ndarray | None) -> Any:
        return mask is not None and (self._actions.as_vectors(action)[0, -len(mask) :] > mask).any()


class Observed(gym.Wrapper[Any, Any, Any, Any]):
    """Flattens observations. It wraps `ActionRepeat`, so only the frames in use are rendered."""

    def __init__(self, env: gym.Env[Any, Any], flat: FlatObservations) -> None:
        super().__init__(env)
        self._flat, self.observation_space = flat, flat.space
        self._has_mask = MASK in flat.space.spaces
        self.metadata = {**env.metadata, **flat.metadata}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        return self._seen(observation, info), info

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._seen(observation, info), reward, terminated, truncated, info

    def _seen(self, observation: Any, info: dict[str, Any]) -> dict[str, np.ndarray]:
        seen = self._flat(observation, self._flat.rendered and self.env.render())
        if self._has_mask:
            seen[MASK] = info[MASK]
        return seen


class VectorActions(gym.ActionWrapper[Any, np.ndarray, Any]):
    """Converts an agent's flat vector to the environment's action."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__(env)
        self._actions = Actions.from_gym(space := env.action_space)
        self._batch_space = batch_space(space)
        self._start = int(space.start) if isinstance(space, gym.spaces.Discrete) else None

    def action(self, action: np.ndarray) -> Any:
        actions = self._actions
        if self._start is not None:  # The commonest case, in a tenth of the time.
            return self._start + int(np.asarray(action).argmax())
        batch = actions.in_units(np.asarray(action).reshape(1, -1))
        if actions.parts:
            return next(iterate(self._batch_space, batch))
        return batch.reshape(actions.shape)


def require_discount(discount: float) -> None:
    if np.isfinite(discount) and not 0 <= discount <= 1:  # `FiniteCheck` handles the others.
        raise UsageError(
            f'The environment gave {discount} as info["discount"], which scales future rewards and '
            "must be from 0 to 1. If it means something else, rename it."
        )


def _method_of(env: gym.Env[Any, Any]) -> Callable[[], Any] | None:
    """Returns the outermost `action_masks` method, looking through wrappers only."""
    for layer in layers(env):
        if hasattr(layer, METHOD) or not is_wrapper(layer):
            return method if callable(method := getattr(layer, METHOD, None)) else None
    return None


def _number(value: Any, what: str) -> float:
    if isinstance(value, int | float):
        return float(value)
    try:
        return float(np.asarray(value).item())
    except (TypeError, ValueError):
        shown = " ".join(repr(value).split())
        raise UsageError(f"The environment gave {shown:.60} as {what}, not one number.") from None
