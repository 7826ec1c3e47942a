"""The description of spaces, checked against Gymnasium's own `contains`, `sample` and batches."""

import json

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from gymnasium.vector.utils import batch_space, iterate
from hypothesis import given
from hypothesis import strategies as st

from dreamer_tf.envs.actions import Actions
from dreamer_tf.envs.spaces import at, leaves
from dreamer_tf.envs.spec import ObservationSpec, Spec
from dreamer_tf.envs.wrappers import VectorActions
from dreamer_tf.errors import UsageError
from dreamer_tf.runs import migrations
from tests.own_envs import floats, pixels

SHAPES = st.sampled_from([(1,), (3,), (2, 2)])
STARTS = st.integers(-3, 3)


@st.composite
def boxes(draw):
    shape, low = draw(SHAPES | st.just(())), draw(STARTS)
    dtype = draw(st.sampled_from([np.float32, np.float64, np.int32]))
    widths = draw(st.integers(0, 9)) + np.arange(np.prod(shape)).reshape(shape)
    return Box(np.full(shape, low, dtype), np.array(low + widths, dtype), shape, dtype)


@st.composite
def multi_discretes(draw):
    counts = np.resize(draw(st.lists(st.integers(1, 5), min_size=1, max_size=4)), draw(SHAPES))
    return MultiDiscrete(counts, start=draw(STARTS) * counts)


def nested(arrays):
    def containers(inner):
        names = st.sampled_from(["0", "a", "b/c"])
        named = st.dictionaries(names, inner, min_size=1).map(lambda d: Dict(list(d.items())))
        return named | st.lists(inner, min_size=1, max_size=3).map(Tuple)

    return st.recursive(arrays, containers, max_leaves=5)


CHOICES = st.builds(Discrete, st.integers(1, 6), start=STARTS) | multi_discretes()
ARRAYS = boxes() | CHOICES | SHAPES.map(MultiBinary)
IMAGES = st.sampled_from([pixels(20, 30, 3), pixels(4, 16, 16), Box(0, 1, (32, 32))])


class Echo(gym.Env):
    """Keeps the last action."""

    def __init__(self, action_space):
        self.action_space, self.observation_space = action_space, floats(1)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, "f"), {}

    def step(self, action):
        self.last = action
        return np.zeros(1, "f"), 0.0, False, False, {}


@given(st.dictionaries(st.text(), ARRAYS | IMAGES), nested(ARRAYS))
def test_a_spec_survives_json(observations, actions):
    spec = Spec.from_gym(observations, actions)
    assert Spec.from_json(json.loads(json.dumps(spec.to_json(), allow_nan=False))) == spec


@pytest.mark.filterwarnings("ignore:.*Casting input")  # Gymnasium, on a Box of the shape ().
@given(nested(ARRAYS), st.sampled_from([1, 100]))
def test_any_vectors_become_actions_that_the_space_contains(space, scale):
    actions, batched = Actions.from_gym(space), batch_space(space, 7)
    vectors = scale * np.random.default_rng(0).normal(size=(7, actions.size)).astype("f")
    assert batched.contains(actions.in_units(vectors))

    with VectorActions(Echo(space)) as env:
        env.reset()
        env.step(vectors[0])
        assert space.contains(env.unwrapped.last)


@given(nested(ARRAYS))
def test_sampled_actions_survive_flat_vectors(space):
    actions, batched = Actions.from_gym(space), batch_space(space, 7)
    batched.seed(0)
    vectors = actions.as_vectors(values := batched.sample())
    assert (vectors.shape, vectors.dtype) == ((7, actions.size), np.float32)
    for path, _ in leaves(space):
        again = at(actions.in_units(vectors), path)
        np.testing.assert_allclose(again, at(values, path), atol=1e-5, strict=True)


@given(nested(CHOICES))
def test_branches_are_one_hot_as_in_gymnasium(space):
    batched = batch_space(space, 3)
    batched.seed(0)
    values = batched.sample()
    expected = [gym.spaces.flatten(space, each) for each in iterate(batched, values)]
    np.testing.assert_array_equal(Actions.from_gym(space).as_vectors(values), expected)


