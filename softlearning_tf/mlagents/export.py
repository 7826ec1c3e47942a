"""Exports a policy as a SavedModel, or as the ONNX file that Unity loads.

The ONNX file avoids what Barracuda, the runtime of Unity's package 2, would import wrongly.
tests/mlagents/test_barracuda.py lists those rules and their sources.
"""

import importlib.util
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from dreamer_tf.deploy.serving import Input, Serving
from dreamer_tf.envs.spec import ObservationSpec, Spec
from dreamer_tf.guard.update.watched import weights_of
from dreamer_tf.numerics import kernels, runtime
from dreamer_tf.replay.bounds import Limit, OutlierBounds
from dreamer_tf.runs import storage
from softlearning_tf.mlagents.config import AGENT, BehaviorConfig
from softlearning_tf.mlagents.policy import Policy
from softlearning_tf.mlagents.rows import MASKS

NEEDS_EXTRA = "The ONNX file for Unity needs the extra `onnx`, as in pip install '.[onnx]'."
_OPSET, _MODEL_VERSION = 9, 3


def policy_from(state: Mapping[str, Any]) -> Policy:
    """Builds a checkpoint's policy, in float32."""
    config = BehaviorConfig.model_validate(state["config"])
    with runtime.in_float32():
        policy = Policy(config, Spec.from_json(state["spaces"]), np.random.default_rng(0))
    for name, weight in weights_of(policy.modules).items():
        weight.assign(state["learner"]["weights"][name])
    return policy


def serving(state: Mapping[str, Any]) -> tuple[Serving, dict[str, Any]]:
    policy = policy_from(state)
    spec = policy.spec
    inputs = [Input(k, k, x) for k, x in spec.observations.items()]
    if branches := spec.actions.counts:
        inputs.append(Input(MASKS, MASKS, ObservationSpec("numbers", (sum(branches),))))
    details = {"action_repeat": 1, "agent": AGENT, "settings": state["config"]}
    limits = OutlierBounds.from_state(state["bounds"]).limits
    masks = {"mask_key": MASKS, "needs_mask": state["counters"]["has_met_mask"]}
    return Serving(policy, inputs, spec.actions, limits=limits, **masks), details


def has_onnx() -> bool:
    return importlib.util.find_spec("tf2onnx") is not None


def write_onnx(state: Mapping[str, Any], *paths: Path) -> None:
    import onnx
    import tf2onnx

    logging.getLogger("tf2onnx").setLevel(logging.ERROR)
    policy = policy_from(state)
    actions = policy.spec.actions
    shapes = {
        f"obs_{key}": np.roll(sensor.shape, sensor.is_image).tolist()  # Images are [C, H, W].
        for key, sensor in policy.spec.observations.items()
    }
    if actions.counts:
        shapes[MASKS] = [sum(actions.counts)]
    if policy.memory_size:
        shapes["recurrent_in"] = [1, policy.memory_size]
    specs = [tf.TensorSpec([None, *shape], tf.float32, name) for name, shape in shapes.items()]
    limits = OutlierBounds.from_state(state["bounds"]).limits_met  # So most files are as Unity's.
    barracuda = state["barracuda"]
    function = tf.function(lambda *x: _unity_outputs(policy, limits, barracuda, x), autograph=False)
    with kernels.portable():
        model, _ = tf2onnx.convert.from_function(function, specs, opset=_OPSET)
    model.producer_name = "dreamer-tf"  # For tf2onnx, package 2 would take an obsolete importer.
    nodes = [new for node in model.graph.node for new in _for_unity(node)]
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    constants: dict[str, Any] = {"version_number": _MODEL_VERSION}
    constants["memory_size"] = policy.memory_size
    if actions.continuous:
        constants["continuous_action_output_shape"] = actions.continuous
    if actions.counts:
        constants["discrete_action_output_shape"] = actions.counts
    for name, values in constants.items():  # Unity reads these without running the model.
        tensor = onnx.numpy_helper.from_array(np.array([values], np.float32), name)
        model.graph.node.append(onnx.helper.make_node("Constant", [], [name], value=tensor))
        output = onnx.helper.make_tensor_value_info(name, tensor.data_type, tensor.dims)
        model.graph.output.append(output)
    for path in paths:
        with storage.atomic(path) as file:
            file.write(model.SerializeToString())


