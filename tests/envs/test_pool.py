import contextlib
import functools
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

from dreamer_tf import signals
from dreamer_tf.envs.pool import EnvironmentPool
from dreamer_tf.envs.steps import Steps
from dreamer_tf.envs.tasks import Task
from dreamer_tf.errors import Interrupted, NumericalFault, SimulatorError, Unrecoverable
from tests.support import ROOT
from tests.toy import Lamp


def push(pool, *ids):
    return pool.step(ids, np.ones((len(ids), 1), np.float32))


@contextlib.contextmanager
def started(parallel="none", size=2, repeat=1, limit=4, timeout=60, warn=pytest.fail, **lamp):
    task = Task(functools.partial(Lamp, **lamp), repeat, limit)
    pool = EnvironmentPool(task.open, "toy", size, parallel=parallel, timeout=timeout, warn=warn)
    with contextlib.closing(pool):
        pool.begin(range(size), lambda _: 0)
        yield pool


@pytest.mark.parametrize("parallel", ["none", "thread", "process"])
def test_repeat_sums_rewards_and_stops_at_a_real_end(parallel):
    with started(parallel, repeat=3, limit=100, length=7) as pool:
        steps = Steps.concatenate([pool.step([0, 1], np.float32([[1], [-0.5]])) for _ in range(3)])
    assert steps.reward.tolist() == [3, -1.5, 3, -1.5, 1, -0.5]
    assert steps.discount.tolist() == [1, 1, 1, 1, 0, 0]
    assert steps.is_last.tolist() == steps.is_terminal.tolist() == [0, 0, 0, 0, 1, 1]
    assert steps.observation["sensor"][::2, 0].tolist() == [3, 6, 7]


def test_the_time_limit_ends_an_episode_with_discount_one():
    with started(repeat=2, limit=5) as pool:
        steps = Steps.concatenate([push(pool, 0) for _ in range(3)])
    assert (steps.discount.tolist(), steps.is_last.tolist()) == ([1, 1, 1], [0, 0, 1])
    assert not steps.is_terminal.any()


def test_discrete_actions_are_one_hot():
    with started(discrete=True) as pool:
        steps = pool.step([0, 1], np.eye(2))
        random = pool.actions.random(100, np.random.default_rng(0))
    assert steps.reward.tolist() == [-1, 1]
    assert set(map(tuple, random)) == {(0, 1), (1, 0)}


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_action_reaches_no_simulator(bad):
    with started() as pool:
        with pytest.raises(NumericalFault, match=r"toy environment 1.* the action is not finite"):
            pool.step([0, 1], np.float32([[1], [bad]]))
        steps = push(pool, 0, 1)
    assert steps.observation["sensor"][:, 0].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("fault", "parallel", "message"),
    [
        ("observation", "none", "the observation sensor is not finite: entry 1 is nan"),
        ("reward", "none", "the reward is not finite"),
        ("physics", "none", "the physics broke down (mjWARN_BADQACC)"),
        ("physics", "process", "the physics broke down (mjWARN_BADQACC)"),
    ],
)
def test_a_fault_of_the_simulator_costs_one_episode_and_a_warning(fault, parallel, message):
    warnings = []
    with started(parallel, fault=fault, fault_at=2, warn=warnings.append) as pool:
        push(pool, 1)
        steps = push(pool, 0, 1)
        assert (steps.reward[0], steps.is_lost.tolist(), pool.faults) == (1, [0, 1], 1)
        assert steps.is_flawed.tolist() == [False, fault != "physics"]
        pool.begin([1], lambda _: 0)
        assert push(pool, 1).reward[0] == 1
    [warning] = warnings
    assert f"toy environment 1, at step 2 of an episode, {message}" in warning


def test_a_bad_first_observation_is_replaced():
    warnings = []
    with started(size=1, fault="reset", warn=warnings.append) as pool:
        assert push(pool, 0).observation["sensor"][0][0] == 1
    assert "at step 0 of an episode, the observation sensor" in warnings[0]


def test_repeated_faults_of_the_simulator_stop_the_run():
    with started(size=1, fault="physics", fault_at="always", warn=len) as pool:
        for _ in range(10):
            push(pool, 0), pool.begin([0], int)
        with pytest.raises(Unrecoverable, match="11 episodes in a row"):
            push(pool, 0)


