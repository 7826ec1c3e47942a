"""Episodes from a batched simulator are those of its copies' own ledger, in every reset mode."""

import contextlib
import functools
import time
import types

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from dreamer_tf.engine.collector import ArenaCollector
from dreamer_tf.engine.driver import finished
from dreamer_tf.engine.evaluation import play
from dreamer_tf.engine.loop import agents, pools
from dreamer_tf.envs.spec import MASK
from dreamer_tf.envs.tasks import find_task
from dreamer_tf.errors import SimulatorError, UsageError
from dreamer_tf.replay.episode_files import episode_of
from tests import ledger
from tests.envs.test_systems import first_step

MODES = pytest.mark.parametrize("mode", AutoresetMode)
KINDS = pytest.mark.parametrize("kind", ledger.BATCHES)


@pytest.fixture(autouse=True)
def _new_book():
    ledger.new_book()


@pytest.fixture
def start():
    """Opens a pool as `--agent sac` would, with these flags."""

    def opened(factory=None, role="training", warn=pytest.fail, **flags):
        config = agents.config_from({"agent": "sac", "task": "py_own:make", **flags})
        task, console = find_task(config, 0, factory), types.SimpleNamespace(warn=warn, say=len)
        pool = pools.start(task, role, config.envs, config, console)
        return stack.enter_context(contextlib.closing(pool))

    with contextlib.ExitStack() as stack:
        yield opened


def collector_of(pool, **options):
    rng = np.random.default_rng(0)

    def act(seen, *_):
        return pool.actions.random(pool.size, rng, seen.get(MASK))

    return ArenaCollector(pool, act, lambda _: int(rng.integers(2**30)), lambda: None, **options)


def collected(collector, steps):
    return [episode for _ in range(steps) for episode in (collector.step(), collector.ended)[1]]


def require_ledger(episodes, pages):
    ledger.require_same_episodes([episode_of(episode.steps) for episode in episodes], pages)
    assert sorted(e.score for e in episodes) == pytest.approx(sorted(p.score for p in pages))


@KINDS
@pytest.mark.parametrize("copies", [1, 5])
def test_no_reset_is_a_transition_and_a_time_limit_keeps_its_last_observation(start, kind, copies):
    collector = collector_of(start(ledger.batch, envs=copies, env_kwargs={"kind": kind}))
    episodes = collected(collector, 200)
    require_ledger(episodes, pages := ledger.finished())
    assert {page.is_terminal for page in pages} == {False, True}
    actions = sum(len(page.actions) for page in ledger.BOOK)
    assert sum(episode.length for episode in episodes) + collector.open_actions == actions
    assert not any(episode.info for episode in episodes)


@KINDS
def test_our_time_limit_cuts_an_episode_with_the_rows_that_it_had(start, kind):
    pool = start(ledger.batch, envs=3, time_limit=4, env_kwargs={"kind": kind})
    episodes = collected(collector_of(pool), 100)
    assert max(episode.length for episode in episodes) == 4
    assert len(episodes) > (20 if kind == "EnvPool" else 60)  # Its copies idle to their own end.
    pages = {page.observations[0].tobytes(): page.rows() for page in ledger.BOOK if page.actions}
    for episode in map(episode_of, (each.steps for each in episodes)):
        for key, rows in pages[episode["state"][0].tobytes()].items():
            np.testing.assert_allclose(episode[key], rows[:5], rtol=1e-6, atol=1e-7)


@KINDS
def test_a_seeded_batch_repeats_in_any_worker(start, kind):
    def scores(**flags):
        pool = start(ledger.batch, envs=3, env_kwargs={"kind": kind}, **flags)
        return [episode.score for episode in collected(collector_of(pool), 30)]

    assert scores() == scores(parallel="thread")


@MODES
def test_a_flawed_episode_is_given_up_whole_and_costs_no_other(start, mode):
    makers = [ledger.make, functools.partial(ledger.make, broken=3), ledger.make]
    collector = collector_of(start(lambda: SyncVectorEnv(makers, autoreset_mode=mode), warn=len))
    episodes = collected(collector, 200)
    require_ledger(episodes, [page for page in ledger.finished() if np.isfinite(page.score)])
    assert collector.arena.faults == sum(np.isnan(page.score) for page in ledger.BOOK) > 3