def _for_unity(node: Any) -> list[Any]:
    """Replaces a node of tf2onnx with nodes that every Unity package imports correctly."""
    from onnx.helper import get_attribute_value, make_node

    settings = {each.name: get_attribute_value(each) for each in node.attribute}
    settings.pop("seed", None)  # tf2onnx seeds them all with 0, so all would draw alike.
    if settings.get("perm") == [0, 2, 3, 1]:
        # Barracuda takes this one, anywhere beside a convolution, as a sign that the rest of the
        # graph has channels last. It then lays out memory and entities as the package does not.
        half = f"{node.output[0]}/half"
        return [
            make_node("Transpose", node.input, [half], half, perm=[0, 2, 1, 3]),
            make_node("Transpose", [half], node.output, node.name, perm=[0, 1, 3, 2]),
        ]
    kind = "RandomNormalLike" if node.op_type == "Sin" else node.op_type  # See `_unity_outputs`.
    return [make_node(kind, node.input, node.output, node.name, **settings)]


def _as_trained(observation: tf.Tensor, barracuda: bool) -> tf.Tensor:
    """Reorders an input of the ONNX file to the layout that the policy was trained on."""
    if observation.shape.rank == 4:
        return tf.transpose(observation, [0, 2, 3, 1])
    if observation.shape.rank == 3 and barracuda:
        # Barracuda stores `[E, F]` as `[F, E]`, and the package fills that entity by entity.
        return tf.reshape(tf.transpose(observation, [0, 2, 1]), [-1, *observation.shape[1:]])
    return observation


def _bounded(values: tf.Tensor, limit: Limit) -> tf.Tensor:
    """Applies `limit` by arithmetic, since Unity's runtimes differ in their selections."""
    is_outlier = tf.minimum(tf.nn.relu(tf.abs(values) - limit.threshold) * 1e6, 1)
    clipped = tf.minimum(tf.maximum(values, limit.low), limit.high)
    return is_outlier * clipped + (1 - is_outlier) * values


def _unity_outputs(
    policy: Policy, limits: Mapping[str, Limit], barracuda: bool, inputs: tuple[tf.Tensor, ...]
) -> dict[str, tf.Tensor]:
    """Computes the outputs that Unity reads, by name."""
    given = zip(policy.inputs, inputs, strict=False)
    seen = {key: _as_trained(x, barracuda) for key, x in given}
    seen |= {key: _bounded(seen[key], limits[key]) for key in seen.keys() & limits.keys()}
    size, outputs = policy.memory_size, {}
    choices, state = policy.decide(seen, tf.reshape(inputs[-1], [-1, size]) if size else None)
    if size:
        outputs["recurrent_out"] = tf.reshape(state, [-1, 1, size])
    if gaussian := choices.continuous:
        squash = tf.tanh if policy.is_sac else choices.in_bounds
        # A placeholder for noise like `loc`. TensorFlow's own noise reads only a shape, so
        # Barracuda would draw it once, as it imports the file. No policy has another sine.
        draws = tf.sin(gaussian.loc)
        outputs["continuous_actions"] = squash(gaussian.loc + gaussian.scale * draws)
        outputs["deterministic_continuous_actions"] = squash(gaussian.loc)
    if logs := choices.log_probs:
        samples = [tf.random.categorical(branch, 1) for branch in logs]
        outputs["discrete_actions"] = tf.concat(samples, axis=1)
        likeliest = [tf.argmax(branch, axis=1) for branch in logs]
        outputs["deterministic_discrete_actions"] = tf.stack(likeliest, axis=1)
    return outputs
