"""`examples.development`: SAC or SQL on a benchmark task, with the original's defaults."""

import argparse
import math
import socket
from typing import Any

import numpy as np

from dreamer_tf.errors import UsageError
from softlearning_tf.algorithms.config import ConvnetConfig
from softlearning_tf.experiments.flags import get_parser
from softlearning_tf.experiments.runner import ExperimentRunner
from softlearning_tf.experiments.search import count_of, sample_from
from softlearning_tf.experiments.variant import LONGEST_PATH

__all__ = ["ExperimentRunner", "get_parser", "get_trainable_class", "get_variant_spec"]

_GYM_STEPS = {
    "Swimmer": 1e3,
    "Point2DEnv": 5e4,
    "Hopper": 1e6,
    "HalfCheetah": 3e6,
    "Walker2d": 3e6,
    "Ant": 3e6,
    "Humanoid": 1e7,
}
_LONG_SUITE_TASKS = {
    ("cheetah", "run"),
    ("hopper", "hop"),
    ("manipulator", "bring_ball"),
    ("humanoid_CMU", "run"),
    ("quadruped", "run"),
    ("quadruped", "walk"),
}
_PIXEL_TASKS = {("ball_in_cup", "catch"), ("cheetah", "run"), ("finger", "spin")}
_PATH_LENGTHS = dict.fromkeys(_GYM_STEPS, LONGEST_PATH) | {"Pendulum": 200, "Point2DEnv": 50}
_SQL_REWARD_SCALES = {
    "Swimmer": 30,
    "Hopper": 30,
    "HalfCheetah": 30,
    "Walker2d": 10,
    "Ant": 300,
    "Humanoid": 100,
}
_CONVNET = {
    "class_name": "convnet_preprocessor",
    "config": ConvnetConfig(normalization_type="layer").model_dump(mode="json"),
}


def get_trainable_class(args: argparse.Namespace) -> type[ExperimentRunner]:
    return ExperimentRunner


def get_variant_spec(args: argparse.Namespace) -> dict[str, Any]:
    """Returns the variant for `--universe`, `--domain`, `--task` and `--algorithm`."""
    if args.algorithm is None:
        raise UsageError("--algorithm is required: SAC, SQL or XQC.")
    network = {"hidden_layer_sizes": [256, 256], "observation_keys": None}
    actor, critic = network, network
    if args.algorithm == "XQC":
        actor, critic = (network | {"hidden_layer_sizes": [units] * 4} for units in (256, 512))
    environment = {key: getattr(args, key) for key in ("universe", "domain", "task")}
    policy_keys = sample_from(lambda spec: spec.policy_params.config.observation_keys)
    return {
        "git_sha": None,
        "environment_params": {
            "training": environment | {"kwargs": _environment_options(args)},
            "evaluation": sample_from(lambda spec: spec.environment_params.training),
        },
        "policy_params": {
            "class_name": "FeedforwardGaussianPolicy",
            "config": {**actor, "squash": True, "preprocessors": sample_from(_preprocessors)},
        },
        "exploration_policy_params": {
            "class_name": "ContinuousUniformPolicy",
            "config": {"observation_keys": policy_keys},
        },
        "Q_params": {
            "class_name": "double_feedforward_Q_function",
            "config": {**critic, "preprocessors": sample_from(_critic_preprocessors)},
        },
        "algorithm_params": {"class_name": args.algorithm, "config": _algorithm(args)},
        "replay_pool_params": {
            "class_name": "SimpleReplayPool",
            "config": {"max_size": sample_from(_pool_size)},
        },
        "sampler_params": {
            "class_name": "SimpleSampler",
            "config": {"max_path_length": sample_from(_listed_length)},
        },
        "run_params": {
            "seed": sample_from(lambda _: np.random.randint(10_000)),
            "host_name": socket.gethostname(),
            "checkpoint_at_end": True,
            "checkpoint_frequency": sample_from(lambda spec: _count(spec, "n_epochs") // 10),
            "checkpoint_replay_pool": False,
            "run_eagerly": None,
        },
    }


def _algorithm(args: argparse.Namespace) -> dict[str, Any]:
    steps = _total_steps(args)
    own: dict[str, Any] = {"reward_scale": _SQL_REWARD_SCALES.get(args.domain, 1)}
    if args.algorithm == "SAC":
        own = {"Q_lr": 3e-4, "alpha_lr": 3e-4, "target_entropy": "auto", "reward_scale": 1.0}
    shared = {
        "n_epochs": sample_from(lambda spec: math.ceil(steps / _count(spec, "epoch_length"))),
        "epoch_length": min(steps, 1000 if args.domain == "Pendulum" else 25_000),
        "batch_size": 256,
        "min_pool_size": sample_from(_path_length),
        "num_warmup_samples": sample_from(lambda spec: 10 * _path_length(spec)),
        "train_every_n_steps": 1,
        "n_train_repeat": 1,
        "eval_n_episodes": 1,
        "eval_render_kwargs": {},
        "discount": 0.99,
        "tau": 0.005,
        "target_update_interval": 1,
        "policy_lr": 3e-4,
    }
    if args.algorithm == "XQC":
        return shared | {"num_warmup_samples": 5000, "n_train_repeat": 2, "discount": 0.995}
    return own | shared


def _total_steps(args: argparse.Namespace) -> int:
    if args.universe == "gym":
        return int(_GYM_STEPS.get(args.domain, 1e4))
    if args.domain == "humanoid" or (args.domain, args.task) in _LONG_SUITE_TASKS:
        return 10_000_000
    return 1_000_000 if args.domain == "walker" else 3_000_000


def _environment_options(args: argparse.Namespace) -> dict[str, Any]:
    if args.universe == "dm_control" and (args.domain, args.task) in _PIXEL_TASKS:
        view = {"width": 84, "height": 84, "camera_id": 0}
        return {"pixel_wrapper_kwargs": {"pixels_only": True, "render_kwargs": view}}
    if args.domain in ("Ant", "Humanoid") and args.task == "Parameterizable-v3":
        return {
            "healthy_reward": 0.0,
            "healthy_z_range": [-math.inf, math.inf],
            "exclude_current_positions_from_observation": False,
        }
    if args.domain == "Point2DEnv" and args.task in ("Default-v0", "Wall-v0"):
        return {"observation_keys": ["observation", "desired_goal"]}
    return {}


def _preprocessors(spec: Any) -> dict[str, Any] | None:
    options = spec.environment_params.training.get("kwargs") or {}
    return None if options.get("pixel_wrapper_kwargs") is None else {"pixels": _CONVNET}


def _critic_preprocessors(spec: Any) -> list[Any] | None:
    """Returns the preprocessors of the observations, and none for the action."""
    own = spec.policy_params.config.preprocessors
    return [own, None] if own else None


def _pool_size(spec: Any) -> int:
    steps = _count(spec, "n_epochs") * _count(spec, "epoch_length")
    least = max(_count(spec, "num_warmup_samples"), _count(spec, "min_pool_size"))
    return min(1_000_000, max(steps, least))


def _listed_length(spec: Any) -> int | None:
    """Returns the episode length in the original's table, or None for a domain that it lacks."""
    training = spec.environment_params.training
    is_suite = training.get("universe") == "dm_control"
    return LONGEST_PATH if is_suite else _PATH_LENGTHS.get(str(training.domain))


def _path_length(spec: Any) -> int:
    return count_of(spec.sampler_params.config.max_path_length or LONGEST_PATH)


def _count(spec: Any, name: str) -> int:
    return count_of(spec.algorithm_params.config[name])
