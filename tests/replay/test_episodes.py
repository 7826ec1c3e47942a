import errno
import re
import shutil
import statistics
import threading
import time
import weakref

import numpy as np
import pytest

from dreamer_tf.errors import RunError, UsageError
from dreamer_tf.replay.episode_files import TRANSITION_KEYS, Entry
from dreamer_tf.replay.episodes import EpisodeStore
from dreamer_tf.runs import storage
from tests.support import LEGACY, make_episode, open_files, open_store


def tags(store, draws=60):
    rng = np.random.default_rng(0)
    return [int(store.sample(rng)["reward"][0] // 1000) for _ in range(draws)]


def filled(directory, count=8, **options):
    store = open_store(directory, **options)
    for tag in range(count):
        store.add(make_episode(5, tag))
    store.files.close()
    return store


def test_files_are_what_the_original_reads(tmp_path):
    episode = make_episode(5) | {"height": np.ones(5, np.float32)}
    files = open_files(tmp_path)
    files.add(episode)
    files.flush()
    [path] = tmp_path.iterdir()
    assert re.fullmatch(r"\d{8}T\d{6}-[0-9a-f]{32}-5\.npz", path.name)
    np.testing.assert_equal(dict(np.load(path)), episode)


def test_sampling_does_not_depend_on_file_names(tmp_path):
    expected = tags(filled(tmp_path / "a"))
    assert set(expected) == set(range(8))
    assert tags(open_store(tmp_path / "a")) == expected
    assert tags(filled(tmp_path / "b")) == expected


def test_float16_episodes_of_the_original_load_as_float32(tmp_path):
    path = next((LEGACY / "plain/episodes").iterdir())
    half = {k: v.astype(np.float16) if v.dtype.kind == "f" else v for k, v in np.load(path).items()}
    np.savez_compressed(tmp_path / path.name, **half)
    store = open_store(tmp_path)
    episode = store.sample(np.random.default_rng(0))
    assert (store.count, store.transitions, episode["reward"].dtype) == (1, 20, np.float32)
    np.testing.assert_array_equal(episode["action"], half["action"])


@pytest.mark.parametrize("damage", ["truncated", "empty", "nan", "foreign"])
def test_a_bad_file_is_named_kept_and_not_counted(tmp_path, damage):
    filled(tmp_path, count=2)
    bad = tmp_path / "20200101T000000-bad-5.npz"
    episode = make_episode(5, tag=9)
    episode["action"][2] = np.nan if damage == "nan" else 0
    np.savez_compressed(bad, **({"x": np.ones(3)} if damage == "foreign" else episode))
    bad.write_bytes(bad.read_bytes()[: {"truncated": -40, "empty": 0}.get(damage)])
    warnings = []
    store = open_store(tmp_path, warn=warnings.append)
    assert (store.count, store.transitions, set(tags(store))) == (2, 8, {0, 1})
    assert [bad.name in warning for warning in warnings] == [True]
    assert bad.exists()


def test_a_file_that_goes_bad_later_is_left_out_when_it_is_sampled(tmp_path):
    filled(tmp_path, count=2)
    warnings = []
    store = open_store(tmp_path, warn=warnings.append)
    unread = open_store(tmp_path, warn=lambda _: None)
    next(tmp_path.iterdir()).write_bytes(b"rot")
    assert (len(set(tags(store))), len(warnings)) == (1, 1)
    shutil.rmtree(tmp_path)
    with pytest.raises(RunError, match="No episode"):
        tags(unread)


def test_episodes_of_another_task_or_a_newer_format_are_refused(tmp_path):
    with pytest.raises(UsageError, match="actions of size 6, but --task has 2"):
        open_files(LEGACY / "plain/episodes").require({}, 2)
    storage.write_arrays(tmp_path / "a.npz", {"version": 99}, make_episode(5), compress=True)
    with pytest.raises(UsageError, match=r"a\.npz has format version 99"):
        open_store(tmp_path)


def test_episodes_of_another_domain_with_as_many_actions_are_refused():
    files = open_files(LEGACY / "plain/episodes")
    files.require({"orientations": (14,), "height": (), "velocity": (9,), "image": (64, 64, 3)}, 6)
    with pytest.raises(UsageError, match="other observations than --task"):
        files.require({"position": (8,), "velocity": (9,), "image": (64, 64, 3)}, 6)


def test_the_index_spares_reading_all_but_new_and_changed_files(tmp_path, monkeypatch):
    store = open_store(tmp_path)
    for tag in range(20):
        store.add(make_episode(3 + tag, tag))
        if tag == 17:
            store.files.flush()
    store.files.close()
    gone, cut, *_, late, later = (tmp_path / entry.name for entry in store.files.entries)
    gone.unlink()
    cut.write_bytes(cut.read_bytes()[:-40])
    opened, read = [], storage.read_arrays
    monkeypatch.setattr(storage, "read_arrays", lambda p, *a: opened.append(p) or read(p, *a))
    assert open_files(tmp_path, lambda _: None).entries == store.files.entries[2:]
    assert set(opened[1:]) == {cut, late, later}

    opened[0].write_bytes(b"a damaged index")
    assert open_files(tmp_path, lambda _: None).entries == store.files.entries[2:]


def test_writing_keeps_nobody_waiting_and_its_failure_is_raised(tmp_path, monkeypatch):
    def slow_and_full(*arguments, **options):
        assert released.wait(20)
        raise OSError(errno.ENOSPC, "No space left on device")

    released, store = threading.Event(), open_store(tmp_path)
    monkeypatch.setattr(storage, "write_arrays", slow_and_full)
    store.add(make_episode(5, tag=3))
    assert tags(store, 1) == [3]
    released.set()
    with pytest.raises(OSError, match="No space"):
        store.files.flush()


def varied(directory, spread=5, **options):
    """100 episodes of 10 ± `spread` rows."""
    store, rng = open_store(directory, **options), np.random.default_rng(0)
    for tag in range(100):
        store.add(make_episode(10 + rng.integers(-spread, spread + 1), tag))
    return store


def rounds(store, count, rows=40):
    """Yields the tags in each batch."""
    for update in range(count):
        rng = np.random.default_rng(update)
        drawn = [int(store.sample(rng)["reward"][0] // 1000) for _ in range(10)]
        store.rotate(rows)
        yield drawn


@pytest.mark.parametrize("spread", [0, 8])
def test_ten_times_the_cap_stays_under_it_and_is_sampled_evenly(tmp_path, monkeypatch, spread):
    store, counts = varied(tmp_path, spread, capacity=100), np.zeros(100)
    loaded, read = [], store.files.read

    def watched(entry, keys):
        episode = read(entry, keys)
        loaded.append(weakref.ref(episode["reward"]))
        return episode

    monkeypatch.setattr(store.files, "read", watched)
    turns = 10
    for drawn in rounds(store, turns * 16 * (store.transitions + store.count) // 40):
        np.add.at(counts, drawn, 1)
        assert sum(len(rows()) for rows in loaded[-50:] if rows() is not None) <= 100
    assert sum(rows() is not None for rows in loaded) <= 20
    assert counts.std() / counts.mean() < 0.06  # Chance alone makes 400 draws vary by 5%.
    assert counts.min() > 0.6 * counts.mean()
    assert len(loaded) <= (turns + 1) * 100


def test_each_arc_mixes_old_and_new_and_follows_the_seed(tmp_path):
    varied(tmp_path).files.flush()
    arcs = [set(tags(open_store(tmp_path, 100, seed=seed), 300)) for seed in (0, 0, 1, 2)]
    assert arcs[0] == arcs[1] != arcs[2] != arcs[3]
    assert all({tag // 25 for tag in arc} == {0, 1, 2, 3} for arc in arcs)


def test_a_rotation_resumes_exactly(tmp_path):
    store = varied(tmp_path, capacity=100)
    list(rounds(store, 70))
    store.files.flush()
    resumed = open_store(tmp_path, 100)
    resumed.restore(store.state())
    assert list(rounds(resumed, 70)) == list(rounds(store, 70))


@pytest.mark.parametrize(("capacity", "expected"), [(17, {6, 7, 8}), (1, {8})])
def test_a_window_follows_the_newest_and_deletes_nothing(tmp_path, capacity, expected):
    store = open_store(tmp_path, capacity, newest=True)
    for tag in range(9):
        store.add(make_episode(5, tag))
        drawn = {tag for batch in rounds(store, 9) for tag in batch}
    store.files.flush()
    assert (drawn, len(list(tmp_path.iterdir()))) == (expected, 9)


class Listed:
    """Episode files that need no disk, named by their place."""

    def __init__(self, lengths):
        self.entries = [Entry(i + 1, str(i), int(rows)) for i, rows in enumerate(lengths)]
        self.reads, self.held = 0, weakref.WeakValueDictionary()

    def add(self, episode):
        count = len(self.entries)
        self.entries.append(Entry(count + 1, str(count), len(episode["reward"])))
        return self.entries[-1]

    def read(self, entry, keys):
        self.reads += 1
        self.held[self.reads] = reward = np.zeros(entry.rows)
        return {"reward": reward}


def of_length(rows):
    return dict.fromkeys(TRANSITION_KEYS, np.zeros(rows))


def drawn(store, count, seed=0):
    rng = np.random.default_rng(seed)
    return [int(store.draw(rng)[0]) for _ in range(count)]


@pytest.mark.parametrize("newest", [False, True])
def test_a_new_episode_costs_no_more_among_a_hundred_times_as_many(newest):
    def usual_cost(count):
        store = EpisodeStore(Listed([10] * count), [], 5 * count, 0, newest)
        rng, episode, times = np.random.default_rng(0), of_length(10), []
        for _ in range(51):
            start = time.perf_counter()
            store.add(episode)
            store.sample(rng)
            store.rotate(100)
            times.append(time.perf_counter() - start)
        return statistics.median(times)

    assert usual_cost(100_000) < 10 * usual_cost(1000)


def test_the_ring_is_sorted_ever_more_rarely(monkeypatch):
    sorts, argsort = [], np.argsort
    monkeypatch.setattr(np, "argsort", lambda keys: sorts.append(len(keys)) or argsort(keys))
    store = EpisodeStore(Listed([10] * 4096), [], 1000, 0)
    for _ in range(4096):
        store.add(of_length(10))
        drawn(store, 1)
    assert 0 < len(sorts) < 150


@pytest.mark.parametrize("newest", [False, True])
@pytest.mark.parametrize("capacity", [1, 300, 9000])
def test_a_growing_store_keeps_its_cap_and_draws_as_a_resumed_one(newest, capacity):
    lengths = np.random.default_rng(0).integers(2, 10 + np.arange(700) // 5)  # They get longer.
    files = Listed(lengths[:200])
    store = EpisodeStore(files, [], capacity, 0, newest)
    for count in range(201, 701):
        store.add(of_length(lengths[count - 1]))
        resumed = EpisodeStore(Listed(lengths[:count]), [], capacity, 1, newest)
        resumed.restore(store.state())
        assert drawn(store, 20, count) == drawn(resumed, 20, count)
        held = [len(reward) for reward in files.held.values()]
        assert sum(held) <= capacity or len(held) == 1
        store.rotate(100)


@pytest.mark.parametrize("newest", [False, True])
def test_episodes_that_leave_make_room_so_that_none_is_read_twice(newest):
    files = Listed([10] * 2000)
    store = EpisodeStore(files, [], 200, 0, newest)
    previous = set()
    for count in range(300):
        reads, present = files.reads, set(drawn(store, 300, count))
        assert (len(present), files.reads - reads) == (20, len(present - previous))
        store.add(of_length(10))
        previous = present


def test_the_latest_episodes_are_drawn_as_often_as_the_rest_however_long():
    store = EpisodeStore(Listed([10] * 1024), [], 45, 0)
    drawn(store, 1)
    for _ in range(5):
        store.add(of_length(20))
    arcs = []
    for start in range(store.count):
        store.restore({"turn": (start + 0.5) / store.count})
        arcs.append(set(drawn(store, 60)))
        assert sum(map(len, store.files.held.values())) <= 45  # Though some arcs have 50 rows.
    assert set(map(len, arcs)) == {4}
    assert np.bincount([place for arc in arcs for place in arc]).tolist() == [4] * 1029


def test_below_the_cap_a_draw_is_one_random_integer():
    store = EpisodeStore(Listed([10] * 300), [], 3010, 0)
    store.add(of_length(10))
    assert drawn(store, 50) == np.random.default_rng(0).integers(301, size=50).tolist()


def test_a_long_index_is_not_rewritten_for_every_new_episode(tmp_path):
    files = open_files(tmp_path)
    for _ in range(130):
        files.add(make_episode(2))
    files.flush()
    files, listed = open_files(tmp_path), []
    for _ in range(4):
        files.add(make_episode(2))
        files.flush()
        listed.append(len(np.load(tmp_path.with_suffix(".index"))["name"]))
        assert open_files(tmp_path).entries == files.entries
    assert listed == [130, 130, 133, 133]
