"""Users' environments through the commands: train, resume, evaluate and export."""

import json
import re
import shutil

import imageio.v2 as imageio
import numpy as np
import pytest
import tensorflow as tf

from dreamer_tf.envs.wrappers import PlainSteps
from dreamer_tf.runs import checkpoints
from tests.deploy.support import (
    FEW_UPDATES,
    FLAGS_BY_KIND,
    RESUMED,
    SMALL,
    dreamer,
    driven,
    exported,
    logged_actions,
    newest,
    train,
)
from tests.own_envs import KINDS
from tests.support import read_metrics, snapshot

pytestmark = pytest.mark.eager


def weights(path):
    return checkpoints.read(path)["learner"]["weights"]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return train(tmp_path_factory.mktemp("brief"), "Brief", eval_episodes=3)


@pytest.fixture
def run(reference, tmp_path):
    return shutil.copytree(reference, tmp_path / "my run é")


@pytest.mark.slow
@pytest.mark.parametrize("kind", FLAGS_BY_KIND)
def test_train_resume_evaluate_and_export(kind, tmp_path, capsys):
    logdir = exported(tmp_path, kind) / "run"
    assert ("Load checkpoint" in exported.printed(kind)) == (kind in RESUMED)

    log, before = tmp_path / "evaluated", snapshot(logdir)
    options = {"episodes": 1, "policy": "deterministic", "eval_env_kwargs": {"log": str(log)}}
    assert dreamer("evaluate", logdir=logdir, **options) == 0
    assert snapshot(logdir) == before

    expected = logged_actions(log)
    assert len(expected) == KINDS[kind][2]
    assert len(np.unique(expected, axis=0)) > 1 or expected.dtype.kind == "i"
    actual = driven(tmp_path / "export", kind, tmp_path / "driven")
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    mean = re.search(r"Mean return (\S+),", capsys.readouterr().out)[1]
    assert float(mean) == pytest.approx(expected.sum(), abs=0.051)


@pytest.mark.exports
@pytest.mark.slow
def test_atari_trains_and_its_export_takes_whole_frames(tmp_path):
    flags = SMALL | FEW_UPDATES | {"time_limit": 20, "log_images": False}
    assert dreamer(logdir=tmp_path, task="atari_pong", **flags) == 0
    assert any(line.get("image_loss", 0) > 0 for line in read_metrics(tmp_path))
    assert np.load(next((tmp_path / "episodes").iterdir()))["image"].shape == (11, 64, 64, 3)
    description = json.loads((tmp_path / "export/policy.json").read_text())
    assert description["inputs"]["obs_image"]["shape"] == [210, 160, 3]
    assert (description["action_size"], description["settings"]["expl"]) == (6, "epsilon_greedy")


def test_a_users_task_has_its_own_defaults_and_logs_its_info(reference):
    settings = json.loads((reference / "settings.json").read_text())["settings"]
    assert (settings["action_repeat"], settings["pcont"]) == (1, True)
    episodes = [line for line in read_metrics(reference) if "test/return" in line]
    assert [line["step"] for line in episodes] == [21] * 3 + [42] * 3
    assert set(episodes[0]) == {"step", "episodes", "test/return", "test/length", "test/is_success"}
    assert episodes[0]["test/is_success"] == 1
    stored = np.load(next((reference / "episodes").iterdir()))
    assert stored["discount"].tolist() == [1, 1, 1, 0]


def test_evaluate_prints_mean_and_spread_of_as_many_episodes_as_asked(run, capsys):
    assert dreamer("evaluate", logdir=run, episodes=5, envs=2, policy="sample") == 0
    out = capsys.readouterr().out
    returns = [float(x) for x in re.findall(r"Episode \d: return (\S+)", out)]
    mean, spread = map(float, re.search(r"Mean return (\S+), deviation (\S+),", out).groups())
    assert len(returns) == 5 < 2 * len(set(returns))
    assert (mean, spread) == pytest.approx((np.mean(returns), np.std(returns)), abs=0.11)
    assert "Mean is_success 1." in out


@pytest.mark.exports
def test_a_video_lasts_to_the_end_of_the_first_environments_episode(tmp_path, capsys):
    flags = SMALL | {"pretrain": 0, "train_steps": 0, "steps": 20, "log_images": False}
    assert dreamer(logdir=tmp_path, task="py_tests.own_envs:Uneven", **flags) == 0
    out, err = capsys.readouterr()
    assert "Observing image as a 8×8 image." in out
    assert ("it made no update" in err, (tmp_path / "export").exists()) == (True, False)
    video = tmp_path / "new/a.mp4"
    assert dreamer("evaluate", logdir=tmp_path, envs=2, episodes=2, video=video) == 0
    lengths = [int(n) for n in re.findall(r"after (\d+) actions", capsys.readouterr().out)]
    frames = imageio.mimread(video)
    assert len(frames) - 1 == lengths[1] > lengths[0]
    assert np.mean(frames) > 250  # Its pixels are 2, which is their upper bound.


