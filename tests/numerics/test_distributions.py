import math

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
from hypothesis import given
from hypothesis import strategies as st

from dreamer_tf.numerics.distributions import ClippedTanh, OneHot, TanhNormal
from dreamer_tf.numerics.noise import Noise
from tests.support import ConstantNoise, noise


def log_density(x, loc, scale):
    """Of tanh(x), in float64."""
    normal = -0.5 * ((x - loc) / scale) ** 2 - np.log(scale * math.sqrt(2 * math.pi))
    return normal + 2 * np.log(np.cosh(x))


@given(st.floats(-80, 80, width=32))
def test_log_jacobian_matches_float64(x):
    actual = ClippedTanh().forward_log_det_jacobian(tf.constant(x), event_ndims=0)
    assert float(actual) == pytest.approx(-2 * math.log(math.cosh(x)), rel=1e-5, abs=1e-6)


@pytest.mark.parametrize("dtype", [tf.float32, tf.float16, tf.bfloat16])
def test_inverse_is_finite_at_saturation_and_undefined_beyond(dtype):
    inverse = ClippedTanh().inverse(tf.constant([-1, 0.5, 1, 1.5], dtype)).numpy().astype(float)
    edge = math.atanh(1 - 2**-24)
    np.testing.assert_allclose(inverse, [-edge, math.atanh(0.5), edge, np.nan], rtol=1e-2)


@pytest.mark.parametrize("xla", [False, True])
def test_log_prob_of_given_actions(xla):
    actions = np.array([[0.3, -0.9], [1.0, -1.0]], np.float32)
    compute = tf.function(
        lambda a: TanhNormal(tf.fill([2, 2], 0.5), tf.fill([2, 2], 2.0)).log_prob(a),
        jit_compile=xla,
    )
    raw = np.arctanh(np.clip(actions.astype(float), -1 + 2**-24, 1 - 2**-24))
    np.testing.assert_allclose(compute(actions), log_density(raw, 0.5, 2).sum(1), rtol=1e-4)


@pytest.mark.parametrize(("loc", "scale"), [(0.0, 0.3), (1.0, 5.0), (30.0, 1.0)])
def test_entropy_matches_quadrature_even_when_every_action_is_saturated(loc, scale):
    z, weights = np.polynomial.hermite_e.hermegauss(200)
    expected = -(weights * log_density(loc + scale * z, loc, scale)).sum() / weights.sum()
    entropy = TanhNormal(tf.fill([500, 1], loc), tf.fill([500, 1], scale)).entropy(noise())
    assert np.mean(entropy) == pytest.approx(expected, abs=0.02 * max(1, scale))


def test_each_row_gets_its_own_likeliest_sample():
    loc = np.linspace(-1, 1, 16, dtype=np.float32)[:, None] * np.ones(2, np.float32)
    raw = loc[:, None] + 0.4 * noise().normal([16, 100, 2]).numpy()
    best = log_density(raw.astype(float), loc[:, None], 0.4).sum(-1).argmax(1)
    mode = TanhNormal(tf.constant(loc), tf.fill([16, 2], 0.4)).mode(noise())
    assert len(set(best)) > 8
    np.testing.assert_allclose(mode, np.tanh(raw[np.arange(16), best]), atol=1e-6)


def test_one_hot_samples_follow_the_probabilities():
    probs = np.array([0.7, 0.2, 0.1], np.float32)
    distribution = OneHot(tf.tile(np.log(probs)[None], [20_000, 1]))
    samples = distribution.sample(noise()).numpy()
    assert set(samples.flat) == {0, 1}
    np.testing.assert_allclose(samples.mean(0), probs, atol=0.01)
    assert distribution.mode(noise())[0].numpy().tolist() == [1, 0, 0]
    assert float(distribution.entropy(noise())[0]) == pytest.approx(-(probs * np.log(probs)).sum())


def test_one_hot_samples_have_the_gradient_of_the_softmax():
    probs = np.array([0.7, 0.2, 0.1], np.float32)
    logits = tf.Variable(np.log(probs)[None])
    with tf.GradientTape() as tape:
        second = OneHot(logits).sample(ConstantNoise(None))[0, 1]
    expected = probs[1] * (np.eye(3)[1] - probs)
    np.testing.assert_allclose(tape.gradient(second, logits)[0], expected, rtol=1e-5)


def test_a_nan_logit_gives_a_nan_sample():
    assert np.isnan(OneHot(tf.constant([[0.0, np.nan]])).sample(noise())).any()


def test_noise_is_the_same_under_xla_and_differs_between_draws():
    def draws(key):
        source = Noise(key)
        return tf.stack([source.normal([7, 9]), source.normal([7, 9]), source.uniform([7, 9])])

    key = tf.constant([2**61, 7], tf.int64)
    plain = draws(key).numpy()
    np.testing.assert_allclose(tf.function(draws, jit_compile=True)(key), plain, atol=1e-4)
    assert not set(plain[0].flat) & set(plain[1].flat)


def test_normal_noise_has_the_moments_of_a_gaussian():
    draws = noise().normal([400_000]).numpy().astype(float)
    assert [np.mean(draws**k) for k in (1, 2, 3, 4)] == pytest.approx([0, 1, 0, 3], abs=0.03)


@pytest.mark.parametrize("xla", [False, True])
def test_saturated_actions_have_finite_log_probabilities_and_live_gradients(xla):
    def with_slope(log_prob):
        @tf.function(jit_compile=xla)
        def compute(loc):
            value = log_prob(TanhNormal(loc, tf.ones_like(loc)))
            return value, tf.gradients(value, loc)[0]

        return [result.numpy() for result in compute(tf.constant([[20.0, -20.0]]))]

    actions, edge = tf.constant([[1.0, -1.0]]), math.atanh(1 - 2**-24)
    value, slope = with_slope(lambda policy: policy.log_prob(actions))
    assert value == pytest.approx(2 * log_density(edge, 20, 1), rel=1e-4)
    np.testing.assert_allclose(slope, [[edge - 20, 20 - edge]], rtol=1e-4)
    # Own samples are exactly ±1 too, and the entropy still pulls their mean back.
    assert (TanhNormal(20 * actions, actions**2).sample(noise()) == actions).numpy().all()
    np.testing.assert_allclose(
        with_slope(lambda policy: policy.entropy(noise()))[1], [[-2, 2]], 1e-4
    )

    stock = tfp.bijectors.Tanh()(tfp.distributions.Normal(20 * actions, 1.0))
    assert not np.isfinite(stock.log_prob(actions)).any()
