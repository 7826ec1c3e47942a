"""`softlearning max`, from its grammar to whole runs."""

import json
import os
import re
import signal

import numpy as np
import pytest
import tensorflow as tf

from dreamer_tf.runs.checkpoints import Checkpoints
from dreamer_tf.runs.console import Console
from softlearning_tf import cli
from softlearning_tf.exploration import environments, system
from softlearning_tf.exploration.command import read_config
from softlearning_tf.exploration.config import ANT, CAR
from softlearning_tf.exploration.planner import Planner
from softlearning_tf.exploration.sac import SAC
from tests.support import flat, read_metrics


def run(logdir, words):
    return cli.main(["max", "with", "debug", "seed=0", *words.split(), f"--logdir={logdir}"])


def merged(logdir):
    return {key: value for line in read_metrics(logdir) for key, value in line.items()}


pytestmark = pytest.mark.no_xla  # Compiling would take longer than these runs.


@pytest.fixture
def _short_car(monkeypatch):
    monkeypatch.setitem(environments._BASES, CAR, (environments._BASES[CAR][0], 25))


def test_the_grammar(tmp_path):
    (own := tmp_path / "my keys.yaml").write_bytes(
        b"\xef\xbb\xbfpolicy_lr: 1e-5\r\nn_hidden: 7\r\n"
    )
    words = "n_hidden=9 random_explore cpu max_explore env_name='Pendulum-v1' eval_freq=1e3"
    config = read_config(["--precision", "16", "with", *words.split(), str(own), "dump_dir=~/a b"])
    assert (config.mode, config.env_name) == ("max_exploration", "Pendulum-v1")
    assert (config.n_hidden, config.eval_freq, config.policy_lr) == (9, 1000, 1e-5)
    assert (config.ensemble_size, config.precision) == (8, "16")
    assert str(config.logdir) == os.path.expanduser("~/a b")
    assert re.fullmatch(r"logs/\d{14}_\d+", str(read_config(["with", "exploit"]).logdir))
    for infinity in ("inf", "np.inf", "float('inf')", "None"):
        config = read_config(["with", "max_explore", f"model_train_freq={infinity}"])
        assert config.model_train_freq is None


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "Choose a mode"),
        ("max_explor", "Did you mean max_explore"),
        ("max_explore ensemble_sise=3", "Did you mean ensemble_size"),
        ("max_explore exploration_mode=lazy", "exploration_mode cannot be 'lazy'"),
        ("max_explore learning_rate=nan", "learning_rate cannot be"),
        ("max_explore n_layers=1", "n_layers cannot be"),
        ("max_explore exploration_mode=reactive buffer_reuse=False", "without buffer_reuse"),
        ("max_explore n_exploration_steps=5", "before the first evaluation"),
        ("max_explore utility_measure=cp_stdev ensemble_size=1", "at least 2"),
        ("max_explore ant_coverage=True", "needs env_name"),
        ("max_explore buffer_file=a", "for `exploit` alone"),
        ("exploit buffer_file=absent", "There is no buffer_file"),
        ("max_explore env_name=MagellanAnt-v3", "Did you mean MagellanAnt-v2"),
        ("max_explore env_name=CartPole-v1", "a Box of actions"),
        ("max_explore d_state=3", "has d_state=19"),
    ],
)
def test_bad_input_gets_one_line_and_no_folder(words, message, tmp_path, capsys):
    assert run(tmp_path / "run", words) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.grappler
