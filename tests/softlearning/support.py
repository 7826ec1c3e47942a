"""Small variants, agents and commands."""

import csv
import json
import os
import subprocess
import sys

import numpy as np

from dreamer_tf.envs.actions import Actions
from dreamer_tf.envs.spec import ObservationSpec, Spec
from softlearning_tf import cli
from softlearning_tf.experiments.trainer import Programs
from softlearning_tf.experiments.variant import Variant
from tests.support import ROOT, once

LEGACY = ROOT / "tests/data/softlearning"
_ANGLE, _ACTIONS = {"angle": ObservationSpec("numbers", (3,))}, Actions.from_sizes(2)
STATE = Spec({"speed": ObservationSpec("numbers", (2,))} | _ANGLE, _ACTIONS)
BOTH = Spec(_ANGLE | {"pixels": ObservationSpec("image", (8, 8, 3), "uint8")}, _ACTIONS)
CONVNET = {
    "class_name": "convnet_preprocessor",
    "config": {
        "conv_filters": [4],
        "conv_kernel_sizes": [3],
        "conv_strides": [2],
        "normalization_type": "layer",
    },
}

CONFIG = "algorithm_params.config"
SMALL = [
    "--seed=0",
    "--total-steps=60",
    "--set=policy_params.config.hidden_layer_sizes=[8]",
    "--set=Q_params.class_name=feedforward_Q_function",
    "--set=Q_params.config.hidden_layer_sizes=[8]",
    "--set=sampler_params.config.max_path_length=7",
    f"--set={CONFIG}.batch_size=8",
    f"--set={CONFIG}.epoch_length=20",
    f"--set={CONFIG}.num_warmup_samples=14",
]
LOCAL = ["run_example_local", "examples.development", "--algorithm=SAC", *SMALL]
SAVING = ["--checkpoint-frequency=1", "--checkpoint-replay-pool=yes"]
# For an example that runs in another process, which would import TensorFlow for TensorBoard alone.
WITHOUT_TENSORBOARD = """
import sys, unittest.mock
from dreamer_tf.numerics import runtime

runtime.import_tensorflow = sys.modules["dreamer_tf.runs.board"] = unittest.mock.Mock()
"""


def make_agent(algorithm="SAC", spec=STATE, xla=False, run=None, critics=2, **config):
    network = {"hidden_layer_sizes": [8, 6]}
    if "pixels" in spec.observations:
        network["preprocessors"] = {"pixels": CONVNET}
    values = {
        "environment_params": {"training": {"domain": "none"}},
        "policy_params": {"class_name": "FeedforwardGaussianPolicy", "config": network},
        "Q_params": {
            "class_name": "ensemble_feedforward_Q_function",
            "config": network | {"N": critics},
        },
        "algorithm_params": {"class_name": algorithm, "config": config},
        "replay_pool_params": {"class_name": "SimpleReplayPool"},
        "sampler_params": {"class_name": "SimpleSampler"},
        "run_params": run or {},
    }
    return Programs(Variant.from_values(values), spec, xla)


def make_batch(spec=STATE, seed=0, rows=6, tau=0.1):
    rng = np.random.default_rng(seed)
    batch = {
        f"{prefix}/{key}": rng.integers(256, size=(rows, *each.shape), dtype=np.uint8)
        if key == "pixels"
        else rng.normal(size=(rows, *each.shape)).astype(np.float32)
        for prefix in ("observations", "next_observations")
        for key, each in spec.observations.items()
    }
    return batch | {
        "action": rng.uniform(-1, 1, (rows, spec.actions.size)).astype(np.float32),
        "reward": rng.normal(size=rows).astype(np.float32),
        "is_terminal": np.arange(rows) % 3 == 0,
        "discounts": np.linspace(0.5, 1, rows, dtype=np.float32),
        "tau": np.array(tau, np.float32),
    }


def train(root, *flags, command=LOCAL):
    """In this process. Returns the newest trial's folder."""
    assert cli.main([*command, f"--local-dir={root}", *flags]) == 0
    return max(trials_in(root), key=lambda trial: (trial / "params.json").stat().st_mtime_ns)


@once
def _whole(folder, *flags):
    train(folder, *flags, *SAVING, "--exp-name=job")


def whole_trial(*flags):
    """A trial that was never stopped, with all its checkpoints and pools. Do not change it."""
    [trial] = trials_in(_whole.folder(*flags))
    return trial


def launch(*words, env=None, **options):
    """In a process of its own, with standard error in its output."""
    return subprocess.Popen(
        [sys.executable, "-m", "softlearning_tf", *map(str, words)],
        env={**os.environ, "PYTHONPATH": str(ROOT), **(env or {})},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        **options,
    )


def trials_in(root):
    return sorted(path.parent for path in root.rglob("progress.csv") if "tune" not in path.parts)


def table(trial):
    with (trial / "progress.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def learnt(trial):
    """The rows, with only what a seed decides."""
    kept = ("policy/", "evaluation/", "training/", "update/", "sampler/", "alpha", "total_")
    return [{k: v for k, v in row.items() if k.startswith(kept)} for row in table(trial)]


def params(trial):
    return json.loads((trial / "params.json").read_text())
