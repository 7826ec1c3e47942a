"""Opening a run again: in another folder, in another environment, or with frozen layers."""

import importlib
import shutil
import sys

import gymnasium as gym
import numpy as np
import pytest

from dreamer_tf import Agent, RunError
from dreamer_tf.runs import checkpoints
from tests.deploy.support import dreamer
from tests.support import read_metrics, snapshot
from tests.test_release import LATER, STORED

pytestmark = pytest.mark.no_xla
TINY = {"agent": "sac", "configs": "debug", "prefill": 20, "critics": 1, "mlp_layers": 1}
TINY["updates_per_action"] = 0.125


class Wage(gym.Env):
    """Pays `wage` for each of 10 steps."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, wage=1, width=1):
        self._wage, self.observation_space = wage, gym.spaces.Box(-1, 1, (width,))

    def reset(self, *, seed=None, options=None):
        self._steps = 0
        return np.zeros(self.observation_space.shape, "f"), {}

    def step(self, action):
        self._steps += 1
        seen = np.full(self.observation_space.shape, self._steps / 10, "f")
        return seen, self._wage, False, self._steps == 10, {}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    logdir = tmp_path_factory.mktemp("wage") / "run"
    Agent(TINY | {"logdir": logdir, "eval_env_kwargs": {"wage": 2}}, Wage).train(40)
    return logdir


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def wages(folder):
    return sorted(float(np.load(path)["reward"][1]) for path in folder.glob("*.npz"))


def learner(logdir):
    return checkpoints.Checkpoints(logdir / "checkpoints").newest(pytest.fail)["learner"]


@pytest.mark.parametrize("part", ["", "checkpoints/best.npz"])
@pytest.mark.eager
def test_another_logdir_starts_a_run_there_and_leaves_the_source(part, run, tmp_path):
    before, new = snapshot(run, times=False), tmp_path / "new"
    for steps in (20, 30):  # As a script that runs again.
        Agent.load(run / part, Wage, config={"logdir": new, "updates_per_action": 0}).train(steps)
    np.testing.assert_equal(learner(new)["weights"], learner(run)["weights"])
    assert (wages(new / "episodes"), snapshot(run, times=False)) == ([1] * 3, before)
    for source, config, message in [
        (LATER / "xqc", {"logdir": new}, "did not start from"),
        (new, {"logdir": run}, "did not start from"),
        (run, {"logdir": run / "inner"}, "lies within"),
        (run, {"init_from": new}, "only applies to a new run"),
        (run, {"logdir": new, "init_from": new}, "takes no init_from"),
        (STORED / "max", {"logdir": new}, "no other logdir"),
    ]:
        with pytest.raises(RunError, match=message):
            Agent.load(source, config=config)
    assert snapshot(run, times=False) == before


@pytest.mark.eager
def test_a_behavior_is_used_or_refused(run):
    for source, message in (
        (run, "takes no behavior"),
        (STORED / "max", "behavior='capture_flag'"),
    ):
        with pytest.raises(RunError, match=message):
            Agent.load(source, behavior="other")


@pytest.mark.eager
def test_given_options_beat_those_stored_for_evaluation(run, capsys):
    for flags, score in (({}, 20), ({"env_kwargs": {"wage": 5}}, 50)):
        assert dreamer("evaluate", run, episodes=1, **flags) == 0
        assert f"Mean return {score}.0," in capsys.readouterr().out


@pytest.mark.eager
def test_a_resume_refuses_another_world_or_start_and_changes_nothing(run, capsys):
    before = snapshot(run, times=False)
    for flags, message in [
        ({"env_kwargs": {"wage": -1}}, "Give --old_episodes keep"),
        ({"init_from": LATER / "xqc"}, "only applies to a new run"),
        ({"env_kwargs": {"width": 2}, "old_episodes": "drop"}, "but the weights"),
    ]:
        assert dreamer(logdir=run, steps=60, **flags) == 2
        assert message in capsys.readouterr().err
    with pytest.raises(RunError, match="another factory"):
        Agent.load(run, lambda wage=-1: Wage(wage)).train(60)
    assert snapshot(run, times=False) == before


PAID = """
import gymnasium, tests.api.test_loading as base
class Paid(base.Wage):
    def __init__(self):
        super().__init__({})  # {}
def make():
    return base.Wage({})
