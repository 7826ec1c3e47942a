"""Whole runs on a toy environment, in this process."""

import functools
import os
import shutil
import signal

import numpy as np
import pytest
import tensorflow as tf

from dreamer_tf import cli, hardware
from dreamer_tf.agents.dreamer.v1.agent import Dreamer
from dreamer_tf.engine import driver
from dreamer_tf.engine.loop.session import AgentSession, LiveAgent, replay_bytes
from dreamer_tf.errors import Interrupted, RunError, SimulatorError, UsageError
from dreamer_tf.guard.update.learner import Learner
from dreamer_tf.numerics import kernels, runtime
from dreamer_tf.numerics.runtime import Device
from dreamer_tf.replay import episodes
from dreamer_tf.runs import checkpoints
from tests.support import as_arguments, flat, image_spaces, once, read_metrics
from tests.toy import Lamp

TINY = {
    "task": "lamp", "action_repeat": 1, "time_limit": 5, "prefill": 10, "steps": 30,
    "eval_every": 10, "train_every": 5, "log_every": 10, "pretrain": 3, "train_steps": 2,
    "batch_size": 2, "batch_length": 2, "horizon": 2, "deter_size": 4, "stoch_size": 2,
    "num_units": 4, "cnn_depth": 1, "log_images": False,
}  # fmt: skip


def run(logdir, flags=TINY, lamp=None, **more):
    config = cli.read_config(as_arguments({"logdir": logdir} | flags | more))
    with AgentSession(config) as session:
        session.train(LiveAgent(functools.partial(Lamp, **lamp or {})))


def saved(logdir):
    return checkpoints.Checkpoints(logdir / "checkpoints").paths()


def learner_state(logdir):
    return checkpoints.read(saved(logdir)[-1])["learner"]


def before_update(monkeypatch, number, action):
    """Calls `action(learner)` just before update `number`, counted from 1."""
    update = Learner.update

    def intercepted(self, *arguments):
        if self.updates + 1 == number:
            action(self)
        return update(self, *arguments)

    monkeypatch.setattr(Learner, "update", intercepted)


def lighten(monkeypatch):
    """Leaves v1 one small loss on its batch's rewards, where its maths is not the subject."""

    def update(agent, step, batch):
        values = agent.behavior.value(batch["reward"][..., None] * tf.ones(agent.latent_size))
        loss = step.mean(tf.square(values - 1), batch["valid"])
        return {"model_loss": step.minimize(agent.behavior.value_optimizer, {"loss": loss})}

    monkeypatch.setattr(Dreamer, "update", update)


@pytest.fixture
def light(monkeypatch):
    lighten(monkeypatch)


@once
def undisturbed(logdir):
    run(logdir)


@pytest.fixture
def reference(light):
    """An undisturbed run, with light updates."""
    return undisturbed.folder()


@pytest.fixture
def finished(reference, tmp_path):
    return shutil.copytree(reference, tmp_path / "moved é")


def test_schedule_of_a_run(reference):
    lines = read_metrics(reference)

    def steps_of(key):
        return [line["step"] for line in lines if key in line]

    assert steps_of("train/return") == [5, 10, 15, 20, 25, 30]
    assert steps_of("test/return") == steps_of("model_loss") == [10, 20, 30]
    assert "test/return" in lines[-1]
    assert learner_state(reference)["updates"] == 3 + 4 * 2
    assert [path.stem.partition("-")[2] for path in saved(reference)] == [
        "step10",
        "step20",
        "step30",
    ]


def test_rows_hold_the_action_and_reward_that_led_to_them(reference):
    for path in (reference / "episodes").iterdir():
        episode = np.load(path)
        side = 1 if episode["image"][0, 0, -1, 0] else -1
        assert episode["sensor"][:, 0].tolist() == [0, 1, 2, 3, 4, 5]
        assert (episode["action"][0], episode["discount"].tolist()) == (0, [1] * 6)
        np.testing.assert_array_equal(episode["reward"], side * episode["action"][:, 0])


@pytest.mark.slow
def test_a_seed_repeats_and_another_differs(reference, tmp_path):
    run(tmp_path / "same", parallel="thread")
    run(tmp_path / "other", seed=1)
    assert read_metrics(tmp_path / "same") == read_metrics(reference)
    pairs = zip(read_metrics(tmp_path / "other"), read_metrics(reference), strict=True)
    # Evaluation returns can saturate, and so coincide.
    assert all(other != line for other, line in pairs if "test/return" not in line)


