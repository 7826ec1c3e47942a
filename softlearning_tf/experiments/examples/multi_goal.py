"""`examples.multi_goal`: SAC or SQL among four goals, with pictures of paths and critics."""

import argparse
from collections.abc import Mapping
from typing import Any

from dreamer_tf.errors import UsageError
from softlearning_tf.experiments import flags
from softlearning_tf.experiments.runner import ExperimentRunner


class MultiGoalRunner(ExperimentRunner):
    """Saves `plots/epoch_<n>.png` every `run_params.plot_frequency` epochs, and at the end."""

    def setup(self, config: Mapping[str, Any]) -> None:
        if not isinstance(every := config["run_params"].get("plot_frequency") or 0, int):
            raise UsageError(f"run_params.plot_frequency cannot be {every!r}: it counts epochs.")
        super().setup(config)

    def step(self) -> dict[str, Any]:
        from softlearning_tf.experiments.multi_goal_plot import save_plot

        row, every = super().step(), self.config["run_params"].get("plot_frequency")
        is_due = every and (row["done"] or (row["epoch"] + 1) % every == 0)
        if is_due and row["evaluation"]["episode-length-mean"]:
            save_plot(self.logdir / f"plots/epoch_{row['epoch']}.png", self._trainer)
        return row


def get_parser() -> argparse.ArgumentParser:
    parser = flags.get_parser()
    parser.set_defaults(domain="MultiGoal", task="Default-v0")
    return parser


def get_trainable_class(args: argparse.Namespace) -> type[ExperimentRunner]:
    return MultiGoalRunner


def get_variant_spec(args: argparse.Namespace) -> dict[str, Any]:
    if (args.universe, args.domain, args.task) != ("gym", "MultiGoal", "Default-v0"):
        raise UsageError("examples.multi_goal has one task. For others, use examples.development.")
    algorithm: dict[str, Any] = {
        "n_epochs": 1000,
        "epoch_length": 100,
        "batch_size": 64,
        "min_pool_size": 100,
        "eval_n_episodes": 10,
        "discount": 0.99,
        "tau": 1.0,
        "target_update_interval": 1000,
        "reward_scale": 0.1 if args.algorithm else 1.0,
        "policy_lr": 3e-4,
        "Q_lr": 3e-4,
    }
    if args.algorithm == "SQL":
        algorithm |= {"value_n_particles": 16, "kernel_n_particles": 32, "kernel_update_ratio": 0.5}
    if args.algorithm == "XQC":
        algorithm |= {"tau": 0.005, "target_update_interval": 1, "reward_scale": 1.0}
    environment = {"universe": "gym", "domain": "MultiGoal", "task": "Default-v0", "kwargs": {}}
    network = {"hidden_layer_sizes": [128, 128]}
    return {
        "environment_params": {"training": environment},
        "policy_params": {"class_name": "FeedforwardGaussianPolicy", "config": network},
        "Q_params": {"class_name": "double_feedforward_Q_function", "config": network},
        "algorithm_params": {"class_name": args.algorithm or "SAC", "config": algorithm},
        "replay_pool_params": {"class_name": "SimpleReplayPool", "config": {"max_size": 1_000_000}},
        "sampler_params": {"class_name": "SimpleSampler", "config": {"max_path_length": 30}},
        "run_params": {"seed": 1, "checkpoint_at_end": True, "plot_frequency": 10},
    }
