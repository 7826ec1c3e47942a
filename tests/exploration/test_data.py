"""Buffers, environments and coverage. No network is built here."""

import contextlib
import gzip
import itertools
import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.classic_control import Continuous_MountainCarEnv
from hypothesis import given
from hypothesis import strategies as st

from dreamer_tf.engine.driver import finished
from dreamer_tf.engine.evaluation import play
from dreamer_tf.errors import UsageError
from dreamer_tf.replay.bounds import OutlierBounds
from dreamer_tf.runs import trees
from softlearning_tf.exploration import objectives
from softlearning_tf.exploration.buffer import Buffer
from softlearning_tf.exploration.config import ANT, CAR, CHEETAH
from softlearning_tf.exploration.environments import MaxEnvironment, open_environment
from softlearning_tf.exploration.evaluation import TransitionCollector, coverage
from tests.exploration.support import batches_of, make_buffer, make_config
from tests.support import flat

ORIGIN = {"env_name": CAR, "squash_actions": False}


@given(st.integers(1, 12), st.integers(1, 30))
def test_the_ring_keeps_the_newest_and_the_statistics_cover_all(capacity, count):
    rows = np.random.default_rng(count).normal(1e3, 1, (count, 5)).astype(np.float32)
    buffer, copy = Buffer(capacity, 2, 1), Buffer(capacity, 2, 1)
    for row in rows:
        buffer.add(row[:2], row[2:3], row[3:])
    assert (buffer.transitions()["deltas"] == (rows[:, 3:] - rows[:, :2])[-capacity:]).all()
    means, deviations = buffer.moments()
    assert np.allclose(means["states"], rows[:, :2].astype(float).mean(0))
    assert np.allclose(deviations["actions"], rows[:, 2].astype(float).std())
    copy.restore(buffer.state())
    assert flat(copy.state()) == flat(buffer.state())


def test_an_epoch_is_a_bootstrap():
    rng = np.random.default_rng(0)
    [batch] = batches_of({"states": np.arange(256)}, 32, 256, rng)
    assert (np.bincount(batch["states"].ravel()) == 32).all()
    assert np.mean([len(set(rows)) / 256 for rows in batch["states"]]) == pytest.approx(0.64, 0.02)
    assert len(batches_of({"states": np.arange(700)}, 2, 256, rng)) == 2
    [short] = batches_of({"states": np.arange(9)}, 2, 256, rng)
    assert (np.bincount(short["states"][:, short["valid"]].ravel()) == [2] * 9).all()


def test_buffer_files(tmp_path):
    buffer, path = make_buffer(), tmp_path / "30.buffer"
    buffer.save(path, ORIGIN)
    assert flat(Buffer.load(path, ORIGIN).state()) == flat(buffer.state())
    assert np.load(path, allow_pickle=False)["states"].shape == (30, 2)
    with pytest.raises(UsageError, match="collected with squash_actions=False"):
        Buffer.load(path, ORIGIN | {"squash_actions": True})
    trees.write(path, 1, buffer.state() | {"origin": {}, "mean": np.full(5, np.nan)})
    with pytest.raises(UsageError, match="finite"):
        Buffer.load(path, ORIGIN)
    trees.write(path, 2, {})
    with pytest.raises(UsageError, match="format version 2"):
        Buffer.load(path, ORIGIN)
    path.write_bytes(gzip.compress(pickle.dumps({})))
    with pytest.raises(UsageError, match="pickles"):
        Buffer.load(path, ORIGIN)


def rollout(env, actions):
    states = [env.reset(seed=0)[0]["state"]]
    for action in actions:
        observation, _, terminated, truncated, _ = env.step(action)
        states.append(observation["state"])
        if terminated or truncated:
            break
    return np.array(states)


def test_the_cheetah_is_gymnasiums_with_another_observation():
    actions = np.random.default_rng(0).uniform(-2, 2, (200, 6)).astype(np.float32)
    states = rollout(open_environment(make_config(env_name=CHEETAH)), actions)
    plain = gym.make("HalfCheetah-v5")
    plain.reset(seed=0)
    steps = [plain.step(action.clip(-1, 1)) for action in actions[:100]]
    theirs = np.array([step[0] for step in steps])
    assert states.shape == (101, 19)
    assert states[0, 0] == 0
    assert np.allclose(states[1:, 4:], theirs[:, 2:], atol=1e-4)
    assert np.allclose(np.arctan2(states[1:, 2], states[1:, 3]), theirs[:, 1], atol=1e-4)
    assert np.corrcoef(states[1:, 0], [step[4]["x_velocity"] for step in steps])[0, 1] > 0.95


