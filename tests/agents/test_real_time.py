"""`--updates_when between_episodes` and `concurrent`."""

import os
import signal
import time

import numpy as np
import pytest
import tensorflow as tf

from dreamer_tf import Agent, RunError, events
from dreamer_tf.engine.loop import command
from dreamer_tf.guard.recover.recovery import Guard
from dreamer_tf.guard.update.learner import Learner
from dreamer_tf.runs import checkpoints
from dreamer_tf.runs.folder import RunFolder
from dreamer_tf.runs.metrics import MetricsFile
from tests.support import flat
from tests.toy import Aim

pytestmark = pytest.mark.no_xla
LENGTH = 10
RUN = {"steps": 50, "prefill": 10, "eval_every": 20, "eval_episodes": 1, "log_every": 5}
SAC = {"agent": "sac", "num_units": 8, "mlp_layers": 1, "critics": 1, "batch_size": 4}
V3 = {"agent": "v3", "configs": "debug", "envs": 1, "batch_size": 2, "batch_length": 4}


class Robot(Aim):
    """It moves from a step until it is reset."""

    braking = 0  # Seconds.

    def __init__(self, on_step=lambda count: None):
        super().__init__(length=LENGTH)
        self.is_moving, self.on_step, self.opened, self.actions = False, on_step, 0, []

    def open(self):
        self.opened += 1
        return self

    def reset(self, **options):
        time.sleep(self.braking * self.is_moving)
        self.is_moving = False
        return super().reset(**options)

    def step(self, action):
        self.is_moving = True
        self.actions.append(float(action[0]))
        self.on_step(len(self.actions))
        return super().step(action)


def spy(monkeypatch, owner, name, note):
    """Returns what `note` makes of each call's arguments, just before the call."""
    notes, original = [], getattr(owner, name)

    def noted(*arguments, **options):
        notes.append(note(*arguments))
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, noted)
    return notes


def newest(agent):
    return checkpoints.Checkpoints(agent.logdir / "checkpoints").newest(pytest.fail)


@pytest.mark.parametrize(
    ("flags", "updates"),
    [(SAC, 40), pytest.param(V3 | {"horizon": 2, "train_ratio": 8}, 43, marks=pytest.mark.slow)],
)
def test_between_episodes_one_robot_serves_and_all_else_waits_until_it_rests(
    flags, updates, monkeypatch
):
    robot = Robot()
    traces = spy(monkeypatch, tf, "function", lambda *_: len(robot.actions))
    work = [
        spy(monkeypatch, *place, lambda *_: robot.is_moving)
        for place in [(Learner, "update"), (checkpoints, "write"), (MetricsFile, "write")]
    ]
    agent = Agent(flags | RUN | {"updates_when": "between_episodes"}, robot.open)
    lines = agent.train()
    assert (robot.opened, set(traces)) == (1, {0})
    assert [set(notes) for notes in work] == [{False}] * 3
    assert [line["step"] for line in lines if "test/return" in line] == [10, 30, 50]
    assert all(line["train/latency_ms"] > 0 for line in lines if "train/return" in line)
    assert newest(agent)["learner"]["updates"] == updates


def test_an_offline_run_in_a_robots_folder_evaluates_on_it_only_if_asked(tmp_path):
    online = SAC | {"logdir": tmp_path, "task": "py_tests.toy:Aim", "updates_when": "concurrent"}
    RunFolder(tmp_path).save_settings("sac", command.training_config(online).stored())
    offline = {"logdir": tmp_path, "offline": True, "dataset": "log.csv", "updates": 1}
    with pytest.raises(RunError, match="has driven a robot"):
        command.training_config(offline)
    for flag, episodes in (({"task": online["task"]}, 2), ({}, 0)):
        config = command.training_config(offline | flag | {"eval_episodes": episodes})
        assert config.evaluation_episodes == episodes


@pytest.mark.slow
def test_rehearsing_changes_no_weight_and_a_seed_repeats_through_a_pause():
    flags = SAC | RUN | {"eval_every": 1000, "eval_episodes": 0}
    whole, paused, usual = (
        Agent(flags | {"updates_when": when}, Robot().open)
        for when in ("between_episodes", "between_episodes", "due")
    )
    paused.train(10), usual.train(10)
    assert flat(newest(paused)["learner"]) == flat(newest(usual)["learner"])
    paused.train(30), paused.train(), whole.train()
    assert flat(newest(paused)["learner"]) == flat(newest(whole)["learner"])