@pytest.mark.parametrize(
    ("parallel", "fault", "event"),
    [
        ("none", "raise", "raised ZeroDivisionError: the lamp broke"),
        ("thread", "raise", "raised ZeroDivisionError: the lamp broke"),
        ("none", "exit", "raised SystemExit"),
        ("process", "die", "died, with exit status -9"),
    ],
)
def test_a_crash_costs_one_episode_and_the_simulator_opens_again(parallel, fault, event):
    warnings = []
    with started(parallel, fault=fault, fault_at=2, warn=warnings.append) as pool:
        push(pool, 1)
        steps = push(pool, 0, 1)
        assert (steps.reward[0], steps.is_lost.tolist(), pool.faults) == (1, [0, 1], 1)
        assert not steps.is_flawed.any()
        pool.begin([1], lambda _: 0)
        assert push(pool, 1).reward[0] == 1
        assert push(pool, 1).is_lost[0]  # Only a new lamp has its second step now.
    assert f"environment 1, at step 2 of an episode, the simulator {event}." in warnings[0]


@pytest.mark.parametrize("failing", ["__init__", "reset"])
def test_a_simulator_that_stays_broken_stops_the_run_with_its_traceback(failing, monkeypatch):
    with started(size=1, fault="raise", fault_at=1, warn=len) as pool:
        push(pool, 0)
        monkeypatch.setattr(Lamp, failing, lambda *_, **__: {}["plug"])
        with pytest.raises(SimulatorError, match=r"(?s)11 episodes in a row.*test_pool\.py.*plug"):
            pool.begin([0], int)


@pytest.mark.parametrize(("parallel", "timeout"), [("none", 1), ("thread", 1), ("process", 6)])
def test_a_stuck_simulator_times_out_by_name_and_is_not_waited_for_again(
    parallel, timeout, monkeypatch
):
    monkeypatch.setattr(Lamp, "close", lambda _: time.sleep(30))
    expected, start = pytest.raises(SimulatorError, match="environment 0 gave no"), time.monotonic()
    with started(parallel, size=1, timeout=timeout, fault="hang", fault_at=1) as pool, expected:
        push(pool, 0)
    assert time.monotonic() - start < 25


STUCK = """
import sys
from dreamer_tf import signals
from dreamer_tf.envs.pool import EnvironmentPool
from dreamer_tf.envs.tasks import Task
from tests.toy import Lamp

task = Task(lambda: Lamp(fault="native", fault_at=1), 1, 4)
pool = EnvironmentPool(task.open, "toy", 1, parallel="none", timeout=int(sys.argv[1]), warn=print)
with signals.deferred(), signals.last_resort(lambda: print("outer")):
    with signals.last_resort(lambda: print("saved")):
        pool.begin([0], int)
        pool.step([0], pool.actions.scaling()[0][None])
"""


@pytest.mark.parametrize(
    ("timeout", "status", "line"), [(2, 1, "environment 0 gave no answer"), (600, 143, "SIGTERM")]
)
def test_a_hang_in_native_code_saves_and_ends_the_process(timeout, status, line):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": ROOT}
    with subprocess.Popen([sys.executable, "-c", STUCK, str(timeout)], **pipes) as process:
        try:
            assert process.stdout.readline() == "stuck\n"
            if status == 143:
                time.sleep(0.3)  # Until it has left Python.
                process.terminate()
            out, err = process.communicate(timeout=30)
        finally:
            process.kill()
    assert (process.returncode, out, err.count("\n")) == (status, "saved\n", 1)
    assert line in err


def test_workers_see_no_gpu_outlast_stop_signals_and_end_with_the_pool(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with started("process", size=1, fault="introspect", fault_at=1) as pool:
        pid, hidden = push(pool, 0).observation["sensor"][0]
        assert hidden
        assert pid != os.getpid()
        for number in signals.STOP_SIGNALS:
            os.kill(int(pid), number)
        assert push(pool, 0).reward[0] == 1
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid), signal.SIGCONT)


def test_blank_frames_are_a_finding():
    with started(fault="blank", limit=1000) as pool:
        for _ in range(200):
            push(pool, 0)
    finding = pool.constant_check.symptoms(is_final=False)["constant_observation"]
    assert finding.evidence == "At each of 202 steps, the observation image was blank."


@pytest.mark.parametrize("parallel", ["none", "thread"])
def test_a_signal_ends_a_stuck_step_but_no_sound_one(parallel):
    with signals.deferred(), started(parallel, size=1, fault="hang", fault_at=2) as pool:
        signal.raise_signal(signal.SIGTERM)
        assert push(pool, 0).reward[0] == 1
        with pytest.raises(Interrupted, match="SIGTERM"):
            push(pool, 0)


def test_only_a_late_second_ctrl_c_is_not_held_back(monkeypatch):
    with signals.deferred():
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        monkeypatch.setattr(signals, "_PATIENCE", 0)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
