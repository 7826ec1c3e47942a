"""Whole runs of `softlearning mlagents`."""

import json
import re
import shutil
import signal

import numpy as np
import pytest
import tensorflow as tf
import yaml
from learning_mlagents import SMALL, reported_settings
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from dreamer_tf.deploy import saved_model
from dreamer_tf.engine.driver import finished
from dreamer_tf.engine.options import EvaluationOptions
from dreamer_tf.errors import UsageError
from dreamer_tf.runs import checkpoints
from dreamer_tf.runs.console import Console
from softlearning_tf import cli
from softlearning_tf.mlagents import demos, document, export, system
from softlearning_tf.mlagents.games import sensor
from softlearning_tf.mlagents.results import Results
from softlearning_tf.mlagents.sac.trainer import SACTrainer
from tests.mlagents.support import (
    SAMPLES,
    command,
    described,
    feed,
    needs_samples,
    noting,
    played,
    resume,
    trainer_for,
    write_config,
    write_demo,
)
from tests.support import flat, read_metrics, snapshot
from tests.test_release import STORED

pytestmark = [pytest.mark.slow, pytest.mark.no_xla]

FOLLOW = described((sensor((2,)), sensor((2,))), 2, ())


@pytest.fixture
def _without_onnx(monkeypatch):
    monkeypatch.setattr(export, "has_onnx", lambda: False)


def untouched(run):
    """A `snapshot` without what a refused start may write: the lock, and its player's log."""
    written = ".lock", "run_logs", "run_logs/Player-0.log"
    return {path: facts for path, facts in snapshot(run).items() if path not in written}


def newest(run, name="Follow"):
    return checkpoints.read(run / name / "checkpoint.npz")


@pytest.mark.exports
def test_it_learns_through_the_bridge_and_teaches_by_a_demo(tmp_path, monkeypatch, capsys):
    settings = document.merged(SMALL, {"max_steps": 6000, "summary_freq": 2000, "time_horizon": 64})
    settings |= {"checkpoint_interval": 2500, "keep_checkpoints": 2}
    settings["hyperparameters"] |= {"batch_size": 64, "buffer_size": 50000}
    config = write_config(tmp_path, settings=settings, environment_parameters={"mass": 2})
    assert command(tmp_path, config, "--run-id=a", "--seed=0", player=[]) == 0
    line = r"\[INFO\] Follow\. Step: 6000\. Time Elapsed: [\d.]+ s\. "
    line += r"Mean Reward: (\d+\.\d{3})\. Std of Reward: \d\.\d{3}\. Training\."
    # Random actions score 4. The player pays half to the group, which this line leaves out.
    assert 14 / 2 < float(re.search(line, capsys.readouterr().out)[1]) <= 20 / 2
    run = tmp_path / "a"
    status = json.loads((run / "run_logs/training_status.json").read_text())["Follow"]
    steps = [entry["steps"] for entry in status["checkpoints"]]
    assert steps == [5120, 6080]
    assert status["final_checkpoint"]["file_path"] == str(run / "Follow.onnx")
    kept = {f"Follow-{step}.{suffix}" for step in steps for suffix in ("npz", "onnx")}
    assert {path.name for path in run.glob("Follow/Follow-*")} == kept
    for name in ("Follow.onnx", "run_logs/timers.json", "run_logs/Player-0.log", "export/Follow"):
        assert (run / name).exists()
    assert yaml.safe_load((run / "configuration.yaml").read_text())["env_settings"]["seed"] == 0
    last = read_metrics(run / "Follow")[-1]
    assert last["Environment/Episode Length"] == 19
    own = last["Environment/Cumulative Reward"]
    assert last["Policy/Extrinsic Reward"] == pytest.approx(2 * own)
    tags = {*EventAccumulator(str(run / "Follow")).Reload().Tags()["tensors"]}
    assert tags >= {*last, "Hyperparameters", "Environment/Cumulative Reward_hist"} - {"step"}
    assert tags >= {
        "Game/Tick",
        "Environment/Lesson Number/mass",
        "Policy/Continuous Entropy Coeff",
    }
    assert "Policy/Discrete Entropy Coeff" not in tags

    demo = tmp_path / "expert.demo"
    assert (
        command(
            tmp_path, "record", "--run-id=a", f"--demo={demo}", "--episodes=20", "--deterministic"
        )
        == 0
    )
    assert len(demos.read(demo).steps) == 20 * 21
    cloning = {"max_steps": 1500, "reward_signals": {"extrinsic": {"strength": 0}}}
    cloning |= {"behavioral_cloning": {"demo_path": str(demo), "num_epoch": 1}}
    cloning |= {"hyperparameters": {"init_entcoef": 0.001, "steps_per_update": 5}}
    config = write_config(tmp_path, settings=document.merged(settings, cloning))
    monkeypatch.setattr(export, "has_onnx", lambda: False)  # The first run's exports are checked.
    monkeypatch.setattr(system.UnityRun, "policies", lambda _: [])
    assert command(tmp_path, config, "--run-id=b", "--seed=0", player=[]) == 0
    [scored] = system.UnityRun({"logdir": tmp_path / "b"}).evaluate(EvaluationOptions(episodes=16))
    assert np.mean([episode.score for episode in scored.episodes]) > 14