def test_a_stopped_run_ends_as_an_unbroken_one(tmp_path, monkeypatch, capsys):
    words = "max_explore env_name=Pendulum-v1 action_noise_stdev=3 env_noise_stdev=0.1"
    words += (
        " normalize_data=False buffer_reuse=False use_best_policy=True utility_measure=pred_err"
    )
    words += " precision=16 exploring_model_epochs=6 training_noise_stdev=0.1"
    assert run(tmp_path / "whole", words) == 0
    stops = {(20, "fitting, epoch 5 of 6"), (30, "planning, episode 2/3")}

    def progress(_, step, activity):
        if (step, activity) in stops:
            stops.remove((step, activity))
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(Console, "progress", progress)
    assert run(tmp_path / "parts", words) == 128 + signal.SIGTERM
    assert run(tmp_path / "parts", "exploit") == 2
    assert "Resume with: softlearning max --logdir=" in capsys.readouterr().err
    assert [cli.main(["max", "--dump_dir", str(tmp_path / "parts")]) for _ in range(2)] == [143, 0]
    whole, parts = (
        Checkpoints(tmp_path / x / "checkpoints").newest(print) for x in ("whole", "parts")
    )
    assert flat(whole | {"guards": 0}) == flat(parts | {"guards": 0})
    assert read_metrics(tmp_path / "whole") == read_metrics(tmp_path / "parts")
    assert np.abs(whole["buffer"]["actions"]).max() == 1
    logged = merged(tmp_path / "whole")
    assert {"explore_loss", "action_norm", "exploration_policy_value", "experience_novelty"} < {
        *logged
    }
    assert len([key for key in logged if key.startswith("policy_improvement_")]) == 9
    assert logged["policy_improvement_last_return"] == logged["policy_improvement_max_return"]
    assert logged["coverage"] > 1


@pytest.mark.exports
@pytest.mark.slow
@pytest.mark.usefixtures("_short_car")
def test_the_car_explores_reactively_and_its_policy_is_deployed(tmp_path, monkeypatch, capsys):
    agents, build = [], SAC.__init__
    monkeypatch.setattr(SAC, "__init__", lambda self, *a: agents.append(self) or build(self, *a))
    car = f"paper env_name={CAR} exploration_mode=reactive utility_measure=traj_stdev"
    with monkeypatch.context() as patch:
        patch.setattr(system.MaxRun, "policies", lambda _: [])  # The next run's export is checked.
        assert run(tmp_path / "explore", f"max_explore {car} record=True") == 0
    assert [path.name for path in tmp_path.glob("explore/exploration_*")] == ["exploration_0.mp4"]
    buffer = tmp_path / "explore/40.buffer"
    assert (
        run(tmp_path, f"exploit {car} buffer_file={buffer} record=True save_eval_agents=True") == 0
    )
    [line] = read_metrics(tmp_path)
    assert (line["step"], line["task_capture_flag_return"]) == (0, 0)
    assert (tmp_path / "evaluation_0_capture_flag_1.mp4").stat().st_size > 1000
    assert (tmp_path / "visited.png").exists()
    state = tf.constant([[-0.4, 0.01], [np.nan, 0]])
    trained = next(agent for agent in agents if agent.config.exploitation)
    expected = tf.tanh(trained.policy(trained.normalizer.apply("states", state)).median())
    for folder in ("export/capture_flag", "evaluation_0_capture_flag_1_agent"):
        model = tf.saved_model.load(str(tmp_path / folder))
        answer = model.serving_default(state)
        assert answer["valid"].numpy().tolist() == [True, False]
        assert float(answer["env_action"][0, 0]) == pytest.approx(float(expected[0, 0]), abs=2e-3)
    assert run(tmp_path, "exploit n_eval_episodes=2") == 2
    assert cli.main(["evaluate", str(tmp_path), "--episodes=1"]) == 0
    assert "capture_flag: Mean return 0.0" in capsys.readouterr().out


@pytest.mark.slow
def test_a_fit_that_ends_on_a_fault_is_never_planned_in(tmp_path, capsys):
    assert run(tmp_path, "max_explore env_name=Pendulum-v1 learning_rate=1e30 max_rollbacks=0") == 3
    assert "Lower learning_rate" in capsys.readouterr().err.split("Fault at")[-1]
    assert not (tmp_path / "metrics.jsonl").exists()


def test_the_ant_is_scored_by_coverage(tmp_path):
    assert run(tmp_path, f"random_explore env_name={ANT}") == 0
    assert [(line["step"], line["coverage"]) for line in read_metrics(tmp_path)] == [
        (20, 1),
        (40, 1),
    ]
    assert cli.main(["export", str(tmp_path)]) == 2


