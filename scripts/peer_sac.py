"""Trains a peer's SAC with softlearning's sizes and rates, and prints JSON.

It runs in the peers' own environment, so it imports nothing of this project.
"""

import argparse
import importlib
import json
import statistics
import time
from collections.abc import Callable
from typing import Any

import gymnasium as gym

TASK = "HalfCheetah-v5"
EPISODES = 20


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
    for name in ("seed", "warmup", "untimed", "steps"):
        parser.add_argument(f"--{name}", type=int, default=0)
    parser.add_argument("--score", action="store_true")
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
    model.learn(arguments.warmup + arguments.untimed)
    start = time.perf_counter()
    model.learn(arguments.steps, reset_num_timesteps=False)
    result = {
        "version": library.__version__.strip(),
        "rate": arguments.steps / (time.perf_counter() - start),
    }
    if arguments.score:
        env, seed = gym.make(TASK), arguments.seed
        env.action_space.seed(seed)
        result["score"] = score(lambda o: model.predict(o, deterministic=True)[0], env, seed)
        result["random"] = score(lambda _: env.action_space.sample(), env, seed)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
