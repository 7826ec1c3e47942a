"""`dreamer doctor`."""

import contextlib
import getpass
import json
import platform
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from dreamer_tf import cli, doctor
from dreamer_tf.engine import stored_run
from dreamer_tf.errors import RunError
from dreamer_tf.guard.update.step import Step

SOUND = {"metrics": {"loss": 2.0, "norm": 0.0}, "refused": True}


@pytest.mark.slow
@pytest.mark.eager
def test_every_agent_is_tried_and_no_one_is_named(monkeypatch, capsys):
    """The smoke tests run in this process here. The next test covers the child process."""
    results = (json.loads(json.dumps(each)) for each in doctor._measured(is_reference=False))
    monkeypatch.setattr(doctor, "_smoke_tests", lambda: contextlib.nullcontext(results))
    assert cli.main(["doctor"]) == 0
    shown = capsys.readouterr().out
    assert shown.count("updates, and refuses a NaN") == len(stored_run.smoke_tests()) == 9
    assert all(title in shown for title in ("Device        CPU", "Renderer", "tensorflow 2."))
    assert str(Path.home()) not in shown


@pytest.mark.slow
def test_a_crash_of_the_child_is_reported_after_its_results(monkeypatch):
    def say(line):
        lines.append(line)
        if line.startswith("Renderer"):
            children[0].kill()

    def started(*arguments, start=subprocess.Popen, **options):
        children.append(start(*arguments, **options))
        return children[-1]

    lines, children = [], []
    monkeypatch.setattr(doctor, "subprocess", SimpleNamespace(Popen=started, PIPE=subprocess.PIPE))
    with pytest.raises(RunError, match="Failed: Test process"):
        doctor.examine(say)
    assert "Device        CPU" in lines
    assert lines[-1].startswith("Test process  FAILED: exit status -9.")


def test_a_guard_that_lets_a_nan_through_is_found_out(monkeypatch):
    commit = Step.commit
    monkeypatch.setattr(Step, "commit", lambda step, flags: commit(step, flags | True))
    result = doctor.tried(stored_run.smoke_tests()["max ensemble"](), xla=False)
    assert doctor.verdict(result, None) == (False, "an update with a NaN was not refused")


@pytest.mark.parametrize(
    ("result", "reference", "is_sound", "words"),
    [
        (SOUND | {"metrics": {"loss": 2.002, "norm": 1e-6}}, SOUND, True, "the CPU to 1e-03"),
        (SOUND | {"metrics": {"loss": 2.1, "norm": 0.0}}, SOUND, False, "2.1, but 2 on the CPU"),
        (SOUND | {"metrics": {"loss": float("nan"), "norm": 0.0}}, SOUND, False, "loss is nan"),
        (SOUND, {"error": "?"}, False, "nothing can be compared"),
        ({"error": "ptxas\nfailed"}, SOUND, False, "ptxas failed"),
    ],
)
def test_a_card_must_agree_with_the_cpu(result, reference, is_sound, words):
    verdict = doctor.verdict(result, reference)
    assert (verdict[0], words in verdict[1]) == (is_sound, True)


def test_an_error_loses_its_folders_and_names(monkeypatch):
    monkeypatch.setattr(platform, "node", lambda: "gpu-07")
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    error = "ada@gpu-07: /scratch/lab/ada/env/ptxas has no adapter"
    assert doctor.anonymous(error) == "…@…: …/ptxas has no adapter"