@pytest.mark.slow
@pytest.mark.grappler
def test_a_run_saves_by_the_clock_and_resumes_exactly_from_its_saved_settings(
    tmp_path, monkeypatch
):
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    with monkeypatch.context() as patch:
        patch.setattr(driver, "SAVE_SECONDS", 0)
        before_update(patch, 5, lambda _: shutil.copytree(whole, killed))
        run(whole)
    assert learner_state(killed)["updates"] == 4
    run(killed, flags={})
    assert flat(learner_state(killed)) == flat(learner_state(whole))
    assert read_metrics(killed) == read_metrics(whole)


@pytest.mark.slow
def test_a_run_beyond_its_replay_memory_resumes_exactly(reference, tmp_path, monkeypatch):
    monkeypatch.setattr(episodes, "_DRAWS_PER_LOAD", 0.7)
    tight = {"replay_memory": 13 * 64 * 64 * 3e-9}  # Two episodes.
    run(tmp_path / "whole", **tight)
    with monkeypatch.context() as patch:
        before_update(patch, 6, lambda _: os.kill(os.getpid(), signal.SIGUSR1))
        with pytest.raises(Interrupted):
            run(tmp_path / "parts", **tight)
    run(tmp_path / "parts", flags={})
    whole, parts = (flat(learner_state(tmp_path / name)) for name in ("whole", "parts"))
    assert parts == whole != flat(learner_state(reference))


def test_a_damaged_checkpoint_costs_no_episode_and_no_update(finished, capsys):
    saved(finished)[-1].write_bytes(b"")
    run(finished)
    out, err = capsys.readouterr()
    assert "is damaged" in err
    assert "Training for 4 steps." in out
    assert learner_state(finished)["updates"] == 11
    assert len(list((finished / "episodes").iterdir())) == 6


def test_a_finished_run_is_left_as_it_is(finished, reference):
    run(finished)
    assert read_metrics(finished) == read_metrics(reference)
    assert [p.name for p in saved(finished)] == [p.name for p in saved(reference)]


@pytest.mark.parametrize(
    "flag", [{"deter_size": 6}, {"dense_act": "relu"}, {"pcont": True}, {"action_repeat": 2}]
)
def test_a_flag_that_contradicts_the_folder_is_named(finished, flag):
    [(name, value)] = flag.items()
    settings = (finished / "settings.json").read_text()
    with pytest.raises(UsageError, match=f"--{name} {value} contradicts"):
        run(finished, **flag)
    assert (finished / "settings.json").read_text() == settings


@pytest.mark.slow
def test_a_crash_of_the_simulator_saves_first(finished):
    with pytest.raises(SimulatorError, match="the lamp broke"):
        run(finished, steps=50, max_env_faults=0, lamp={"fault": "raise", "fault_at": 8})
    assert learner_state(finished)["updates"] == 13


@pytest.mark.slow
def test_a_long_run_gets_a_warning(finished, monkeypatch, capsys):
    before_update(monkeypatch, 15, lambda _: os.kill(os.getpid(), signal.SIGUSR1))
    with pytest.raises(Interrupted):
        run(finished, steps=1e13, eval_every=1000)
    assert capsys.readouterr().err.count("weeks at the present speed. For this task, start") == 1


@pytest.mark.parametrize(
    ("limit", "share", "gpu", "expected"),
    [(5, 1, False, 0.98), (5, 1, True, 1.95), (64, 0.25, False, 6.48), (2, 1, False, 0.1)],
)
def test_replay_takes_half_of_what_the_run_leaves(limit, share, gpu, expected, monkeypatch):
    monkeypatch.setattr(hardware, "memory_bytes", lambda: 1e9 * limit)
    config, device = cli.read_config(["--precision=32"]), runtime.Device(gpu, "")
    cap = replay_bytes(config, image_spaces(), share, device)
    assert cap / 1e9 == pytest.approx(expected, abs=0.03)


