"""`dreamer --agent sac`, `sql` and `xqc`."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Box, Discrete, MultiDiscrete

import dreamer_tf
from dreamer_tf import cli
from dreamer_tf.engine.loop import agents
from dreamer_tf.envs.actions import Actions
from dreamer_tf.envs.spec import Spec
from dreamer_tf.errors import UsageError
from dreamer_tf.guard.update.learner import Learner
from dreamer_tf.numerics.replicas import Replicas
from dreamer_tf.runs import checkpoints, ray_tune
from dreamer_tf.runs.plots.search import find_runs
from dreamer_tf.settings import presets
from softlearning_tf.algorithms.method import PerAction
from softlearning_tf.algorithms.replay import TransitionReplay
from tests.deploy.support import dreamer, driven, logged_actions
from tests.own_envs import floats, pixels
from tests.support import (
    ROOT,
    ConstantNoise,
    make_episode,
    open_store,
    read_metrics,
    relative_error,
)

SMALL = {"configs": "debug", "prefill": 12, "steps": 36, "eval_every": 12, "log_every": 12}
SMALL |= {"critics": 1, "mlp_layers": 1}


def task(kind):
    return f"gym_tests.own_envs:{kind}-v0"


def settings(agent="sac", **flags):
    return agents.config_from({"agent": agent, **flags})


def spaces_of(**observations):
    return Spec.from_gym(observations, Actions.from_gym(Box(-1, 1, (2,))))


def newest(logdir):
    return checkpoints.Checkpoints(logdir / "checkpoints").newest(pytest.fail)


def test_transitions_pair_each_action_with_its_observations_and_only_a_real_end_is_terminal(
    tmp_path,
):
    episodes = [make_episode(4, tag=0, terminal=True), make_episode(3, tag=1)]
    store = open_store(tmp_path / "episodes", capacity=100)
    store.add(episodes[0])
    store.files.flush()
    store = open_store(tmp_path / "episodes", capacity=100)
    replay = TransitionReplay(store, settings(batch_size=200, reward_scale=2))
    replay.add_episode(5, store.add(episodes[1]), episodes[1])

    batch = replay.sample(np.random.default_rng(0))

    assert set(batch["reward"]) == {2, 4, 6, 2002, 2004}
    for row, reward in enumerate(batch["reward"]):
        tag, t = divmod(int(reward) // 2, 1000)
        np.testing.assert_array_equal(batch["action"][row], episodes[tag]["action"][t])
        np.testing.assert_array_equal(
            [batch["observations/image"][row], batch["next_observations/image"][row]],
            episodes[tag]["image"][t - 1 : t + 1],
        )
        assert batch["is_terminal"][row] == ((tag, t) == (0, 3))
    assert not store._loaded


def test_a_resumed_replay_reads_only_the_newest_episodes_that_fit(tmp_path):
    store = open_store(tmp_path / "episodes")
    names = [store.add(make_episode(4, tag)) for tag in range(3)]
    store.files.flush()
    config = settings(replay_memory=1e-6)
    rows, _ = config.replay_rows(1e9 * config.replay_memory, row_bytes=240)
    store = open_store(tmp_path / "episodes", capacity=rows)
    (tmp_path / "episodes" / names[0]).unlink()  # Reading it would warn, which fails the test.

    batch = TransitionReplay(store, settings(batch_size=200)).sample(np.random.default_rng(0))

    assert set(batch["reward"]) == {1003, 2001, 2002, 2003}
    assert settings(replay_capacity=3).replay_rows(1e9, 240) == (3, True)


def test_each_step_from_the_prefill_to_the_end_earns_its_updates_once():
    config = settings(prefill=10, steps=50, action_repeat=2, updates_per_action=0.5)
    schedule, has_data = PerAction(config, lambda: has_data), False

    def run(step):
        schedule.advance(step)
        owed, schedule.owed = schedule.owed, 0
        return owed

    assert run(14) == 0
    has_data = True
    assert [run(step) for step in (16, 18, 30, 20, 30)] == [1, 1, 3, 0, 0]
    schedule.rewind(22)
    assert [run(step) for step in (30, 70, 90)] == [2, 5, 0]


def test_a_burst_delays_updates_and_loses_none():
    schedule, owed = PerAction(settings(prefill=0, steps=10, update_burst=4), lambda: True), []
    for step in range(1, 11):
        schedule.advance(step)
        owed.append(schedule.owed)
        schedule.owed = 0
    assert owed == [0, 0, 0, 4, 0, 0, 0, 4, 0, 2]


def test_categories_reach_the_networks_as_one_hot_and_only_images_are_convolved():
    spaces = spaces_of(a=Discrete(3, start=5), b=MultiDiscrete([2, 2]), eye=pixels(9, 9, 3))
    config = settings(num_units=4, cnn_depth=2, normalize_observations=False)
    agent = agents.build(config, spaces).agent
    observation = {"a": [6.0], "b": [[1.0, 0.0]], "eye": np.zeros((1, 64, 64, 3), np.uint8)}

    inputs = agent.inputs({key: tf.constant(value) for key, value in observation.items()})

    assert inputs["a"].numpy().tolist() == [[0, 1, 0]]
    assert inputs["b"].numpy().tolist() == [[0, 1, 1, 0]]
    for network in (agent.policy, *agent.critics):
        assert network.features.size == 3 + 4 + 8 * 8 * 2


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["sac", "sql", "xqc"])
def test_two_replicas_make_the_update_of_one(agent):
    config, rng = settings(agent, num_units=4, mlp_layers=1, critics=1), np.random.default_rng(0)
    shapes = {"observations/x": (5, 3), "next_observations/x": (5, 3), "action": (5, 2)}
    batch = {k: rng.uniform(-1, 1, v).astype(np.float32) for k, v in shapes.items()}
    batch |= {"reward": np.arange(5, dtype=np.float32), "is_terminal": np.arange(5) == 1}
    batch["discounts"] = np.full(5, 0.9, np.float32)
    results, options = [], {}
    if agent == "xqc":  # Each replica normalises by its own rows, so both get the same ones.
        batch = {k: np.concatenate([v, v]) for k, v in batch.items()}
        batch["trains_actor"], options["noise"] = np.ones(10, bool), ConstantNoise
    for replicas in (Replicas(), Replicas(["CPU:0", "CPU:1"])):
        with replicas.scope():
            method = agents.build(config, spaces_of(x=floats(3)))
        learner = Learner(method.agent, 0, replicas=replicas, eager=not results, **options)
        results.append(learner.update(batch))
    for name, expected in results[0].items():
        assert relative_error(results[1][name], expected) < 1e-4, name


@pytest.mark.eager
@pytest.mark.slow
def test_sac_makes_up_updates_after_a_kill_and_a_new_run_can_start_from_it(tmp_path, capsys):
    logdir, early = tmp_path / "run", tmp_path / "early"
    flags = {"agent": "sac", "task": task("Brief"), "envs": 2, "action_repeat": 3, **SMALL}
    assert dreamer(logdir=logdir, **flags) == 0
    assert newest(logdir)["learner"]["updates"] == (36 - 12) // 3
    assert {"train/return", "test/return", "Q_loss", "alpha", "skips"} <= {
        key for line in read_metrics(logdir) for key in line
    }
    # A kill leaves episodes that are newer than the last checkpoint.
    shutil.copytree(logdir / "checkpoints", early)
    assert dreamer(logdir=logdir, steps=60) == 0
    shutil.rmtree(logdir / "checkpoints")
    early.rename(logdir / "checkpoints")
    assert dreamer(logdir=logdir, steps=60) == 0
    assert newest(logdir)["learner"]["updates"] == (60 - 12) // 3

    other = dreamer_tf.Agent(flags | {"init_from": logdir, "updates_per_action": 0})
    other.train()
    weights = newest(other.logdir)["learner"]["weights"]
    for name, expected in newest(logdir)["learner"]["weights"].items():
        np.testing.assert_array_equal(weights[name], expected)
    # The observations are the same in every episode, so only noise could vary the return.
    assert len(set(other.evaluate(3))) == 1
    assert len(set(other.evaluate(3, policy="sample"))) == 3


@pytest.mark.eager
@pytest.mark.exports
@pytest.mark.slow
def test_sql_from_an_image_and_a_state_is_swept_plotted_and_exported(tmp_path, monkeypatch):
    monkeypatch.setattr(ray_tune, "is_installed", lambda: False)
    flags = {"agent": "sql", "task": task("Arm"), "observation": "both", **SMALL}
    flags["updates_per_action"] = 0.125
    assert dreamer("sweep", logdir=tmp_path / "sweep", seeds=0, **flags) == 0
    [run] = find_runs([tmp_path / "sweep"])
    logdir, log = run.log.parent, tmp_path / "evaluated"
    assert run.method == "sql"
    assert [run.method for run in find_runs([shutil.copytree(logdir, tmp_path / "x")])] == ["sql"]

    assert dreamer("evaluate", logdir=logdir, episodes=1, eval_env_kwargs={"log": str(log)}) == 0
    actual = driven(logdir / "export", "Arm", tmp_path / "driven")
    np.testing.assert_allclose(actual, logged_actions(log), atol=1e-5)
    assert json.loads((logdir / "export/policy.json").read_text())["agent"] == "sql"


@pytest.mark.eager
@pytest.mark.slow
def test_the_guard_and_diagnose_advise_a_flag_that_exists(tmp_path, capsys):
    flags = {"divergence_norm": 1e-9, "max_skips": 0, "max_rollbacks": 0, **SMALL}
    assert dreamer(logdir=tmp_path, agent="sac", task=task("Brief"), **flags) != 0
    assert "Lower --Q_lr" in capsys.readouterr().err
    assert dreamer("diagnose", next(tmp_path.glob("incidents/0*"))) == 0
    assert "Lower --Q_lr" in capsys.readouterr().out


def test_discrete_actions_are_refused_in_one_line_before_a_folder_is_made(tmp_path, capsys):
    assert dreamer(logdir=tmp_path / "run", agent="sac", task="gym_CartPole-v1") == 2
    [line] = capsys.readouterr().err.splitlines()
    assert "needs continuous actions" in line
    assert not (tmp_path / "run").exists()


def test_flags_reach_the_algorithm_and_the_defaults_are_those_of_softlearning():
    state, image = spaces_of(x=floats(3)), spaces_of(x=pixels(9, 9, 3))
    default = settings(task="dmc_cheetah_run")
    assert (default.wanted_observation, default.action_repeat) == ("state", 1)
    assert default.agent_config.algorithm.target_entropy == "auto"
    assert (default.workload(state).is_small, default.workload(image).is_small) == (True, False)
    assert settings(observation_keys="image").wanted_observation is None
    for agent, own in {
        "sac": {"alpha_lr": 0.3, "target_entropy": 0.0, "actor_Q": "min"},
        "sql": {"value_n_particles": 5, "kernel_n_particles": 3},
    }.items():
        flags = own | {"discount": 0.5, "policy_lr": 0.1, "Q_lr": 0.2}
        config = settings(agent, num_units=7, mlp_layers=3, **flags).agent_config
        assert config.algorithm.model_dump(include=set(flags)) == flags
        assert config.critic.hidden_layer_sizes == (7, 7, 7)


@pytest.mark.parametrize("agent", ["sac", "sql", "xqc"])
def test_presets_are_valid(agent):
    assert {"cpu", "debug"} <= {*presets.names(agent)}
    for preset in presets.names(agent):
        assert (
            cli.read_config(["--agent", agent, "--configs", preset]).num_units
            < settings(agent).num_units
        )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--agent sql --alpha_lr 1", "--alpha_lr is a flag of --agent sac, which sql does not use"),
        ("--agent sql --kernel_n_particles 2", "greater than or equal to 3"),
        ("--agent sac --replay_when_full rotate", "should be 'newest'"),
        ("--agent sac --target_entropy nan", "--target_entropy cannot be"),
    ],
)
def test_flags_that_cannot_work(words, message):
    with pytest.raises(UsageError, match=message):
        cli.read_config(words.split())


def test_help_and_a_bad_flag_import_no_tensorflow():
    code = """
import sys
from dreamer_tf import cli
assert (cli.main(["--agent=sac", "--help"]), cli.main(["--agent=sql", "--tau=2"])) == (0, 2)
assert "tensorflow" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "--updates_per_action" in result.stdout
