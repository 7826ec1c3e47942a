"""Writes this folder's logs with their own libraries. README.md says how to run it."""

import json
import sys
from pathlib import Path
from unittest.mock import MagicMock

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import A2C
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import Monitor, load_results
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor
from torch.utils.tensorboard import SummaryWriter

TASK, STEPS = "CartPole-v1", 600


class Ledger(BaseCallback):
    """Notes the trainer's step and the return as each episode ends."""

    def __init__(self):
        super().__init__()
        self.episodes = []

    def _on_step(self):
        ended = (info["episode"] for info in self.locals["infos"] if "episode" in info)
        self.episodes += [(self.num_timesteps, float(episode["r"])) for episode in ended]
        return True


def train(folder, env, *callbacks, formats=()):
    model, ledger = A2C("MlpPolicy", env, n_steps=20, seed=0), Ledger()
    model.set_logger(configure(folder, list(formats)))
    model.learn(STEPS, [ledger, *callbacks], log_interval=5)
    model.logger.close()
    table = load_results(folder)  # The steps are those of its results_plotter.ts2xy.
    plotted = list(zip(table.l.cumsum().tolist(), table.r.tolist(), strict=True))
    return {"ledger": ledger.episodes, "plotted": plotted}


def unity(folder):
    """A run that reaches step 4000, and is resumed from a checkpoint at 2000."""
    for name in ("mlagents.torch_utils.globals", "mlagents_envs.side_channel.stats_side_channel"):
        sys.modules[name] = MagicMock()  # They import messages that today's protobuf refuses.
    from mlagents.trainers import stats

    for start, steps in ((0, (1000, 2000, 3000, 4000)), (100, (3000, 4000, 5000))):
        writer = stats.TensorboardWriter(folder)
        writer.add_property("3DBall", stats.StatsPropertyType.HYPERPARAMETERS, {"max_steps": 5000})
        for step in steps:
            returns = [start + step / 100 + x for x in (-1, 1)]
            summary = stats.StatsSummary(returns, stats.StatsAggregationMethod.HISTOGRAM)
            writer.write_stats("3DBall", {"Environment/Cumulative Reward": summary}, step)
        writer.summary_writers["3DBall"].close()


def cleanrl(folder):
    for seed in (1, 2):
        with SummaryWriter(f"{folder}/{TASK}__dqn__{seed}__170000000{seed}") as writer:
            writer.add_text("hyperparameters", f"|param|value|\n|-|-|\n|seed|{seed}|")
            for step in (200, 400, 600):
                writer.add_scalar("charts/episodic_return", np.float32([step / 10 + seed]), step)
                writer.add_scalar("losses/td_loss", torch.tensor(0.5), step)
            for episode in range(3):  # Its last evaluation counts episodes, not steps.
                writer.add_scalar("eval/episodic_return", 500, episode)


Path("single").mkdir()
evaluation = EvalCallback(
    Monitor(gym.make(TASK)), n_eval_episodes=3, eval_freq=200, log_path="single", verbose=0
)
single = Monitor(gym.make(TASK), "single")
expected = {
    "single": train("single", single, evaluation, formats=("csv", "tensorboard")),
    "vec_env": train("vec_env", make_vec_env(TASK, 3, seed=0, monitor_dir="vec_env")),
    "vec_monitor": train(
        "vec_monitor",
        VecMonitor(DummyVecEnv([lambda: gym.make(TASK)] * 3), "vec_monitor/monitor.csv"),
    ),
    "evaluations": list(
        zip(evaluation.evaluations_timesteps, evaluation.evaluations_results, strict=True)
    ),
}
Path("expected.json").write_text(json.dumps(expected) + "\n")
unity("results/first_run")
cleanrl("runs")
