"""A reading that is not finite costs no more than its own step, and a score is never made up."""

import contextlib
import functools
import json

import numpy as np
import pytest

from dreamer_tf.engine.collector import ArenaCollector
from dreamer_tf.engine.driver import finished
from dreamer_tf.engine.evaluation import play
from dreamer_tf.envs.config import TaskConfig
from dreamer_tf.envs.faults.readings import ConstantCheck, FiniteCheck
from dreamer_tf.envs.pool import EnvironmentPool
from dreamer_tf.envs.steps import Steps
from dreamer_tf.envs.tasks import Task, find_task
from dreamer_tf.replay.bounds import OutlierBounds
from tests.toy import Aim


@contextlib.contextmanager
def collecting(role, warnings, opener=None, episodes=np.inf, **options):
    opener = opener or Task(functools.partial(Aim, **options), 1, 1000, observation="state").open
    pool = EnvironmentPool(opener, role, 1, parallel="none", timeout=60, warn=warnings.append)
    rng = np.random.default_rng(0)
    with contextlib.closing(pool):
        yield ArenaCollector(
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
        faults, still_open = collector.arena.faults, collector.open_actions
    assert sum(episode.length for episode in episodes) + still_open == 3000 - faults
    assert all(episode.is_cut and not episode.steps.is_terminal[-1] for episode in episodes)
    assert all(len(episode.steps) == episode.length + 1 for episode in episodes)
    assert all(np.isfinite(episode.steps.observation["state"]).all() for episode in episodes)
    assert (faults > 40, len(warnings)) == (True, 20)


def test_an_evaluation_plays_whole_episodes_on_the_last_sound_observation():
    warnings = []
    with collecting("evaluation", warnings, episodes=1, spikes={7: np.nan, 9: 1e9}) as collector:
        [episode] = finished(play(collector, 1))
    seen = episode.steps.observation["state"].tolist()
    assert (episode.length, episode.has_score, seen[7], seen[9][0]) == (20, True, seen[6], 1e9)
    assert np.flatnonzero(episode.steps.is_flawed).tolist() == [7]
    assert ["state is not finite: entry 0 is nan" in warning for warning in warnings] == [True]


def test_an_evaluation_that_cannot_go_on_counts_and_has_no_score():
    spikes = dict.fromkeys(range(5, 9), np.inf)
    with collecting("evaluation", warnings := [], episodes=2, spikes=spikes) as collector:
        episodes = finished(play(collector, 2))
    assert [(episode.length, episode.has_score) for episode in episodes] == [(8, False), (20, True)]
    assert "ends there, and has no score" in warnings[-1]


@pytest.mark.parametrize("count", [2, 1024])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_of_a_batch_only_the_rows_that_float32_cannot_hold_are_lost(count, dtype):
    seen = np.full((count, 3), np.finfo(np.float32).max, dtype)
    assert FiniteCheck()(Steps.of(range(count), {"x": seen}))[1] == []
    for bad in (np.nan, -np.inf, *[1e39] * (dtype is np.float64)):
        seen = np.ones((count, 3), dtype)
        seen[-1, 2] = bad
        steps, [fault] = FiniteCheck()(Steps.of(range(count), {"x": seen}))
        assert (np.flatnonzero(steps.is_lost).tolist(), fault.outcome) == ([count - 1], "cut")


@pytest.mark.slow
def test_the_quadrupeds_imu_is_no_outlier():
    task = find_task(TaskConfig(task="dmc_quadruped_walk", observation="state", action_repeat=1), 0)
    bounds, largest = OutlierBounds(1e4, warn=pytest.fail), 0
    with collecting("training", warnings := [], task.open) as collector:
        for episode in finished(play(collector, 3)):
            seen = episode.steps.observation
            bounds.add(rows := {key: np.float32(x) for key, x in seen.items()}, "it")
            largest = max(largest, np.abs(rows["imu"]).max())
        assert json.dumps(collector.arena.constant_check.symptoms(True)).count("null") == 2
    assert (warnings, largest > 50) == ([], True)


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
    check = ConstantCheck([])
    for t in range(steps):
        seen, is_terminal = (
            {"x": np.float32([t]), "still": np.ones(1)},
            np.array([ends and t == 20]),
        )
        check.look(Steps.of([0], seen, reward=np.array([reward]), is_terminal=is_terminal))
    symptoms = check.symptoms(is_final)
    assert [name for name in symptoms if symptoms[name]] == ["constant_reward"] * found


def test_many_copies_do_not_make_a_sparse_reward_a_finding_sooner():
    check = ConstantCheck([])
    for t in range(400):
        check.look(Steps.of(range(16), {"x": np.full(16, t)}, reward=-np.ones(16)))
    assert not any(check.symptoms(is_final=False).values())
