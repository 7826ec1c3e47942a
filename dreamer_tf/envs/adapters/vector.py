"""Gymnasium's vector environments and EnvPool behind one interface. EnvPool is not imported."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from dreamer_tf.envs.adapters.foreign import layers
from dreamer_tf.envs.masks import METHOD
from dreamer_tf.errors import UsageError

_LIMIT = "max_episode_steps"


def is_vector(env: Any) -> bool:
    return hasattr(env, "single_observation_space") or _is_envpool(env)


class AnyVector(gym.Env[Any, Any]):
    """A vector environment with the spaces of one copy. It steps all `num_envs` at once.

    Args:
        origin: The name of the task that returned `env`, for messages.

    Attributes:
        mode: The autoreset mode.
        resets_some: Whether `reset` takes the option `reset_mask`.
    """

    def __init__(self, env: Any, origin: str) -> None:
        if not hasattr(env, "observation_space") and _is_envpool(env):
            raise UsageError(f"{origin} returned an EnvPool for dm_env. Use its make_gymnasium.")
        self._env, self._origin, self._core = env, origin, getattr(env, "unwrapped", env)
        self.is_envpool, self.metadata = _is_envpool(self._core), {**getattr(env, "metadata", {})}
        self.num_envs = int(env.num_envs) if hasattr(env, "num_envs") else len(env)
        single = "single_" if hasattr(env, "single_observation_space") else ""
        self.observation_space = getattr(env, f"{single}observation_space")
        self.action_space = getattr(env, f"{single}action_space")
        # All of ale-py's share one `metadata`, so only the attribute is its own.
        mode = getattr(self._core, "autoreset_mode", self.metadata.get("autoreset_mode"))
        if not (mode or self.is_envpool):
            raise UsageError(
                f"{type(env).__name__} does not say when it resets its copies. Set its "
                'metadata["autoreset_mode"] to a gymnasium.vector.AutoresetMode.'
            )
        self.mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        is_plain = isinstance(env, SyncVectorEnv | AsyncVectorEnv)
        self.resets_some = is_plain or self.mode is AutoresetMode.DISABLED
        self._max_episode_steps = (
            self._core.config.get(_LIMIT)
            if self.is_envpool
            else self.attributes(f"_{_LIMIT}").get(f"_{_LIMIT}")
            or getattr(self._core, _LIMIT, None)
            or getattr(getattr(self._core, "spec", None), _LIMIT, None)
        )

    def attributes(self, *names: str) -> dict[str, Any]:
        """Returns these attributes of the first copy, if the copies are separate environments."""
        if not isinstance(core := self._core, SyncVectorEnv | AsyncVectorEnv):
            return {}
        return {x: core.get_attr(x)[0] for x in names if all(core.call("has_wrapper_attr", x))}

    def mask_method(self) -> Callable[[], Any] | None:
        """Returns a function that calls every copy's `action_masks()`. Reset first."""
        if self.attributes(METHOD).get(METHOD) is not None:
            return lambda: list(self._core.call(METHOD))
        return next((getattr(x, METHOD) for x in layers(self._env) if hasattr(x, METHOD)), None)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if self.is_envpool:  # Its seed is fixed as it is made.
            observation, info = self._env.reset()
        else:
            observation, info = self._env.reset(seed=seed, options=options)
        return observation, self._in_order(info)

    def step(self, action: Any) -> Any:
        *results, info = self._env.step(action)
        return *results, self._in_order(info)

    def render(self) -> Any:
        """Returns the first copy's frame."""
        frames = self._env.render() if getattr(self._env, "render_mode", None) else None
        return None if frames is None else frames[0]

    def close(self) -> None:
        self._env.close()

    def _in_order(self, info: dict[str, Any]) -> dict[str, Any]:
        """Returns `info`, and refuses the asynchronous modes of EnvPool and ale-py."""
        if not isinstance(info, dict):
            raise UsageError(
                f"{self._origin} gives its info as {type(info).__name__}, not as one dictionary "
                "for all copies. Leave out any DictInfoToList."
            )
        if "env_id" not in info or "_env_id" in info:
            return info
        if not np.array_equal(info["env_id"], np.arange(self.num_envs)):
            raise UsageError(
                f"{self._origin} does not step all its copies together. Leave out its batch_size."
            )
        return {key: x for key, x in info.items() if key not in ("env_id", "elapsed_step")}


def _is_envpool(env: Any) -> bool:
    return hasattr(env, "recv") and "num_envs" in getattr(env, "config", ())
