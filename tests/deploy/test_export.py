"""What an export promises its caller."""

import json
import shutil

import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Box, Discrete, MultiDiscrete, Tuple

from dreamer_tf import Agent
from dreamer_tf.agents.dreamer.v1.config import DreamerConfig
from dreamer_tf.agents.dreamer.v1.method import DreamerMethod
from dreamer_tf.cli import read_config
from dreamer_tf.deploy import saved_model
from dreamer_tf.deploy.serving import Input, Serving
from dreamer_tf.envs.actions import Actions
from dreamer_tf.errors import NumericalFault
from softlearning_tf import cli as softlearning
from tests.deploy.support import dreamer, driven, exported, files_of, logged_actions
from tests.softlearning import support as sac
from tests.support import LEGACY, LEGACY_FLAGS, ROOT, image_spaces

pytestmark = [pytest.mark.eager, pytest.mark.slow]

ROWS = 4


@pytest.fixture(scope="module")
def folder():
    return exported.folder("Keys") / "export"


@pytest.fixture(scope="module")
def model(folder):
    return tf.saved_model.load(str(folder))


@pytest.fixture
def inputs(folder, model):
    rng = np.random.default_rng(0)
    described = json.loads((folder / "policy.json").read_text())["inputs"]
    values = {
        name: rng.uniform(0, 1.5, (ROWS, *each["shape"])).astype(each["dtype"])
        for name, each in described.items()
    }
    return values | {"state": rng.normal(size=model.initial_state(ROWS).shape).astype("f")}


def call(model, signature, inputs):
    results = model.signatures[signature](**{k: tf.constant(v) for k, v in inputs.items()})
    return {name: value.numpy() for name, value in results.items()}


def test_the_description_names_inputs_spaces_and_settings(folder):
    description = json.loads((folder / "policy.json").read_text())
    assert {name: each["key"] for name, each in description["inputs"].items()} == {
        "obs_state": "state",
        "obs_action": "action",
        "obs_a_b": "a_b",
        "obs_a_b_2": "a/b",
    }
    assert (description["version"], description["action_repeat"]) == (2, 1)
    assert description["action_space"]["counts"] == [3, 2]
    assert description["state_size"] == 4 + 16 + 5
    assert description["settings"]["task"] == "gym_tests.own_envs:Keys-v0"
    stored = read_config([]).stored()
    private = {"env_kwargs", "eval_env_kwargs", "dataset", "init_from", "relabel"}
    assert stored.keys() - description["settings"].keys() == private


def test_rows_do_not_depend_on_their_batch_and_the_state_holds_the_action(model, inputs):
    whole = call(model, "serving_default", inputs)
    last = call(model, "serving_default", {name: rows[-1:] for name, rows in inputs.items()})
    np.testing.assert_allclose(last["state"], whole["state"][-1:], atol=1e-6)
    np.testing.assert_array_equal(whole["state"][:, -5:], whole["action"])
    choices = [1 + whole["action"][:, :3].argmax(1), whole["action"][:, 3:].argmax(1)]
    np.testing.assert_array_equal(whole["env_action"], np.transpose(choices))
    assert whole["valid"].all()


def test_sampling_repeats_for_a_seed(model, inputs):
    one, again, other = (call(model, "sample", inputs | {"seed": np.int64(s)}) for s in (1, 1, 2))
    np.testing.assert_equal(one, again)
    assert (one["state"][:, :4] != other["state"][:, :4]).all()
    assert (one["action"] != other["action"]).any()


@pytest.mark.parametrize("signature", ["serving_default", "sample"])
@pytest.mark.parametrize(
    ("name", "value"),
    [("obs_action", np.nan), ("obs_a_b_2", -np.inf), ("state", np.inf)],
)
def test_a_bad_row_is_flagged_and_spoils_no_other(model, inputs, signature, name, value):
    inputs |= {"seed": np.int64(0)} if signature == "sample" else {}
    good = call(model, signature, inputs)
    inputs[name][2, 0] = value
    bad = call(model, signature, inputs)
    assert bad["valid"].tolist() == [True, True, False, True]
    assert (bad["action"][2].tolist(), bad["env_action"][2].tolist()) == ([1, 0, 0, 1, 0], [1, 0])
    np.testing.assert_array_equal(bad["state"][2], inputs["state"][2])
    np.testing.assert_equal(*({k: v[[0, 1, 3]] for k, v in r.items()} for r in (good, bad)))


def test_an_export_reads_an_outlier_as_its_run_did(model, inputs):
    results = []
    for value in (0, 1e9, 3e38):
        inputs["obs_state"][2, 0] = value
        results.append(call(model, "serving_default", inputs))
    assert all(result["valid"].all() for result in results)
    assert (results[0]["state"] != results[1]["state"]).any()
    np.testing.assert_equal(results[1], results[2])


def test_a_finite_reading_that_overflows_in_a_network_is_refused():
    agent = Agent.load(ROOT / "tests/data/release/v1")  # It has no outlier bounds.
    with pytest.raises(NumericalFault, match=r"in row 1, .* a network's output is not finite"):
        agent.predict([[0, 0, 0, 0], [3e38] * 4], None)