@pytest.mark.eager
def test_running_out_of_memory_names_the_batch_size(light, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(hardware, "memory_bytes", lambda: 9e8)
    with pytest.raises(UsageError, match=r"needs about 3\.0 GB .* Lower --batch_size from 50"):
        run(tmp_path / "huge", flags={})
    assert not (tmp_path / "huge").exists()

    before_update(monkeypatch, 1, lambda _: tf.ones([2**30, 2**28]))
    with pytest.raises(RunError, match=r"Out of memory.* --batch_size from 2"):
        run(tmp_path)
    assert "may be killed" in capsys.readouterr().err


@pytest.mark.slow
def test_weights_without_their_episodes_go_on_learning(finished, capsys):
    shutil.rmtree(finished / "episodes")
    run(finished, steps=20)
    assert "from step 30, but the episodes hold 0" in capsys.readouterr().err
    assert learner_state(finished)["updates"] == 11 + 2 * 2


@pytest.mark.slow
@pytest.mark.eager
def test_several_discrete_environments_with_short_terminating_episodes(tmp_path):
    options = {
        "envs": 3,
        "pretrain": 1,
        "train_every": 20,
        "train_steps": 1,
        "batch_length": 6,
        "pcont": True,
        "dataset_balance": True,
        "eval_noise": 0.1,
    }
    run(
        tmp_path,
        lamp={"discrete": True, "length": 2},
        log_scalars=False,
        log_images=True,
        **options,
    )
    episodes = [np.load(path) for path in (tmp_path / "episodes").iterdir()]
    assert [episode["discount"].tolist() for episode in episodes] == [[1, 1, 0]] * 15
    assert {tuple(row) for episode in episodes for row in episode["action"][1:]} == {(0, 1), (1, 0)}
    lines = read_metrics(tmp_path)
    assert sum("test/return" in line and line["step"] == 30 for line in lines) == 3
    assert {tuple(line) for line in lines if "episodes" not in line} == {("step", "expl_amount")}


@pytest.mark.slow
def test_the_gpu_path_runs_on_the_cpu_and_its_checkpoint_resumes_in_float32(light, tmp_path, capfd):
    """`v1/test_faults.py` runs the whole update in that way."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "on_gpu", lambda: True)
        patch.setattr(runtime, "start", lambda *_: Device(gpu=True, name="GPU"))
        patch.setattr("dreamer_tf.envs.rendering.is_software", lambda: False)  # After other tests.
        run(tmp_path, steps=15, log_images=True)
    out, err = capfd.readouterr()
    assert (out.startswith("Device GPU, precision float16"), err) == (True, "")
    assert "model_loss_scale" in read_metrics(tmp_path)[2]
    assert cli.read_config(["--logdir", str(tmp_path)]).precision == "16"
    run(tmp_path, precision=32, log_images=False)
    assert learner_state(tmp_path)["updates"] == 11


@pytest.mark.slow
def test_learns_to_push_towards_the_lamp_although_its_weights_blow_up(tmp_path, monkeypatch):
    def blow_up(learner):
        for weight in learner.weights.values():
            weight.assign(1e4 * weight)

    before_update(monkeypatch, 300, blow_up)
    sizes = {"deter_size": 32, "stoch_size": 4, "num_units": 32, "cnn_depth": 4}
    rates = {"model_lr": 3e-3, "actor_lr": 1e-3, "value_lr": 1e-3, "action_init_std": 1}
    schedule = {"envs": 10, "prefill": 200, "steps": 400, "eval_every": 200, "train_every": 50}
    updates = {"pretrain": 200, "train_steps": 100, "batch_size": 8, "batch_length": 4}
    # At these rates, values bootstrapped with a discount of 0.99 swing and upset the actor.
    objective = {"free_nats": 0, "discount": 0.5, "horizon": 3, "snapshot_every": 40}
    flags = sizes | rates | schedule | updates | objective
    run(tmp_path, lamp={"discrete": True}, **flags)
    lines = read_metrics(tmp_path)
    returns = [line["test/return"] for line in lines if "test/return" in line]
    sides = {np.load(path)["image"][0, 0, 0, 0] for path in (tmp_path / "episodes").iterdir()}
    assert len(sides) == 2
    assert min(returns[-10:]) > 4.5  # The best is 5; without sight, half the episodes give -5.
    assert [line["rollbacks"] for line in lines if "rollbacks" in line][-1] == 1
    assert (tmp_path / "incidents").exists()
