"""Wild readings are told from heavy tails, and a flawed step costs no more than itself."""

import contextlib
import functools
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dreamer_tf.engine.collector import PoolCollector
from dreamer_tf.engine.driver import finished
from dreamer_tf.engine.evaluation import play
from dreamer_tf.envs.config import TaskConfig
from dreamer_tf.envs.monotony import Monotony
from dreamer_tf.envs.pool import EnvironmentPool
from dreamer_tf.envs.screen import REWARD, Screen
from dreamer_tf.envs.tasks import Task, find_task
from dreamer_tf.numerics.outliers import without_lone_outliers
from dreamer_tf.runs import trees
from tests.toy import Aim


def faults_in(values, name="x", screen=None):
    """By position, in episodes of 50 steps that a fault ends too."""
    screen, found = screen or Screen(1e4), {}
    for t, value in enumerate(values):
        reading = float(value) if name == REWARD else np.float32([0.5, value])
        if fault := screen.look(0, {name: reading}, is_last=t % 50 == 49):
            found[t] = fault
    return found


def noise(count=400, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, count)


@given(
    st.integers(5, 399), st.floats(6, 38), st.sampled_from([-1, 1]), st.sampled_from(["x", REWARD])
)
def test_a_lone_spike_is_named_and_does_not_move_the_limit(at, exponent, sign, name):
    values = np.concatenate([noise(), noise(30), [1e5], noise(5)])
    values[at] = sign * 10**exponent
    faults = faults_in(values, name)
    assert list(faults) == [at, 430]
    assert f"{name} is wild: entry {int(name == 'x')} is {values[at]:.3g}" in faults[at].flaw


@given(st.integers(0, 1000))
def test_heavy_tails_are_data(seed):
    rng, late = np.random.default_rng(seed), np.arange(400) >= 300
    assert not faults_in(1e6 * noise(seed=seed) ** 2, REWARD)
    assert not faults_in(1e6 * (np.arange(400) == 333), REWARD)
    assert not faults_in(np.where(np.arange(400) == 333, 1000, -0.01), REWARD)
    assert not faults_in(1e6 * late * noise(seed=seed))
    assert not faults_in(np.where(late, 100, 1e-6) * noise(seed=seed))
    assert not faults_in(rng.lognormal(0, 2, 400))


@pytest.mark.parametrize(
    ("values", "name", "flagged"),
    [
        ([*noise(60), *1e6 * (2 + noise(60))], "x", 4),  # A new scale.
        ([1e18] * 60, "x", 4),  # A clock in nanoseconds.
        ([*noise(60), *1e30 * noise(9), *noise(50), 1e30], "x", 10),  # Garbage.
        ([*noise(60), *[1e6] * 60], "x", 60),  # A sensor's error code.
        ([*noise(60), 1e6] * 5, "x", 5),
        ([*noise(60), 1e6] * 5, REWARD, 2),  # A jackpot.
        ([*noise(60), 1e30] * 5, REWARD, 5),
    ],
)
def test_what_keeps_coming_becomes_data_unless_it_is_an_error_code(values, name, flagged):
    assert len(faults_in(values, name)) == flagged


def test_an_episode_that_blows_up_is_dropped_and_raises_no_limit():
    faults = faults_in([*noise(60), *10.0 ** np.arange(1, 30), np.nan, *noise(30), 1e5])
    assert [(t, fault.outcome) for t, fault in faults.items()] == [(89, "dropped"), (120, "cut")]


def test_a_level_that_has_settled_is_no_blow_up():
    screen = Screen(1e4)
    values = [*noise(20), *300 + noise(60), np.nan]
    faults = [screen.look(0, {"x": np.float32([value])}) for value in values]
    assert faults[-1].outcome == "cut"


@pytest.mark.parametrize(
    ("trained_on", "flagged"), [(None, []), ([*noise(60), 1e5] * 3, []), (noise(), [20])]
)
def test_an_evaluation_counts_a_jackpot_unless_training_has_seen_none(trained_on, flagged):
    screen = Screen(1e4, mends=True)
    if trained_on is not None:
        screen.leader = Screen(1e4)
        faults_in(trained_on, REWARD, screen.leader)
    assert list(faults_in([*noise(20), 1e5], REWARD, screen)) == flagged