@pytest.mark.exports
@pytest.mark.usefixtures("_without_onnx")
def test_a_gym_task_is_stopped_resumed_reused_and_overwritten(tmp_path, monkeypatch, capsys):
    settings = {"network_settings": {"normalize": True}, "reward_signals": {"rnd": {}}}
    config, run, states = write_config(tmp_path, ["Pole"], settings), tmp_path / "a", []
    task = [config, "--task=gym_CartPole-v1", "--num-envs=2"]
    start = SACTrainer.start

    def progress(_, step, activity):
        if step > 70 and len(states) != 2 and activity == "collecting":
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(Console, "progress", progress)
    monkeypatch.setattr(
        SACTrainer, "start", lambda t: states.append((t.state(), t.pool.size)) or start(t)
    )
    assert command(tmp_path, *task, "--run-id=a") == 143
    stopped = newest(run, "Pole")
    assert (
        stopped["learner"]["optimizers"]["rnd"]["count"] == (stopped["counters"]["step"] - 1) // 10
    )
    assert command(tmp_path, "--run-id=a", "--resume") == 0
    assert flat(states[1][0]) == flat({k: v for k, v in stopped.items() if "replay" not in k})
    assert 51 <= states[1][1] <= 64
    trained, files = newest(run, "Pole"), untouched(run)
    assert trained["counters"]["step"] >= 100

    assert command(tmp_path, "--run-id=a", "--inference") == 143
    write_config(tmp_path, ["Pole"], {"max_steps": 1, "network_settings": {"hidden_units": 9}})
    assert command(tmp_path, *task, "--run-id=a", "--resume") == 2
    assert command(tmp_path, config, "--run-id=a", "--force", player=["--fail-at", "0"]) == 1
    assert untouched(run) == files

    write_config(tmp_path, ["Pole"], {"max_steps": 1, "network_settings": {"normalize": True}})
    assert command(tmp_path, *task, "--run-id=b", "--initialize-from=a") == 0
    first = states[-1][0]
    assert first["counters"]["step"] == 0
    assert (
        first["learner"]["weights"]["policy/h0/kernel"]
        == trained["learner"]["weights"]["policy/h0/kernel"]
    ).all()
    assert command(tmp_path, *task, "--run-id=a", "--force") == 0
    assert len(list(run.glob("Pole/Pole-*"))) == len(list(run.glob("Pole/events.*"))) == 1
    capsys.readouterr()
    assert cli.main(["export", str(run)]) == 0
    assert ".[onnx]" in capsys.readouterr().err


@pytest.mark.usefixtures("_without_onnx")
def test_the_reported_shape_recovers_from_a_broken_module(tmp_path, monkeypatch, capsys):
    """Beside another behaviour, for 3 updates. `scripts/learn unity_reported` does 500."""
    write_demo(
        demo := tmp_path / "a.demo",
        described((sensor((50, 50, 12), "uint8"), sensor((9,))), 2, ()),
        [(16, True)],
    )
    settings = reported_settings(demo) | {"max_steps": 330, "summary_freq": 330}
    small = yaml.safe_load(write_config(tmp_path).read_text())["behaviors"]["Follow"]
    (tmp_path / "config.yaml").write_text(
        yaml.safe_dump({"behaviors": {"Camera": settings, "Grid": small}})
    )
    update = SACTrainer._for_modules

    def spoiling(trainer, *arguments):
        if trainer.counters.signal_updates == 20:
            trainer.learner.weights["gail/estimate/bias"].assign([np.nan])
        return update(trainer, *arguments)

    monkeypatch.setattr(SACTrainer, "_for_modules", spoiling)
    flags = ["--seed=0", "--max-lifetime-restarts=0"]
    assert (
        command(tmp_path, tmp_path / "config.yaml", *flags, player=["--games", "Camera", "Grid"])
        == 0
    )
    shown = capsys.readouterr()
    assert "Camera: Fault" in shown.err
    assert "gail broke first" in shown.err
    assert re.search(r"Grid\. Step: .* Not Training\.", shown.out)
    [line] = read_metrics(tmp_path / "ppo/Camera")
    assert (line["Guard/skips"], line["Guard/rollbacks"]) == (0, 1)
    assert {"Losses/Pretraining Loss", "Policy/Gail Reward", "Policy/Curiosity Value"} < {*line}
    assert cli.main(["diagnose", str(next(tmp_path.glob("ppo/Camera/incidents/0001-*")))]) == 0
    assert "Reproduced: the weight gail/estimate/bias" in capsys.readouterr().out


