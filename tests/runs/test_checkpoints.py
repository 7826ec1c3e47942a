import errno
import fcntl
import os

import numpy as np
import pytest

from dreamer_tf.errors import NumericalFault, UsageError
from dreamer_tf.runs import checkpoints, folder, storage
from tests.support import flat


def state(number):
    weights = {"a/kernel": np.full((8, 8), number, np.float32), "count": np.int64(number)}
    return {"number": number, "nothing": None, "learner": {"weights": weights, "rate": 0.1}}


@pytest.fixture
def saved(tmp_path):
    """Five saves, at falling steps."""
    result = checkpoints.Checkpoints(tmp_path)
    for number in range(5):
        result.save(100 - number, state(number))
    return result


def test_the_last_three_are_kept_and_come_back_whole(saved):
    assert [checkpoints.read(path)["number"] for path in saved.paths()] == [2, 3, 4]
    assert flat(saved.newest(pytest.fail)) == flat(state(4))
    with np.load(saved.paths()[-1], allow_pickle=False) as plain:
        assert plain["learner/weights/a/kernel"].sum() == 4 * 64


def test_a_non_finite_state_is_never_written(saved):
    before = saved.paths()
    with pytest.raises(NumericalFault, match="learner/w is not finite"):
        saved.save(0, {"learner": {"w": np.array([1, np.inf])}})
    assert saved.paths() == before


def test_no_cut_or_flipped_byte_goes_unnoticed(saved):
    path = saved.paths()[-1]
    content, noticed = path.read_bytes(), 0
    for i in range(len(content)):
        for spoiled in (content[:i], content[:i] + bytes([content[i] ^ 0xFF]) + content[i + 1 :]):
            path.write_bytes(spoiled)
            try:
                loaded = checkpoints.read(path)
            except storage.DamagedFile:
                noticed += 1
            else:
                assert flat(loaded) == flat(state(4))  # The byte was a time stamp or the like.
    assert noticed > len(content)


def test_a_damaged_newest_falls_back_and_pushes_no_sound_one_out(saved, tmp_path):
    saved.paths()[-1].write_bytes(b"")
    warnings = []
    assert saved.newest(warnings.append)["number"] == 3
    assert "000005-step96.npz is damaged" in warnings[0]
    saved.save(0, state(5))
    assert [checkpoints.read(path)["number"] for path in saved.paths()] == [2, 3, 5]
    assert len(list(tmp_path.glob("*.damaged"))) == 1


def test_a_newer_format_is_refused_by_name(saved):
    storage.write_arrays(saved.paths()[-1], {"version": 99}, {}, compress=False)
    with pytest.raises(UsageError, match=r"000005-step96\.npz has format version 99"):
        saved.newest(pytest.fail)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_loses_nothing(saved, tmp_path):
    before = sorted(tmp_path.iterdir())
    (tmp_path / "000006-step0.npz.unfinished").symlink_to("/dev/full")
    with pytest.raises(OSError, match=r"000006-step0\.npz") as failure:
        saved.save(0, state(5))
    assert failure.value.errno == errno.ENOSPC
    assert sorted(tmp_path.iterdir()) == before
    assert saved.newest(pytest.fail)["number"] == 4


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_gets_a_notice(number, tmp_path, monkeypatch, capsys):
    def refuse(*_):
        raise OSError(number, "No locks")

    monkeypatch.setattr(fcntl, "flock", refuse)
    with folder.locked(tmp_path, "--logdir"), folder.locked(tmp_path, "--logdir"):
        assert not folder.is_locked(tmp_path)
    assert capsys.readouterr().err.count("cannot be locked") == 2