def test_the_factor_0_lets_all_that_is_finite_pass():
    assert list(faults_in([*noise(20), 1e30, np.inf], screen=Screen(0))) == [21]


def test_the_limits_survive_a_checkpoint(tmp_path):
    faults_in(100 * noise(30), screen=(before := Screen(1e4)))
    trees.write(tmp_path / "state.npz", 1, before.state())
    (after := Screen(1e4)).restore(trees.read(tmp_path / "state.npz", 1))
    assert list(faults_in([1e5, 0, 1e10], screen=after)) == [2]


@contextlib.contextmanager
def collecting(role, warnings, opener=None, episodes=np.inf, **options):
    opener = opener or Task(functools.partial(Aim, **options), 1, 1000, observation="state").open
    pool = EnvironmentPool(
        opener, role, 1, parallel="none", timeout=60, warn=warnings.append, outlier_factor=1e4
    )
    rng = np.random.default_rng(0)
    with contextlib.closing(pool):
        yield PoolCollector(
            pool,
            lambda *_: pool.actions.random(1, rng),
            lambda _: int(rng.integers(2**31)),
            lambda: None,
            episodes=episodes,
        )


def test_a_flaky_sensor_costs_one_step_each_time_and_few_lines():
    warnings, episodes = [], []
    with collecting("training", warnings, drop_rate=1 / 50, length=1000) as collector:
        for _ in range(3000):
            collector.step()
            episodes += collector.ended
        faults, still_open = collector.pool.faults, collector.first.length if collector.first else 0
    assert sum(len(episode.actions) for episode in episodes) + still_open == 3000 - faults
    assert all(episode.is_cut and not episode.steps[-1].is_terminal for episode in episodes)
    assert all(len(episode.steps) == len(episode.actions) + 1 for episode in episodes)
    assert np.isfinite([step.observation["state"] for e in episodes for step in e.steps]).all()
    assert (faults > 40, len(warnings)) == (True, 20)


def test_an_evaluation_plays_whole_episodes_on_the_last_sound_observation():
    warnings = []
    with collecting("evaluation", warnings, episodes=1, spikes={7: np.nan, 9: 1e9}) as collector:
        [episode] = finished(play(collector, 1))
    seen = [step.observation["state"].tolist() for step in episode.steps]
    assert (episode.length, seen[7], seen[9], len(warnings)) == (20, seen[6], seen[8], 2)
    assert "state is wild: entry 0 is 1e+09" in warnings[1]


@pytest.mark.slow
def test_the_quadrupeds_imu_is_data():
    task = find_task(TaskConfig(task="dmc_quadruped_walk", observation="state", action_repeat=1), 0)
    warnings, largest = [], 0
    with collecting("training", warnings, task.open) as collector:
        for _ in range(3000):
            collector.step()
            largest = max(largest, np.abs(collector.moved[0].steps[-1].observation["imu"]).max())
        assert json.dumps(collector.pool.monotony.symptoms(True)).count("null") == 2
    assert (warnings, largest > 50) == ([], True)


@given(st.floats(3, 38), st.integers(0, 49))
def test_a_normaliser_does_not_see_a_lone_outlier(exponent, row):
    rows = np.stack([noise(50), noise(50, 1), 1e6 * noise(50, 2)], axis=1)
    spiked = rows.copy()
    spiked[row, 0] = 10**exponent
    tamed = without_lone_outliers(spiked)
    np.testing.assert_array_equal(tamed[:, 1:], rows[:, 1:])
    assert (tamed[:, 0] != rows[:, 0]).sum() <= 1
    assert tamed[:, 0].std() == pytest.approx(rows[:, 0].std(), rel=0.1)


@pytest.mark.parametrize(
    ("reward", "ends", "steps", "is_final", "found"),
    [
        (0, False, 300, True, True),
        (0, False, 300, False, False),  # It may only be sparse.
        (0, True, 5000, False, True),
        (1, True, 5000, True, False),  # As in CartPole.
    ],
)
def test_a_constant_reward_is_a_finding_if_it_can_teach_nothing(
    reward, ends, steps, is_final, found
):
    monotony = Monotony([])
    for t in range(steps):
        monotony.look({"x": np.float32([t]), "still": np.ones(1), REWARD: reward}, ends and t == 20)
    symptoms = monotony.symptoms(is_final)
    assert [name for name in symptoms if symptoms[name]] == ["constant_reward"] * found
