"""What an export may replace."""

import json
import shutil
from pathlib import Path

import pytest

from dreamer_tf.deploy import folder
from dreamer_tf.errors import UsageError
from tests.deploy.support import files_of
from tests.test_release import STORED


@pytest.fixture
def export(tmp_path):
    return shutil.copytree(STORED / "v1/export", tmp_path / "export")


def replace(directory):
    with folder.replacing(directory) as new:
        shutil.copytree(STORED / "v1/export", new)


@pytest.mark.parametrize(
    "name", ["notes.txt", "assets/map.png", "variables/mine.npy", "variables/a/variables.index"]
)
def test_a_users_file_at_any_depth_is_never_deleted(name, export):
    (export / name).parent.mkdir(exist_ok=True)
    (export / name).write_text("mine")
    before = files_of(export)
    with pytest.raises(UsageError, match=f"such as {export / Path(name).parts[0]}"):
        replace(export)
    assert files_of(export) == before
    folder.remove(export)
    assert files_of(export) == {export / name: b"mine"}


def test_another_programs_model_is_no_export(export):
    (export / "policy.json").write_text('{"trained_by": "someone"}')
    before = files_of(export)
    with pytest.raises(UsageError, match="other things"):
        replace(export)
    folder.remove(export)
    assert files_of(export) == before


def test_a_stop_between_the_two_renames_leaves_the_earlier_export(export, monkeypatch):
    def rename(path, target):
        if path.name == "new":
            raise KeyboardInterrupt
        return real(path, target)

    real, before = Path.rename, files_of(export.parent)
    monkeypatch.setattr(Path, "rename", rename)
    with pytest.raises(KeyboardInterrupt):
        replace(export)
    assert files_of(export.parent) == before


def test_an_export_of_the_first_release_is_the_users_if_it_is_from_before_the_end(export):
    assert not folder.is_chosen(export)
    description = json.loads((export / "policy.json").read_text()) | {"step": 25}
    (export / "policy.json").write_text(json.dumps(description))
    assert folder.is_chosen(export)
