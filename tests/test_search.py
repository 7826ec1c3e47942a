"""`dreamer sweep --search`."""

import json
import math
import shutil
import signal
import subprocess
import sys

import pytest
import yaml

from dreamer_tf import cli
from dreamer_tf.engine.loop import session
from dreamer_tf.errors import Interrupted, RunError, Unrecoverable
from dreamer_tf.runs.metrics import MetricsFile
from tests.deploy.support import dreamer
from tests.support import ROOT, as_arguments, ended

FLAGS = {"agent": "sac", "task": "gym_Pendulum-v1", "steps": 90, "eval_every": 10}
SPACE = ["--search", "Q_lr=loguniform(1e-6, 1)", "--search", "batch_size=uniform(2,9)"]


@pytest.fixture
def runs(monkeypatch):
    """A stand-in for training, whose return peaks at a rate of 1e-3, and which 0.1 breaks."""
    begun = []

    def train(config, link):
        begun.append(config)
        if len(begun) == 7:
            raise Interrupted(signal.SIGTERM)
        if (rate := getattr(config, "Q_lr", 1e-3)) > 0.1:
            raise Unrecoverable("Fault at step 1.\n  Found: a NaN.")
        for step in range(0, 100, 10):
            link.check_stop()
            score = step * math.exp(-abs(math.log10(rate) + 3))
            MetricsFile(config.logdir / "metrics.jsonl").write(step, {"test/return": score})
            link.report(f"Step {step}")

    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setattr(session, "train", train)
    return begun


def records_in(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("search/*.json"))]


def test_a_search_prunes_goes_on_after_faults_resumes_and_finds_the_peak(runs, tmp_path, capsys):
    assert dreamer("sweep", *SPACE, logdir=tmp_path, trials=12, **FLAGS) == 143
    assert dreamer("sweep", *SPACE, logdir=tmp_path, trials=30, **FLAGS) == 0
    assert (len(runs), runs[6], runs[0].remedies) == (31, runs[7], False)
    records = records_in(tmp_path)
    failed = [record["drawn"]["Q_lr"] > 0.1 for record in records]
    assert [record["outcome"] == "failed" for record in records] == failed
    assert any(failed)
    lengths = {len(*r["curves"].values()) for r in records if r["outcome"] == "pruned"}
    assert lengths == {4}  # A third of the way.
    errors = [abs(math.log10(record["drawn"]["Q_lr"]) + 3) for record in records]
    assert sorted(errors[15:])[7] < 1.1  # Random draws would give 1.5.

    best = cli.read_config(["--configs", str(tmp_path / "best.yaml")])
    assert abs(math.log10(best.Q_lr) + 3) == pytest.approx(min(errors), abs=1e-3)
    assert (best.agent, best.steps, best.remedies, type(best.batch_size)) == ("sac", 90, True, int)
    capsys.readouterr()
    for words, flags, name in ((SPACE[:2], {}, "search"), (SPACE, {"steps": 99}, "steps")):
        assert dreamer("sweep", *words, logdir=tmp_path, trials=31, **FLAGS | flags) == 2
        assert f"was started with another --{name}." in capsys.readouterr().err


def test_a_search_in_which_all_fail_says_why_and_one_without_optuna_names_it(
    runs, tmp_path, monkeypatch, capsys
):
    words = "sweep", "--search", "Q_lr=[0.5, 0.9]", "--trials=3"
    assert dreamer(*words, logdir=tmp_path, **FLAGS) == 3
    assert sorted(config.Q_lr for config in runs) == [0.5, 0.9]
    assert "No trial has finished. The first: Fault at step 1." in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "optuna", None)
    assert dreamer(*words, logdir=tmp_path, **FLAGS) == 2
    assert ".[search]" in capsys.readouterr().err


def test_only_settings_that_can_work_are_tried_and_a_crash_costs_no_preset(
    runs, tmp_path, monkeypatch
):
    def train(config, link, healthy=session.train):
        if config.logdir.parent.name == "m_001":
            raise RunError("Out of memory.")
        healthy(config, link)

    monkeypatch.setattr(session, "train", train)
    flags = {
        "agent": "v3",
        "tasks": "gym_Pendulum-v1",
        "method": "m",
        "max_failures": 0,
        "trials": 3,
    }
    assert dreamer("sweep", "--search", "deter_size=uniform(8,800)", logdir=tmp_path, **flags) == 1
    assert [config.deter_size % 8 for config in runs] == [0, 0]
    assert yaml.safe_load((tmp_path / "m_best.yaml").read_text())["task"] == "gym_Pendulum-v1"


def test_trials_rank_by_means_and_need_a_score_at_their_end(runs, tmp_path, monkeypatch, capsys):
    episodes = {2: [0, 0, 90], 3: [40, None, 50], 4: [None, None, None], 5: [40, 45, 50], 6: [70]}

    def train(config, link):
        log = MetricsFile(config.logdir / "metrics.jsonl")
        log.write(80, {"test/unscored": 1} if config.batch_size == 6 else {"test/return": 99})
        for score in episodes[config.batch_size]:
            log.write(90, {"test/unscored": 1} if score is None else {"test/return": score})

    monkeypatch.setattr(session, "train", train)
    words = "sweep", "--search", "batch_size=[2,3,4,5,6]", "--trials=5"
    assert dreamer(*words, logdir=tmp_path, **FLAGS) == 0
    shown = capsys.readouterr().out
    assert all(x in shown for x in ("=2: return 30.", "=5: return 45."))
    assert all(f"={size}: failed." in shown for size in (3, 4, 6))
    assert yaml.safe_load((tmp_path / "best.yaml").read_text())["batch_size"] == "5"


def test_a_stored_search_goes_on_and_a_newer_one_is_refused(runs, tmp_path, capsys):
    shutil.copytree(ROOT / "tests/data/later/search", tmp_path / "search")
    flags = FLAGS | {"configs": "debug", "steps": 20, "prefill": 10, "time_limit": 10}
    assert dreamer("sweep", *SPACE[:2], logdir=tmp_path, trials=2, **flags) == 0
    assert len(runs) == 1
    assert "trial_000: Q_lr=1.749e-05: return -86.98." in capsys.readouterr().out
    assert dreamer("sweep", *SPACE[:2], logdir=tmp_path, trials=2, **flags | {"tau": 0.5}) == 2
    assert "started with another --tau" in capsys.readouterr().err
    (tmp_path / "search/trial_000.json").write_text('{"version": 3}')
    assert dreamer("sweep", *SPACE[:2], logdir=tmp_path, trials=2, **flags) == 2
    assert "version 3" in capsys.readouterr().err


@pytest.mark.slow
def test_on_ray_a_trial_that_the_guard_ends_loses(tmp_path, scratch):
    flags = FLAGS | {"configs": "debug", "time_limit": 10, "prefill": 10, "steps": 30}
    flags |= {"logdir": "out", "trials": 2, "cpus": 1, "temp_dir": scratch, "max_rollbacks": 0}
    words = [sys.executable, ROOT / "dreamer.py", "sweep", "--search", "Q_lr=[1e30,1e-3]"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with ended(subprocess.Popen([*words, *as_arguments(flags)], cwd=tmp_path, **pipes)) as process:
        output, _ = process.communicate(timeout=400)
    assert process.returncode == 0, output
    assert {record["outcome"] for record in records_in(tmp_path / "out")} == {"failed", "finished"}
    assert yaml.safe_load((tmp_path / "out/best.yaml").read_text())["Q_lr"] == "1e-3"
