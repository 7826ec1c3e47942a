"""Small runs on the environments of `tests.own_envs`, and episodes of their exports."""

import json
import os
import subprocess
import sys

import numpy as np

from dreamer_tf import cli
from tests.support import ROOT, as_arguments

SMALL = {
    "configs": "debug", "prefill": 20, "steps": 40, "train_every": 20, "eval_every": 20,
    "log_every": 20, "horizon": 2, "cnn_depth": 1, "actor_lr": 0.01,
}  # fmt: skip


def dreamer(*words, **flags):
    """In this process."""
    flags = {k: json.dumps(v) if isinstance(v, dict) else v for k, v in flags.items()}
    return cli.main([*map(str, words), *as_arguments(flags)])


def train(logdir, kind, **flags):
    task = f"gym_tests.own_envs:{kind}-v0"
    assert dreamer(logdir=logdir, task=task, **SMALL | flags) == 0
    return logdir


def logged_actions(path):
    return np.array([json.loads(line) for line in path.read_text().splitlines()])


def driven(export, kind, log):
    """The actions of a whole episode, in a process that cannot import this project."""
    words = [export, f"tests.own_envs:{kind}-v0", json.dumps({"log": str(log)})]
    result = subprocess.run(
        [sys.executable, ROOT / "tests/deploy/drive.py", *words],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert "WARNING:absl" not in result.stderr
    assert "WARNING:tensorflow" not in result.stderr
    return logged_actions(log)


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