def test_the_ant_is_walled_in():
    env = open_environment(make_config(env_name=ANT))
    assert rollout(env, np.zeros((400, 8), np.float32)).shape == (301, 31)
    model = env.unwrapped.model
    walls = {(x, y) for x, y, _ in model.geom_pos[model.geom_size[:, 2] == 3].tolist()}
    assert len(walls) == 18
    assert {(0, 2), (2, 2), (-2, 0), (6, 4)} <= walls
    states = np.zeros((6, 31))
    states[:, 2:4] = [(0, 0), (1, 0), (2, 0.5), (0, 2), (4.9, 2), (90, -90)]
    assert coverage(ANT, None, states) == 3


def test_noise_does_not_move_the_car_and_the_paper_squashes():
    actions = np.ones((600, 1), np.float32)
    clean = rollout(open_environment(make_config()), actions)
    noisy = rollout(open_environment(make_config(env_noise_stdev=0.02)), actions)
    assert len(clean) == 501
    assert (noisy - clean).std() == pytest.approx(0.02, rel=0.1)
    squashed = rollout(open_environment(make_config("paper")), actions)
    assert np.allclose(squashed, rollout(open_environment(make_config()), np.tanh(actions)))


def test_noise_never_hides_that_the_car_has_reached_the_flag():
    env = open_environment(make_config(env_noise_stdev=1))
    for seed in range(20):
        env.reset(seed=seed)
        env.unwrapped.state = np.array([0.44, 0.05])
        observation, _, terminated, *_ = env.step(np.ones(1, np.float32))
        assert terminated
        assert observation["state"][0] > 0.45


def scored_episode(config, task, policy):
    with contextlib.closing(MaxEnvironment(config, "evaluation", print)) as env:
        env.task = task.score
        [episode] = finished(play(TransitionCollector(env, policy, lambda: 0), 1))
    return episode


def test_a_task_pays_through_the_environment_and_may_end_its_episode():
    running, _ = objectives.tasks(CHEETAH)
    episode = scored_episode(make_config(env_name=CHEETAH), running, lambda _: np.ones(6, "f") / 2)
    speeds = episode.steps.observation["state"][1:, 0]
    assert episode.score == pytest.approx(speeds.sum() - 100 * 0.15, abs=1e-3)

    [flag] = objectives.tasks(CAR)  # So much noise shows the flag long before the car is there.
    episode = scored_episode(make_config(env_noise_stdev=1), flag, lambda _: np.zeros(1, "f"))
    positions = episode.steps.observation["state"][1:, 0]
    assert (positions > 0.45).tolist() == [False] * (episode.length - 1) + [True]
    assert episode.score == 100


def test_a_state_that_is_not_finite_leaves_a_task_with_no_score(monkeypatch):
    step, times = Continuous_MountainCarEnv.step, itertools.count()

    def glitching(car, action):
        state, *rest = step(car, action)
        return state * (np.nan if next(times) == 3 else 1), *rest

    monkeypatch.setattr(Continuous_MountainCarEnv, "step", glitching)
    episode = scored_episode(make_config(), *objectives.tasks(CAR), lambda _: np.zeros(1, "f"))
    assert (episode.length, episode.has_score) == (500, False)


def test_coverage_counts_cells_of_each_pair():
    space = gym.spaces.Box(np.float32([0, 0, -np.inf]), np.float32([20, 2, np.inf]))
    states = np.array([[0.5, 0.05, 0], [0.9, 0.09, 0], [1.1, 0, 0], [20, 2, 1e30], [25, 9, 1e9]])
    assert coverage("any", space, states) == (3 + 2) / 2


def test_an_open_episode_is_repeated_from_its_seed_and_actions():
    with contextlib.closing(MaxEnvironment(make_config(), "exploration", print)) as env:
        first, again, other = (
            TransitionCollector(env, lambda _: np.ones(1, "f"), lambda: 3) for _ in range(3)
        )
        first.step()
        again.restore(first.state())
        other.restore(first.state() | {"seed": 4})
        assert (again.current_state() == first.current_state()).all()
        assert (other.current_state() != first.current_state()).any()


@pytest.mark.parametrize("at", [0, 40, 99])
def test_one_spike_is_kept_and_does_not_blind_the_statistics(at):
    states = np.random.default_rng(0).normal(size=(101, 2)).astype(np.float32)
    clean, spiked = Buffer(100, 2, 1), Buffer(100, 2, 1)
    for buffer in (clean, spiked):
        for t in range(100):
            buffer.add(states[t], np.zeros(1), states[t + 1])
        states[at + 1, 0] = 9000
    bounds, raw = OutlierBounds(1e4), spiked.transitions()
    bounds.add({"state": raw["states"], "deltas": raw["deltas"]})
    assert (clean.bounded(bounds) is clean, spiked.bounded(bounds).size) == (True, 100)
    assert np.abs(spiked.transitions()["deltas"]).max() > 8000
    for field, deviation in spiked.bounded(bounds).moments()[1].items():
        np.testing.assert_allclose(deviation, clean.moments()[1][field], rtol=1)
