"""A reading that is not finite costs no more than its own step, and a score is never made up."""

import contextlib
import functools
import json

import numpy as np
import pytest

from dreamer_tf.engine.collector import PoolCollector
from dreamer_tf.engine.driver import finished
from dreamer_tf.engine.evaluation import play
from dreamer_tf.envs.config import TaskConfig
from dreamer_tf.envs.faults.constant_check import ConstantCheck
from dreamer_tf.envs.faults.finite_check import REWARD
from dreamer_tf.envs.pool import EnvironmentPool
from dreamer_tf.envs.tasks import Task, find_task
from dreamer_tf.replay.bounds import OutlierBounds
from tests.toy import Aim


@contextlib.contextmanager
def collecting(role, warnings, opener=None, episodes=np.inf, **options):
    opener = opener or Task(functools.partial(Aim, **options), 1, 1000, observation="state").open
    pool = EnvironmentPool(opener, role, 1, parallel="none", timeout=60, warn=warnings.append)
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
    assert (episode.length, episode.has_score, seen[7], seen[9][0]) == (20, True, seen[6], 1e9)
    assert [t for t, step in enumerate(episode.steps) if step.is_flawed] == [7]
    assert ["state is not finite: entry 0 is nan" in warning for warning in warnings] == [True]


def test_an_evaluation_that_cannot_go_on_counts_and_has_no_score():
    spikes = dict.fromkeys(range(5, 9), np.inf)
    with collecting("evaluation", warnings := [], episodes=2, spikes=spikes) as collector:
        episodes = finished(play(collector, 2))
    assert [(episode.length, episode.has_score) for episode in episodes] == [(8, False), (20, True)]
    assert "ends there, and has no score" in warnings[-1]


@pytest.mark.slow
def test_the_quadrupeds_imu_is_no_outlier():
    task = find_task(TaskConfig(task="dmc_quadruped_walk", observation="state", action_repeat=1), 0)
    bounds, largest = OutlierBounds(1e4, warn=pytest.fail), 0
    with collecting("training", warnings := [], task.open) as collector:
        for episode in finished(play(collector, 3)):
            seen = [step.observation for step in episode.steps]
            bounds.add(rows := {k: np.float32([x[k] for x in seen]) for k in seen[0]}, "it")
            largest = max(largest, np.abs(rows["imu"]).max())
        assert json.dumps(collector.pool.monotony.symptoms(True)).count("null") == 2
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
    monotony = ConstantCheck([])
    for t in range(steps):
        monotony.look({"x": np.float32([t]), "still": np.ones(1), REWARD: reward}, ends and t == 20)
    symptoms = monotony.symptoms(is_final)
    assert [name for name in symptoms if symptoms[name]] == ["constant_reward"] * found
