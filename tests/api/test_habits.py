"""Fine-tuning in one step, and what a user of Stable-Baselines3 writes first."""

import copy

import gymnasium as gym
import numpy as np
import pytest

from dreamer_tf import Agent, RunError
from dreamer_tf.engine.loop import command
from dreamer_tf.engine.loop.checkpoint import AgentCheckpoint
from dreamer_tf.runs.folder import RunFolder
from tests.api.test_loading import TINY, Wage, learner
from tests.deploy.support import dreamer
from tests.support import image_spaces, once, snapshot
from tests.test_release import RECENT, STORED

pytestmark = pytest.mark.eager
TASK = "py_tests.api.test_loading:Wage"


@once
def trained(folder):
    assert dreamer(logdir=folder, task=TASK, env_kwargs={"wage": 3}, steps=40, **TINY) == 0


def test_a_new_run_takes_agent_sizes_and_task_from_its_source(tmp_path):
    source = trained(tmp_path / "source")
    before, idle = snapshot(source), {"updates_per_action": 0, "steps": 20}
    assert dreamer(init_from=source, logdir=tmp_path / "command", **idle) == 0
    Agent.load(source, config={"logdir": tmp_path / "program", **idle}).train()
    settings = []
    for name in ("command", "program"):
        np.testing.assert_equal(learner(tmp_path / name)["weights"], learner(source)["weights"])
        settings.append(command.saved_settings({"logdir": tmp_path / name}) | {"init_from": None})
    assert settings == [command.saved_settings({"logdir": source}) | idle] * 2
    assert snapshot(source) == before


def test_what_belongs_to_a_task_stays_with_it(tmp_path):
    flags = {"init_from": trained.folder(), "logdir": tmp_path}
    other = command.training_config(flags | {"task": "gym_Pendulum-v1"})
    assert (other.agent, other.critics, other.env_kwargs, other.time_limit) == ("sac", 1, {}, None)
    offline = command.training_config(flags | {"offline": True, "dataset": "log", "updates": 1})
    assert (offline.task, offline.action_bounds) == ("none", ((-1,), (1,)))
    preset = command.training_config(command.with_presets(flags | {"configs": "cpu"}))
    assert preset.agent == "sac"


@pytest.mark.parametrize("is_program", [False, True])
def test_with_other_spaces_the_layers_that_fit_are_kept(is_program, tmp_path, capsys):
    source = trained.folder()
    flags = {"logdir": tmp_path, "env_kwargs": {"width": 2}, "updates_per_action": 0, "steps": 20}
    if is_program:
        agent = Agent.load(source, config=flags)
        agent.models["policy"].trainable = False
        agent.train()
        assert not agent.models["policy"].trainable
    else:
        assert dreamer(init_from=source, **flags) == 0
    anew = "scaler/features, policy/h0, Q_0/h0, Q_0_target/h0"
    [line] = (line for line in capsys.readouterr().out.splitlines() if "start anew: " in line)
    assert sorted(line.rstrip(".").split(": ")[-1].split(", ")) == sorted(anew.split(", "))
    old, new = learner(source)["weights"], learner(tmp_path)["weights"]
    for name in old:
        assert np.array_equal(old[name], new[name]) == (name.rpartition("/")[0] not in anew), name
    assert new["scaler/features/mean"] == pytest.approx([0.5, 0.5])


def test_settings_that_followed_the_old_spaces_follow_the_new(tmp_path):
    flags = {"init_from": RECENT / "xqc", "logdir": tmp_path}
    assert command.training_config(flags | {"observation": "image"}).frame_stack is None
    spec = image_spaces(gym.spaces.Discrete(2))
    settings = command.training_config({"logdir": tmp_path}).fitted_to(spec).stored()
    assert settings["action_dist"] == "onehot"
    source = AgentCheckpoint(tmp_path, {"settings": settings, "spaces": spec.to_json()})
    assert not {"action_dist", "expl"} & command.inherited_by({}, source).keys()


