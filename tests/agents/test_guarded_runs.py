"""Whole runs that meet a fault, on a toy environment."""

import json
import shutil

import numpy as np
import pytest

from dreamer_tf import cli
from dreamer_tf.agents.dreamer.v1.method import DreamerMethod
from dreamer_tf.errors import NumericalFault, Unrecoverable, UsageError
from dreamer_tf.runs import checkpoints
from tests.agents.test_training import before_update, learner_state, lighten, run, saved
from tests.support import flat, read_metrics


def last_counts(logdir):
    line = [line for line in read_metrics(logdir) if "skips" in line][-1]
    counts = "skips", "rollbacks", "remedies", "env_faults"
    return {key: line[key] for key in counts if line[key]}


def reports(logdir):
    paths = sorted(logdir.glob("incidents/*/report.json"))
    return [json.loads(path.read_text()) for path in paths]


@pytest.mark.slow
@pytest.mark.eager
def test_a_learning_rate_of_10_is_stopped_and_traced_to_the_encoder(tmp_path):
    """Its loss is at the edge of float32 after one step, so it may or may not stay finite."""
    with pytest.raises(Unrecoverable, match="Lower --model_lr"):
        run(tmp_path, model_lr=10, pretrain=40, max_rollbacks=0, max_skips=1)
    first = reports(tmp_path)[0]
    assert first["update"] == 2
    assert "the output of encoder" in (first["label"], first["first_huge"])


@pytest.mark.slow
def test_a_finite_divergence_is_stopped_and_diagnosed_and_the_run_resumes(
    tmp_path, monkeypatch, capsys
):
    logdir, flags = tmp_path / "run", {"model_lr": 3, "pretrain": 40, "remedies": False}
    flags["eval_episodes"] = 0
    with pytest.raises(Unrecoverable, match="Lower --model_lr") as stop:
        run(logdir, **flags)
    assert stop.value.exit_code == 3
    assert last_counts(logdir) == {"skips": 12, "rollbacks": 3}
    first = reports(logdir)[0]
    assert (first["kind"], first["culprit"], first["update"]) == ("divergence", "encoder", 2)
    healthy = checkpoints.read(logdir / "checkpoints/healthy/000000000.npz")["learner"]
    assert flat(learner_state(logdir)["weights"]) == flat(healthy["weights"])

    moved = shutil.move(logdir / "incidents/0001-step10", tmp_path / "incident é")
    assert cli.main(["diagnose", str(moved)]) == 0
    assert "Reproduced: the output of encoder has diverged." in capsys.readouterr().out

    lighten(monkeypatch)
    run(logdir, flags={}, model_lr=1e-3, steps=10)
    assert last_counts(logdir) == {"skips": 12, "rollbacks": 3}


@pytest.mark.slow
@pytest.mark.eager
def test_without_the_guard_a_finite_divergence_goes_on(tmp_path):
    run(tmp_path, model_lr=3, check_numerics="off", steps=10, eval_episodes=0)
    assert 1e12 < read_metrics(tmp_path)[2]["model_loss"] < np.inf


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["guard", "off"])
def test_weights_that_break_between_updates_send_no_action(tmp_path, monkeypatch, capsys, mode):
    lighten(monkeypatch)
    explore, spoilt = DreamerMethod.explore, []

    def spoiling(self, step):
        if step == 22 and not spoilt:
            spoilt.append(self.agent.behavior.actor.stack[-1].bias.assign([np.nan, 0]))
        return explore(self, step)

    monkeypatch.setattr(DreamerMethod, "explore", spoiling)
    if mode == "off":
        with pytest.raises(NumericalFault, match=r"step 22.* the action is not finite"):
            run(tmp_path, check_numerics=mode)
        assert saved(tmp_path)[-1].name.endswith("step20.npz")
        return
    run(tmp_path)
    assert last_counts(tmp_path) == {"rollbacks": 1}
    assert cli.main(["diagnose", str(tmp_path / "incidents/0001-step22")]) == 0
    assert "Reproduced: the weight actor/hout/bias is not finite" in capsys.readouterr().out


def test_a_bad_observation_cuts_its_episode_and_is_not_the_agents_fault(
    tmp_path, monkeypatch, capsys
):
    lighten(monkeypatch)
    run(tmp_path, lamp={"fault": "observation", "fault_at": 13}, max_env_faults=1)
    assert last_counts(tmp_path) == {"env_faults": 1}  # The last evaluation has one more.
    assert capsys.readouterr().err.count("at step 3 of an episode, the observation sensor") == 2
    episodes = [np.load(path)["sensor"][:, 1] for path in (tmp_path / "episodes").iterdir()]
    assert sorted(rows.tolist() for rows in episodes) == [[0, 1, 2], *[[0, 1, 2, 3, 4, 5]] * 6]
    assert sum("test/return" in line for line in read_metrics(tmp_path)) == 3
    assert learner_state(tmp_path)["updates"] == 11
    assert not (tmp_path / "incidents").exists()


def test_an_environment_that_always_fails_stops_the_run(tmp_path):
    with pytest.raises(NumericalFault, match="max_env_faults"):
        run(tmp_path, lamp={"fault": "reward", "fault_at": "always"})
    assert not (tmp_path / "episodes").exists()


@pytest.mark.slow
def test_rewards_scaled_by_1e4_raise_no_alarm_in_float16(tmp_path):
    flags = {"pretrain": 120, "model_lr": 1e-2, "snapshot_every": 50, "check_numerics": "strict"}
    flags |= {"observation": "state", "steps": 10, "eval_episodes": 0}
    run(tmp_path, lamp={"pay": 1e4}, precision=16, **flags)
    assert last_counts(tmp_path) == {}
    assert read_metrics(tmp_path)[2]["overflows"] > 0


@pytest.mark.slow
def test_a_large_reward_that_appears_late_raises_no_alarm(tmp_path, monkeypatch):
    flags = {"batch_size": 16, "train_steps": 60, "steps": 15, "outlier_factor": 0}
    flags |= {"observation": "state", "eval_episodes": 0, "log_every": 5}
    run(tmp_path, lamp={"pay": 1e7, "pay_from": 10}, **flags)
    assert last_counts(tmp_path) == {}
    losses = [line["model_loss"] for line in read_metrics(tmp_path) if "model_loss" in line]
    assert losses[-1] > 1e9 * losses[0]


@pytest.mark.slow
def test_two_replicas_in_float16_train_and_roll_back_and_resume_on_one(
    tmp_path, monkeypatch, capsys
):
    def spoil_replica_1(learner):
        learner.replicas.copies(learner.weights["value/h1/bias"].value)[1].assign([np.nan] * 4)

    lighten(monkeypatch)  # `v1/test_faults.py` has the whole update on replicas.
    before_update(monkeypatch, 5, spoil_replica_1)
    run(tmp_path, devices="cpu:0,cpu:1", precision=16, log_images=True, eval_episodes=0)
    out, err = capsys.readouterr()
    assert out.startswith("Device CPU × 2 replicas, precision float16")
    assert "the weight value/h1/bias is not finite on replica 1" in err
    run(tmp_path, steps=40, devices="cpu", log_images=False)
    assert last_counts(tmp_path) == {"rollbacks": 1}


def test_more_devices_than_rows_are_refused(tmp_path):
    devices = "cpu:0,cpu:1,cpu:2"
    with pytest.raises(UsageError, match="3 --devices cannot share --batch_size 2"):
        run(tmp_path, devices=devices)
