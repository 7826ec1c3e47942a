"""Runs that begin together share one new MLflow store."""

import subprocess
import sys

import pytest

from dreamer_tf.runs import trackers
from tests.support import ROOT

# Imports MLflow once. Its children then all open the store at the same moment.
TOGETHER = """
import multiprocessing, pathlib, sys
import mlflow.store.tracking.sqlalchemy_store
from dreamer_tf.runs.trackers import Mirror

def run(number):
    (folder := pathlib.Path(sys.argv[1], f"run{number}")).mkdir()
    barrier.wait()
    mirror = Mirror("mlflow", folder, {"seed": number}, print)
    mirror.metrics(1, {"score": number})
    mirror.close(False)

context = multiprocessing.get_context("fork")
barrier = context.Barrier(3)
for process in [context.Process(target=run, args=(number,)) for number in range(3)]:
    process.start()
"""


@pytest.fixture
def client(tmp_path, monkeypatch):
    """Opens a store in a new folder."""
    monkeypatch.chdir(tmp_path)  # MLflow keeps artifacts below the current folder.
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/store/runs.db")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    return pytest.importorskip("mlflow").MlflowClient


@pytest.mark.slow
def test_first_runs_that_begin_together_are_all_tracked(client, tmp_path, monkeypatch):
    assert not subprocess.check_output([sys.executable, "-c", TOGETHER, tmp_path], text=True)
    experiment = client().get_experiment_by_name("dreamer-tf")
    runs = client().search_runs([experiment.experiment_id])
    assert sorted(run.data.metrics["score"] for run in runs) == [0, 1, 2]

    answers = [experiment, None]  # On a server, another run creates it just after we have asked.
    monkeypatch.setattr(client, "get_experiment_by_name", lambda *_: answers.pop())
    warnings = []
    trackers.Mirror("mlflow", tmp_path, {}, warnings.append).close(False)
    assert (warnings, len(client().search_runs([experiment.experiment_id]))) == ([], 4)