def test_a_new_factory_takes_the_place_of_the_sources_task(tmp_path):
    def fined(wage=0):
        return Wage(-1)

    Agent({"init_from": trained.folder(), "logdir": tmp_path / "made"}, fined).train(10)
    Agent.load(trained.folder(), fined, config={"logdir": tmp_path / "loaded"})
    for name in ("made", "loaded"):
        assert "fined" in command.saved_settings({"logdir": tmp_path / name})["task"]


@pytest.mark.parametrize("later", ["", ",debug"])
@pytest.mark.parametrize(
    ("agent", "preset"), [("xqc", "cpu"), ("v1", "cpu_quick"), ("v1", "cpu_quick_state")]
)
def test_a_run_of_a_preset_that_has_changed_resumes_with_its_command(
    tmp_path, agent, preset, later
):
    def settings(name, logdir):
        flags = {"agent": agent, "configs": name + later, "logdir": logdir}
        return command.training_config(command.with_presets(flags)).stored()

    earlier, present = (settings(name, tmp_path / "new") for name in (f"{preset}_v0.1", preset))
    assert earlier != present
    for stored in (earlier, present):
        RunFolder(tmp_path).save_settings(agent, stored | {"steps": 7})
        assert settings(preset, tmp_path) == stored


def test_a_saved_file_is_evaluated_by_its_name(tmp_path, capsys):
    Agent.load(trained.folder()).save(tmp_path / "saved.npz")
    assert dreamer("evaluate", tmp_path / "saved.npz", episodes=1) == 0
    assert "Mean return 30.0," in capsys.readouterr().out


def test_a_second_train_with_the_same_count_says_that_it_is_a_total(tmp_path, capsys):
    assert Agent.load(trained(tmp_path)).train(40) == []
    assert "For 40 more, call train(80)." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("habit", "advice"),
    [
        (lambda: Agent(TINY, Wage).predict([0]), "Call train first"),
        (lambda: copy.deepcopy(Agent(TINY, Wage)), r"Use save\(path\), then Agent.load"),
        (lambda: Agent(TINY | {"gamma": 0.9}), r"Did you mean discount\?"),
        (lambda: Agent(TINY | {"buffer_size": 9}), "Did you mean .*replay_capacity"),
        (lambda: Agent(TINY | {"learning_rate": 1}), r"Did you mean --policy_lr or --Q_lr\?"),
        (lambda: Agent({"agent": "ppo", "n_steps": 1}), r"Did you mean rollout\?"),
        (lambda: Agent("MlpPolicy", Wage), "as a dictionary"),
        (lambda: Agent(TINY, gym.make("Pendulum-v1")), "make_env a function"),
        (lambda: Agent(TINY, env=Wage()), "make_env a function"),
        (lambda: Agent.load(RECENT / "xqc", env=Wage()), "load takes as make_env a function"),
        (lambda: Agent.load(RECENT / "xqc", Wage()), "load takes as make_env a function"),
    ],
)
def test_a_habit_gets_one_line_on_what_to_write(habit, advice):
    with pytest.raises(RunError, match=advice) as error:
        habit()
    assert "\n" not in str(error.value)


def test_learn_names_train_and_other_attributes_are_simply_missing():
    agent = Agent(TINY, Wage)
    with pytest.raises(AttributeError, match=r"no learn\. Call train\(steps\)"):
        agent.learn(total_timesteps=10)
    assert not hasattr(agent, "policy")


def test_a_policy_with_memory_needs_its_state_after_the_first_step():
    agent, seen = Agent.load(STORED / "v1"), np.zeros(4)
    agent.predict(seen, agent.predict(seen, None)[1])
    agent.predict(seen, episode_start=True)
    with pytest.raises(RunError, match="remembers earlier steps"):
        agent.predict(seen)


def test_a_flag_of_stable_baselines_names_ours(capsys):
    assert dreamer(gamma=0.9) == 2
    assert "Did you mean --discount?" in capsys.readouterr().err
