"""Every Ray here is our own, on loopback, with its reporting and cloud detection off."""

import signal
import sys

import pytest

from dreamer_tf.errors import NumericalFault, RunError
from dreamer_tf.runs import sweeps
from softlearning_tf import cli
from tests.softlearning.support import (
    CONFIG,
    LOCAL,
    WITHOUT_TENSORBOARD,
    launch,
    learnt,
    params,
    table,
    trials_in,
    whole_trial,
)
from tests.support import ended

# `job` is `fine`, `nan`, `flaky` or `endless`.
TOY = """
import pathlib, time
from dreamer_tf.errors import NumericalFault
from softlearning_tf import get_parser

def get_variant_spec(args):
    return {"job": None, "run_params": {"seed": 0}}

def train(variant, reporter):
    job = variant["job"]
    with open(job, "a") as file:
        file.write("x")
    reporter(score=1)
    if job == "nan":
        raise NumericalFault("Q_0 broke first.")
    if job == "flaky" and pathlib.Path(job).read_text() == "x":
        raise RuntimeError("bad luck")
    while job == "endless":
        time.sleep(0.5)
        reporter(score=2)

def get_trainable_class(args):
    return train
"""

# SAC, which is killed in its second epoch.
MORTAL = """
import os
from examples.development import ExperimentRunner, get_parser, get_variant_spec

class Runner(ExperimentRunner):
    def step(self):
        row = super().step()
        mark = self.logdir / "killed"
        if row["epoch"] == 1 and not mark.exists():
            mark.touch()
            os.kill(os.getpid(), 9)
        return row

def get_trainable_class(args):
    return Runner
"""


def failing(calls, error):
    def job(link):
        calls.append(type(error).__name__)
        raise error

    return job


@pytest.mark.parametrize(
    ("fail_fast", "expected"),
    [(False, ["ValueError"] * 3 + ["NumericalFault", "fine"]), (True, ["ValueError"])],
)
def test_in_turn_a_crash_is_retried_and_a_numerical_fault_is_not(fail_fast, expected):
    calls = []
    jobs = {
        "a": failing(calls, ValueError("crash")),
        "b": failing(calls, NumericalFault("NaN")),
        "c": lambda link: calls.append("fine"),
    }
    with pytest.raises(ValueError if fail_fast else RunError, match=r"crash|2 of 3 trials failed"):
        sweeps.run_in_turn(jobs, sweeps.Rules(2, fail_fast))
    assert calls == expected


def test_without_ray_trials_run_in_turn_and_a_cluster_names_the_extra(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setitem(sys.modules, "ray", None)
    flags = [*LOCAL[1:], f"--local-dir={tmp_path}", "--total-steps=1", "--num-samples=2"]
    assert cli.main(["run_example_local", *flags, f"--set={CONFIG}.n_train_repeat=0"]) == 0
    assert [params(trial)["run_params"]["seed"] for trial in trials_in(tmp_path)] == [0, 1]
    assert cli.main(["run_example_cluster", *flags]) == 2
    assert "pip install '.[ray]'" in capsys.readouterr().err


def toy_sweep(folder, scratch, jobs, *flags):
    (folder / "toy.py").write_text(WITHOUT_TENSORBOARD + TOY)
    words = ["run_example_local", "toy", f"--grid=job={jobs}", "--local-dir=out", "--cpus=2"]
    return ended(launch(*words, "--trial-cpus=1", f"--temp-dir={scratch}", *flags, cwd=folder))


@pytest.mark.slow
def test_tune_retries_a_crash_but_no_numerical_fault_and_mirrors_the_trials(tmp_path, scratch):
    with toy_sweep(tmp_path, scratch, "fine,nan,flaky", f"--upload-dir={tmp_path}/far") as process:
        output, _ = process.communicate(timeout=200)
    assert process.returncode == 3, output
    assert "is retried, after: RuntimeError: bad luck" in output
    assert "Q_0 broke first." in output
    assert "1 of 3 trials failed" in output
    assert [(tmp_path / job).read_text() for job in ("fine", "nan", "flaky")] == ["x", "x", "xx"]
    assert table(trials_in(tmp_path / "far")[0])[0]["score"] == "1"


@pytest.mark.slow
def test_fail_fast_ends_the_other_trials(tmp_path, scratch):
    with toy_sweep(tmp_path, scratch, "endless,flaky", "--fail-fast=True") as process:
        output, _ = process.communicate(timeout=200)
    assert (process.returncode, "bad luck" in output) == (1, True), output


@pytest.mark.slow
def test_a_signal_ends_a_sweep(tmp_path, scratch):
    with toy_sweep(tmp_path, scratch, "endless,fine", "--exp-name=mine") as process:
        assert any("Iteration 2" in line for line in process.stdout)
        process.send_signal(signal.SIGTERM)
        output, _ = process.communicate(timeout=100)
    assert (process.returncode, "--restore auto --exp-name mine" in output) == (143, True), output


@pytest.mark.grappler
@pytest.mark.slow
def test_on_a_cluster_a_killed_trial_goes_on_bit_for_bit(tmp_path, two_nodes):
    (tmp_path / "mortal.py").write_text(MORTAL)
    words = ["run_example_cluster", "mortal", *LOCAL[2:], "--trial-cpus=1", "--local-dir=out"]
    words += ["--restore=auto", "--exp-name=sweep"]
    with ended(launch(*words, cwd=tmp_path)) as process:
        output, _ = process.communicate(timeout=400)
    assert process.returncode == 0, output
    [trial] = trials_in(tmp_path)
    assert len({row["pid"] for row in table(trial)}) == 2
    assert learnt(trial) == learnt(whole_trial())