@KINDS
@pytest.mark.parametrize("copies", [4, 20])
def test_an_evaluation_scores_the_episodes_that_began_first(start, kind, copies):
    pool = start(lambda: ledger.batch(copies, 0, kind), "evaluation")
    episodes = finished(play(collector_of(pool, episodes=6), 6))
    firsts = {episode.steps.observation["state"][0].tobytes() for episode in episodes}
    pages = [page for page in ledger.finished() if page.observations[0].tobytes() in firsts]
    require_ledger(episodes, pages)
    assert sorted(episode.episode for episode in episodes) == list(range(6))


class Clock(gym.Env):
    """Shows the time under nested keys, and gives a mask, a discount and a scalar in `info`."""

    observation_space = gym.spaces.Dict(a=gym.spaces.Dict(t=gym.spaces.Box(0, 9, ())))
    action_space = gym.spaces.Discrete(3)

    def __init__(self, length, form="info"):
        self.length, self.form = length, form
        if form == "method":
            self.action_masks = self.mask
        if form == "observation":
            spaces = {**self.observation_space, MASK: gym.spaces.MultiBinary(3)}
            self.observation_space = gym.spaces.Dict(spaces)

    def mask(self):
        return np.int8([0, 1, 1] if self.t else [0, 0, 1])

    def answer(self, **info):
        seen = {"a": {"t": np.float32(self.t)}}
        given = {"info": self.mask(), "list": self.mask().tolist()}.get(self.form)
        seen |= {MASK: self.mask()} if self.form == "observation" else {}
        return seen, info if given is None else {**info, MASK: given}

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.answer()

    def step(self, action):
        assert self.mask()[action]
        self.t += 1
        seen, info = self.answer(t=self.t, **({"discount": 0.5} if self.length == 2 else {}))
        return seen, 1, self.t == self.length, False, info


@MODES
@pytest.mark.parametrize("form", ["info", "list", "method", "observation"])
def test_masks_discounts_and_the_last_info_are_each_copys_own(start, mode, form):
    makers = [functools.partial(Clock, length, form) for length in (2, 3, 7)]
    pool = start(lambda: SyncVectorEnv(makers, autoreset_mode=mode), time_limit=5)
    episodes = collected(
        collector_of(pool, episodes=9), 30
    )  # The last ones end beside idle copies.
    assert len(episodes) == 9
    for episode in episodes:
        steps, length = episode.steps, [2, 3, 5][episode.id]
        assert steps.observation["a/t"].tolist() == list(range(length + 1))
        assert steps.discount.tolist() == [[1, 0.5, 0.5], [1, 1, 1, 0], [1] * 6][episode.id]
        masks = steps.observation[MASK].tolist()
        assert masks[:-1] == [[0, 0, 1], *[[0, 1, 1]] * (length - 1)]
        assert masks[-1] == [0, 1, 1] or (form, mode) == ("method", AutoresetMode.SAME_STEP)
        assert episode.info == {"t": length}


def test_a_crash_costs_the_open_episodes_and_the_batch_opens_again(start, monkeypatch):
    pool = start(ledger.batch, envs=3, warn=(warnings := []).append, max_env_faults=2)
    episodes = collected(collector := collector_of(pool), 5)
    with monkeypatch.context() as patch:
        patch.setattr(SyncVectorEnv, "step", lambda *_: 1 / 0)
        assert (collector.step(), collector.open_actions, pool.faults) == (None, 0, 1)
    require_ledger(episodes + collected(collector, 30), ledger.finished())
    assert {page.copy for page in ledger.finished()} >= {3, 4, 5}
    assert "ZeroDivisionError: division by zero. The batch's episodes are dropped" in warnings[0]
    monkeypatch.setattr(SyncVectorEnv, "reset", lambda *_, **__: {}["plug"])
    monkeypatch.setattr(SyncVectorEnv, "step", lambda *_: 1 / 0)
    with pytest.raises(SimulatorError, match=r"(?s)3 episodes in a row.*plug"):
        collected(collector, 5)


@pytest.mark.slow
def test_a_batch_that_hangs_times_out(start, monkeypatch):
    collector = collector_of(start(ledger.batch, envs=2, env_timeout=1))
    monkeypatch.setattr(SyncVectorEnv, "step", lambda *_: time.sleep(30))
    with pytest.raises(SimulatorError, match="gave no answer in 1 s"):
        collector.step()