def exported_step(run):
    return json.loads((run / "export/policy.json").read_text())["step"]


@pytest.mark.exports
@pytest.mark.slow
def test_the_best_checkpoint_outlives_worse_ones_and_so_does_its_export(run, monkeypatch, capsys):
    best = (run / "checkpoints/best.npz").read_bytes()
    step = checkpoints.read(run / "checkpoints/best.npz")["step"]
    assert dreamer("export", logdir=run, checkpoint="best") == 0
    paid = PlainSteps.step
    monkeypatch.setattr(PlainSteps, "step", lambda *a: ((x := paid(*a))[0], -50.0, *x[2:]))
    assert dreamer(logdir=run, steps=130, train_steps=0) == 0
    assert ((run / "checkpoints/best.npz").read_bytes(), exported_step(run)) == (best, step)
    assert "holds an export that you chose" in capsys.readouterr().err
    for choice, expected in ((run / "checkpoints/best.npz", step), ("latest", 132)):
        assert dreamer("export", logdir=run, checkpoint=choice) == 0
        assert exported_step(run) == expected
    assert dreamer(logdir=run, steps=135) == 0
    assert exported_step(run) == 135


def test_the_best_checkpoint_is_chosen_anew_under_other_options(run, capsys):
    best = (run / "checkpoints/best.npz").read_bytes()
    assert dreamer(logdir=run, steps=50, train_steps=0, eval_env_kwargs={"bonus": -100}) == 0
    assert "With another --eval_env_kwargs" in capsys.readouterr().err
    assert checkpoints.read(run / "checkpoints/best.npz")["score"] < -200
    assert [path.read_bytes() for path in run.glob("checkpoints/best-*")] == [best]


@pytest.mark.exports
@pytest.mark.slow
def test_init_from_takes_weights_alone_and_no_evaluation_opens_nothing(reference, tmp_path):
    options = {"eval_episodes": 0, "eval_env_kwargs": {"unknown": 1}, "train_steps": 0}
    logdir = train(tmp_path, "Brief", init_from=reference, pretrain=0, seed=1, **options)
    np.testing.assert_equal(weights(newest(logdir)), weights(newest(reference)))
    assert checkpoints.read(newest(logdir))["learner"]["updates"] == 0
    assert not any("test/return" in line for line in read_metrics(logdir))
    assert dreamer(logdir=logdir, steps=45) == 0
    assert exported_step(logdir) == 45  # The weights have learnt, if not here.


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("evaluate --logdir nowhere", "checkpoint in"),
        ("evaluate --checkpoint newest", "Give latest, best or a path"),
        ("evaluate --checkpoint settings.json", "is damaged"),
        ("evaluate --video a.avi", ".mp4"),
        ("evaluate --video a.mp4", "render mode rgb_array"),
        ("evaluate --episodes 0", "--episodes"),
        ("evaluate --deter_size 5", "--deter_size 5 contradicts"),
        ("evaluate --task gym_tests.own_envs:Wide-v0", "discrete [100], but the weights in"),
        ('evaluate --eval_env_kwargs {"bonsu":1}', "bonsu"),
        ("export --action_repeat 3", "--action_repeat 3 contradicts"),
        ("export --export_dir episodes", "holds other things"),
        ("export --export_dir settings.json", "holds other things"),
        ("--observation image", "render mode rgb_array"),
    ],
)
def test_refusals_are_one_line_and_change_nothing(run, words, message, capsys, monkeypatch):
    monkeypatch.chdir(run)
    before = snapshot(run)
    assert dreamer(*words.split()) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert snapshot(run) == before


@pytest.mark.slow
def test_an_export_calls_a_category_that_does_not_exist_invalid():
    model = tf.saved_model.load(str(exported.folder("Brief") / "export"))
    states = np.array([1, 2, 6, 7, -1, 2**40 + 2])  # The space has 2 to 6.
    valid = model.serving_default(states, model.initial_state(len(states)))["valid"]
    assert valid.numpy().tolist() == [False, True, True, False, False, False]


def test_a_damaged_best_checkpoint_is_kept_and_a_finished_run_chooses_another(run, capsys):
    (run / "checkpoints/best.npz").write_bytes(b"cut")
    assert dreamer(logdir=run) == 0
    assert "The best checkpoint is damaged" in capsys.readouterr().err
    assert (run / "checkpoints/best.damaged").read_bytes() == b"cut"
    assert checkpoints.read(run / "checkpoints/best.npz")["step"] == 42
