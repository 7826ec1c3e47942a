"""Ordinary values pass unchanged, a glitch does little, and a hazard that recurs counts."""

import numpy as np
import pytest
from gymnasium.spaces import Box
from hypothesis import given
from hypothesis import strategies as st

from dreamer_tf.replay.bounds import OutlierBounds
from dreamer_tf.runs import trees


def noise(count=400, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, count).astype(np.float32)


def fitted(values, name="x", factor=1e4, spaces=None):
    """The bounds after episodes of 50 steps, and their warnings."""
    values, warnings = np.float32(values), []
    bounds = OutlierBounds(factor, spaces, warnings.append)
    for start in range(0, len(values), 50):
        bounds.add({name: values[start : start + 50]}, f"episode {start // 50}")
    return bounds, warnings


@given(
    st.integers(0, 399),
    st.floats(3, 38),
    st.sampled_from([-1, 1]),
    st.sampled_from(["x", "reward"]),
)
def test_a_lone_glitch_is_named_and_keeps_its_sign_and_its_rank(at, exponent, sign, name):
    values = noise()
    values[at] = sign * 10**exponent
    bounds, [warning] = fitted(values, name)
    read = bounds.bounded(name, values)
    np.testing.assert_array_equal(np.delete(read, at), np.delete(values, at))
    assert read[at] == 2 * sign
    assert f"episode {at // 50}, {name} is {values[at]:.3g} in row {at % 50}" in warning


@given(st.integers(0, 1000), st.sampled_from(["x", "reward"]))
def test_ordinary_values_pass_unchanged(seed, name):
    rng, steps = np.random.default_rng(seed), np.arange(400)
    for values in (
        1e6 * noise(seed=seed) ** 2,
        1e6 * (steps % 10 == 3),  # Sparse.
        np.where(steps == 333, 100, -0.01),  # The mountain car's flag.
        np.where(steps >= 300, 100, 1e-6) * noise(seed=seed),
        1.05**steps,  # Growth.
        1e18 + steps,  # A clock in nanoseconds.
        np.where(steps % 2, 65535, rng.uniform(1, 4, 400)),  # A lidar with no hit.
        rng.lognormal(0, 1, 400),
    ):
        bounds, warnings = fitted(values := np.float32(values), name)
        assert (bounds.bounded(name, values) is values, warnings) == (True, [])


def test_a_reading_within_declared_bounds_is_no_outlier():
    values = np.stack([noise()] * 3, axis=1)
    values[7] = 2e4
    high = np.float32([5e4, 1e3, np.finfo(np.float32).max])
    bounds, [warning] = fitted(values, spaces={"x": Box(-high, high)})
    assert bounds.bounded("x", values)[7].tolist() == [2e4, 2, 2]
    assert "entry 1 of x is 2e+04 in row 7" in warning


@pytest.mark.parametrize(
    ("penalty", "read"), [(-1e3, [-2, -20, -200, -1e3]), (-1e30, [-2, -20, -200, -2e3, -1e4, -1e4])]
)
def test_a_penalty_counts_for_more_each_time_that_it_recurs(penalty, read):
    for times, expected in enumerate(read, start=1):
        bounds, _ = fitted([*np.ones(99), penalty] * times, "reward")
        assert bounds.bounded("reward", np.float32([penalty, 1e9])).tolist() == [expected, 2]


def test_a_burst_within_one_episode_is_a_single_glitch():
    bounds, _ = fitted([*noise(110), *[1e9] * 5, *noise(100)], "reward")
    assert bounds.bounded("reward", np.float32([1e9])) == 2


@pytest.mark.parametrize("name", ["x", "reward"])
def test_a_sparse_entry_takes_its_size_from_three_episodes_and_not_from_a_burst(name):
    burst = [*np.zeros(45), *[1e15] * 5]
    read = [
        fitted([*np.zeros(100), *burst * n], name)[0].bounded(name, np.float32([1e15]))
        for n in (1, 3)
    ]
    assert read == [2, np.float32(1e15)]


def test_a_simulation_that_blows_up_raises_no_threshold():
    bounds, _ = fitted([*noise(), *10.0 ** np.arange(1, 30)])
    assert bounds.limits["x"].threshold == 100


def test_the_factor_0_bounds_nothing_and_no_factor_hides_a_fault():
    values = np.float32([*noise(), 1e30, np.inf, np.nan])
    assert fitted(values, factor=0)[0].bounded("x", values) is values
    np.testing.assert_array_equal(fitted(values)[0].bounded("x", values)[-3:], [2, np.inf, np.nan])


def test_the_limits_survive_a_checkpoint(tmp_path):
    before, _ = fitted([*100 * noise(49), 1e9] * 3, "reward")
    trees.write(tmp_path / "state.npz", 1, before.state())
    after = OutlierBounds.from_state(trees.read(tmp_path / "state.npz"))
    assert after.bounded("reward", np.float32([1e4, -1e9, 1e9])).tolist() == [1e4, -256, 25600]


def test_only_the_first_outliers_are_named():
    _, warnings = fitted([*noise(49), 1e9] * 30)
    assert (len(warnings), "No more are listed" in warnings[-1]) == (10, True)
