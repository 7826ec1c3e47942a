"""Episodes from a vector environment are those of its copies' own ledger, in every reset mode."""

import functools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from dreamer_tf.engine.collector import ArenaCollector
from dreamer_tf.engine.driver import finished
from dreamer_tf.engine.evaluation import play
from dreamer_tf.envs.adapters.vector import VectorArena
from dreamer_tf.errors import UsageError
from dreamer_tf.replay.episode_files import episode_of
from tests import ledger

MODES = pytest.mark.parametrize("mode", AutoresetMode)


@pytest.fixture(autouse=True)
def _new_book():
    ledger.new_book()


def collector_of(env, role="training", warn=pytest.fail, **options):
    arena, rng = VectorArena(env, role, warn=warn), np.random.default_rng(0)

    def act(*_):
        return arena.actions.random(arena.size, rng)

    return ArenaCollector(arena, act, lambda _: int(rng.integers(2**30)), lambda: None, **options)


def collected(collector, steps):
    return [episode for _ in range(steps) for episode in (collector.step(), collector.ended)[1]]


def require_ledger(episodes, pages):
    ledger.require_same_episodes([episode_of(episode.steps) for episode in episodes], pages)
    assert sorted(e.score for e in episodes) == pytest.approx(sorted(p.score for p in pages))


@MODES
@pytest.mark.parametrize("copies", [1, 5])
def test_no_reset_is_a_transition_and_a_time_limit_keeps_its_last_observation(mode, copies):
    env = SyncVectorEnv([ledger.make] * copies, copy=False, autoreset_mode=mode)
    episodes = collected(collector := collector_of(env), 200)
    require_ledger(episodes, pages := ledger.finished())
    assert {page.is_terminal for page in pages} == {False, True}
    actions = sum(len(page.actions) for page in ledger.BOOK)
    assert sum(episode.length for episode in episodes) + collector.open_actions == actions


@MODES
def test_a_flawed_episode_is_given_up_whole_and_costs_no_other(mode):
    makers = [ledger.make, functools.partial(ledger.make, broken=3), ledger.make]
    collector = collector_of(SyncVectorEnv(makers, autoreset_mode=mode), warn=len)
    episodes = collected(collector, 200)
    require_ledger(episodes, [page for page in ledger.finished() if np.isfinite(page.score)])
    assert collector.arena.faults == sum(np.isnan(page.score) for page in ledger.BOOK) > 3


@MODES
def test_an_evaluation_scores_whole_episodes_and_no_more_than_it_wants(mode):
    env = SyncVectorEnv([ledger.make] * 4, autoreset_mode=mode)
    episodes = finished(play(collector_of(env, "evaluation", episodes=6), 6))
    firsts = {episode.steps.observation["state"][0].tobytes() for episode in episodes}
    pages = [page for page in ledger.finished() if page.observations[0].tobytes() in firsts]
    require_ledger(episodes, pages)
    assert sorted(episode.episode for episode in episodes) == list(range(6))


class Clock(gym.Env):
    """Shows the time under nested keys, and gives a mask, a discount and a scalar in `info`."""

    observation_space = gym.spaces.Dict(a=gym.spaces.Dict(t=gym.spaces.Box(0, 9, ())))
    action_space = gym.spaces.Discrete(3)

    def __init__(self, length):
        self.length = length

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return {"a": {"t": np.float32(0)}}, {"action_mask": np.int8([1, 0, 0])}

    def step(self, action):
        self.t += 1
        info = {"action_mask": np.int8([0, 1, 1]), "t": self.t}
        info |= {"discount": 0.5} if self.length == 2 else {}
        return {"a": {"t": np.float32(self.t)}}, 1, self.t == self.length, False, info


@MODES
def test_masks_discounts_and_the_last_info_are_each_copys_own(mode):
    makers = [functools.partial(Clock, length) for length in (2, 3)]
    episodes = collected(collector_of(SyncVectorEnv(makers, autoreset_mode=mode)), 12)
    assert len(episodes) >= 6
    for episode in episodes:
        steps, length = episode.steps, episode.id + 2
        assert steps.observation["a/t"].tolist() == list(range(length + 1))
        assert steps.discount.tolist() == [[1, 0.5, 0.5], [1, 1, 1, 0]][episode.id]
        assert steps.mask[:-1].tolist() == [[1, 0, 0], *[[0, 1, 1]] * (length - 1)]
        assert episode.info == {"t": length}


def test_batched_cartpoles_follow_their_own_physics():
    env = gym.make_vec("CartPole-v1", 64, "vector_entry_point", max_episode_steps=25)
    episodes = collected(collector_of(env), 100)
    for episode in episodes:
        x, speed, angle, _ = episode.steps.observation["state"].T
        np.testing.assert_allclose(np.diff(x), 0.02 * speed[:-1], atol=1e-6)
        assert (np.sign(np.diff(speed)) == episode.steps.action[1:] @ [-1, 1]).all()
        assert episode.steps.is_terminal[-1] == (abs(angle[-1]) > np.radians(12))
        assert episode.score == episode.length == len(x) - 1
    assert max(episode.length for episode in episodes) == 25


def test_an_environment_that_hides_how_it_resets_is_refused(monkeypatch):
    env = SyncVectorEnv([functools.partial(Clock, 1)], autoreset_mode=AutoresetMode.SAME_STEP)
    step = env.step
    monkeypatch.setattr(env, "step", lambda actions: (*step(actions)[:4], {}))
    with pytest.raises(UsageError, match="final_obs"):
        collector_of(env).step()
    env.metadata = {}
    with pytest.raises(UsageError, match="autoreset_mode"):
        collector_of(env)
