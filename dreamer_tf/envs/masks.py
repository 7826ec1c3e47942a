"""Finds the action mask that an environment offers, in any of its three usual forms."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym

from dreamer_tf.envs.adapters.foreign import Step, is_wrapper, layers
from dreamer_tf.envs.spec import at, leaves
from dreamer_tf.errors import UsageError

MASK = "action_mask"  # In `info` and in observations. 1 allows an action.
_METHOD = "action_masks"


class ActionMasks(gym.Wrapper[Any, Any, Any, Any]):
    """Gives the mask as `info["action_mask"]` to an agent that obeys it, and else refuses it.

    The mask comes from `info`, or else an `action_mask` observation, or else `action_masks()`.
    """

    def __init__(self, env: gym.Env[Any, Any], name: str, is_obeyed: bool) -> None:
        super().__init__(env)
        self._name = name
        self._is_discrete = not isinstance(env.action_space, gym.spaces.Box)
        self._is_obeyed = is_obeyed and self._is_discrete
        paths = (p[: p.index(MASK) + 1] for p, _ in leaves(env.observation_space) if MASK in p)
        self._path, self._method = next(paths, None), _method_of(env)
        if self._path:
            self._require_obeyed(f"the observation {MASK}", "removes that key")
        if self._method:
            self._require_obeyed(f"the method {_METHOD}()", f"sets {_METHOD} = None")

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        return observation, self._with_mask(observation, info, is_last=False)

    def step(self, action: Any) -> Step:
        observation, reward, terminated, truncated, info = self.env.step(action)
        info = self._with_mask(observation, info, terminated or truncated)
        return observation, float(reward), terminated, truncated, info

    def _with_mask(self, observation: Any, info: dict[str, Any], is_last: bool) -> dict[str, Any]:
        if info and info.get(MASK) is not None:
            self._require_obeyed(f'info["{MASK}"]', "removes that key")
        elif self._path:
            return {**info, MASK: at(observation, self._path)}
        elif self._method and not is_last:  # No action follows, and it may have no answer.
            return {**info, MASK: self._method()}
        return info

    def _require_obeyed(self, form: str, hiding: str) -> None:
        if not self._is_obeyed:
            way = "Train with `softlearning mlagents --task`, which can, or hide"
            raise UsageError(
                f"{self._name} offers an action mask as {form}, but this agent cannot obey one. "
                f"{way if self._is_discrete else 'Hide'} the mask with a wrapper that {hiding}."
            )


def _method_of(env: gym.Env[Any, Any]) -> Callable[[], Any] | None:
    """Returns the outermost `action_masks`. An environment that merely uses another hides its."""
    for layer in layers(env):
        if hasattr(layer, _METHOD) or not is_wrapper(layer):
            return method if callable(method := getattr(layer, _METHOD, None)) else None
    return None
