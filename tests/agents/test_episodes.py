import re
import shutil

import numpy as np
import pytest

from dreamer_tf.agents.episodes import EpisodeStore
from dreamer_tf.errors import RunError, UsageError
from dreamer_tf.runs import storage
from tests.support import LEGACY, make_episode, open_store


def tags(store, draws=60):
    rng = np.random.default_rng(0)
    return [int(store.sample(rng)["reward"][0] // 1000) for _ in range(draws)]


def filled(directory, count=8, **options):
    store = open_store(directory, **options)
    for tag in range(count):
        store.add(make_episode(5, tag))
    return store


def test_files_are_what_the_original_reads(tmp_path):
    episode = make_episode(5) | {"height": np.ones(5, np.float32)}
    open_store(tmp_path).add(episode)
    [path] = tmp_path.iterdir()
    assert re.fullmatch(r"\d{8}T\d{6}-[0-9a-f]{32}-5\.npz", path.name)
    np.testing.assert_equal(dict(np.load(path)), episode)


def test_sampling_depends_neither_on_file_names_nor_on_memory(tmp_path):
    expected = tags(filled(tmp_path / "a"))
    assert set(expected) == set(range(8))
    assert tags(open_store(tmp_path / "a")) == expected
    tight = filled(tmp_path / "b", memory=1000)
    assert tags(tight) == expected
    assert 0 < sum(a.nbytes for e in tight._loaded.values() for a in e.values()) <= 1000


def test_float16_episodes_of_the_original_load_as_float32(tmp_path):
    path = next((LEGACY / "plain/episodes").iterdir())
    half = {k: v.astype(np.float16) if v.dtype.kind == "f" else v for k, v in np.load(path).items()}
    np.savez_compressed(tmp_path / path.name, **half)
    store = EpisodeStore(tmp_path, ["image"], 6, 1e9, pytest.fail)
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
    store = open_store(tmp_path, memory=0, warn=warnings.append)
    next(tmp_path.iterdir()).write_bytes(b"rot")
    assert (len(set(tags(store))), len(warnings)) == (1, 1)
    shutil.rmtree(tmp_path)
    with pytest.raises(RunError, match="No episode"):
        tags(store)


def test_episodes_of_another_task_or_a_newer_format_are_refused(tmp_path):
    with pytest.raises(UsageError, match="actions of size 6, but --task has 2"):
        open_store(LEGACY / "plain/episodes")
    storage.write_arrays(tmp_path / "a.npz", {"version": 2}, make_episode(5), compress=True)
    with pytest.raises(UsageError, match=r"a\.npz has format version 2"):
        open_store(tmp_path)


def test_episodes_of_another_domain_with_as_many_actions_are_refused():
    store = EpisodeStore(LEGACY / "plain/episodes", ["image"], 6, 1e9, pytest.fail)
    walker = {"orientations": (14,), "height": (), "velocity": (9,), "image": (64, 64, 3)}
    store.require_observations(walker)
    with pytest.raises(UsageError, match="other observations than --task"):
        store.require_observations({"position": (8,), "velocity": (9,), "image": (64, 64, 3)})
