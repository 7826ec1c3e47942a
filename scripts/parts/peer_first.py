"""Trains a peer under a `Referee`, until it is stopped.

usage: peer_first.py TASK SEED LIBRARY_ALGORITHM[_SETTINGS]

It runs in the peers' own environment, so it imports nothing of this project's packages.
"""

import functools
import importlib
import os
import sys
from collections.abc import Mapping
from typing import Any

from referee import WALKER, WALKER_REPEAT, Referee, open_task

LIBRARIES = {"sb3": "stable_baselines3", "sbx": "sbx"}
ALGORITHMS = {"ppo": "PPO", "dqn": "DQN", "sac": "SAC", "crossq": "CrossQ"}
ENDLESS = 10**9

# The settings of RL Baselines3 Zoo (DLR-RM/rl-baselines3-zoo, hyperparams/), under its names. It
# lists Hopper's for v4, and has none for the Control Suite. Those in `linear` fall to 0.
_DQN = {
    "n_timesteps": 100_000, "learning_rate": 6.3e-4, "batch_size": 128, "buffer_size": 50_000,
    "learning_starts": 0, "target_update_interval": 250, "train_freq": 4, "gradient_steps": -1,
    "exploration_fraction": 0.12, "exploration_final_eps": 0.1,
    "policy_kwargs": {"net_arch": [256, 256]},
}  # fmt: skip
ZOO: dict[tuple[str, str], dict[str, Any]] = {
    ("CartPole-v1", "ppo"): {
        "n_envs": 8, "n_timesteps": 100_000, "n_steps": 32, "batch_size": 256, "gae_lambda": 0.8,
        "gamma": 0.98, "n_epochs": 20, "linear": {"learning_rate": 1e-3, "clip_range": 0.2},
    },
    ("Acrobot-v1", "ppo"): {
        "normalize": True, "n_envs": 16, "n_steps": 256, "gae_lambda": 0.94, "n_epochs": 4,
    },
    ("LunarLander-v3", "ppo"): {
        "n_envs": 16, "n_steps": 1024, "gae_lambda": 0.98, "gamma": 0.999, "n_epochs": 4,
        "ent_coef": 0.01,
    },
    ("Pendulum-v1", "ppo"): {
        "n_envs": 4, "n_steps": 1024, "gamma": 0.9, "learning_rate": 1e-3, "use_sde": True,
        "sde_sample_freq": 4,
    },
    ("Hopper-v5", "ppo"): {
        "normalize": True, "batch_size": 32, "n_steps": 512, "gamma": 0.999,
        "learning_rate": 9.80828e-5, "ent_coef": 0.00229519, "n_epochs": 5, "gae_lambda": 0.99,
        "max_grad_norm": 0.7, "vf_coef": 0.835671, "relu": True,
        "policy_kwargs": {"log_std_init": -2, "ortho_init": False, "net_arch": [256, 256]},
    },
    ("CartPole-v1", "dqn"): _DQN | {
        "n_timesteps": 50_000, "learning_rate": 2.3e-3, "batch_size": 64, "buffer_size": 100_000,
        "learning_starts": 1000, "target_update_interval": 10, "train_freq": 256,
        "gradient_steps": 128, "exploration_fraction": 0.16, "exploration_final_eps": 0.04,
    },
    ("Acrobot-v1", "dqn"): _DQN,
    ("LunarLander-v3", "dqn"): _DQN,
    ("Pendulum-v1", "sac"): {"learning_rate": 1e-3},
    ("Hopper-v5", "sac"): {"learning_starts": 10_000},
}  # fmt: skip
# CrossQ's own sizes are far too slow on one core. These smaller ones walk far sooner.
SMALL = {
    "batch_size": 128,
    "learning_starts": 2500,
    "policy_kwargs": {"net_arch": {"pi": [128, 128], "qf": [256, 256]}},
}


def use_one_thread() -> None:
    """Spares the peers' libraries their thread pools and OpenGL. Call it before importing them."""
    os.environ.update(OMP_NUM_THREADS="1", JAX_PLATFORMS="cpu", MUJOCO_GL="off")


def settings_of(task: str, algorithm: str, kind: str) -> Mapping[str, Any]:
    if kind:
        return SMALL if kind == "small" else ZOO[task, algorithm]
    if algorithm == "dqn":  # By default it explores for a tenth of a run, so that needs a length.
        return {"n_timesteps": ZOO[task, "dqn"]["n_timesteps"], "exploration_fraction": 0.1}
    return {}


def model_of(task: str, seed: int, name: str) -> tuple[Any, int]:
    """Returns the peer's model, and its steps. Only a rate that falls to 0 puts an end to them."""
    from stable_baselines3.common.utils import LinearSchedule
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    library, algorithm, kind = f"{name}_".split("_")[:3]
    options = dict(settings_of(task, algorithm, kind))
    length, linear = options.pop("n_timesteps", ENDLESS), options.pop("linear", {})
    options |= {key: LinearSchedule(value, 0, 1) for key, value in linear.items()}
    steps = length if linear else ENDLESS
    if algorithm == "dqn":
        options["exploration_fraction"] *= length / steps
    if options.pop("relu", False):
        layers = importlib.import_module("flax.linen" if library == "sbx" else "torch.nn")
        options["policy_kwargs"]["activation_fn"] = layers.relu if library == "sbx" else layers.ReLU
    env = DummyVecEnv([functools.partial(open_task, task)] * options.pop("n_envs", 1))
    if options.pop("normalize", False):
        env = VecNormalize(env, gamma=options.get("gamma", 0.99))
    build = getattr(importlib.import_module(LIBRARIES[library]), ALGORITHMS[algorithm])
    return build("MlpPolicy", env, seed=seed, device="cpu", **options), steps


def learn(model: Any, steps: int, referee: Referee, repeat: int = 1) -> None:
    """Trains with no logging, and calls the referee after each round of updates."""
    from stable_baselines3.common.callbacks import BaseCallback

    def act(observation: Any) -> Any:
        scaler = model.get_vec_normalize_env()
        seen = scaler.normalize_obs(observation) if scaler else observation
        return model.predict(seen, deterministic=True)[0]

    class Calling(BaseCallback):
        def _on_step(self) -> bool:
            return True

        def _on_rollout_start(self) -> None:
            referee(repeat * model.num_timesteps, model._n_updates, act)

    model.learn(steps, Calling(), log_interval=None)


def main() -> None:
    task, seed, name = sys.argv[1:]
    use_one_thread()
    referee = Referee(task, int(seed))
    learn(*model_of(task, int(seed), name), referee, WALKER_REPEAT if task == WALKER else 1)


if __name__ == "__main__":
    main()
