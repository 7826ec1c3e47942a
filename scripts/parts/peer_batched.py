"""Trains Stable-Baselines3's PPO on many CartPoles under a `Referee`, until it is stopped.

usage: peer_batched.py COPIES batched|separate SETTINGS_AS_JSON

It runs in the peers' own environment, so it imports nothing of this project's packages.
"""

import functools
import json
import sys
from typing import Any

import gymnasium as gym
from peer_first import ENDLESS, learn
from referee import Referee, open_task
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv

TASK = "CartPole-v1"


class Batched(DummyVecEnv):
    """Gymnasium's batched CartPole, which Stable-Baselines3 does not take as it is.

    It is for timing only: the step that resets a copy passes for a transition.
    """

    def __init__(self, copies: int) -> None:
        super().__init__([functools.partial(open_task, TASK)])
        self.num_envs, self._infos = copies, [dict[str, Any]()] * copies
        self._batch = gym.make_vec(TASK, copies, "vector_entry_point")

    def reset(self) -> Any:
        return self._batch.reset(seed=0)[0]

    def step_wait(self) -> Any:
        observations, rewards, terminated, truncated, _ = self._batch.step(self.actions)
        return observations, rewards, terminated | truncated, self._infos


def main() -> None:
    copies, kind, settings = int(sys.argv[1]), sys.argv[2], json.loads(sys.argv[3])
    referee, one = Referee("", 0), functools.partial(open_task, TASK)
    env = Batched(copies) if kind == "batched" else DummyVecEnv([one] * copies)
    learn(PPO("MlpPolicy", env, seed=0, device="cpu", **settings), ENDLESS, referee)


if __name__ == "__main__":
    main()