def test_an_error_leaves_a_checkpoint_and_a_shorter_warm_up_is_evaluated(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Console, "progress", lambda _, step, __: bytearray(2**60 * (step == 15)))
        assert run(tmp_path, "random_explore env_name=Pendulum-v1") == 1
    assert run(tmp_path, "n_warm_up_steps=10 n_exploration_steps=30") == 0
    assert [line["step"] for line in read_metrics(tmp_path)] == [16]


@pytest.mark.slow
def test_benchmark_utility_sums_novelty(tmp_path):
    words = "exploit env_name=Pendulum-v1 benchmark_utility=True renyi_decay=0 model_train_freq=100"
    assert run(tmp_path, f"{words} utility_action_norm_penalty=1e3") == 0
    assert 0 < merged(tmp_path)["average_utility"] <= 200 * np.log(3)


REPORTED = (
    "max_explore env_noise_stdev=0.02 n_warm_up_steps=256 n_exploration_steps=256 ensemble_size=2 "
    "n_hidden=512 n_layers=4 batch_size=256 evaluation_model_epochs=200 policy_actors=16 "
    "policy_n_hidden=32 policy_batch_size=128 policy_exploit_horizon=100 policy_exploit_episodes=10"
)


@pytest.mark.slow
@pytest.mark.grappler
def test_the_reported_failure(tmp_path, monkeypatch, capsys):
    fit, fitted = Planner.fit, {}

    def fit_once(planner, buffer, epochs, seed):
        """Both runs fit the same ensembles to the same steps."""
        if seed not in fitted:
            loss = yield from fit(planner, buffer, epochs, seed)
            fitted[seed] = loss, planner.weights("normalizer", "ensemble")
        planner.load_weights(fitted[seed][1])
        return fitted[seed][0]

    monkeypatch.setattr(Planner, "fit", fit_once)
    assert run(tmp_path / "free", f"{REPORTED} imagination_bound=inf") == 3
    message = capsys.readouterr().err
    assert "ensemble broke first" in message
    assert float(re.search(r"Imagined rewards reached (\S+),", message)[1]) > 1e5
    [incident] = (tmp_path / "free/incidents").glob("0001-*")
    assert json.loads((incident / "report.json").read_text())["culprit"] == "ensemble"
    assert cli.main(["diagnose", str(incident)]) == 0
    assert "Reproduced: the output of ensemble has diverged" in capsys.readouterr().out

    assert run(tmp_path / "bounded", f"{REPORTED} policy_exploit_episodes=7") == 0
    logged = merged(tmp_path / "bounded")
    assert np.isfinite([logged["task_running_return"], logged["task_flipping_return"]]).all()
    assert (logged["skips"], logged["rollbacks"]) == (0, 0)
    assert logged["task_running_ended_early"] > 0
    assert logged["task_running_return"] != 0


def test_a_damaged_checkpoint_is_set_aside_and_the_sound_ones_stay(tmp_path):
    words = "random_explore env_name=Pendulum-v1 checkpoint_frequency=10"
    assert run(tmp_path, words) == 0
    series = Checkpoints(tmp_path / "checkpoints")
    *sound, newest = series.paths()
    newest.write_bytes(b"")
    assert run(tmp_path, words) == 0
    assert series.paths()[:-1] == sound
    assert newest.with_suffix(".damaged").exists()


@pytest.mark.exports
@pytest.mark.slow
@pytest.mark.usefixtures("_short_car")
def test_a_policy_with_no_update_is_exported_only_on_request_and_with_no_simulator(
    tmp_path, monkeypatch, capsys
):
    words = f"exploit env_name={CAR} policy_reactive_updates=0 policy_exploit_episodes=1"
    assert run(tmp_path, words) == 0
    assert "it made no update" in capsys.readouterr().err
    assert not (tmp_path / "export").exists()
    monkeypatch.setattr(system, "MaxEnvironment", None)
    assert cli.main(["export", str(tmp_path)]) == 0
    assert (tmp_path / "export/capture_flag/saved_model.pb").exists()