@pytest.mark.slow
def test_concurrent_updates_hold_up_no_step_reach_the_policy_and_keep_the_ratio(monkeypatch):
    flags = SAC | RUN | {"updates_when": "concurrent", "eval_episodes": 0, "eval_every": 1000}
    done, lags = [], []

    def on_step(count):
        time.sleep(0.02)
        lags.append(count - RUN["prefill"] - len(done))

    def slowly(learner, *_):
        """Each update outlasts five steps, and pushes the policy's mean towards -1."""
        if len(robot.actions) and len(done) < 25:
            time.sleep(0.1)
            bias = [w for name, w in learner.weights.items() if name.startswith("policy")][-1]
            bias.assign([-20, -20])
        return robot.is_moving

    robot = Robot(on_step)
    was_moving = spy(monkeypatch, Learner, "update", slowly)
    agent = Agent(flags, robot.open)
    lines = agent.train(callbacks=lambda e: done.append(e) if type(e) is events.Update else None)
    assert any(was_moving)
    assert 5 <= max(lags) <= 2 * LENGTH  # It acted on, but began no episode far ahead.
    assert max(robot.actions[-20:]) < -0.99
    assert (len(done), newest(agent)["env_faults"]) == (40, 0)
    assert all(line["train/policy_age"] >= 0 for line in lines if "train/return" in line)


@pytest.mark.slow
@pytest.mark.parametrize("when", ["between_episodes", "concurrent"])
def test_nothing_leaves_the_robot_moving(when, monkeypatch):
    """One run meets a refused action, a failure of the learner, and a signal."""
    trouble = {}
    robot = Robot(lambda count: (time.sleep(0.01), trouble.pop(count, lambda: None)()))
    agent = Agent(SAC | RUN | {"updates_when": when, "eval_episodes": 0, "steps": 90}, robot.open)
    agent.train(10)
    saves = spy(monkeypatch, checkpoints.Checkpoints, "save", lambda *_: robot.is_moving)
    answers = spy(
        monkeypatch, Guard, "recover", lambda _, fault, *__: (fault.program.name, robot.is_moving)
    )

    def spoil_the_policy():
        weight = agent.models["policy"].weights[0]
        weight.assign(np.full(weight.shape, np.nan))
        agent._run._live.trainer._publish() if when == "concurrent" else None

    trouble[13] = spoil_the_policy
    trouble[25] = lambda: (os.kill(os.getpid(), signal.SIGTERM), setattr(robot, "braking", 1.5))
    with pytest.raises(RunError, match="SIGTERM"):
        agent.train()
    assert answers
    assert not any(is_moving for name, is_moving in answers if name == "training policy")
    assert when == "concurrent" or answers == [("training policy", False)]
    assert len(robot.actions) == 25
    assert np.isfinite(robot.actions).all()

    robot.braking = 0
    with pytest.raises(ZeroDivisionError):
        agent.train(callbacks=lambda event: (type(event) is events.Update and 1 / 0) or None)
    assert set(saves) == {False}

    trouble[len(robot.actions) + 2] = lambda: os.kill(os.getpid(), signal.SIGHUP)
    with pytest.raises(RunError, match="SIGHUP"):
        agent.evaluate(1)
    assert not robot.is_moving

    before = len(robot.actions)
    robot.spikes = {robot.total_steps + 3: np.nan}
    assert np.isnan(agent.evaluate(2)).tolist() == [True, False]
    assert len(robot.actions) == before + 3 + LENGTH  # No action has followed the NaN.


@pytest.mark.slow
def test_a_remedy_waits_until_the_robot_rests(monkeypatch):
    robot = Robot(lambda count: time.sleep(0.03))
    flags = SAC | RUN | {"updates_when": "concurrent", "eval_episodes": 0, "steps": 30}
    traces = spy(monkeypatch, tf, "function", lambda *_: robot.is_moving)
    update_all, was_moving = Guard.update_all, []

    def with_a_remedy(guard, *arguments):
        if not was_moving:
            was_moving.append(robot.is_moving)
            guard._roll_back(guard.remedies.propose("rate", "policy", 0))
        return update_all(guard, *arguments)

    monkeypatch.setattr(Guard, "update_all", with_a_remedy)
    agent = Agent(flags, robot.open)
    agent.train()
    assert (was_moving, set(traces)) == ([True], {False})
    assert len(newest(agent)["guard"]["remedies"]) == 1
    assert newest(agent)["step"] == 30 < len(robot.actions)
