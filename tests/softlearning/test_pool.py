import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dreamer_tf import hardware, seeds
from dreamer_tf.errors import UsageError
from dreamer_tf.runs import checkpoints
from softlearning_tf.algorithms.pool import PoolArchive, ReplayPool
from softlearning_tf.experiments.folders import POOL
from tests.support import flat

LENGTHS = st.lists(st.integers(1, 12), min_size=1, max_size=8)


def add(pool, length):
    """Row r has the reward r and the observation r. An episode's final observation is -r."""
    numbers = np.arange(pool.added, pool.added + length, dtype=np.float32)
    pool.add_episode({"x": np.append(numbers, -numbers[-1] - 1)[:, None]}, {"rewards": numbers})


def drawn(pool):
    return pool.sample(seeds.draws(600, 0, "test"))


def test_a_pool_that_would_outgrow_memory_is_refused(monkeypatch):
    monkeypatch.setattr(hardware, "memory_bytes", lambda: 10e9)
    pool = ReplayPool(1000)
    pool.require_memory(8e6, 10**6, "buffer_size")
    pool.require_memory(2e7, 400, "buffer_size")  # The run ends first.
    with pytest.raises(UsageError, match=r"to 20 GB, and this machine has 10\. Lower buffer_size"):
        pool.require_memory(2e7, 10**6, "buffer_size")


@given(LENGTHS, st.integers(1, 20))
def test_samples_are_the_newest_transitions_with_what_really_followed(lengths, size):
    pool, ends = ReplayPool(size), np.cumsum(lengths) - 1
    for length in lengths:
        add(pool, length)
    batch = drawn(pool)
    rows = batch["rewards"]
    assert set(rows) == set(range(sum(lengths))[-size:])
    assert (batch["observations/x"][:, 0] == rows).all()
    following = np.where(np.isin(rows, ends), -rows - 1, rows + 1)
    assert (batch["next_observations/x"][:, 0] == following).all()


@given(LENGTHS, st.integers(1, 20))
def test_each_checkpoint_restores_its_own_pool_and_no_later_row(tmp_path_factory, lengths, size):
    root, pool = tmp_path_factory.mktemp("trial"), ReplayPool(size)
    archive, saved = PoolArchive(pool), []
    for number, length in enumerate(lengths, start=7):  # As text, 10 comes before 9.
        add(pool, length)
        (folder := root / f"checkpoint_{number}").mkdir()
        saved.append((folder, archive.save(root, folder / POOL), flat(drawn(pool))))
    for _, earlier, expected in saved:
        PoolArchive(restored := ReplayPool(size)).load(root, earlier)
        assert flat(drawn(restored)) == expected


@pytest.mark.parametrize("lost", range(3))
@pytest.mark.parametrize("how", ["missing", "damaged"])
def test_a_lost_part_of_the_pool_is_named_and_costs_only_its_own_rows(lost, how, tmp_path):
    archive = PoolArchive(pool := ReplayPool(100))
    for name in "0123":
        (tmp_path / name).mkdir()
    for name in "012":
        add(pool, 3)
        earlier = archive.save(tmp_path, tmp_path / name / POOL)
    file = tmp_path / str(lost) / POOL
    file.unlink() if how == "missing" else file.write_bytes(file.read_bytes()[:100])
    archive = PoolArchive(restored := ReplayPool(100))
    [problem] = archive.load(tmp_path, earlier)
    assert problem.startswith(f"{file} is {how}")
    batch = drawn(restored)
    assert set(batch["rewards"]) == {row for row in range(9) if row // 3 != lost}
    following = np.where(batch["rewards"] % 3 == 2, -batch["rewards"] - 1, batch["rewards"] + 1)
    assert (batch["next_observations/x"][:, 0] == following).all()

    add(restored, 3)  # The next checkpoint is whole again.
    earlier = archive.save(tmp_path, tmp_path / "3" / POOL)
    assert PoolArchive(again := ReplayPool(100)).load(tmp_path, earlier) == []
    assert flat(drawn(again)) == flat(drawn(restored))


def test_an_image_is_stored_once_as_uint8():
    pool = ReplayPool(10)
    pool.add_episode({"pixels": np.ones((11, 8, 8, 3), np.uint8)}, {"rewards": np.zeros(10)})
    images = [v for k, v in flat(pool.since(0)).items() if "pixels" in k]
    assert sum(map(len, images)) == 11 * 8 * 8 * 3


@given(LENGTHS, st.integers(1, 20), st.sets(st.integers(0, 9)))
def test_extra_saves_write_only_new_rows_and_leave_no_stale_chunk(
    tmp_path_factory, lengths, size, lasting
):
    root, pool = tmp_path_factory.mktemp("trial"), ReplayPool(size)
    archive, before = PoolArchive(pool), []
    for number, length in enumerate(lengths):
        add(pool, length)
        names = archive.save(root, root / str(number) / POOL if number in lasting else None)
        if number in lasting:
            assert all(name.endswith(POOL) for name in names)
        else:
            assert len(checkpoints.read(root / names[-1])["is_last"]) == min(length, size)
        assert PoolArchive(restored := ReplayPool(size)).load(root, names) == []
        assert flat(drawn(restored)) == flat(drawn(pool))
        assert {str(path.relative_to(root)) for path in root.glob("replay/*")} <= {*names, *before}
        before = names


def test_a_chunk_after_a_damaged_one_overwrites_none(tmp_path):
    def add_and_save(value):
        pool.add_episode({"x": np.zeros((3, 1))}, {"rewards": np.full(2, value)})
        return archive.save(tmp_path)

    archive = PoolArchive(pool := ReplayPool(100))
    *_, names = map(add_and_save, (1, 2, 3))
    (tmp_path / names[1]).write_bytes(b"")
    archive = PoolArchive(pool := ReplayPool(100))
    assert len(archive.load(tmp_path, names)) == 1
    assert PoolArchive(again := ReplayPool(100)).load(tmp_path, add_and_save(4)) == []
    assert again.since(0)["columns"]["rewards"][::2].tolist() == [1, 3, 4]
