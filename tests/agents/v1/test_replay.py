import numpy as np
import pytest

from dreamer_tf.agents.dreamer.v1.config import DreamerConfig
from dreamer_tf.agents.dreamer.v1.method import Rounds
from dreamer_tf.agents.dreamer.v1.replay import SequenceReplay
from tests.support import make_episode, open_store


def sample(directory, episode, size, length, balance=False):
    store = open_store(directory)
    store.add(episode)
    return SequenceReplay(store, size, length, balance).sample(np.random.default_rng(0))


@pytest.mark.parametrize(
    ("balance", "shares"), [(False, [1 / 3, 1 / 3, 1 / 3]), (True, [1 / 6, 1 / 6, 4 / 6])]
)
def test_starts_cover_the_episode_up_to_its_last_row(tmp_path, balance, shares):
    batch = sample(tmp_path, make_episode(6), 3000, 4, balance)
    rows = batch["reward"].astype(int)
    np.testing.assert_allclose(np.bincount(rows[:, 0]) / 3000, shares, atol=0.03)
    np.testing.assert_array_equal(batch["image"], make_episode(6)["image"][rows])
    np.testing.assert_array_equal(batch["is_first"], rows == 0)
    np.testing.assert_array_equal(batch["is_last"], rows == 5)
    assert (np.diff(rows) == 1).all()
    assert batch["valid"].all()
    assert not batch["is_terminal"].any()


def test_a_short_episode_is_padded(tmp_path):
    batch = sample(tmp_path, make_episode(3, terminal=True), 1, 5)
    assert batch["reward"].tolist() == [[0, 1, 2, 0, 0]]
    assert batch["valid"].tolist() == [[True, True, True, False, False]]
    assert batch["is_terminal"].tolist() == [[False, False, True, False, False]]


def test_rounds_follow_pretraining_and_missed_ones_are_made_up():
    config = DreamerConfig(pretrain=7, train_steps=3, train_every=10)
    rounds, owed = Rounds(config), []
    for step in (25, 34, 35, 46):
        rounds.advance(step)
        owed.append(rounds.owed)
    resumed = Rounds(config)
    resumed.restore(rounds.state())
    resumed.advance(40)  # The open episode was lost: no round is earned twice.
    resumed.advance(75)
    assert [*owed, resumed.owed] == [7, 7, 10, 13, 22]
