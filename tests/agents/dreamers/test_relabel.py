"""A run that explores, and a new task from its episodes."""

import dataclasses

import gymnasium as gym
import numpy as np
import pytest

from dreamer_tf import Agent, RunError
from dreamer_tf.engine.loop import command
from dreamer_tf.engine.loop.checkpoint import AgentCheckpoint
from tests.own_envs import floats
from tests.support import once, read_metrics, snapshot

pytestmark = [pytest.mark.slow, pytest.mark.no_xla]

RUN = {
    "steps": 160, "prefill": 120, "pretrain": 20, "train_every": 40, "train_steps": 5,
    "log_every": 40, "eval_episodes": 0, "batch_size": 8, "batch_length": 4, "horizon": 2,
    "deter_size": 16, "stoch_size": 4, "num_units": 16, "mlp_layers": 1, "action_dist": "auto",
    "model_lr": 3e-3, "actor_lr": 3e-3, "rec_scale": 30, "reward_loss_scale": 30, "pcont": False,
    "expl_behavior": "PLAN2EXPLORE", "expl_until": 170, "disag_models": 2,
}  # fmt: skip


class Lever(gym.Env):
    """Shows the last action, and pays for a high one."""

    observation_space = action_space = floats(1)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros(1, "f"), {}

    def step(self, action):
        self.t += 1
        return action, float(action[0]), False, self.t == 10, {}


def low(observation, action, following):
    return -following["state"][0]


@once
def explored(folder):
    Agent(RUN | {"logdir": folder}, Lever).train()


def test_an_exploring_run_is_logged_and_resumed(tmp_path):
    agent = Agent.load(explored(tmp_path), Lever)
    with pytest.raises(RunError, match="--disag_models 3 contradicts"):
        Agent.load(tmp_path, Lever, config={"disag_models": 3}).train(200)
    agent.train(200)
    lines = [line for line in read_metrics(tmp_path) if "disagreement" in line]
    assert [line.get("expl_share") for line in lines[1:]] == [1, 0.25]


@pytest.mark.parametrize(("until", "is_finding"), [(0, False), (9000, True)])
def test_a_task_that_never_pays_is_no_finding_for_a_run_that_only_explores(until, is_finding):
    config = {"steps": 3000, "prefill": 3000, "pretrain": 0, "expl_until": until, "envs": 10}
    agent = Agent(RUN | config, lambda: gym.wrappers.TransformReward(Lever(), lambda _: 0))
    agent.train()
    assert ("constant_reward" in (agent.logdir / "status.json").read_text()) == is_finding


def test_a_greedy_run_takes_an_explorers_weights_but_not_its_settings(tmp_path):
    chosen = {"init_from": explored.folder(), "expl_behavior": "greedy", "logdir": tmp_path}
    config = command.resumed_config(command.base_settings(chosen), chosen)
    assert (config.expl_until, config.num_units) == (0, 16)


@pytest.mark.parametrize(
    ("chosen", "kept"),
    [
        ({"expl_behavior": "greedy"}, {"reward_bonus", "bonus_lr", "dataset_keys"}),
        ({"relabel": "run", "offline": True}, set()),
        ({"relabel": "run", "offline": True, "task": "py_other:Env"}, set()),
    ],
)
def test_a_bonus_keeps_its_rate_and_relabelling_keeps_only_how_episodes_were_recorded(chosen, kept):
    source = AgentCheckpoint.find(explored.folder(), "latest", pytest.fail)
    own = {"reward_bonus": "a:b", "bonus_lr": 1e-5, "dataset_keys": {"state": ["x"]}}
    settings = source.settings | own | {"task": "dmc_cup_catch", "action_repeat": 4}
    source = dataclasses.replace(source, state={**source.state, "settings": settings})
    inherited = command.inherited_by(chosen, source)
    assert inherited.keys() & own == kept
    assert inherited["action_repeat"] == 4


def test_a_new_task_is_learnt_from_a_runs_episodes_and_that_run_stays_as_it_is(tmp_path):
    source = explored.folder()
    before = snapshot(source)
    config = {"logdir": tmp_path, "relabel": source, "dataset_reward": low, "updates": 250}
    config["seed"] = 1  # So that new weights are far from the source's.
    agent = Agent(config)
    agent.train(1)
    old = Agent.load(source, Lever).models
    distances = {
        name: np.abs(model.weights[0] - old[name].weights[0]).max()
        for name, model in agent.models.items()
    }
    assert {name for name, far in distances.items() if far > 0.01} == {"reward", "actor", "value"}
    assert "disagreement" not in distances
    Agent(config).train()
    assert Agent(config).predict([0.0], None, deterministic=True)[0] < -0.8
    assert snapshot(source) == before
    assert not (tmp_path / "episodes").exists()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"updates": 5}, "--relabel needs --dataset_reward"),
        ({"updates": 5, "dataset_reward": low, "agent": "sac"}, "a world model"),
        ({"updates": 5, "dataset_reward": low, "dataset": "other"}, "takes no --init_from or --d"),
        ({"relabel": "absent"}, "the folder of a run that has collected"),
    ],
)
def test_what_cannot_be_relabelled_is_refused(config, message):
    with pytest.raises(RunError, match=message):
        Agent({"relabel": explored.folder()} | config)
