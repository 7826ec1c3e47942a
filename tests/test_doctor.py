"""`dreamer doctor`."""

import getpass
import platform
from pathlib import Path

import pytest

from dreamer_tf import cli, doctor
from dreamer_tf.engine import stored_run
from dreamer_tf.guard.update.step import Step

SOUND = {"metrics": {"loss": 2.0, "norm": 0.0}, "refused": True}


@pytest.mark.slow
def test_every_agent_is_tried_and_no_one_is_named(capsys):
    assert cli.main(["doctor"]) == 0
    shown = capsys.readouterr().out
    assert shown.count("updates, and refuses a NaN") == len(stored_run.smoke_tests()) == 9
    assert all(title in shown for title in ("Device        CPU", "Renderer", "tensorflow 2."))
    assert str(Path.home()) not in shown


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
