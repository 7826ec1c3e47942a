import json
import os
import shutil
import signal

import gymnasium as gym
import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from dreamer_tf.engine.driver import finished
from dreamer_tf.runs import checkpoints
from softlearning_tf import cli
from softlearning_tf.experiments import multi_goal_plot
from tests.softlearning.support import (
    CONFIG,
    LOCAL,
    SAVING,
    learnt,
    make_agent,
    table,
    train,
    trials_in,
    whole_trial,
)
from tests.support import flat

AUTO = ["--restore=auto", "--exp-name=job"]
SELDOM = f"--set={CONFIG}.train_every_n_steps=10"  # So few updates run quickest untraced.


class Scripted(gym.Wrapper):
    """A pendulum that calls `at_step` with the count of all its copies' steps."""

    steps, at_step = 0, None

    def __init__(self, gain=1.0):
        super().__init__(gym.make("Pendulum-v1").unwrapped)
        self._gain = gain

    def step(self, action):
        Scripted.steps += 1
        if Scripted.at_step:
            Scripted.at_step(Scripted.steps)
        observation, *rest = self.env.step(action)
        return observation * self._gain, *rest


gym.register("Scripted-v0", lambda **options: Scripted(**options))


@pytest.fixture
def script(monkeypatch):
    monkeypatch.setattr(Scripted, "steps", 0)
    return lambda at_step: monkeypatch.setattr(Scripted, "at_step", at_step)


@pytest.fixture
def whole():
    """A trial for tests that are marked `eager`."""
    return whole_trial(SELDOM)


def state(trial, number=3):
    return flat(checkpoints.read(trial / f"checkpoint_{number}/state.npz") | {"pool": None})


@pytest.mark.eager
def test_the_output_has_the_originals_layout(whole):
    assert whole.parts[-5:-2] == ("gym", "Pendulum", "v0")
    assert whole.name.startswith("id=")
    assert "_00000-seed=0_0_seed=0_" in whole.name
    rows = table(whole)
    assert [(r["epoch"], r["total_timestep"], r["num_train_steps"], r["done"]) for r in rows] == [
        ("0", "20", "2", "False"),
        ("1", "40", "4", "False"),
        ("2", "60", "6", "True"),
    ]
    assert rows[-1]["sampler/total-samples"] == "74"  # With the warm-up.
    last = json.loads((whole / "result.json").read_text().splitlines()[-1])
    assert last["update"]["Q_loss-mean"] == float(rows[-1]["update/Q_loss-mean"])
    assert last["config"]["run_params"]["seed"] == 0
    events = EventAccumulator(str(whole)).Reload().Tensors("ray/tune/update/Q_loss-mean")
    assert [event.step for event in events] == [1, 2, 3]


@pytest.mark.grappler
@pytest.mark.slow
def test_a_restored_run_continues_bit_for_bit(tmp_path):
    whole = whole_trial()
    resumed = train(tmp_path, *SAVING, f"--restore={whole / 'checkpoint_1'}")
    assert learnt(resumed) == learnt(whole)[1:]
    assert state(resumed) == state(whole)
    assert [row["num_train_steps"] for row in table(whole)] == ["20", "40", "60"]


@pytest.mark.slow
@pytest.mark.parametrize(("number", "step"), [(signal.SIGTERM, 45), (signal.SIGUSR1, 5)])
@pytest.mark.eager
def test_a_signal_saves_and_the_same_command_goes_on_in_place(
    whole, tmp_path, script, capsys, number, step
):
    script(lambda count: count == step and os.kill(os.getpid(), number))
    flags = ["--domain=Scripted", SELDOM, *AUTO]
    assert cli.main([*LOCAL, f"--local-dir={tmp_path}", *flags]) == 128 + number
    assert f"Stopped by {number.name}." in capsys.readouterr().err
    trial = train(tmp_path, *flags)
    assert trials_in(tmp_path) == [trial]
    assert learnt(trial) == learnt(whole)
    assert state(trial) == state(whole)
    train(tmp_path, *flags)
    assert "It had already finished." in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.eager
def test_a_crash_is_retried_at_the_cost_of_its_episode(tmp_path, script, capsys):
    script(lambda count: 1 / (count - 80))
    trial = train(
        tmp_path, "--domain=Scripted", "--set=run_params.max_env_faults=0", SELDOM, *SAVING
    )
    assert "Retry 1 of 3" in capsys.readouterr().err
    assert [row["total_timestep"] for row in table(trial)] == ["20", "40", "60"]