@pytest.mark.parametrize(
    "space",
    [
        Box(np.float32([0, -5, -np.inf]), np.float32([10, -4, 3])),
        MultiDiscrete([3, 2], start=[1, -4]),
        Tuple([Box(2, 4, (2,)), Discrete(3, start=5)]),
    ],
    ids=["continuous", "discrete", "hybrid"],
)
def test_actions_are_converted_as_for_an_environment_and_back(space):
    actions = Actions.from_gym(space)
    serving, vectors = Serving(None, [], actions), actions.random(9, np.random.default_rng(0))
    expected = actions.in_units(vectors)
    expected = np.column_stack(expected) if actions.parts else expected
    np.testing.assert_allclose(serving.for_environment(tf.constant(vectors)), expected, rtol=1e-6)
    np.testing.assert_allclose(serving.from_environment(tf.constant(expected)), vectors, atol=1e-5)
    unknown = serving.from_environment(tf.constant(np.full(expected.shape, np.inf)))
    assert np.isnan(unknown).all()


def test_weights_that_are_not_finite_never_replace_an_export(folder, tmp_path):
    spaces, target = image_spaces(), shutil.copytree(folder, tmp_path / "export")
    method = DreamerMethod(DreamerConfig(**LEGACY_FLAGS["plain"]), spaces)
    bias = method.agent.encoder.weights[-1]
    bias.assign(np.full(bias.shape, np.nan))
    image = Input("image", "image", spaces.observations["image"])
    before = files_of(tmp_path)
    with pytest.raises(NumericalFault, match=r"encoder/.*bias"):
        saved_model.write(Serving(method.sampling_policy, [image], spaces.actions), target, {})
    assert files_of(tmp_path) == before


def test_a_folder_of_the_original_exports_and_evaluates_given_its_flags(tmp_path, capsys):
    logdir, flags = shutil.copytree(LEGACY / "pcont", tmp_path / "run"), LEGACY_FLAGS["pcont"]
    before = files_of(logdir)
    assert dreamer("export", logdir=logdir) == 2
    assert "Give the flags of the original run" in capsys.readouterr().err
    assert dreamer("export", logdir=logdir, export_dir=tmp_path / "out", **flags) == 0
    assert dreamer("evaluate", logdir=logdir, episodes=1, video=tmp_path / "a.mp4", **flags) == 0
    assert files_of(logdir) == before
    assert (tmp_path / "a.mp4").stat().st_size > 1000

    model = tf.saved_model.load(str(tmp_path / "out"))
    frames = np.load(next((logdir / "episodes").iterdir()))["image"]
    result = model.serving_default(obs_image=frames, state=model.initial_state(len(frames)))
    assert result["action"].shape == (len(frames), 6)
    assert len(np.unique(result["action"], axis=0)) == len(frames)


def test_softlearnings_original_exports_its_recorded_actions(tmp_path):
    words = ["export", str(sac.LEGACY / "checkpoint_4"), "--export-dir", str(tmp_path / "out")]
    assert softlearning.main(words) == 0
    model, recorded = (
        tf.saved_model.load(str(tmp_path / "out")),
        np.load(sac.LEGACY / "policy_io.npz"),
    )
    observations = recorded["observations"].astype("f")
    observations[0, 1] = np.nan
    result = call(model, "serving_default", {"obs_observations": observations})
    expected = recorded["deterministic_actions"].copy()
    expected[0] = 0
    assert (set(result), set(model.signatures)) == (
        {"action", "env_action", "valid"},
        {"serving_default", "sample"},
    )
    np.testing.assert_allclose(result["action"], expected, atol=1e-5)
    np.testing.assert_allclose(result["env_action"], 2 * expected, atol=2e-5)  # Pendulum's bounds.
    assert np.flatnonzero(~result["valid"]).tolist() == [0]


@pytest.mark.exports
def test_a_finished_softlearning_trial_has_an_export_that_acts_as_it_does(tmp_path):
    options = "--set=environment_params.training.kwargs"
    trial = sac.train(
        tmp_path / "runs",
        "--domain=tests.own_envs:Arm",
        "--task=v0",
        "--total-steps=3",
        f"--set={sac.CONFIG}.epoch_length=3",
        "--precision=16",
        "--set=policy_params.config.hidden_layer_sizes=[64]",
        f"{options}.observation_clip=0.5",
        f"{options}.log={tmp_path / 'log'}",
    )
    (tmp_path / "log").unlink()
    texts = [(trial / name).read_text() for name in ("params.json", "export/policy.json")]
    assert [str(tmp_path) in text for text in texts] == [True, False]
    checkpoint = max(trial.glob("checkpoint_*"))
    assert softlearning.main(["simulate_policy", str(checkpoint), "-n1", "--deterministic"]) == 0
    expected = logged_actions(tmp_path / "log")
    assert len(np.unique(expected, axis=0)) == 6
    actual = driven(trial / "export", "Arm", tmp_path / "driven")
    np.testing.assert_allclose(actual, expected, atol=1e-5)
