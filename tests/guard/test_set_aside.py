"""Rows that no update can take are found, named, kept out of batches and remembered."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dreamer_tf.agents.v1.replay import SequenceReplay
from dreamer_tf.agents.v3.replay import StreamReplay
from dreamer_tf.numerics.outliers import Poison, poison_in
from softlearning_tf.parts.pool import ReplayPool
from tests.guard.test_recovery import Run
from tests.support import make_episode, open_store


def pool_with(spikes, size=100):
    """Three episodes of ten steps. An observation is its row in them, or else a spike."""
    pool = ReplayPool(size)
    for episode in range(3):
        seen = np.arange(11 * episode, 11 * episode + 11, dtype=np.float32)
        seen[np.isin(seen, spikes)] = 1e30
        pool.add_episode({"x": seen[:, None]}, {"rewards": np.zeros(10, np.float32)})
    return pool


@given(st.sets(st.integers(0, 32), min_size=1, max_size=4), st.sampled_from([100, 25]))
def test_a_pool_samples_all_other_rows_evenly_and_loses_none(spikes, size):
    pool, restored = pool_with(list(spikes), size), pool_with(list(spikes), size)
    rows = pool.sample(np.arange(pool.size))
    sound = (rows["observations/x"] < 1e30) & (rows["next_observations/x"] < 1e30)
    names = pool.aside.add(Poison("next_observations/x", 0, 1e30))
    restored.aside.restore(json.loads(json.dumps(pool.aside.state())))
    assert len(names) == (~sound).sum()
    for each in (pool, restored):
        drawn = each.sample(np.arange(sound.sum()))["observations/x"]
        np.testing.assert_array_equal(drawn[:, 0], rows["observations/x"][sound])
    np.testing.assert_array_equal(
        pool.since(0)["columns"]["observations/x"], rows["observations/x"]
    )


def test_a_pools_rows_are_named_with_their_episode():
    assert pool_with([14]).aside.add(Poison("observations/x", 0, 1e30)) == [
        "row 12 of the pool (episode 2, step 3), for entry 0 of observations/x",
        "row 13 of the pool (episode 2, step 4), for entry 0 of observations/x",
    ]


@pytest.mark.parametrize(
    "replay_of", [lambda s: SequenceReplay(s, 8, 4, False), lambda s: StreamReplay(s, 8, 4, 1)]
)
def test_a_stored_episode_is_replayed_around_the_row(replay_of, tmp_path):
    store, episode, rng = open_store(tmp_path), make_episode(20), np.random.default_rng(0)
    episode["reward"][7] = 1e30
    name = store.add(episode)
    store.files.flush()
    before, replay = (tmp_path / name).read_bytes(), replay_of(store)
    assert replay.set_aside(Poison("reward", 0, 1e30)) == [
        f"row 7 of the episode {name}, for entry 0 of reward"
    ]
    resumed = replay_of(open_store(tmp_path))
    resumed.restore(json.loads(json.dumps(replay.state())))
    batches = [resumed.sample(rng) for _ in range(50)]
    rewards, is_first = (
        np.concatenate([b[key] for b in batches]) for key in ("reward", "is_first")
    )
    assert set(rewards.ravel()) == set(range(20)) - {7}
    assert ((np.diff(rewards) == 1) | is_first[:, 1:]).all()
    assert (tmp_path / name).read_bytes() == before


def test_only_what_stands_out_of_its_batch_is_a_suspect():
    rng = np.random.default_rng(0)
    batch = {"x": rng.normal(size=(4, 8, 3)) * [1, 1e9, 0], "tau": np.array(1e30)}
    batch["x"][1, 2, 0], batch["x"][3, 3, 2] = -1e7, 100
    poisons, cleaned = poison_in(batch, (4, 8), 1000)
    assert poisons == [Poison("x", 0, 1e7)]
    assert np.argwhere(cleaned["x"] != batch["x"]).tolist() == [[1, 2, 0]]


def test_a_heavy_tail_is_not_blamed_along_with_poison(tmp_path):
    run, asked = Run(tmp_path), []
    batch = {key: np.ones((8, 1), np.float32) for key in ("x", "reward", "slack")}
    batch["x"][5], batch["x"][2], batch["reward"][1] = 1e30, 2000, 2000
    run.guard.update(batch, 0, batch["reward"], lambda poison: asked.append(poison) or ["row 5"])
    assert asked == [Poison("x", 0, float(np.float32(1e30)))]


@pytest.mark.parametrize(
    ("value", "slack", "blamed"), [(1e30, 1, 1), (np.nan, 1, 1), (1e30, -1, 0)]
)
def test_a_row_is_blamed_only_if_the_update_passes_without_it(value, slack, blamed, tmp_path):
    run, asked = Run(tmp_path, max_skips=0, max_incidents=1), []
    batch = {key: np.ones((8, 1), np.float32) for key in ("x", "reward", "slack")}
    batch["x"][5], batch["slack"][0] = value, slack
    run.guard.update(batch, 0, batch["reward"], lambda poison: asked.append(poison) or ["row 5"])
    assert [poison.rows_in(batch[poison.key]).tolist() for poison in asked] == [[5]] * blamed
    counts = run.guard.counts()
    assert (counts["set_aside"], counts["rollbacks"], counts["skips"]) == (blamed, 1 - blamed, 0)
    if blamed:
        report = json.loads(next(tmp_path.glob("incidents/0*/report.json")).read_text())
        assert report["rows"] == run.log[0]["rows"] == ["row 5"]
        assert ("Set aside row 5" in run.warnings[0], "_lr" in run.warnings[0]) == (True, False)
