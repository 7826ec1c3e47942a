"""DreamerV3's pure functions and optimiser rule against float64, eager and compiled."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from dreamer_tf.agents.dreamer.v3 import losses
from dreamer_tf.numerics import kernels, rules
from tests.agents.v3 import reference
from tests.support import relative_error

TWO_HOT = losses.TwoHot(255)


@pytest.fixture(scope="module", params=["eager", "graph", "xla"])
def compiled(request):
    def compile(function):
        wrapped = tf.function(function, jit_compile=request.param == "xla", autograph=False)
        return function if request.param == "eager" else wrapped

    return compile


@pytest.mark.parametrize("rows", [1, 64])
def test_equal_logits_predict_exactly_zero(compiled, rows):
    assert not compiled(TWO_HOT.mean)(tf.zeros([rows, 255])).numpy().any()


def test_the_mean_is_taken_in_raw_units(compiled):
    logits = np.float32([0.1 * np.arange(255), -50 * np.arange(255), np.full(255, -200)])
    logits[2, [127, 254]] = 0, np.log(1e-8)
    expected = [reference.two_hot_mean(row.astype(float)) for row in logits]
    assert expected[2] == pytest.approx(4.85, abs=0.01)
    np.testing.assert_allclose(compiled(TWO_HOT.mean)(logits), expected, rtol=1e-5)


def test_targets_are_interpolated_in_raw_units(compiled):
    loss, logits = compiled(TWO_HOT.loss), np.random.default_rng(0).normal(0, 3, (1, 255))

    @given(st.floats(-(2.0**40), 2.0**40, width=32) | st.sampled_from(TWO_HOT.bins.tolist()))
    def check(target):
        actual = loss(tf.constant(logits, tf.float32), tf.constant([target]))
        assert float(actual[0]) == pytest.approx(
            reference.two_hot_loss(logits[0], target), rel=1e-4
        )

    check()
    assert np.isnan(loss(tf.zeros([3, 255]), tf.constant([np.inf, -np.inf, np.nan]))).all()


def test_the_floor_is_on_each_rows_sum(compiled):
    first = np.float32([[[0.9, 0.1]] * 3, [[0.6, 0.4]] * 3, [[np.nan, 0.5]] * 3])
    actual = compiled(lambda p: losses.floored_kl(p, tf.fill(p.shape, 0.5), 1.0))(first)
    np.testing.assert_allclose(actual, [reference.kl(first[0], 0.5), 1, np.nan], rtol=1e-5)


@pytest.mark.parametrize("size", [1e-3, 1, 6e4])
def test_the_norm_has_its_own_epsilon_and_is_float32(compiled, size):
    values, scale = size * np.float16([[1, -0.5, 0.25]]), np.float32([1, 2, -1])
    actual = compiled(kernels.norm_silu)(values, scale)
    assert relative_error(actual, reference.norm_silu(values.astype(float), scale)) < 1e-3


@given(st.lists(st.floats(-1e3, 1e3, width=32), min_size=1, max_size=50))
def test_percentiles(values):
    actual = losses.percentiles(tf.constant(values), (0.05, 0.95))
    np.testing.assert_allclose(actual, np.percentile(values, [5, 95]), atol=1e-3)


@pytest.mark.parametrize("size", [3e-18, 1e-4, 1e9])
def test_laprop_with_clipping_and_warm_up(compiled, size):
    rng, rule = np.random.default_rng(0), rules.LaProp(clip=0.3, warmup=3)
    weights = [rng.normal(size=(2, 3)).astype("f"), np.zeros(4, "f")]
    step = compiled(lambda gradient, moments, count: rule(gradient, moments, count, 0.1, weights))
    moments, mean, square = [tf.zeros(10)] * 2, 0, 0
    for n in range(1, 7):
        gradient = size * n * rng.normal(size=10)
        actual, moments = step(tf.constant(gradient, tf.float32), moments, tf.constant(n, tf.int64))
        for part, weight in zip(np.split(gradient, [6]), weights, strict=True):
            part /= max(1, np.linalg.norm(part) / (0.3 * max(1e-3, np.linalg.norm(weight))))
        square = 0.999 * square + 0.001 * gradient**2
        mean = 0.9 * mean + 0.1 * gradient / (np.sqrt(square / (1 - 0.999**n)) + 1e-20)
        expected = 0.1 * min(1, (n - 1) / 3) * mean / (1 - 0.9**n)
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-7)
