import math

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
from hypothesis import given
from hypothesis import strategies as st

from dreamer_tf.numerics.distributions import ClippedTanh, Hybrid, Normal, OneHot, TanhNormal
from dreamer_tf.numerics.noise import Noise
from tests.support import ConstantNoise, noise


def log_density(x, loc, scale):
    """Of tanh(x), in float64."""
    normal = -0.5 * ((x - loc) / scale) ** 2 - np.log(scale * math.sqrt(2 * math.pi))
    return normal + 2 * np.log(np.cosh(x))


@given(st.floats(-80, 80, width=32))
def test_log_jacobian_matches_float64(x):
    actual = ClippedTanh().forward_log_det_jacobian(tf.constant(x))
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


@pytest.mark.parametrize("dtype", [tf.float32, tf.float16, tf.bfloat16])
def test_forbidden_choices_have_no_probability_entropy_or_gradient(dtype):
    rng = np.random.default_rng(0)
    mask = rng.integers(2, size=(400, 5)).astype(np.float32)
    mask[:, [0, 3]] = np.maximum(mask[:, [0, 3]], 1 - mask[:, [1, 4]])
    logits = tf.constant(np.where(mask, rng.normal(0, 3, mask.shape), 6e4), dtype)
    with tf.GradientTape() as tape:
        tape.watch(logits)
        choices = OneHot(logits, (3, 2), tf.constant(mask))
        samples, entropy = choices.sample(noise()), choices.entropy(noise())
        total = choices.log_prob(samples) + entropy
    weights = mask * np.exp(mask * logits.numpy().astype(float))
    probs = np.hstack([part / part.sum(1, keepdims=True) for part in np.hsplit(weights, [3])])
    np.testing.assert_allclose(choices.probs(), probs, rtol=1e-5)
    np.testing.assert_allclose(entropy, -(probs * np.log(probs + 1 - mask)).sum(1), atol=1e-5)
    gradient = tape.gradient(total, logits).numpy().astype(float)
    assert np.isfinite(gradient).all()
    assert gradient.any()
    assert not np.stack([samples, choices.mode(noise()), gradient])[:, mask == 0].any()


@pytest.mark.parametrize("xla", [False, True])
def test_an_empty_mask_harms_nothing_and_no_logit_is_too_low_to_be_allowed(xla):
    @tf.function(jit_compile=xla)
    def compute(logits):
        choices = OneHot(logits, mask=tf.constant([[0.0, 0.0], [0.0, 1.0]]))
        total = choices.entropy(noise()) + choices.log_prob(samples := choices.sample(noise()))
        return samples, choices.probs(), tf.gradients(2.0**24 * total, logits)[0]

    samples, probs, gradient = compute(tf.constant([[1.0, 2.0], [0.0, -1e12]]))
    np.testing.assert_array_equal(tf.reduce_sum(samples, axis=1), [1, 1])
    np.testing.assert_array_equal(probs, [[0.5, 0.5], [0, 1]])
    np.testing.assert_array_equal(gradient, np.zeros((2, 2)))


def test_a_hybrid_action_has_the_density_and_entropy_of_its_independent_parts():
    loc, scale = tf.constant([[0.5, -1.0]] * 9), tf.constant([0.3, 2.0])
    logits = tf.constant([[0.0, 1.0, 2.0]] * 9)
    whole = Hybrid(Normal(loc, scale), OneHot(logits))
    values, choices = np.hsplit((actions := whole.sample(noise())).numpy(), [2])
    gaussian = tfp.distributions.MultivariateNormalDiag(loc, scale)
    branch = tfp.distributions.OneHotCategorical(logits)
    expected = gaussian.log_prob(values) + branch.log_prob(choices.astype(np.int32))
    np.testing.assert_allclose(whole.log_prob(actions), expected, rtol=1e-5)
    np.testing.assert_allclose(whole.entropy(noise()), gaussian.entropy() + branch.entropy(), 1e-5)
    assert whole.mode(noise())[0].numpy().tolist() == [0.5, -1, 0, 0, 1]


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