def test_the_schedule(tmp_path, monkeypatch):
    write_demo(demo := tmp_path / "a.demo", FOLLOW, [(30, False)])
    rates = {"learning_rate": 0.01, "learning_rate_schedule": "linear", "buffer_init_steps": 20}
    settings = {
        "summary_freq": 1000,
        "hyperparameters": rates | {"steps_per_update": 0.5, "reward_signal_steps_per_update": 4},
        "reward_signals": {"rnd": {}},
        "behavioral_cloning": {
            "demo_path": str(demo),
            "steps": 60,
            "strength": 0.5,
            "samples_per_update": 17,
        },
    }
    trainer, batches = trainer_for(write_config(tmp_path, settings=settings), "Follow", FOLLOW), []
    monkeypatch.setattr(trainer, "update", noting(trainer, batches))

    def updates_after(steps):
        batches.clear()
        feed(trainer, steps)
        sac, cloning = (
            [float(b[key]) for b in batches if key in b] for key in ("rate", "cloning_rate")
        )
        return sac, cloning, len(batches) - len(sac) - len(cloning)

    assert updates_after(20) == ([], [], 0)
    assert updates_after(10) == (
        pytest.approx([0.007] * 19),
        pytest.approx([0.0025] * 19 * 3 * 2),
        2,
    )
    assert updates_after(40) == (pytest.approx([0.003] * 80), [], 10)
    assert trainer.pool.size == int(0.8 * 64)


@pytest.mark.usefixtures("_without_onnx")
@pytest.mark.grappler
def test_a_resumed_trainer_goes_on_alike_or_from_a_new_schedule(tmp_path, monkeypatch):
    config = write_config(tmp_path, settings={"max_steps": 999, "summary_freq": 999})
    unbroken, resumed = (trainer_for(config, "Follow", FOLLOW) for _ in range(2))
    unbroken.start()
    feed(unbroken, 70)
    unbroken.save(final=True, with_replay=True)
    state = resume(resumed, unbroken.files.checkpoint)
    for trainer in (unbroken, resumed):
        feed(trainer, 30)
    assert flat(resumed.state()) == flat(unbroken.state()) != flat(state)

    for period, expected in [(1, 10), (35, 1)]:
        write_config(tmp_path, settings={"hyperparameters": {"steps_per_update": period}})
        trainer, batches = trainer_for(config, "Follow", FOLLOW), []
        monkeypatch.setattr(trainer, "update", noting(trainer, batches))
        resume(trainer, unbroken.files.checkpoint)
        feed(trainer, 10)
        assert len(batches) == expected

    shutil.rmtree(tmp_path / "ppo/Follow/replay")
    (tmp_path / "ppo/Follow/replay").touch()
    resumed.save(final=True, with_replay=True)
    assert newest(tmp_path / "ppo")["counters"]["step"] == 100


@needs_samples
@pytest.mark.parametrize(
    ("name", "spec"),
    [
        ("3DBall", described((sensor((8,)),), 2, ())),
        ("GridWorld", described((sensor((64, 84, 3), "uint8"),), 0, (5,))),
        ("Pyramids", described((*[sensor((56,))] * 3, sensor((4,))), 0, (5,))),
    ],
)
def test_unitys_configurations_train(name, spec, tmp_path):
    text = (SAMPLES / f"sac_{name}.yaml").read_text()
    (config := tmp_path / "a.yaml").write_text(re.sub(r"Project/.*/Demos", str(SAMPLES), text))
    trainer = trainer_for(config, name, spec)
    trajectory = played(trainer, 32)
    while trainer.step < max(128, trainer.config.hyperparameters.buffer_init_steps) + 31:
        trainer.take(trajectory)
    finished(trainer.due())
    assert all(state["count"] >= 3 for state in trainer.learner.state()["optimizers"].values())
    assert trainer.guard.faults == 0


