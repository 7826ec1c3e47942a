"""The helpers on which other tests rely."""

from tests.support import once, snapshot


def test_a_snapshot_sees_additions_changes_and_deletions(tmp_path):
    file, seen = tmp_path / "a", []
    for change in (file.touch, lambda: file.write_text("b"), file.unlink, file.mkdir):
        change()
        assert snapshot(tmp_path, times=False) not in seen
        seen.append(snapshot(tmp_path, times=False))


def test_a_shared_run_is_made_once_and_each_copy_is_its_own(tmp_path):
    calls = []

    @once
    def run(folder, text):
        calls.append(text)
        print("Made", text)
        (folder / "file").write_text(text)

    (run(tmp_path / "a", "x") / "file").write_text("changed")
    assert (run(tmp_path / "b", "x") / "file").read_text() == "x"
    assert (run.printed("y"), calls) == ("Made y\n", ["x", "y"])
