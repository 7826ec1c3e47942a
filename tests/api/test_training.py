"""Training from Python: in pieces, with callbacks and trackers, and in a notebook."""

import json
import os
import sys
import threading

import numpy as np
import pytest

from dreamer_tf import Agent, RunError, events
from dreamer_tf.guard.update import program
from dreamer_tf.runs import checkpoints, status, trackers
from tests.deploy.support import dreamer
from tests.support import ROOT, flat, read_metrics
from tests.toy import Aim

pytestmark = pytest.mark.no_xla
SAC = {"agent": "sac", "configs": "debug", "prefill": 20, "eval_every": 40, "log_every": 20}
SAC |= {"critics": 1, "mlp_layers": 1}


class Scoring(Aim):
    def step(self, action):
        *outcome, _ = super().step(action)
        return *outcome, {"t": self.t}


def newest(logdir):
    return checkpoints.Checkpoints(logdir / "checkpoints").newest(pytest.fail)


@pytest.mark.exports
@pytest.mark.slow
def test_pieces_trace_nothing_anew_and_equal_resumed_runs(tmp_path, monkeypatch):
    live, stored = Agent(SAC | {"logdir": tmp_path / "live"}, Scoring), tmp_path / "stored"
    history = live.train(60)
    before, models = live.predict([0.5, 0.5], deterministic=True)[0], live.models
    assert live.evaluate(2).info == {"t": 20}
    with monkeypatch.context() as patch:
        patch.setattr(program.tf, "function", lambda *_, **__: pytest.fail("It has traced."))
        patch.setattr(checkpoints.Series, "newest", lambda *_: pytest.fail("It has reloaded."))
        history += live.train(100)
        assert live.predict([0.5, 0.5], deterministic=True)[0] != before
        live.evaluate(2)
    assert live.models["policy"] is models["policy"]
    assert not (live.logdir / "export").exists()
    assert [{k: v for k, v in line.items() if k != "fps"} for line in history] == read_metrics(
        live.logdir
    )

    for steps in (60, 100):
        Agent(SAC | {"logdir": stored}, Scoring).train(steps)
    assert read_metrics(stored) == read_metrics(live.logdir)
    assert flat(newest(stored)["learner"]) == flat(newest(live.logdir)["learner"])

    other = Agent.load(live.logdir, Scoring, config={"steps": 140})
    other.train()
    assert json.loads((live.logdir / "export/policy.json").read_text())["step"] == 140
    assert live.evaluate(1, checkpoint=live.logdir) == other.evaluate(1) != live.evaluate(1)
    live.train(140)  # Only this takes the newer weights.
    assert live.evaluate(1) == other.evaluate(1)


@pytest.mark.slow
def test_callbacks_hear_of_everything_and_can_stop_the_run():
    agent, heard = Agent(SAC, lambda: Scoring(spikes={35: np.nan})), []

    def meddle(event):
        updates = sum(isinstance(each, events.Update) for each in heard)
        assert agent.predict([0, 0])[0].shape == (1,)
        if isinstance(event, events.Update) and updates == 30:
            with pytest.raises(RunError, match="cannot train"):
                agent.train()
            (bias := agent.models["Q_0"].weights[-1]).assign(bias * np.nan)
        return np.bool_(updates < 50)

    agent.train(1000, [heard.append, meddle])
    by_kind = {kind: [e for e in heard if type(e).__name__ == kind] for kind in events.__all__}
    lines = read_metrics(agent.logdir)
    logged = [line.get("train/return", line.get("cut/return")) for line in lines]
    assert [e.score for e in by_kind["Episode"]] == [x for x in logged if x is not None]
    assert (by_kind["Episode"][0].length, by_kind["Episode"][0].info) == (20, {"t": 20})
    tests = [line["test/return"] for line in lines if "test/return" in line]
    assert [e.score for e in by_kind["Evaluation"]] == tests
    assert len(by_kind["Update"]) == 50
    faults = {e.action: e.message for e in by_kind["Fault"]}
    assert "not finite" in faults["end episode"]
    assert "Q_0/hout/bias" in faults["rollback"]
    assert checkpoints.read(heard[-1].path)["learner"]["updates"] == 51
    assert status.read(agent.logdir).cause == "A callback has stopped the run."
    assert agent.train(120)[-1]["step"] >= 120


