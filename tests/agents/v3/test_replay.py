"""DreamerV3's replay and schedule. Row t of episode e has the reward 1000 e + t."""

import itertools

import numpy as np
import pytest

from dreamer_tf.agents.dreamer.v3.config import DreamerV3Config
from dreamer_tf.agents.dreamer.v3.method import Ratio
from dreamer_tf.agents.dreamer.v3.replay import StreamReplay
from dreamer_tf.envs.steps import Steps
from tests.support import make_episode, open_store


def collected(directory, lengths, steps, batch_size=1, **options):
    """One environment's episodes, the odd ones terminal. A row's latent is its e and t."""
    store = open_store(directory, **options)
    replay = StreamReplay(store, batch_size, length=4, latent_size=2)

    def moves():
        for tag, length in enumerate(lengths):
            episode = make_episode(length, tag, terminal=tag % 2)
            for t in range(length):
                row = {key: array[t : t + 1] for key, array in episode.items()}
                step = Steps.of([0], {"image": row.pop("image")}, is_first=np.array([not t]), **row)
                replay.add(step, np.float32([[tag, t - 1, 99]]))
                if t == length - 1:
                    replay.add_episode(0, store.add(episode), episode)
                if t:
                    yield

    list(itertools.islice(moves(), steps))
    return replay


def sample(replay, seed=0, results=None):
    batch = replay.sample(np.random.default_rng(seed))
    replay.refresh(results or {})
    return batch


def test_the_newest_windows_come_first_and_run_across_episodes(tmp_path):
    batch = sample(collected(tmp_path, [3, 4, 20], 12, batch_size=3))
    assert batch["reward"].tolist() == [
        [1, 2, 1000, 1001], [1003, 2000, 2001, 2002], [2004, 2005, 2006, 2007]
    ]  # fmt: skip
    assert batch["replay/context"].tolist() == [[0, 0], [1, 2], [2, 3]]
    assert np.argwhere(batch["is_first"]).tolist() == [[0, 2], [1, 1]]
    assert np.argwhere(batch["is_last"]).tolist() == [[0, 1], [1, 0]]
    assert np.argwhere(batch["discount"] == 0).tolist() == [[1, 0]]


def test_every_row_is_as_likely_to_start_a_window_in_an_open_episode_too(tmp_path):
    replay = collected(tmp_path, [3, 30, 20], 2 + 29 + 9, batch_size=8000)
    sample(replay)
    batch = sample(replay)
    assert replay.rows == 43
    known = ~batch["is_first"][:, 0]  # No policy has seen an episode's last row.
    starts, counts = np.unique(batch["replay/context"][known] @ [1000, 1], return_counts=True)
    assert starts.tolist() == [0, 1, *range(1000, 1029), *range(2000, 2006)]
    np.testing.assert_allclose(counts, 8000 / 39, rtol=0.25)
    np.testing.assert_array_equal(
        batch["reward"][known, 0], batch["replay/context"][known] @ [1000, 1] + 1
    )
    assert (np.diff(batch["reward"]) == 1)[~batch["is_first"][:, 1:]].all()


def test_every_second_held_out_batch_continues_the_one_before_from_its_latents(tmp_path):
    store = open_store(tmp_path)
    store.add(make_episode(40, 0))
    replay = StreamReplay(store, batch_size=50, length=4, latent_size=1, in_pairs=True)
    for seed in range(2):
        first = replay.sample(np.random.default_rng(seed))
        replay.refresh({"latents": first["reward"][..., None] + 100})
        second, last = sample(replay), first["reward"][:, -1]
        np.testing.assert_array_equal(second["reward"][:, 0], (last + 1) % 40)
        np.testing.assert_array_equal(second["replay/context"][:, 0], last + 100)
        np.testing.assert_array_equal(second["is_first"], second["reward"] == 0)


def test_an_updates_latents_become_the_context_unless_it_was_refused(tmp_path):
    replay = collected(tmp_path, [6], 5)
    sample(replay, results={"latents": np.float32([[[7, 1], [7, 2], [7, 3], [7, 4]]])})
    for seed in range(30):
        batch = sample(replay, seed)
        start = batch["reward"][0, 0] - 1
        assert batch["replay/context"].tolist() == [[7, start] if start > 0 else [0, 0]]


def test_latents_are_bounded_and_a_resumed_run_starts_its_windows_afresh(tmp_path):
    replay = collected(tmp_path, [10] * 9, 81, capacity=20, newest=True)
    assert len(replay._latents) == 20
    replay._store.files.flush()
    batch = sample(StreamReplay(open_store(tmp_path), 50, 4, 2))
    assert (batch["is_first"][:, 0].all(), batch["replay/context"].any()) == (True, False)


@pytest.mark.parametrize("ratio", [0, 3, 20, 50])
def test_the_ratio_starts_with_enough_windows_and_carries_fractions_over(ratio):
    config = DreamerV3Config(train_ratio=ratio, batch_size=4, batch_length=5, envs=2)
    counts = iter([*range(0, 100, 2), 90, 92])
    schedule = Ratio(config, lambda: next(counts))
    for rows in range(0, 100, 2):
        schedule.advance(0)
        assert schedule.owed == max(0, rows - 29) * ratio // 20
    resumed = Ratio(config, lambda: next(counts))  # It has lost its open episodes.
    resumed.restore(schedule.state())
    resumed.advance(0), resumed.advance(0)
    assert resumed.owed == 71 * ratio // 20
