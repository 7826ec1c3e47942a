"""Trains a peer's SAC with softlearning's sizes and rates.

Each line of input is a number of steps to train, and gets the seconds taken as its answer. The line
`score` gets the mean returns of the policy and of random actions, `memory` the peak in bytes, and
`update` the seconds for one update alone.
It runs in the peers' own environment, so it imports nothing of this project's packages.
"""

import argparse
import importlib
import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import gymnasium as gym
from peak_memory import peak_bytes

TASK = "HalfCheetah-v5"
EPISODES = 20
UPDATES = 100


def score(act: Callable[[Any], Any], env: gym.Env[Any, Any], seed: int) -> float:
    returns = []
    for episode in range(EPISODES):
        observation, _ = env.reset(seed=1000 * (seed + 1) + episode)
        total, done = 0.0, False
        while not done:
            observation, reward, terminated, truncated, _ = env.step(act(observation))
            total, done = total + float(reward), terminated or truncated
        returns.append(total)
    return statistics.mean(returns)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=["stable_baselines3", "sbx"])
    parser.add_argument("seed", type=int)
    parser.add_argument("warmup", type=int)
    arguments = parser.parse_args()

    library = importlib.import_module(arguments.library)
    model = library.SAC(
        "MlpPolicy",
        gym.make(TASK),
        learning_rate=3e-4,
        batch_size=256,
        learning_starts=arguments.warmup,
        policy_kwargs={"net_arch": [256, 256]},
        seed=arguments.seed,
        device="cpu",
    )
    model.learn(arguments.warmup)
    env = gym.make(TASK)
    env.action_space.seed(arguments.seed)
    policies = (
        lambda observation: model.predict(observation, deterministic=True)[0],
        lambda _: env.action_space.sample(),
    )
    for line in sys.stdin:
        if line.strip() == "score":
            answer: Any = [score(act, env, arguments.seed) for act in policies]
        elif line.strip() == "memory":
            answer = peak_bytes()
        elif line.strip() == "update":
            start = time.perf_counter()
            for _ in range(UPDATES):
                model.train(gradient_steps=1, batch_size=256)
            policies[0](env.observation_space.sample())  # Waits for work that JAX has only queued.
            answer = (time.perf_counter() - start) / UPDATES
        else:
            start = time.perf_counter()
            model.learn(int(line), reset_num_timesteps=False)
            answer = time.perf_counter() - start
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