@pytest.mark.parametrize("file", ["state.npz", pytest.param("trial.json", marks=pytest.mark.slow)])
@pytest.mark.eager
def test_a_damaged_checkpoint_gives_way_to_the_one_before(whole, tmp_path, capsys, file):
    shutil.copytree(whole.parents[4], tmp_path, dirs_exist_ok=True)
    next(tmp_path.rglob(f"checkpoint_3/{file}")).write_bytes(b"")
    trial = train(tmp_path, SELDOM, *AUTO)
    assert "checkpoint_3 is damaged" in capsys.readouterr().err
    assert (learnt(trial), state(trial)) == (learnt(whole), state(whole))
    assert json.loads((trial / "result.dropped.json").read_text())["epoch"] == 2
    assert (trial / "checkpoint_3.damaged" / file).read_bytes() == b""


@pytest.mark.slow
@pytest.mark.eager
def test_a_damaged_pool_file_costs_no_checkpoint_and_a_chosen_export_stays(whole, tmp_path, capsys):
    shutil.copytree(whole.parents[4], tmp_path, dirs_exist_ok=True)
    [trial] = trials_in(tmp_path)
    assert cli.main(["export", str(trial / "checkpoint_1"), f"--export-dir={trial}/export"]) == 0
    (pool := trial / "checkpoint_2/replay_pool.npz").write_bytes(pool.read_bytes()[:-40])
    before = {path: path.read_bytes() for path in trial.glob("[ce]*/*.*")}
    train(tmp_path, SELDOM, *AUTO, "--total-steps=80")
    out, err = capsys.readouterr()
    assert f"Restored {trial / 'checkpoint_3'}" in out
    assert f"{pool} is damaged" in err
    assert "holds an export that you chose" in err
    assert {path: path.read_bytes() for path in before} == before
    assert learnt(trial)[:3] == learnt(whole)
    assert [row["sampler/pool-size"] for row in table(trial)] == ["28", "49", "60", "70"]


@pytest.mark.eager
def test_changed_settings_are_named_on_resuming(whole, tmp_path, capsys):
    flags = [f"--local-dir={tmp_path}", f"--restore={whole / 'checkpoint_3'}"]
    assert cli.main([*LOCAL, SELDOM, *SAVING, *flags, f"--set={CONFIG}.tau=0.5"]) == 0
    assert f"these have changed: {CONFIG}.tau from 0.005 to 0.5." in capsys.readouterr().err


def test_a_key_with_no_effect_is_refused_or_if_it_is_the_originals_named(tmp_path, capsys):
    flags = ["--total-steps=1", f"--set={CONFIG}.n_train_repeat=0", f"--local-dir={tmp_path}"]
    assert cli.main([*LOCAL, *flags, f"--set={CONFIG}.image_shift=2"]) == 2
    assert "image_shift has no effect" in capsys.readouterr().err
    assert cli.main([*LOCAL, *flags, f"--set={CONFIG}.save_full_state=true"]) == 0
    assert "save_full_state is accepted, and has no effect" in capsys.readouterr().err


def test_a_finished_run_without_checkpoints_is_left_alone(tmp_path, capsys):
    flags = ["--total-steps=1", f"--set={CONFIG}.n_train_repeat=0", "--checkpoint-at-end=no"]
    rows = table(train(tmp_path, *flags, "--exp-name=job"))
    assert table(train(tmp_path, *flags, *AUTO)) == rows
    assert "It had already finished." in capsys.readouterr().out


@pytest.mark.slow
def test_a_signal_during_a_plot_loses_no_row(tmp_path, monkeypatch):
    def save_plot(path, trainer):
        os.kill(os.getpid(), signal.SIGTERM)
        finished(trainer.rollout(trainer.programs.sampling, "plot", 0))

    monkeypatch.setattr(multi_goal_plot, "save_plot", save_plot)
    command = ["run_example_local", "examples.multi_goal", "--set=run_params.plot_frequency=1"]
    assert cli.main([*command, f"--local-dir={tmp_path}"]) == 143
    assert len(table(*trials_in(tmp_path))) == 1


@pytest.mark.eager
@pytest.mark.slow
def test_without_a_saved_pool_the_warm_up_runs_again_and_the_last_epoch_may_be_short(tmp_path):
    flags = ["--algorithm=SQL", f"--set={CONFIG}.epoch_length=3"]
    first = train(tmp_path / "a", *flags, "--total-steps=3")
    flags += ["--total-steps=5", f"--restore={first / 'checkpoint_1'}"]
    [row] = table(train(tmp_path / "b", *flags))
    assert (row["timestep"], row["num_train_steps"], row["sampler/pool-size"]) == ("2", "5", "14")


@pytest.mark.eager
def test_a_newer_checkpoint_and_other_sizes_are_refused_by_name(whole, tmp_path, capsys):
    copy = shutil.copytree(whole / "checkpoint_1", tmp_path / "checkpoint_1")
    command = [*LOCAL, f"--local-dir={tmp_path}", f"--restore={copy}"]
    assert cli.main([*command, "--set=Q_params.config.hidden_layer_sizes=[9]"]) == 2
    assert "Q_0/h0/kernel is (4, 8) there and (4, 9) here" in capsys.readouterr().err
    (copy / "trial.json").write_text('{"version": 99}')
    assert cli.main(command) == 2
    assert "version 99" in capsys.readouterr().err


