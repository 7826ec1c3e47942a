"""Whole runs from recorded data."""

import numpy as np
import pytest
from gymnasium.spaces import Box

from dreamer_tf import Agent, cli, events
from dreamer_tf.runs import checkpoints
from dreamer_tf.runs.plots.logs import Log
from tests.replay.datasets.support import log
from tests.support import flat, read_metrics
from tests.toy import Aim

pytestmark = [pytest.mark.slow, pytest.mark.no_xla]

TASK = "py_tests.replay.datasets.test_offline:Wide"
TINY = {"num_units": 16, "batch_size": 16}
DREAMER = {"deter_size": 8, "stoch_size": 2, "batch_length": 3, "horizon": 2, "log_images": False}


class Wide(Aim):
    """Its bounds are wider than the data's. It notes each action."""

    action_space = Box(-10, 10, (1,))
    taken = []  # noqa: RUF012

    def step(self, action):
        self.taken.append(float(action[0]))
        return super().step(action)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Actions near 3, although lower ones pay more. Each tenth episode pays 50 more."""
    folder, rng = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    for number in range(1, 21):
        action = np.append(0, rng.uniform(2.5, 3.5, 2))
        reward = np.append(0, 4 - action[1:] + 50 * (number % 10 == 0))
        state = rng.uniform(-1, 1, (3, 2))
        np.savez(folder / f"{number:02}.npz", state=state, action=action[:, None], reward=reward)
    return folder


def newest(logdir):
    return checkpoints.Checkpoints(logdir / "checkpoints").newest(pytest.fail)


def assert_cloned(agent, lines, loss):
    actions, _ = agent.predict(np.random.default_rng(1).uniform(-1, 1, (200, 2)), None)
    assert actions.mean() == pytest.approx(3, abs=0.4)
    if loss:  # The held-out rewards have not been learnt.
        last = [line for line in lines if loss in line][-1]
        assert last[f"held_out/{loss}"] > 2 * last[loss]


@pytest.mark.parametrize(
    ("flags", "loss"),
    [
        (
            {"agent": "xqc", "policy_lr": 3e-3, "Q_lr": 1e-2, "policy_units": 16, "mlp_layers": 1},
            None,
        ),
        ({"agent": "sql", "policy_lr": 3e-3}, "Q_loss"),
        (
            DREAMER | {"actor_lr": 1e-2, "model_lr": 1e-2, "action_dist": "trunc_normal"},
            "reward_loss",
        ),
        (
            DREAMER | {"agent": "v3", "configs": "debug", "model_lr": 5e-3, "warmup": 0},
            "reward_loss",
        ),
    ],
)
def test_cloning_keeps_the_policy_near_data_that_it_could_beat(flags, loss, data):
    own = {"offline": True, "dataset": data, "updates": 200, "log_every": 100, "cloning": 300}
    agent = Agent(TINY | flags | own | {"action_bounds": [-4, 4]})
    lines = agent.train()
    assert [(line["step"], line["offline"]) for line in lines] == [(100, 1), (200, 1)]
    assert_cloned(agent, lines, loss)


@pytest.mark.eager
def test_a_folder_goes_from_offline_to_online_and_its_actions_keep_their_meaning(
    data, tmp_path, capsys
):
    before = {path: path.read_bytes() for path in data.iterdir()}
    flags = {"agent": "sac", "offline": True, "dataset": data, "updates": 4, "log_every": 4}
    whole = Agent(TINY | flags)
    whole.train()
    Agent(TINY | flags | {"logdir": tmp_path}).train(
        callbacks=lambda event: not (isinstance(event, events.Update) and event.step == 3)
    )
    assert newest(tmp_path)["offline_updates"] == 3
    assert cli.main([f"--logdir={tmp_path}"]) == 0  # It stays offline.
    assert flat(newest(tmp_path)["learner"]) == flat(newest(whole.logdir)["learner"])
    assert read_metrics(tmp_path) == read_metrics(whole.logdir)
    assert cli.main(["evaluate", str(tmp_path)]) == 2
    assert "Give it a --task" in capsys.readouterr().err

    Wide.taken.clear()
    online = f"--logdir={tmp_path} --task={TASK} --steps=4 --time_limit=4 --eval_episodes=1"
    assert cli.main(online.split()) == 0
    state = newest(tmp_path)
    assert (state["step"], state["learner"]["updates"]) == (4, 4 + 4)  # With no prefill.
    assert len(Wide.taken) == 12
    assert 2.5 <= min(Wide.taken) < max(Wide.taken) <= 3.5
    assert Log(tmp_path / "metrics.jsonl", ["Q_loss"]).curve("step", "Q_loss").xs[0] == 1
    assert {path: path.read_bytes() for path in data.iterdir()} == before


def test_a_recording_holds_what_was_played_and_a_loaded_policy_acts_from_the_first_step(
    data, tmp_path
):
    flags = TINY | {"agent": "sac", "task": TASK, "eval_episodes": 1}
    own = {"offline": True, "dataset": [data], "updates": 200, "cloning": 300, "eval_every": 100}
    agent = Agent(flags | own | {"policy_lr": 1e-2, "Q_lr": 3e-3, "log_every": 100})
    lines = agent.train()
    assert [line["step"] for line in lines if "test/return" in line] == [100, 200]
    assert_cloned(agent, lines, "Q_loss")
    Wide.taken.clear()
    returns = [x for _ in range(2) for x in agent.evaluate(2, policy="sample", record=tmp_path)]
    files = [np.load(path) for path in sorted(tmp_path.iterdir())]
    assert len({file["state"][0].tobytes() for file in files}) == len(set(returns)) == 4
    assert [action for file in files for action in file["action"][1:, 0]] == Wide.taken
    assert [file["reward"].sum() for file in files] == pytest.approx(returns, rel=1e-5)
    for file in files:  # `Aim` pays for the action that follows an observation.
        paid = -np.square(file["action"][1:, 0] - file["state"][:-1, 0])
        np.testing.assert_allclose(file["reward"][1:], paid, rtol=1e-5)

    Wide.taken.clear()
    idle = {"updates_per_action": 0}
    Agent(flags | {"init_from": agent.logdir, "prefill": 20, "steps": 20} | idle).train()
    assert np.mean(np.abs(np.subtract(Wide.taken[:20], 3))) < 1.5  # At random, about 5.

    own |= {"dataset": data / "01.npz", "updates": 1}
    onward = Agent(TINY | own | {"agent": "sac", "init_from": agent.logdir})
    onward.train()  # With no task, and yet not within the data's range.
    assert newest(onward.logdir)["settings"]["action_bounds"] == [[-10], [10]]


def test_a_log_with_no_rewards_is_imitated(tmp_path, capsys):
    states = np.random.default_rng(0).uniform(-1, 1, 200)
    path = log(tmp_path, "state,action", *(f"{x},{1 - x}" for x in states))
    flags = {"agent": "sac", "num_units": 16, "batch_size": 32, "policy_lr": 1e-2, "updates": 200}
    agent = Agent(
        flags | {"offline": True, "dataset": path, "cloning": 1, "logdir": tmp_path / "a"}
    )
    agent.train()
    actions, _ = agent.predict(seen := np.float32([[-0.6], [0], [0.6]]))
    np.testing.assert_allclose(actions, 1 - seen, atol=0.1)
    online = f"--logdir={agent.logdir} --task=gym_Pendulum-v1 --steps=1"
    assert cli.main(online.split()) == 2
    assert "can only be imitated" in capsys.readouterr().err