@pytest.mark.slow
def test_stop_at_return_ends_a_run_for_good_and_trackers_need_asking(tmp_path, monkeypatch, capsys):
    mlflow = pytest.importorskip("mlflow")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/runs.db")
    monkeypatch.setitem(trackers._TRACKERS, "wandb", lambda *_: 1 / 0)
    flags = SAC | {"logdir": "run", "task": "py_tests.toy:Aim", "steps": 100}
    assert dreamer(**flags, stop_at_return=-1000, track="wandb,mlflow") == 0
    shown = capsys.readouterr()
    assert "goes on without wandb, which has failed: division by zero" in shown.err
    assert "reached --stop_at_return -1000" in shown.out
    assert status.read(tmp_path / "run").outcome == "finished"
    assert dreamer(logdir="run") == 0
    assert (newest(tmp_path / "run")["step"], capsys.readouterr().err.count("wandb")) == (20, 0)

    assert dreamer(logdir="run", stop_at_return=1, track="mlflow") == 0
    client = mlflow.MlflowClient()
    [run] = client.search_runs([client.get_experiment_by_name("dreamer-tf").experiment_id])
    assert (run.info.status, run.data.params["agent"]) == ("FINISHED", "sac")
    mirrored = client.get_metric_history(run.info.run_id, "train/return")
    lines = (line for line in read_metrics(tmp_path / "run") if "train/return" in line)
    assert [(m.step, m.value) for m in mirrored] == [(x["step"], x["train/return"]) for x in lines]


def test_a_tracker_that_hangs_holds_up_nothing(tmp_path, monkeypatch):
    released, warnings = threading.Event(), []
    monkeypatch.setitem(trackers._TRACKERS, "wandb", lambda *_: released.wait())
    monkeypatch.setattr(trackers, "TIMEOUT", 0.1)
    mirror = trackers.Mirror("wandb", tmp_path, {}, warnings.append)
    mirror.metrics(1, {"loss": 1.0})
    mirror.close(has_failed=False)
    assert "has not finished" in warnings[0]
    released.set()


@pytest.mark.parametrize("name", ["wandb", "mlflow"])
def test_a_tracker_without_its_extra_is_named_before_training(name, tmp_path, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    with pytest.raises(RunError, match=rf"pip install '\.\[{name}\]'"):
        Agent(SAC | {"track": name}, Aim).train()


@pytest.mark.slow
def test_a_notebook_shows_a_bar_and_survives_an_interrupt(scratch):
    manager = pytest.importorskip("jupyter_client.manager").KernelManager(
        transport="ipc", connection_file=f"{scratch}/kernel.json"
    )
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel(env=os.environ | {"PYTHONPATH": str(ROOT), "IPYTHONDIR": scratch})
    client, shown = manager.blocking_client(), []

    def watch(message):
        shown.append(text := message["content"].get("text", ""))
        if "Q_loss" in text and "Q_loss" not in "".join(shown[:-1]):
            manager.interrupt_kernel()

    def cell(code):
        return client.execute_interactive(code, output_hook=watch, timeout=120)["content"]

    try:
        client.start_channels()
        client.wait_for_ready(60)
        start = f"from dreamer_tf import Agent; agent = Agent({SAC | {'task': 'py_tests.toy:Aim'}})"
        assert "Call train again" in cell(f"{start}; agent.train(100_000)")["evalue"]
        assert "/100000 [" in "".join(shown)
        go_on = "agent.train(100_000, lambda event: False); print('acts', agent.predict([0, 0]))"
        assert cell(go_on)["status"] == "ok"
        assert "Load checkpoint" not in "".join(shown)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
