"""Exports for onnxruntime and LiteRT."""

import json
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

from dreamer_tf import Agent, RunError
from dreamer_tf.deploy import converted
from tests.api.test_acting import stored as stored
from tests.deploy.support import dreamer, files_of
from tests.support import ROOT
from tests.test_release import STORED, TRIAL

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("name", "kind"), [("v1", "Nested"), ("v3", "Camera"), ("xqc", "Arm")])
def test_each_file_drives_an_episode_without_tensorflow(name, kind, stored, tmp_path):
    Agent.load(stored(name, kind), allow_code=True).export(tmp_path, format="onnx,litert")
    program = [sys.executable, ROOT / "tests/deploy/drive_converted.py", tmp_path, kind]
    played = json.loads(subprocess.check_output(program, cwd=ROOT))
    model = tf.saved_model.load(str(tmp_path))
    for steps in played.values():
        state = {"state": model.initial_state(1)}
        for observation, results in steps:
            served = model.serving_default(**observation, **state)
            state = {key: served[key] for key in state}
            for key in ("action", "env_action", "valid"):
                np.testing.assert_allclose(
                    np.float64(results[key]), np.float64(served[key]), 0, 1e-4
                )
        assert [results["valid"] for _, results in steps[:-1]] == [[True]] * (len(steps) - 1)
    if kind != "Nested":  # It has no floats. The others' last observation holds a NaN.
        assert [steps[-1][1]["valid"] for steps in played.values()] == [[False]] * 2
        assert not np.any([steps[-1][1]["action"] for steps in played.values()])


def test_another_systems_policy_converts_and_a_wrong_file_is_refused(tmp_path, monkeypatch):
    assert dreamer("export", STORED / "mlagents", export_dir=tmp_path, format="litert") == 0
    assert (tmp_path / "Pole/policy.tflite").exists()
    before, convert = files_of(tmp_path), converted._onnx

    def unguarded(*arguments):
        content, run = convert(*arguments)
        return content, lambda given: run({k: np.nan_to_num(x) for k, x in given.items()})

    monkeypatch.setattr(converted, "_onnx", unguarded)
    with pytest.raises(RunError, match="differs from the agent's with a NaN in obs_"):
        Agent.load(STORED / "mlagents").export(tmp_path, format="onnx")
    assert files_of(tmp_path) == before
    (tmp_path / "Pole/policy.onnx").write_text("A user's own conversion.")
    assert dreamer("export", STORED / "mlagents", export_dir=tmp_path) == 2


@pytest.mark.parametrize("run", [TRIAL, "max", "v1"])
def test_stored_runs_pass_the_check_with_a_nan(run, tmp_path):
    assert dreamer("export", STORED / run, export_dir=tmp_path, format="onnx,litert") == 0
    assert len([*tmp_path.glob("**/policy.onnx"), *tmp_path.glob("**/policy.tflite")]) == 2