@pytest.mark.usefixtures("_without_onnx")
@pytest.mark.eager
def test_a_damaged_checkpoint_never_takes_the_place_of_a_sound_one(tmp_path):
    config = write_config(tmp_path, ["Pole"], {"keep_checkpoints": 2, "checkpoint_interval": 50})
    flags = [config, "--task=gym_CartPole-v1", "--seed=0"]
    assert command(tmp_path, *flags) == 0
    files = Results(tmp_path / "ppo").files("Pole")
    sound, last = files.steps()
    for path in (files.at(last), files.checkpoint):
        path.write_bytes(b"")
    write_config(tmp_path, ["Pole"], {"keep_checkpoints": 2, "max_steps": last + 10})
    assert command(tmp_path, *flags, "--resume") == 0
    assert files.steps()[0] == sound
    assert files.at(last, ".damaged").exists()


@pytest.mark.exports
def test_only_a_policy_that_has_learnt_is_exported_and_force_leaves_other_files(tmp_path, capsys):
    config = write_config(tmp_path, ["Pole"], {"max_steps": 1})
    flags = [config, "--task=gym_CartPole-v1"]
    shutil.copytree(STORED / "mlagents", run := tmp_path / "old")
    assert command(tmp_path, *flags) == 0
    assert "it made no update" in capsys.readouterr().err
    assert not [*tmp_path.glob("ppo/export"), *tmp_path.glob("ppo/**/*.onnx")]

    network = {"hidden_units": 4, "num_layers": 2, "normalize": True}
    write_config(tmp_path, ["Pole"], {"max_steps": 1, "network_settings": network})
    assert command(tmp_path, *flags, "--force", f"--initialize-from={run.name}") == 0
    assert (tmp_path / "ppo/Pole.onnx").exists()
    (mine := tmp_path / "ppo/export/Pole/assets/mine.txt").touch()
    assert command(tmp_path, *flags, "--force") == 0
    assert [path for path in tmp_path.glob("ppo/export/**/*") if path.is_file()] == [mine]


@pytest.mark.exports
def test_an_export_calls_a_mask_that_allows_nothing_invalid(tmp_path):
    spec = described((sensor((1,)),), 1, (3, 2))
    trainer = trainer_for(write_config(tmp_path), "Follow", spec)
    saved_model.write(export.serving(trainer.state())[0], tmp_path / "export", {})
    model = tf.saved_model.load(str(tmp_path / "export"))
    masks = np.float32([[0, 0, 1, 0, 1], [0, 0, 0, 1, 1], [1, 1, 1, 0, 0], [0] * 5])
    answer = model.serving_default(np.ones((4, 1), "f"), masks)
    assert answer["valid"].numpy().tolist() == [True, False, False, False]
    assert answer["env_action"][0, 1:].numpy().tolist() == [2, 1]


@pytest.mark.parametrize(
    ("order", "game"),
    [(None, "channels_last"), ("channels_first", "channels_last"), (None, "channels_first")],
)
def test_a_key_tells_the_order_of_a_demos_uncompressed_images(order, game, tmp_path):
    spec = described((sensor((5, 6, 3)),), 1, ())
    steps = write_demo(demo := tmp_path / "a.demo", spec)
    floats = steps.observation["0"][0].ravel()  # As they stand in the file.
    expected = floats.reshape(3, 5, 6).transpose(1, 2, 0) if order else floats.reshape(5, 6, 3)
    settings = {
        "network_settings": {"vis_encode_type": "fully_connected"},
        "behavioral_cloning": {"demo_path": str(demo)}
        | ({"demo_image_order": order} if order else {}),
    }
    if game == "channels_first":  # Such a player's package may have recorded it, or an older one.
        with pytest.raises(UsageError, match="set demo_image_order"):
            trainer_for(write_config(tmp_path, settings=settings), "Follow", spec, image_order=game)
        settings["behavioral_cloning"]["demo_image_order"] = "channels_last"
    config = write_config(tmp_path, settings=settings)
    trainer = trainer_for(config, "Follow", spec, image_order=game)
    assert np.array_equal(trainer.demos.cloned["observations/0"][0], expected)


def test_entities_in_an_unknown_order_get_no_onnx_file(tmp_path, capsys):
    trainer = trainer_for(write_config(tmp_path), "Follow", described([sensor((3, 2))], 1, ()))
    trainer.files.path.mkdir()
    checkpoints.write(trainer.files.checkpoint, trainer.state() | {"barracuda": None})
    [policy] = system.UnityRun({"logdir": tmp_path / "ppo"}).policies()
    policy.beside(tmp_path)
    assert "No ONNX file was written for Follow" in capsys.readouterr().err
