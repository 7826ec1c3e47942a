"""What collecting costs for each step of each copy, checks and episodes' ends included.

Run it as `python -m scripts.parts.time_collect`. The actions are drawn beforehand. The
environment's own time is shown apart, and is not taken off.
"""

import functools
import itertools
import time
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from dreamer_tf import seeds
from dreamer_tf.engine.loop.trainer import episode_collector
from dreamer_tf.envs.config import TaskConfig
from dreamer_tf.envs.pool import EnvironmentPool
from dreamer_tf.envs.spec import Spec
from dreamer_tf.envs.tasks import find_task
from dreamer_tf.replay.bounds import OutlierBounds

COPIES, ROUNDS, LIMIT = 1024, 7, 500


class Trivial(VectorEnv[Any, Any, Any]):
    """Counts its steps. An episode really ends by chance, or else at a time limit."""

    def __init__(self, mode: AutoresetMode, mean_length: float) -> None:
        self.num_envs, self.metadata, self._chance = (
            COPIES,
            {"autoreset_mode": mode},
            1 / mean_length,
        )
        self.single_observation_space = gym.spaces.Box(0, np.inf, (4,))
        self.single_action_space = gym.spaces.Box(-1, 1, (1,))
        self.observation_space = batch_space(self.single_observation_space, COPIES)
        self.action_space = batch_space(self.single_action_space, COPIES)
        self._state, self._ended = np.zeros((COPIES, 4), np.float32), np.zeros(COPIES, bool)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._state[options["reset_mask"] if options else ...] = 0
        self._ended = np.zeros(COPIES, bool)
        return self._state, {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        mode, info = self.metadata["autoreset_mode"], {}
        self._state += 1
        self._state[self._ended] = 0
        terminated = (self.np_random.random(COPIES) < self._chance) & ~self._ended
        truncated = self._state[:, 0] >= LIMIT
        if mode is AutoresetMode.NEXT_STEP:
            self._ended = terminated | truncated
        elif mode is AutoresetMode.SAME_STEP:
            info["final_obs"] = self._state.copy()
            self._state[terminated | truncated] = 0
        return self._state, actions[:, 0], terminated, truncated, info


def microseconds(step: Callable[[], int], calls: int) -> float:
    """The processor time for each of the steps that `step` counts, in the median round."""
    rounds = []
    for _ in range(ROUNDS + 1):
        start, steps = time.process_time(), sum(step() for _ in range(calls))
        rounds.append(1e6 * (time.process_time() - start) / steps)
    return float(np.median(rounds[1:]))


def collecting(arena: EnvironmentPool, calls: int) -> float:
    """Times the collector of `--agent`. Only transitions count as steps."""
    rng = seeds.generator(0, "actions")
    actions = itertools.cycle([arena.actions.random(arena.size, rng) for _ in range(101)])
    act, spec = (
        OutlierBounds(1e4).before(lambda *_: next(actions)),
        Spec({}, arena.actions),
    )
    collector = episode_collector(arena, spec, act, 0, lambda its: (its.count,))
    result = microseconds(lambda: len(collector.step() or ()), calls)
    arena.close()
    return result


def pool_of(make: Callable[[], Any]) -> EnvironmentPool:
    task = find_task(TaskConfig(task="py_timed:make"), 0, make)
    return EnvironmentPool(task.open, "training", 1, timeout=60, warn=print)


def main() -> None:
    print("Microseconds for each step of each copy: collected, and of that the environment's own")
    envs: dict[str, Callable[[], VectorEnv[Any, Any, Any]]] = {
        f"{mode.value}, episodes of {length}": functools.partial(Trivial, mode, length)
        for length in (20, 200)
        for mode in AutoresetMode
    }
    envs["CartPole-v1"] = lambda: gym.make_vec("CartPole-v1", COPIES, "vector_entry_point")
    for name, make in envs.items():
        ours = collecting(pool_of(make), 100)
        print(f"{COPIES} copies, {name:28} {ours:6.2f} {natively(make()):6.2f}", flush=True)
    pool = pool_of(lambda: gym.make("CartPole-v1"))
    print(f"   1 copy,   {'CartPole-v1':28} {collecting(pool, 2000):6.2f}")


def natively(env: VectorEnv[Any, Any, Any]) -> float:
    env.reset(seed=0)
    actions = env.action_space.sample()
    return microseconds(lambda: len(env.step(actions)[1]), 100)


if __name__ == "__main__":
    main()
