"""Images and features on their way to the world model."""

import functools

import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from dreamer_tf.agents.features import Fields, Scaler
from dreamer_tf.envs.actions import Actions
from dreamer_tf.envs.spec import ObservationSpec, Spec
from dreamer_tf.replay.episode_files import field
from tests.own_envs import floats, pixels

SIDES = st.integers(8, 150)
# Leading axes (stacked frames, or channels first) and trailing ones.
LAYOUTS = [((), ()), ((), (3,)), ((), (1,)), ((3,), ()), ((4,), (3,)), ((2, 3), ())]


@pytest.mark.parametrize("layout", LAYOUTS)
@settings(max_examples=4)
@given(height=SIDES, width=SIDES)
def test_every_layout_is_resized_as_pillow_does_and_to_the_same_bits_in_a_graph(
    height, width, layout
):
    before, after = layout
    space = pixels(*before, height, width, *after)
    raw = np.random.default_rng(0).integers(256, size=(2, *space.shape), dtype=np.uint8)
    described = ObservationSpec.from_gym("eye", space)
    actual = described.prepared(raw)

    axes = len(before), len(before) + 1
    planes = np.moveaxis(raw[1], axes, (-2, -1)).reshape(-1, height, width)
    resized = [Image.fromarray(p).resize((64, 64), Image.Resampling.BILINEAR) for p in planes]
    np.testing.assert_allclose(actual[1].astype(int), np.stack(resized, -1), atol=1)

    prepare = functools.partial(described.prepared, xp=tf.experimental.numpy)
    traced = tf.function(prepare, input_signature=[tf.TensorSpec([None, *space.shape], tf.uint8)])
    np.testing.assert_array_equal(traced(raw), actual)


@pytest.mark.parametrize("white", [1, 255])
def test_float_images_are_scaled_by_their_bounds(white):
    described = ObservationSpec.from_gym("eye", Box(0, white, (32, 32)))
    assert np.unique(described.prepared(np.full((1, 32, 32), 0.2 * white))).tolist() == [51]


@pytest.mark.parametrize("space", [floats(40, 40), pixels(128), pixels(7, 7, 3), Box(0, 1, (8, 8))])
def test_other_arrays_are_numbers(space):
    assert ObservationSpec.from_gym("x", space).kind == "numbers"


def fields_of(**observations):
    return Fields(Spec.from_gym(observations, Actions.from_gym(floats(1))))


@given(st.integers(-6, 9), st.integers(-1000, 1000))
def test_features_of_any_scale_and_offset_reach_the_model_alike(exponent, offset):
    unit = np.random.default_rng(0).normal(size=500)
    rows = np.stack([unit, (unit + offset) * 10.0**exponent, np.full(500, 7)], 1).astype("f")
    scaler = Scaler(fields_of(x=floats(3)).others)
    scaler.calibrate([{"x": part, "reward": part[:, 0]} for part in np.split(rows, [3, 10])])
    standard = (unit - unit.mean()) / unit.std()
    expected = np.sign(standard) * np.log1p(np.abs(standard))
    result = scaler(tf.constant(rows))
    np.testing.assert_allclose(result, np.stack([expected, expected, 0 * unit], 1), atol=1e-3)


def test_categories_are_one_hot_from_their_start():
    fields = fields_of(a=Discrete(3, start=-1), b=MultiDiscrete([2, 2], start=[5, 0]))
    result = fields.state({"a": tf.constant([1.0]), "b": tf.constant([[5.0, 1.0]])})
    assert (result.numpy() > 0).tolist() == [[0, 0, 1, 1, 0, 0, 1]]


@given(st.sets(st.text() | st.sampled_from(["action", "obs_action", "a/b", "obs_a%2Fb", "valid"])))
def test_any_keys_get_fields_of_their_own(keys):
    fields = set(map(field, keys))
    assert len(fields) == len(keys)
    assert not fields & {"action", "reward", "discount", "valid"}
    assert not any("/" in name for name in fields)