def test_batched_cartpoles_follow_their_own_physics(start):
    pool = start(task="gym_CartPole-v1", envs=64, time_limit=25)
    episodes = collected(collector_of(pool), 100)
    for episode in episodes:
        x, speed, angle, _ = episode.steps.observation["state"].T
        np.testing.assert_allclose(np.diff(x), 0.02 * speed[:-1], atol=1e-6)
        assert (np.sign(np.diff(speed)) == episode.steps.action[1:] @ [-1, 1]).all()
        assert episode.steps.is_terminal[-1] == (abs(angle[-1]) > np.radians(12))
        assert episode.score == episode.length == len(x) - 1
    assert (pool.is_batch, max(episode.length for episode in episodes)) == (True, 25)


def halved(**options):
    return gym.wrappers.vector.ClipReward(CartPoleVectorEnv(**options), 0, 0.5)


for name, vector in {"Clipped": halved, "Broken": lambda **_: 1 / 0}.items():
    single = gym.spec("CartPole-v1").entry_point
    gym.register(f"{name}Pole-v0", single, vector_entry_point=vector, max_episode_steps=50)
gym.register("OnlyPoles-v0", vector_entry_point=CartPoleVectorEnv)


@pytest.mark.parametrize(
    ("flags", "is_batch"),
    [
        ({"time_limit": 900, "env_kwargs": {"sutton_barto_reward": True}}, True),
        ({"task": "gym_OnlyPoles-v0", "envs": 1}, True),
        ({"envs": 1}, False),
        ({"action_repeat": 2}, False),
        ({"parallel": "thread"}, False),
        ({"observation": "image"}, False),
        ({"task": "gym_ClippedPole-v0"}, False),
        ({"task": "gym_BrokenPole-v0"}, False),
    ],
)
def test_a_vector_entry_point_is_used_only_if_it_is_the_same_task(start, flags, is_batch):
    pool = start(**{"task": "gym_CartPole-v1", "envs": 2, **flags})
    assert (pool.is_batch, pool.size) == (is_batch, flags.get("envs", 2))


def pendulums(wrapper=None, copies=None):
    return lambda: (wrapper or (lambda env: env))(gym.make_vec("Pendulum-v1", 2, wrappers=copies))


def changed(env, **attributes):
    vars(env).update(attributes)
    return env


class TwoPlayers:
    reset = step = observation_space = action_space = lambda self, agent: None


@pytest.mark.parametrize(
    ("factory", "flags", "message"),
    [
        (pendulums(), {"envs": 3}, "batch of 2 environments, but --envs is 3. Give --envs 2"),
        (pendulums(), {"action_repeat": 2}, "give --action_repeat 1"),
        (pendulums(), {"observation": "both"}, "give --observation state"),
        (pendulums(), {"hindsight": 0.5}, "--hindsight needs separate ones"),
        (pendulums(), {"updates_when": "concurrent"}, "concurrent needs separate ones"),
        (pendulums(gym.wrappers.vector.NormalizeReward), {}, "NormalizeReward in .* statistics"),
        (pendulums(copies=[gym.wrappers.NormalizeObservation]), {}, "A wrapper in .* statistics"),
        (lambda: changed(CartPoleVectorEnv(), metadata={}), {}, "autoreset_mode"),
        (lambda: ledger.EnvPool(4, 0, batch_size=2), {}, "Leave out its batch_size"),
        (lambda: changed(TwoPlayers(), num_envs=4, env_method=1), {}, "VecEnv .* give --envs 4"),
        (TwoPlayers, {}, "several agents, as in PettingZoo. Return a Gymnasium environment"),
    ],
)
def test_what_a_batch_cannot_do_is_refused_in_one_line(start, factory, flags, message):
    with pytest.raises(UsageError, match=message):
        start(factory, **flags)


def test_a_batch_brings_its_size_and_its_time_limit(start):
    pool = start(pendulums())
    assert (pool.size, pool.metadata["time_limit"]) == (2, 200)


def test_an_envpool_that_gets_no_seed_gets_a_notice(start):
    [notice] = start(lambda: ledger.EnvPool(2, 0)).metadata["notices"]
    assert "--seed does not reach" in notice
    assert not start(ledger.batch, env_kwargs={"kind": "EnvPool"}).metadata["notices"]


def test_a_batch_that_hides_its_last_observations_is_refused(start):
    env = changed(CartPoleVectorEnv(2), metadata={"autoreset_mode": "SameStep"})
    with pytest.raises(UsageError, match="final_obs"):
        collected(collector_of(start(lambda: env)), 100)


@pytest.mark.parametrize("system", ["sac", "max", "mlagents"])
def test_the_other_systems_name_the_one_that_takes_a_batch(system):
    with pytest.raises(UsageError, match="only `dreamer` trains on it"):
        first_step(system, "py_tests.ledger:batch", num_envs=2, seed=0)
