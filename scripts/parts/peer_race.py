"""Trains a peer on walker_walk until it is stopped, and prints evaluations as `dreamer` does.

It runs in the peers' own environment, so it imports nothing of this project's packages.
"""

import argparse
import json
from typing import Any

import gymnasium as gym
import numpy as np
from dm_control import suite
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize


class Walker(gym.Env[np.ndarray, np.ndarray]):
    """The suite's task from state, with each action held for `repeat` steps."""

    def __init__(self, seed: int, repeat: int) -> None:
        self._task, self._repeat = suite.load("walker", "walk", {"random": seed}), repeat
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (24,))
        self.action_space = gym.spaces.Box(-1, 1, (6,))

    def reset(self, **_: Any) -> tuple[np.ndarray, dict[str, Any]]:
        return _flat(self._task.reset().observation), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        steps = [self._task.step(action) for _ in range(self._repeat)]
        reward = sum(step.reward for step in steps)
        return _flat(steps[-1].observation), reward, False, steps[-1].last(), {}


def _flat(observation: dict[str, np.ndarray]) -> np.ndarray:
    return np.concatenate([np.ravel(part) for part in observation.values()], dtype=np.float32)


def model_of(name: str, env: Any, seed: int, small: dict[str, Any]) -> Any:
    """With the library's defaults, or for DroQ and SimBa the settings of SBX's README.

    Args:
        small: Replaces those. Its `net_arch` is that of plain layers.
    """
    options: dict[str, Any] = {"policy": "MlpPolicy"}
    network: dict[str, Any] = {}
    if name == "sb3_sac":
        from stable_baselines3 import SAC as Algorithm
    else:
        import sbx

        Algorithm = sbx.CrossQ if name == "crossq" else sbx.SAC
    if name == "droq":
        options |= {"learning_starts": 10_000, "gradient_steps": 20, "policy_delay": 20}
        network = {"dropout_rate": 0.01, "layer_norm": True}
    if name == "simba":
        import optax

        options |= {"policy": "SimbaPolicy", "learning_starts": 10_000}
        network = {"optimizer_class": optax.adamw, "net_arch": {"pi": [128], "qf": [256, 256]}}
        env = VecNormalize(env, norm_reward=False)
    if small:
        layers = small.pop("net_arch")
        # A block of SimBa is two layers, with four times its width between them.
        blocks = {part: [sizes[0] // 2] for part, sizes in layers.items()}
        network["net_arch"] = blocks if name == "simba" else layers
    return Algorithm(env=env, seed=seed, device="cpu", policy_kwargs=network, **options | small)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name")
    for number in ("seed", "repeat", "eval_every", "episodes"):
        parser.add_argument(number, type=int)
    parser.add_argument("small", type=json.loads)
    given = parser.parse_args()
    training = DummyVecEnv([lambda: Walker(given.seed, given.repeat)])
    model = model_of(given.name, training, given.seed, given.small)
    env, scaler = Walker(given.seed + 1000, given.repeat), model.get_vec_normalize_env()
    while True:
        model.learn(given.eval_every // given.repeat, reset_num_timesteps=False)
        print("Start evaluation.")
        for _ in range(given.episodes):
            (observation, _info), total, is_over = env.reset(), 0.0, False
            while not is_over:
                seen = scaler.normalize_obs(observation) if scaler else observation
                action = model.predict(seen, deterministic=True)[0]
                observation, reward, _terminated, is_over, _info = env.step(action)
                total += reward
            print(f"Test episode with return {total:.1f}.")


if __name__ == "__main__":
    main()
