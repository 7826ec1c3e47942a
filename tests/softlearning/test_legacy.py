import pickle
import shutil

import numpy as np
import pytest
import tensorflow as tf

from dreamer_tf.envs.actions import Actions
from dreamer_tf.envs.spec import ObservationSpec, Spec
from dreamer_tf.guard.update.watched import weights_of
from dreamer_tf.runs import checkpoints, migrations
from softlearning_tf import cli
from softlearning_tf.algorithms.method import build_algorithm
from softlearning_tf.experiments.export import original_weights
from softlearning_tf.experiments.system import TrialRun
from softlearning_tf.experiments.variant import Variant
from tests.softlearning.support import CONFIG, LEGACY, make_batch, params, table, train

CHECKPOINT = LEGACY / "checkpoint_4"
DEFAULTS = ["run_example_local", "examples.development", "--algorithm", "SAC"]


def test_the_originals_policy_gives_its_recorded_outputs():
    variant = Variant.from_values(params(LEGACY))
    spec = Spec({"observations": ObservationSpec("numbers", (3,))}, Actions.from_sizes(1))
    policy = build_algorithm(variant.agent, spec).policy
    weights = weights_of(policy.modules)
    stored = original_weights(CHECKPOINT, weights)
    for name, weight in weights.items():
        weight.assign(stored[name])
    recorded = np.load(LEGACY / "policy_io.npz")
    choices = policy({"observations": tf.constant(recorded["observations"])})
    np.testing.assert_allclose(choices.loc, recorded["shifts"], atol=1e-5)
    np.testing.assert_allclose(choices.scale, recorded["scales"], atol=1e-5)
    np.testing.assert_allclose(choices.median(), recorded["deterministic_actions"], atol=1e-5)
    log_probs = choices.log_prob(tf.constant(recorded["sampled_actions"]))
    np.testing.assert_allclose(log_probs, recorded["sampled_log_probs"].ravel(), atol=1e-3)


def test_the_originals_policy_swings_up_and_no_pickle_is_read(tmp_path, capsys, monkeypatch):
    trial = shutil.copytree(LEGACY, tmp_path / "old run")
    (trial / "params.pkl").write_bytes(b"never read")
    monkeypatch.setattr(pickle, "load", pytest.fail)
    words = ["simulate_policy", str(trial / "checkpoint_4"), "-n", "5", "-l", "200"]
    assert cli.main([*words, "--deterministic"]) == 0
    out = capsys.readouterr().out
    assert "Pendulum-v0 is not in this Gymnasium, so Pendulum-v1 takes its place." in out
    assert float(out.split("Mean return ")[1].split(",")[0]) > -600  # Chance gets -1200.


def test_a_cut_checkpoint_of_the_original_gets_one_line(tmp_path, capsys):
    trial = shutil.copytree(LEGACY, tmp_path / "old")
    (trial / "checkpoint_4/policy.data-00000-of-00001").write_bytes(b"cut")
    assert cli.main(["simulate_policy", str(trial / "checkpoint_4")]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("Cannot read")


@pytest.mark.eager
def test_the_default_run_has_the_originals_variant_and_columns_and_takes_its_weights(tmp_path):
    flags = ["--total-steps=1", f"--set={CONFIG}.policy_lr=0", f"--restore={CHECKPOINT}"]
    trial = train(tmp_path, *flags, command=DEFAULTS)
    columns, theirs = list(table(trial)[0]), list(table(LEGACY)[0])
    assert [name for name in columns if name in theirs] == theirs

    ours, original = params(trial), params(LEGACY)
    changed = {"total_steps": 1, "n_epochs": 1, "policy_lr": 0}
    original["algorithm_params"]["config"] |= changed
    for key in ("environment", "policy", "exploration_policy", "Q", "algorithm", "sampler"):
        assert ours[f"{key}_params"] == original[f"{key}_params"]
    assert ours.keys() == original.keys()

    kernel = checkpoints.read(trial / "checkpoint_1/state.npz")["learner"]["weights"]
    key = "layer_with_weights-0/layer_with_weights-1/kernel/.ATTRIBUTES/VARIABLE_VALUE"
    assert (kernel["policy/h1/kernel"] == tf.train.load_variable(CHECKPOINT / "policy", key)).all()


def test_the_originals_critics_and_temperature_are_taken_too(tmp_path):
    """The files are built here, with the names that the original gives its tensors."""
    folder = shutil.copytree(LEGACY, tmp_path / "old") / "checkpoint_4"
    layers = {
        f"layer_with_weights-{n}": tf.train.Checkpoint(
            kernel=tf.Variable(tf.fill(shape, n / 64)), bias=tf.Variable(tf.zeros(shape[1]))
        )
        for n, shape in enumerate([(4, 256), (256, 256), (256, 1)])
    }
    critic = tf.train.Checkpoint(**{"layer_with_weights-0": tf.train.Checkpoint(**layers)})
    critic.write(folder / "Q-1")
    alpha = tf.train.Checkpoint(_pretransformed_input=tf.Variable(-2.0))
    tf.train.Checkpoint(_alpha=alpha).write(folder / "algorithm/checkpoint-1")

    flags = ["--total-steps=1", f"--set={CONFIG}.n_train_repeat=0", f"--restore={folder}"]
    trial = train(tmp_path / "new", *flags, command=DEFAULTS)
    weights = checkpoints.read(trial / "checkpoint_1/state.npz")["learner"]["weights"]
    assert weights["temperature/alpha/log"] == -2
    for module in ("Q_1", "Q_1_target"):
        assert (weights[f"{module}/hout/kernel"] == 2 / 64).all()


def test_a_trials_incident_of_version_1_rebuilds_an_agent_that_takes_its_batch():
    variant = params(LEGACY)
    variant["run_params"]["run_eagerly"] = True
    shapes = {"angle": [3], "speed": [2]}
    spaces = {"shapes": shapes, "dtypes": dict.fromkeys(shapes, "float32"), "action_size": 2}
    old_names = {"action": "actions", "reward": "rewards", "is_terminal": "terminals"}
    batch = {old_names.get(k, k): x for k, x in make_batch().items() if k != "discounts"}
    recipe = {"agent": "softlearning", "variant": variant, "spaces": spaces}

    stored = {"recipe": recipe, "inputs": {"batch": batch}, "remedy": None}
    incident = migrations.upgraded(stored, 1, migrations.INCIDENT)

    assert incident["inputs"]["batch"]["discounts"].tolist() == [np.float32(0.99)] * 6
    assert TrialRun.rebuild(incident).learner.update(incident["inputs"]["batch"])["Q_loss"] > 0