def test_continuous_entries_come_before_branches():
    space = Dict(fire=MultiBinary(1), gear=Discrete(3, start=1), move=Tuple([Box(0, 10, (2,))]))
    action = {"fire": [[1]], "gear": [1], "move": ([[5, 10]],)}
    assert Actions.from_gym(space).as_vectors(action).tolist() == [[0, 1, 0, 1, 1, 0, 0]]
    joined = Actions.from_sizes(1, [2, 3]).in_units(np.float32([[-0.5, 0, 1, 0, 0, 1]]))
    assert joined.tolist() == [[-0.5, 1, 2]]


def test_random_actions_are_uniform_among_the_allowed():
    actions = Actions.from_gym(Dict(a=Discrete(3), b=floats(1), c=MultiDiscrete([2, 2])))
    mask = actions.flat_mask({"a": [1, 0, 1], "b": None, "c": ([0, 1], [1, 1])})
    assert mask.tolist() == actions.flat_mask(np.int8([1, 0, 1, 0, 1, 1, 1])).tolist()
    rng = np.random.default_rng(0)
    means = actions.random(4000, rng, np.tile(mask, (4000, 1))).mean(axis=0)
    assert means == pytest.approx([0, 0.5, 0, 0.5, 0, 1, 0.5, 0.5], abs=0.04)
    assert means[[2, 4]].tolist() == [0, 0]
    with pytest.raises(UsageError, match="mask has 3 entries, not 7"):
        actions.flat_mask([1, 1, 1])


@given(ARRAYS)
def test_features_are_flat_as_in_gymnasium(space):
    space.seed(0)
    batch, described = [space.sample() for _ in range(3)], ObservationSpec.from_gym("x", space)
    expected = [gym.spaces.flatten(space, each) for each in batch]
    np.testing.assert_array_equal(described.features(batch), expected)
    np.testing.assert_array_equal(described.features(batch[0]), expected[0])


@pytest.mark.parametrize("space", [Text(3), Tuple([]), Dict({1: Discrete(2)}), Dict(a=Text(3))])
def test_actions_that_no_vector_describes_are_refused(space):
    with pytest.raises(UsageError, match="is not supported"):
        Actions.from_gym(space)


def test_only_what_weights_depend_on_must_match():
    def spec(eye=(20, 30, 3), actions=None, **options):
        return Spec.from_gym({"eye": pixels(*eye)}, actions or Box(-1, 1, (2,)), **options)

    spec().require_compatible(spec((3, 90, 90), Box(0, 5, (2,))), "theirs has")
    hybrid = spec(actions=Tuple([floats(2), Discrete(2)]))
    for other in (spec((20, 30, 1)), spec(actions=Discrete(2)), spec(sides=None), hybrid):
        with pytest.raises(
            UsageError, match=r"eye \[64, 64, 3\] and the actions \[2\], but theirs"
        ):
            spec().require_compatible(other, "theirs has")


def test_each_systems_old_description_becomes_a_spec():
    actions = {"shape": [], "dtype": "int64", "low": [0.0], "high": [1.0], "counts": [2]}
    image = {"kind": "image", "shape": [3, 20, 30], "dtype": "uint8", "height_axis": 1}
    state = {"kind": "numbers", "shape": [2], "dtype": "float32", "sides": [64, 64]}
    spaces = {"eye": pixels(3, 20, 30), "x": floats(2)}

    old = {"sensors": {"eye": image, "x": state}, "actions": actions}
    upgraded = migrations._agent_spec(old)
    assert Spec.from_json(upgraded) == Spec.from_gym(spaces, Discrete(2))

    boxes = {
        "eye": {"shape": [3, 20, 30], "dtype": "uint8", "bounds": None, "image": image},
        "x": {"shape": [2], "dtype": "float32", "bounds": None},
    }
    upgraded = migrations._trial_spec({"observations": boxes, "actions": actions})
    assert Spec.from_json(upgraded) == Spec.from_gym(spaces, Discrete(2), sides=None)

    sensors = [{"shape": [20, 30, 3], "dtype": "float32", "is_goal": True}]
    old = {"sensors": sensors, "continuous": 2, "branches": [3], "env_actions": None}
    camera = ObservationSpec("image", (20, 30, 3), white=1, is_goal=True)
    expected = Spec({"0": camera}, Actions.from_sizes(2, [3]), has_mask=True)
    assert Spec.from_json(migrations._behavior_spec(old)) == expected
