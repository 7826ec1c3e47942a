"""The ONNX file against the rules by which Barracuda, in Unity's package 2, imports it.

Barracuda does not run here. The rules were read from the source of its version 2.4.0 (the ONNX
importer, constant folding and layout passes), parts of versions 1.3.3 to 2.2.0, package
2.0.0-exp.1's passing of memory and actions, the buffer sensor, and the original trainer's export of
attention. Its kernels and GPU back ends were not checked.

- It stores an input `[N, E, F]` with `E` last, and the package fills that entity by entity
  (`NCHWToNHWCPass`, `BufferSensor.Write`). So for package 2, the file transposes and reshapes them.
- At import it computes whatever depends only on constants and shapes, noise included
  (`IRShapeInferenceAndConstantFusing`). So the file's `RandomNormalLike` reads the action's mean.
- Beside a convolution, it takes a transpose by `[0, 2, 3, 1]`, or a reshape like one, to mean that
  the rest has channels last, and the package then carries over only one number of the memory
  (`LayoutTransposeRemovalHelper`, `RecurrentInputGenerator`). So the file swaps axes twice instead.
"""

import numpy as np
import onnx
import onnxruntime
import pytest
import tensorflow as tf

from dreamer_tf.guard.update.watched import weights_of
from dreamer_tf.replay.bounds import OutlierBounds
from softlearning_tf.mlagents import export
from softlearning_tf.mlagents.config import BehaviorConfig
from softlearning_tf.mlagents.games import sensor
from softlearning_tf.mlagents.policy import Policy
from tests.mlagents.support import described, observations_for

pytestmark = [pytest.mark.slow, pytest.mark.exports]

SENSORS = sensor((6, 7, 3)), sensor((5, 3)), sensor((2,), is_goal=True)
NETWORK = {"hidden_units": 8, "vis_encode_type": "match3", "memory": {"memory_size": 6}}


def written(path, sensors=SENSORS, network=NETWORK, trainer="ppo"):
    """Returns a policy of package 2 with random weights, and writes its file."""
    config = BehaviorConfig(trainer_type=trainer, network_settings=network)
    spec, rng = described(sensors, 2, (3, 2)), np.random.default_rng(0)
    weights = {
        name: np.float32(weight.numpy() + rng.normal(0, 0.05, weight.shape))
        for name, weight in weights_of(Policy(config, spec, rng).modules).items()
    }
    state = {"config": config.model_dump(mode="json"), "spaces": spec.to_json(), "barracuda": True}
    (bounds := OutlierBounds(1e4)).add({"2": np.float32([[1, 1]] * 50 + [[1e9, 1]])})
    state |= {"learner": {"weights": weights}, "bounds": bounds.state()}
    export.write_onnx(state, path)
    return export.policy_from(state)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    path = tmp_path_factory.mktemp("barracuda") / "a.onnx"
    return written(path), path


def changes_of_layout(path):
    """Lists the nodes that Barracuda takes for a move between channels first and last."""
    model = onnx.load(path)
    for each in model.graph.input:
        each.type.tensor_type.shape.dim[0].dim_value = 1
    graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    shapes = {
        each.name: [axis.dim_value for axis in each.type.tensor_type.shape.dim]
        for each in (*graph.input, *graph.value_info, *graph.output)
    }
    found = []
    for node in graph.node:
        if node.op_type == "Transpose":
            found += [node] * (node.attribute[0].ints in ([0, 2, 3, 1], [0, 3, 1, 2]))
        elif node.op_type in ("Reshape", "Squeeze", "Flatten"):
            before, after = shapes[node.input[0]], shapes[node.output[0]]
            _, a, b, c = [*before, 1, 1, 1][:4]
            if node.op_type == "Reshape":
                found += [node] * (after[1:] in ([b, c, a], [c, a, b]))
            else:
                found += [node] * (len(before) == 4 and len(after) <= 2)
    return [node.name for node in found]


def test_nothing_makes_barracuda_lay_out_memory_or_entities_differently(exported):
    assert changes_of_layout(exported[1]) == []


def test_barracuda_folds_no_noise_into_a_constant(exported):
    """As it imports a file, it computes whatever depends on constants and shapes alone."""
    graph = onnx.load(exported[1]).graph
    varying = {each.name for each in graph.input} - {each.name for each in graph.initializer}
    for node in graph.node:
        if node.op_type != "Shape" and varying & {*node.input}:
            varying |= {*node.output}
    draws = [node for node in graph.node if node.op_type.startswith(("Random", "Multinomial"))]
    assert [node.output[0] in varying for node in draws] == [True] * 3


def test_the_file_acts_as_the_policy_on_what_package_2_writes(exported):
    (policy, path), rng = exported, np.random.default_rng(1)
    image, entities, goal = observations_for(policy.spec, rng, 4)
    entities[0, 2:] = entities[1] = 0
    goal[0, 0], raw = 2, goal.copy()
    raw[0, 0] = 1e30  # An outlier, which training has read as 2.
    memory, masks = rng.random((4, 6), np.float32), np.ones((4, 5), "f")
    seen = {"0": image, "1": entities, "2": goal, "action_masks": masks}
    choices, after = policy.decide({key: tf.constant(x) for key, x in seen.items()}, memory)

    # The package writes entity after entity into a tensor whose last axis is ONNX's second.
    stored = entities.reshape(4, 3, 5)
    given = {"obs_0": np.moveaxis(image, -1, 1), "obs_1": np.moveaxis(stored, -1, 1), "obs_2": raw}
    given |= {"action_masks": masks, "recurrent_in": memory[:, None]}
    names = ["deterministic_continuous_actions", "recurrent_out"]
    values, remembered = onnxruntime.InferenceSession(path).run(names, given)
    assert values == pytest.approx(choices.in_bounds(choices.continuous.loc).numpy(), abs=1e-5)
    assert remembered[:, 0] == pytest.approx(after.numpy(), abs=1e-5)
