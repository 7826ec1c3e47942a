"""Versioned JSON files, and the migrations of a run's settings."""

import json
from pathlib import Path

import pytest

from dreamer_tf.errors import UsageError
from dreamer_tf.runs import checkpoints, storage, summary
from dreamer_tf.runs.folder import RunFolder
from tests.runs.plotting import dreamer, write
from tests.support import ROOT

STEPS = [lambda file: {"b": file["a"]}, lambda file: {"c": 2 * file["b"]}]


def test_a_file_is_brought_up_to_date_from_any_version_and_stays_as_it_is():
    for version, content in enumerate([{"a": 3}, {"b": 3}, {"c": 6}], start=1):
        storage.write_json(path := Path("file.json"), STEPS[: version - 1], content)
        assert storage.read_json(path, STEPS, dict) == {"c": 6}
        assert json.loads(path.read_text()) == {"version": version, **content}


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        ('{"version": 4}', UsageError, "file.json has format version 4, but .* up to version 3"),
        ('{"version": "3"}', UsageError, "not an integer"),
        ('{"c": 6}', storage.DamagedFile, "it lacks 'version'"),
        ('{"version": 1}', storage.DamagedFile, "it lacks 'a'"),
        ('{"version": 2, "b": null}', storage.DamagedFile, "NoneType"),
        ("[]", storage.DamagedFile, "not a JSON object"),
    ],
)
def test_a_newer_or_damaged_file_is_named(text, error, message):
    write("file.json", text)
    with pytest.raises(error, match=message):
        storage.read_json(Path("file.json"), STEPS, dict)


def test_a_switch_that_a_release_left_out_is_off_whatever_its_default_is_now():
    folder = RunFolder(ROOT / "tests/data/571b119/sac")
    assert "normalize_observations" not in (folder.path / "settings.json").read_text()
    state = checkpoints.Checkpoints(folder.checkpoints).newest(print)
    for settings in (folder.saved_settings(), state["settings"]):
        assert (settings["normalize_observations"], settings["offline"]) == (False, False)
    assert "offline" not in RunFolder(ROOT / "tests/data/571b119/max").saved_settings()


def test_status_refuses_a_newer_log_of_incidents():
    dreamer("run", [(1, 2)])
    write("run/incidents/log.jsonl", '{"version": 99}\n')
    with pytest.raises(UsageError, match=r"log\.jsonl has format version 99"):
        summary.summary(Path("run"))
