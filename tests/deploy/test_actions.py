"""Masks and nested actions in `predict` and in exports, which all agents share."""

import dataclasses
import json

import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from dreamer_tf import RunError
from dreamer_tf.api.predictor import Predictor
from dreamer_tf.deploy import saved_model
from dreamer_tf.deploy.serving import Input, Serving, Signature
from dreamer_tf.envs.spec import MASK, Spec
from dreamer_tf.numerics.distributions import OneHot

BRANCHES = MultiDiscrete([2, 2])
NESTED = Dict(
    {
        "arm/x": Tuple([Discrete(2, start=-5), Box(0, 9, (1, 1), np.int32)]),
        "arm_x_0": Box(2, 4, (), np.float64),
        "lamp": MultiBinary(1),
    }
)


@dataclasses.dataclass
class Echo:
    """A policy whose observation is its continuous entries, and then its logits."""

    continuous: int
    obeys: bool = True

    def initial_state(self, batch_size):
        return tf.zeros([batch_size, 0])

    def __call__(self, observation, state, noise):
        values, logits = tf.split(observation["state"], [self.continuous, 4], axis=1)
        choices = OneHot(logits, (2, 2), observation.get(MASK) if self.obeys else None)
        return tf.concat([values, choices.sample(noise)], axis=1), state


def serving_for(space, obeys=True, has_mask=True):
    size = Spec.from_gym({}, space).actions.size
    masks = {MASK: Box(0, 1, (4,))} if has_mask else {}
    spec = Spec.from_gym({"state": Box(-9, 9, (size,))} | masks, space)
    inputs = [Input(key, key, each) for key, each in spec.observations.items()]
    return Serving(Echo(size - 4, obeys), inputs, spec.actions)


def predict_with(serving):
    predictor = Predictor(serving, seed=0)
    return lambda observation, masks=None: predictor(observation, None, None, True, masks)[0]


def test_predict_takes_a_mask_in_every_form_that_an_environment_gives():
    predict, seen = predict_with(serving_for(BRANCHES)), np.float32([[9, 0, 9, 0]] * 2)
    masks = np.int8([[0, 1, 1, 0], [1, 1, 0, 1]])
    by_branch = (masks[:, :2], masks[:, 2:])
    for batch in (
        masks,
        masks > 0,
        masks.tolist(),
        tuple(masks),
        by_branch,
        [*zip(*by_branch, strict=True)],
    ):
        assert predict(seen, batch).tolist() == [[1, 0], [0, 1]]
    for one in (masks[0], masks[:1], [0, 1, 1, 0], ([0, 1], [1, 0])):
        assert predict(seen[0], one).tolist() == [1, 0]
    for inside in ({MASK: masks}, {MASK: by_branch}, {"legal": {MASK: masks}}):
        assert predict({"state": seen} | inside).tolist() == [[1, 0], [0, 1]]
    assert predict({"state": seen, MASK: np.ones((2, 4))}, masks).tolist() == [[1, 0], [0, 1]]


def test_predict_names_what_is_wrong_with_a_mask_or_a_reset():
    predict, seen = predict_with(serving_for(BRANCHES)), np.zeros((2, 4))
    for arguments, message in [
        ((seen,), r'got none. Pass the environment\'s, as in action_masks=info\["action_mask"\]'),
        ((seen, np.ones(4)), r"action_mask has the leading axes \(\), but state has \(2,\)"),
        ((seen, np.ones((2, 3))), "has 3 entries, not 4"),
        ((seen[0], [1, 1, 1, np.nan]), "takes only 0 or 1"),
        ((seen, [[1, 1, 1, 1], [1, 1, 0, 0]]), "in row 1, .* a mask allows nothing"),
        (((seen[0], {MASK: np.ones(4)}),), r"env.reset\(\) returns the observation and info"),
        ((({"state": seen[0]}, {}), np.ones(4)), r"env.reset\(\) returns the observation and info"),
    ]:
        with pytest.raises(RunError, match=message):
            predict(*arguments)
    with pytest.raises(RunError, match="learnt without an action mask"):
        predict_with(serving_for(BRANCHES, has_mask=False))(seen, np.ones((2, 4)))


def test_a_policy_that_ignores_the_mask_is_not_valid_and_sends_an_allowed_action():
    given = {"obs_state": [[9.0, 0, 9, 0]] * 2, "obs_action_mask": [[0.0, 1, 1, 1], [1, 0, 1, 0]]}
    served = Signature(serving_for(BRANCHES, obeys=False))(
        {k: tf.constant(x) for k, x in given.items()}
    )
    assert served["valid"].numpy().tolist() == [False, True]
    assert served["env_action"].numpy().tolist() == [[1, 0], [0, 0]]


def test_predict_returns_nested_actions_as_the_environment_takes_them():
    predict, seen = predict_with(serving_for(NESTED)), np.float32([0.5, -0.5, 0, 9, 0, 9])
    action = predict(seen, {"arm/x": ([1, 0], None), "arm_x_0": None, "lamp": [1, 1]})
    np.testing.assert_equal(action, {"arm/x": (-5, [[7]]), "arm_x_0": 2.5, "lamp": [1]})
    assert tf.nest.map_structure(np.asarray, action) in NESTED
    assert predict(np.stack([seen] * 3), np.ones((3, 4)))["arm/x"][0].tolist() == [-4] * 3


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["savedmodel", "onnx", "litert"])
def test_exports_give_each_part_and_obey_the_mask_even_in_a_row_that_is_not_valid(kind, tmp_path):
    saved_model.write(serving_for(NESTED), tmp_path, {}, formats=[kind])
    paths = json.loads((tmp_path / "policy.json").read_text())["action_outputs"]
    assert (paths["env_action_arm_x_0"], paths["env_action_arm_x_0_2"]) == (
        ["arm_x_0"],
        ["arm/x", 0],
    )
    seen = np.float32([[0.5, -0.5, 9, 0, 0, 9], [np.nan] * 6, [0] * 6])
    given = {
        "obs_state": seen,
        "obs_action_mask": np.float32([[0, 1, 1, 1], [0, 1, 0, 1], [0, 1, 0, 0]]),
    }
    if kind == "savedmodel":
        served = tf.saved_model.load(str(tmp_path)).serving_default(**given)
    elif kind == "onnx":
        import onnxruntime

        session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
        names = [output.name for output in session.get_outputs()]
        served = dict(zip(names, session.run(names, given), strict=True))
    else:
        from ai_edge_litert.interpreter import Interpreter

        served = Interpreter(str(tmp_path / "policy.tflite")).get_signature_runner()(**given)
    expected = {
        "valid": np.array([True, False, False]),
        "env_action_arm_x_0_2": np.int64([-4, -4, -4]),
        "env_action_arm_x_1": np.int32([[[7]], [[4]], [[4]]]),
        "env_action_arm_x_0": np.array([2.5, 3, 3], "float32" if kind == "litert" else "float64"),
        "env_action_lamp": np.int8([[1], [1], [0]]),
    }
    for name, values in expected.items():
        np.testing.assert_array_equal(served[name], values, strict=True)
