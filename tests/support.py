"""What several test files share."""

import contextlib
import fcntl
import hashlib
import io
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Box

from dreamer_tf.envs.actions import Actions
from dreamer_tf.envs.spec import Spec
from dreamer_tf.numerics.noise import Noise
from dreamer_tf.replay.episode_files import EpisodeFiles
from dreamer_tf.replay.episodes import EpisodeStore

ROOT = Path(__file__).parent.parent
LEGACY = ROOT / "tests/data/dreamer"

_PLAIN = {
    "deter_size": 16, "stoch_size": 4, "num_units": 16, "cnn_depth": 2, "batch_size": 4,
    "batch_length": 8, "horizon": 5, "time_limit": 40, "prefill": 120, "steps": 160,
    "eval_every": 40, "train_every": 40, "log_every": 40, "train_steps": 20, "pretrain": 60,
    "model_lr": 3e-3, "free_nats": 0.1, "log_images": False, "precision": 32,
}  # fmt: skip
LEGACY_FLAGS = {
    "plain": _PLAIN,
    "pcont": _PLAIN | {"pcont": True, "kl_scale": 0.5, "discount": 0.9, "disclam": 0.8},
}
MARKERS = []  # Those of the current test that change what a run computes or writes.


class once:
    """Decorates `train(folder, *arguments)`, so that the suite calls it once for those arguments.

    Calling the result with `(destination, *arguments)` copies what `train` wrote, and returns
    `destination`. Tests with different `MARKERS` share no run. Call it before any monkeypatch.
    """

    def __init__(self, train):
        self._train = train

    def __call__(self, destination, *arguments):
        return shutil.copytree(self.folder(*arguments), destination, True, dirs_exist_ok=True)

    def folder(self, *arguments):
        """The original, which no test may change."""
        key = repr((self._train.__module__, self._train.__qualname__, arguments, MARKERS))
        home = Path(os.environ["DREAMER_TEST_RUNS"]) / hashlib.sha1(key.encode()).hexdigest()[:12]
        home.mkdir(exist_ok=True)
        with (home / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (home / "printed").exists():
                shutil.rmtree(home / "run", ignore_errors=True)
                (home / "run").mkdir()
                text = io.StringIO()
                try:
                    with contextlib.redirect_stdout(text), contextlib.redirect_stderr(text):
                        self._train(home / "run", *arguments)
                except BaseException as error:
                    error.add_note(text.getvalue())
                    raise
                (home / "printed").write_text(text.getvalue())
        return home / "run"

    def printed(self, *arguments):
        """What `train` wrote to standard output and standard error."""
        return self.folder(*arguments).with_name("printed").read_text()


def snapshot(folder, times=True):
    """Every path below `folder`, with its bytes and, with `times`, the time of its last change.

    Two snapshots differ after any addition, change or deletion.
    """
    folder = Path(folder)
    assert folder.is_dir()
    return {
        str(path.relative_to(folder)): (
            path.is_file() and path.read_bytes(),
            times and path.lstat().st_mtime_ns,
        )
        for path in (folder, *folder.rglob("*"))
    }


class ConstantNoise(Noise):
    """Every draw is 0.5, as in the original's recorded update."""

    def normal(self, shape):
        return tf.fill(shape, 0.5)

    uniform = normal


def image_spaces(actions=2):
    """A 64×64 image, and a Box of so many actions or else the given space."""
    space = Box(-1, 1, (actions,)) if isinstance(actions, int) else actions
    return Spec.from_gym({"image": Box(0, 255, (64, 64, 3), np.uint8)}, Actions.from_gym(space))


def noise(seed=0):
    return Noise(tf.constant([seed, 0], tf.int64))


def relative_error(actual, expected):
    """The largest difference, relative to the largest expected value."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return np.abs(actual - expected).max() / max(np.abs(expected).max(), 1e-30)


def flat(tree, prefix=""):
    """Nested dictionaries as one, with arrays as bytes so that `==` means bit-identical."""
    if not isinstance(tree, dict):
        return {prefix: tree.tobytes() if isinstance(tree, np.ndarray | np.generic) else tree}
    return {k: v for key, node in tree.items() for k, v in flat(node, f"{prefix}/{key}").items()}


def read_metrics(logdir):
    """The lines of metrics.jsonl, without timings. NaN and Infinity are errors."""

    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    lines = (Path(logdir) / "metrics.jsonl").read_text().splitlines()
    records = [json.loads(line, parse_constant=refuse) for line in lines]
    return [{key: value for key, value in record.items() if key != "fps"} for record in records]


@contextlib.contextmanager
def ended(process):
    with process:
        try:
            yield process
        finally:
            process.terminate()


def as_arguments(flags):
    return [word for name, value in flags.items() for word in (f"--{name}", str(value))]


def make_episode(rows, tag=0, terminal=False):
    """An episode whose reward in row t is 1000 `tag` + t."""
    rng = np.random.default_rng(tag)
    return {
        "image": rng.integers(1, 256, (rows, 4, 4, 3), np.uint8),
        "action": rng.uniform(-1, 1, (rows, 2)).astype(np.float32),
        "reward": np.arange(rows, dtype=np.float32) + 1000 * tag,
        "discount": np.array([1] * (rows - 1) + [not terminal], np.float32),
    }


def open_files(directory, warn=pytest.fail):
    return EpisodeFiles(directory, directory.with_suffix(".index"), warn)


def open_store(directory, capacity=1e9, warn=pytest.fail, seed=0, newest=False):
    return EpisodeStore(open_files(directory, warn), ["image"], capacity, seed, newest)
