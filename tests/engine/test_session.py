"""Stopping, resuming, damage and locks, with an agent of two weights."""

import shutil
import signal

import keras
import pytest
import tensorflow as tf

from dreamer_tf import Algorithm, cli
from dreamer_tf.runs import checkpoints, status
from dreamer_tf.runs.console import Console
from dreamer_tf.runs.folder import locked
from softlearning_tf import cli as softlearning
from tests.support import flat, once, read_metrics, snapshot
from tests.test_release import GO_ON, STORED, TRIAL

pytestmark = pytest.mark.eager
FLAGS = (
    f"--agent {__name__}:Line --task py_tests.toy:Aim --time_limit 2 --prefill 2 --steps 8 "
    "--batch_size 2 --eval_every 4 --eval_episodes 1 --log_every 2"
)


class Line(Algorithm):
    def __init__(self, observation_space, action_space):
        self.net = self.watch("policy", keras.layers.Dense(1, use_bias=False))
        self.net(tf.zeros([1, 2]))
        self.adam = self.optimizer("policy", [self.net], 0.1)

    def act(self, observation, noise):
        return self.net(observation)

    def update(self, step, batch):
        errors = self.net(batch["observation"]) - batch["reward"][:, None]
        return {"loss": step.minimize(self.adam, {"loss": step.mean(tf.square(errors))})}


def train(folder, *more):
    return cli.main([f"--logdir={folder}", *FLAGS.split(), *more])


@once
def whole(folder):
    assert train(folder) == 0


def saved(folder):
    return checkpoints.Checkpoints(folder / "checkpoints")


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP"])
def test_a_signal_stops_a_run_and_the_same_command_ends_it_alike(name, tmp_path, capsys):
    expected, number = whole.folder(), signal.Signals[name]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Console, "progress", lambda _, n, __: n >= 6 and signal.raise_signal(number))
        assert train(tmp_path) == 128 + number
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith(f"Stopped by {name}.")
    assert (saved(tmp_path).newest(pytest.fail)["step"], status.read(tmp_path).step) == (6, 6)

    assert train(tmp_path) == 0
    ours, theirs = (saved(run).newest(pytest.fail)["learner"] for run in (tmp_path, expected))
    assert (flat(ours), ours["updates"]) == (flat(theirs), 6)
    assert read_metrics(tmp_path) == read_metrics(expected)


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda _: b""], ids=["cut", "empty"])
def test_a_damaged_checkpoint_gives_way_and_only_training_moves_it(damage, tmp_path, capsys):
    *_, earlier, newest = saved(whole(tmp_path)).paths()
    newest.write_bytes(damaged := damage(newest.read_bytes()))
    before = snapshot(tmp_path)
    assert cli.main(["evaluate", str(tmp_path), "--episodes=1", "--allow_code"]) == 0
    assert f"{newest} is damaged" in capsys.readouterr().err
    assert snapshot(tmp_path) == before

    updates = checkpoints.read(earlier)["learner"]["updates"]
    assert train(tmp_path, "--steps=10") == 0
    assert f"Load checkpoint after {updates} update" in capsys.readouterr().out
    assert not newest.exists()
    assert damaged in [path.read_bytes() for path in tmp_path.glob("checkpoints/*.damaged")]


def test_a_run_whose_checkpoints_are_all_damaged_does_not_start_anew(tmp_path, capsys):
    for path in saved(whole(tmp_path)).paths():
        path.write_bytes(b"")
    before = snapshot(tmp_path, times=False)
    assert train(tmp_path, "--steps=10") == 2
    assert "Every checkpoint" in capsys.readouterr().err
    assert snapshot(tmp_path, times=False) == before


@pytest.mark.parametrize(
    ("run", "program", "words"),
    [
        ("v1", cli, "--logdir v1 --steps 99"),
        (TRIAL, softlearning, GO_ON),
        ("max", softlearning, "max with n_exploration_steps=42 --logdir max"),
        ("mlagents", softlearning, "mlagents --results-dir . --run-id mlagents --resume"),
    ],
    ids=["agent", "trial", "max", "mlagents"],
)
def test_a_second_trainer_is_refused_and_changes_nothing(
    run, program, words, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "runs"))
    with locked(folder := tmp_path / "runs" / run, "--logdir"):
        before = snapshot(folder, times=False)
        assert program.main(words.split()) != 0
        assert "Another trainer is running" in "".join(capsys.readouterr())
        assert snapshot(folder, times=False) == before