@pytest.mark.exports
def test_an_epoch_with_no_update_and_no_episode_has_a_row_and_no_export(tmp_path, capsys):
    trial = train(tmp_path, "--total-steps=3", f"--set={CONFIG}.num_warmup_samples=0")
    [row] = table(trial)
    assert (row["update/Q_loss-mean"], row["training/episode-reward-mean"]) == ("", "")
    assert "not exported: it made no update" in capsys.readouterr().err
    assert not (trial / "export").exists()
    assert cli.main(["export", str(trial)]) == 0
    assert "has learnt nothing" in capsys.readouterr().err


@pytest.mark.eager
@pytest.mark.slow
def test_huge_observations_in_float16_stop_the_run_once_with_the_cause(tmp_path, capsys):
    gain = "--set=environment_params.training.kwargs.gain=1e6"
    flags = [f"--local-dir={tmp_path}", "--domain=Scripted", gain, "--precision=16"]
    flags.append("--total-steps=5")
    assert cli.main([*LOCAL, *flags, "--set=run_params.max_rollbacks=0"]) == 3
    errors = capsys.readouterr().err
    assert "policy broke first" in errors
    assert "float16 ends at 65504" in errors
    assert "Retry" not in errors
    assert cli.main(["diagnose", str(next(tmp_path.rglob("report.json")).parent)]) == 0
    assert "Reproduced: the output of policy is not finite" in capsys.readouterr().out

    clip = "--set=environment_params.training.kwargs.observation_clip=10"
    assert table(train(tmp_path, *flags, clip))[-1]["guard/skips"] == "0"


@pytest.mark.eager
@pytest.mark.slow
def test_pixels_and_state_train_together_and_have_videos(tmp_path, capsys):
    view = {"pixels_only": False, "render_kwargs": {"width": 16, "height": 16}}
    trial = train(
        tmp_path,
        *["--universe", "dm_control", "--domain", "cartpole", "--task", "balance"],
        f"--set=environment_params.training.kwargs.pixel_wrapper_kwargs={json.dumps(view)}",
        *["--video-save-frequency=3", "--total-steps=3", f"--set={CONFIG}.epoch_length=1"],
    )
    weights = checkpoints.read(trial / "checkpoint_3/state.npz")["learner"]["weights"]
    assert weights["policy/h0/kernel"].shape == (2 * 2 * 64 + 5, 8)
    videos = sorted(path.name for path in (trial / "videos").iterdir())
    assert videos == ["evaluation_path_0_0.mp4", "evaluation_path_2_0.mp4"]
    words = [
        str(trial / "checkpoint_3"),
        "-n2",
        "-l5",
        '-r{"width": 32, "height": 32}',
        f"--video-save-path={tmp_path / 'my films'}",
    ]
    assert cli.main(["simulate_policy", *words]) == 0
    assert "Rollout 1: return" in capsys.readouterr().out
    assert b"ftyp" in (tmp_path / "my films/episode_1.mp4").read_bytes()[:12]


@pytest.mark.eager
@pytest.mark.slow
def test_multi_goal_saves_its_plot(tmp_path):
    command = ["run_example_local", "examples.multi_goal", "--algorithm=SQL", "--total-steps=200"]
    trial = train(tmp_path, f"--set={CONFIG}.train_every_n_steps=50", command=command)
    assert trial.parts[-4:-2] == ("MultiGoal", "Default-v0")
    assert np.ptp(Image.open(trial / "plots/epoch_1.png")) > 0
    assert table(trial)[-1]["evaluation/environment_infos/pos-range-mean"]


@pytest.mark.grappler
@pytest.mark.slow
def test_debug_runs_eagerly_in_its_own_folder_and_learns_the_same(tmp_path):
    flags = ["--total-steps=20", "--set=replay_pool_params.config.max_size=60"]
    trial = train(tmp_path, *flags, command=["run_example_debug", *LOCAL[1:]])
    assert trial.relative_to(tmp_path).parts[0] == "debug"
    assert json.loads((trial / "params.json").read_text())["run_params"]["run_eagerly"] is True
    eager, graph = (float(table(t)[0]["update/Q_loss-mean"]) for t in (trial, whole_trial()))
    assert eager == pytest.approx(graph, rel=1e-4)


def test_evaluation_is_deterministic():
    agent, observation = (
        make_agent(),
        {"speed": np.ones((1, 2), "f"), "angle": np.ones((1, 3), "f")},
    )
    actions = [
        {act(observation, np.ones(1, bool), np.array([n, 0])).tobytes() for n in range(3)}
        for act in (agent.sampling, agent.deterministic)
    ]
    assert list(map(len, actions)) == [3, 1]
