"""Small runs on the environments of `tests.own_envs`, and episodes of their exports."""

import atexit
import functools
import json
import os
import subprocess
import sys
import tempfile

import numpy as np
import pytest

from dreamer_tf import cli
from dreamer_tf.runs import checkpoints
from tests.support import ROOT, as_arguments, once, snapshot

SMALL = {
    "configs": "debug", "prefill": 20, "steps": 40, "train_every": 20, "eval_every": 20,
    "log_every": 20, "horizon": 2, "cnn_depth": 1, "actor_lr": 0.01,
}  # fmt: skip
FEW_UPDATES = {"pretrain": 1, "train_steps": 1, "batch_size": 2, "batch_length": 3}


def dreamer(*words, **flags):
    """In this process."""
    flags = {k: json.dumps(v) if isinstance(v, dict) else v for k, v in flags.items()}
    return cli.main([*map(str, words), *as_arguments(flags)])


def train(logdir, kind, **flags):
    task = f"gym_tests.own_envs:{kind}-v0"
    assert dreamer(logdir=logdir, task=task, **SMALL | FEW_UPDATES | flags) == 0
    return logdir


def newest(logdir):
    return checkpoints.Checkpoints(logdir / "checkpoints").paths()[-1]


def updates_of(logdir):
    return checkpoints.read(newest(logdir))["learner"]["updates"]


FLAGS_BY_KIND = {
    "Wide": {"precision": 16},
    "Brief": {"dense_act": "swish", "eval_episodes": 3},
    "Camera": {"envs": 2},
    "Keys": {"envs": 2, "parallel": "process"},
    "Nested": {"precision": "bf16", "log_images": False},
}

RESUMED = ("Keys", "Nested")  # Between them, they store odd keys, images and categories.


@once
def exported(folder, kind):
    """A `run` of Dreamer, and its `export`. It is for `eager` tests."""
    logdir = train(folder / "run", kind, **FLAGS_BY_KIND[kind])
    assert (first := updates_of(logdir)) > 0
    if kind in RESUMED:
        assert dreamer(logdir=logdir, steps=60, log_images=False) == 0
        assert updates_of(logdir) > first
    before = snapshot(logdir)
    assert dreamer("export", logdir=logdir, export_dir=folder / "export") == 0
    assert snapshot(logdir) == before


def logged_actions(path):
    return np.array([json.loads(line) for line in path.read_text().splitlines()])


@functools.cache
def _driver():
    """One process for all episodes, since importing TensorFlow outlasts each; and its stderr."""
    errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
    process = subprocess.Popen(
        [sys.executable, ROOT / "tests/deploy/drive.py"],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=errors,
        text=True,
    )
    atexit.register(process.communicate)
    return process, errors


def driven(export, kind, log):
    """The actions of a whole episode, in a process that cannot import this project."""
    process, errors = _driver()
    request = [str(export), f"tests.own_envs:{kind}-v0", {"log": str(log)}]
    print(json.dumps(request), file=process.stdin, flush=True)
    answer = process.stdout.readline()
    errors.seek(0)
    printed = errors.read()
    if answer != "done\n" or "WARNING:absl" in printed or "WARNING:tensorflow" in printed:
        _driver.cache_clear()
        pytest.fail(printed)
    return logged_actions(log)


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