gymnasium.registry["Paid-v0"] = gymnasium.envs.registration.EnvSpec("Paid-v0", "paid:Paid")
"""


@pytest.mark.eager
@pytest.mark.parametrize("task", ["py_paid:make", "gym_paid:Paid-v0"])
def test_an_edit_to_the_tasks_module_keeps_old_rewards_out(task, tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    run = tmp_path / "run"

    def start(wage, comment, **flags):
        (tmp_path / "paid.py").write_text(PAID.format(wage, comment, wage))
        flags |= {"logdir": run, "task": task, "updates_per_action": 0}
        try:
            return dreamer(**TINY | flags)
        finally:
            del sys.modules["paid"], gym.registry["Paid-v0"]

    assert start(1, "First.", steps=20) == start(1, "Only a comment.", steps=30) == 0
    assert start(-1, "", steps=50) == 2
    assert "an earlier version of the module paid" in capsys.readouterr().err
    assert start(-1, "", steps=50, old_episodes="drop") == 0
    assert wages(run / "episodes") == [-1, -1]
    assert checkpoints.read(run / "checkpoints/best.npz")["score"] == -10


@pytest.mark.eager
def test_a_live_agent_notices_an_edit_once_it_is_imported(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (source := tmp_path / "live.py").write_text(PAID.format(1, "", 1))
    agent = Agent(TINY | {"task": "py_live:make", "updates_per_action": 0})
    agent.train(20)
    source.write_text(PAID.format(-1, "", -1))
    agent.train(30)
    importlib.reload(sys.modules["live"])
    with pytest.raises(RunError, match="code has changed"):
        agent.train(40)
    del sys.modules["live"], gym.registry["Paid-v0"]


@pytest.mark.eager
def test_old_episodes_are_kept_if_asked_and_that_holds_for_one_resume(run):
    def resumed(pay, **config):
        return Agent.load(run, lambda **_: Wage(pay), config=config | {"updates_per_action": 0})

    resumed(-1, old_episodes="keep").train(50)
    resumed(-1).train(60)
    assert wages(run / "episodes") == [-1, -1, 1, 1, 1, 1]
    assert checkpoints.read(run / "checkpoints/best.npz")["score"] == -10
    with pytest.raises(RunError, match="its variable pay differs"):
        resumed(3).train(70)


@pytest.mark.eager
def test_dropped_episodes_move_aside_once_and_the_counts_go_on(run):
    old = snapshot(run / "episodes", times=False)
    config = {"env_kwargs": {"wage": -1}, "old_episodes": "drop"}
    for steps in (70, 80):  # The same command again drops nothing.
        Agent.load(run, Wage, config=config).train(steps)
    assert snapshot(run / "episodes-until-step40", times=False) == old
    assert wages(run / "episodes") == [-1] * 4
    lines = read_metrics(run)
    assert [x["step"] for x in lines if "train/return" in x] == list(range(10, 90, 10))
    assert [x["test/return"] for x in lines if "test/return" in x][-1] == -10
    assert learner(run)["updates"] == (80 - TINY["prefill"]) // 8


@pytest.mark.eager
def test_the_count_of_steps_outlives_the_folder_of_dropped_episodes(run, capsys):
    for wage, dropped, steps in ((-1, 40, 60), (-1, None, 70), (2, 70, 90)):
        config = {"env_kwargs": {"wage": wage}, "old_episodes": "drop", "updates_per_action": 0}
        Agent.load(run, Wage, config=config).train(steps)
        if dropped:
            shutil.rmtree(run / f"episodes-until-step{dropped}")
    assert [x["step"] for x in read_metrics(run) if "train/return" in x] == [*range(10, 100, 10)]
    assert "but the episodes hold" not in capsys.readouterr().err


@pytest.mark.eager
def test_a_run_without_a_record_resumes_and_says_what_it_cannot_know(tmp_path, capsys):
    run = shutil.copytree(LATER / "xqc", tmp_path / "xqc")
    Agent.load(run, lambda: gym.make("Pendulum-v1")).train(30)
    assert "unknown whether the factory is the same" in capsys.readouterr().out


@pytest.mark.parametrize("precision", ["32", "bf16"])
@pytest.mark.slow
def test_a_loaded_agent_keeps_its_models_and_what_is_frozen_stays(precision, run):
    agent = Agent.load(run, Wage, config={"precision": precision})
    models, seen = agent.models, np.ones(1, "f")
    policy, critic = models["policy"], next(m for name, m in models.items() if "Q" in name)

    def moved_until(steps):
        before = [model.get_weights()[0] for model in (policy, critic)]
        agent.train(steps)
        return [
            (m.get_weights()[0] != x).any() for m, x in zip((policy, critic), before, strict=True)
        ]

    policy.trainable, action = False, agent.predict(seen, deterministic=True)[0]
    assert moved_until(50) == [False, True]
    assert agent.predict(seen, deterministic=True)[0] == action
    assert all(agent.models[name] is model for name, model in models.items())
    if precision == "32":
        policy.trainable, critic.trainable = True, False
        assert moved_until(60) == [True, False]
    policy.weights[-1].assign(np.full(policy.weights[-1].shape, 7.0))
    assert agent.predict(seen, deterministic=True)[0] > 0.99


@pytest.mark.eager
def test_train_gives_an_offline_run_its_number_of_updates(trained):
    agent = Agent(TINY | {"offline": True, "dataset": trained})
    assert agent.train(3)[-1]["step"] == 3
    with pytest.raises(RunError, match="a number of --updates"):
        Agent(TINY | {"offline": True, "dataset": trained}).train()
