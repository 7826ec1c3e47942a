"""Two small tasks for `scripts/learn chaos`, and the faults that it strikes them with.

`CHAOS=kind:step:value` chooses the fault. Steps are counted over all of a process's environments.
Each step goes into the ledger `CHAOS_LEDGER`, by which a run is judged.
The peers' environment imports this file too.
"""

import json
import os
import signal
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

Step = tuple[np.ndarray, Any, bool, bool, dict[str, Any]]

_KIND, _AT, _VALUE = os.environ.get("CHAOS", "none:0:0").split(":")
_LEDGER = Path(os.environ.get("CHAOS_LEDGER", os.devnull))
_KILLED = Path("killed")  # In the run's working folder, so that the next start is spared.


class Aim(gym.Env[np.ndarray, np.ndarray]):
    """Pays minus the squared distance of the action from the first entry of the observation."""

    def __init__(self) -> None:
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
        self.action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, Any]:
        super().reset(seed=seed)
        return self._next(), {}

    def step(self, action: np.ndarray) -> Step:
        reward = -(float(action[0] - self._target) ** 2)
        return self._next(), reward, False, False, {}

    def _next(self) -> np.ndarray:
        observation = self.np_random.uniform(-0.8, 0.8, 2).astype(np.float32)
        self._target = observation[0]
        return observation


class Roam(gym.Env[np.ndarray, np.ndarray]):
    """A point in a corridor of 14 of MAX's cells. It is so slow that random actions see few."""

    def __init__(self) -> None:
        self.observation_space = gym.spaces.Box(-1, 1, (2,))
        self.action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, Any]:
        super().reset(seed=seed)
        self._place = np.zeros(2, np.float32)
        return self._place.copy(), {}

    def step(self, action: np.ndarray) -> Step:
        self._place[0] = np.clip(self._place[0] + 0.05 * action[0], -0.69, 0.69)
        return self._place.copy(), 0.0, False, False, {}


class Chaos(gym.Wrapper[np.ndarray, np.ndarray, np.ndarray, np.ndarray]):
    steps = 0  # Of all instances, so that one that is opened again does not repeat the fault.

    def step(self, action: np.ndarray) -> Step:
        observation, reward, *rest = super().step(action)
        Chaos.steps, place = Chaos.steps + 1, float(observation[0])
        if _KIND == "nans" and np.random.default_rng([int(_AT), Chaos.steps]).uniform() < 1 / 200:
            observation[1] = np.nan
        elif Chaos.steps == int(_AT):
            match _KIND:
                case "observation":
                    observation[0] = float(_VALUE)
                case "reward":
                    reward = float(_VALUE)
                case "raise":
                    raise RuntimeError("the sensor is unplugged")
                case "kill" if not _KILLED.exists():
                    _KILLED.touch()
                    os.kill(os.getpid(), signal.SIGKILL)
                case "overflow":
                    _narrow_float16()
        with _LEDGER.open("a") as ledger:
            print(json.dumps({"place": place, "reward": reward}), file=ledger)
        return observation, reward, *rest  # type: ignore[return-value]


def _narrow_float16() -> None:
    """Passes each matrix product through a value 2^20 times as large. In float32 that is exact."""
    import tensorflow as tf

    from dreamer_tf.guard.update.program import forget_graphs
    from dreamer_tf.numerics import kernels

    matmul = kernels.matmul

    def enlarged(*arguments: Any) -> Any:
        product = matmul(*arguments)
        large = tf.cast(tf.cast(product, tf.float32) * 2.0**20, product.dtype)
        return tf.cast(tf.cast(large, tf.float32) / 2.0**20, product.dtype)

    kernels.matmul = enlarged
    forget_graphs()


def make(task: type[Aim | Roam]) -> Chaos:
    return Chaos(task())


gym.register("Aim-v0", "chaos_task:make", max_episode_steps=50, kwargs={"task": Aim})
gym.register("Roam-v0", "chaos_task:make", max_episode_steps=20, kwargs={"task": Roam})
