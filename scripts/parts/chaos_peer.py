"""Trains Stable-Baselines3's SAC on the task of `scripts/learn chaos`, with our SAC's settings.

It takes the seed, the learning rate and the steps, and saves `model.zip`. With no arguments, it
prints that model's mean return. It runs in the peers' own environment.
"""

import importlib
import sys

import gymnasium as gym
from peer_sac import score

library, env = importlib.import_module("stable_baselines3"), gym.make("chaos_task:Aim-v0")
if sys.argv[1:]:
    seed, rate, steps = sys.argv[1:]
    library.SAC(
        "MlpPolicy",
        env,
        learning_rate=float(rate),
        batch_size=128,
        gamma=0.5,
        learning_starts=300,
        policy_kwargs={"net_arch": [64, 64]},
        seed=int(seed),
        device="cpu",
    ).learn(int(steps)).save("model")
else:
    model = library.SAC.load("model")
    mean = score(lambda seen: model.predict(seen, deterministic=True)[0], env, 0)
    print(f"Mean return {mean},")
