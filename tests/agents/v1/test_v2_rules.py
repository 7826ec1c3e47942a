"""DreamerV2's rules, as options of v1."""

from types import SimpleNamespace

import numpy as np
import pytest
import scipy.special
import scipy.stats
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from dreamer_tf.agents.dreamer.v1.agent import start_times
from dreamer_tf.agents.dreamer.v1.config import DreamerConfig
from dreamer_tf.agents.dreamer.v1.rssm import Categorical, Gaussian, divergence
from dreamer_tf.errors import UsageError
from dreamer_tf.numerics.distributions import TruncatedNormal
from dreamer_tf.numerics.layers import NormedGRU, seeded
from tests.agents.v1.test_agent import learner_for, random_batch, tiny
from tests.support import noise


class Draws:
    def __init__(self, values):
        self.uniform = lambda shape: tf.constant(values, tf.float32)


@given(st.floats(-1, 1, width=32), st.floats(0.125, 2, width=32))
def test_the_bounded_actor_samples_scipys_truncated_normal(loc, scale):
    shares, ends = np.array([[0.01, 0.3, 0.5, 0.99]]), [[2**-24, 1 - 2**-24]]

    def exact(loc):
        return scipy.stats.truncnorm((-1 - loc) / scale, (1 - loc) / scale, loc, scale)

    with tf.GradientTape() as tape:
        tape.watch(mean := tf.fill([1, 4], loc))
        samples = TruncatedNormal(mean, scale).sample(Draws(shares))
    np.testing.assert_allclose(samples, exact(loc).ppf(shares), atol=2e-5)
    slopes = (exact(loc + 1e-5).ppf(shares) - exact(loc - 1e-5).ppf(shares)) / 2e-5
    np.testing.assert_allclose(tape.gradient(samples, mean), slopes, atol=1e-3)
    choices = TruncatedNormal(tf.fill([1, 2], loc), scale)
    assert (np.abs(choices.sample(Draws(ends))) < 1).all()
    assert float(choices.entropy(None)[0]) == pytest.approx(2 * exact(loc).entropy(), abs=1e-4)
    densities = exact(loc).logpdf([-0.9, 0.2]).sum()
    assert float(choices.log_prob(tf.constant([[-0.9, 0.2]]))[0]) == pytest.approx(densities, 1e-4)


def test_the_bounded_actor_stays_bounded_whatever_its_outputs():
    actor = tiny(action_dist="trunc_normal").behavior.actor
    actor.stack[-1].bias.assign([1e4, -1e4, 1e4, -1e4])
    choices = actor.distribution(tf.zeros([1, 11]))
    np.testing.assert_allclose([choices.mode(None), choices.scale], [[[1, -1]], [[2.1, 0.1]]])


@pytest.mark.parametrize(
    "belief", [Gaussian.from_outputs, lambda x: Categorical.from_outputs(x, 3)]
)
def test_a_balanced_divergence_has_the_value_and_gradients_of_two_weighted_ones(belief):
    q, p = map(tf.Variable, np.random.default_rng(0).standard_normal((2, 4, 6), np.float32))

    def kl(first, second):
        return divergence(belief(first), belief(second), None)

    with tf.GradientTape(persistent=True) as tape:
        actual = divergence(belief(q), belief(p), 0.8)
        expected = 0.8 * kl(tf.stop_gradient(q), p) + 0.2 * kl(q, tf.stop_gradient(p))
    np.testing.assert_allclose(actual, expected, rtol=1e-5)
    gradients = (tape.gradient(loss, [q, p]) for loss in (actual, expected))
    np.testing.assert_allclose(*gradients, atol=1e-5)


def test_categorical_latents_have_their_probabilities_and_scipys_divergence():
    q, p = np.random.default_rng(0).standard_normal((2, 1, 6), np.float32)
    probs = [scipy.special.softmax(x.reshape(2, 3), axis=1) for x in (q, p)]
    many = Categorical.from_outputs(tf.tile(q, [20_000, 1]), 3)
    samples = many.sample(noise().uniform([20_000, 6])).numpy().reshape(-1, 2, 3)
    assert (np.sort(samples) == [0, 0, 1]).all()
    np.testing.assert_allclose(samples.mean(axis=0), probs[0], atol=0.01)
    actual = divergence(*(Categorical.from_outputs(tf.constant(x), 3) for x in (q, p)), None)
    assert float(actual[0]) == pytest.approx(scipy.special.rel_entr(*probs).sum(), rel=1e-5)


def test_the_normalised_gru_matches_its_definition():
    rng = np.random.default_rng(0)
    inputs, state = rng.standard_normal((2, 5, 4), np.float32)
    (gru := NormedGRU(4, **seeded("gru", rng))).build((None, 4))
    for weight in gru.weights:
        weight.assign(rng.normal(size=weight.shape))
    kernel, bias, scale, shift = (weight.numpy().astype(float) for weight in gru.weights)
    raw = np.hstack([inputs, state]) @ kernel + bias
    normed = (raw - raw.mean(1, keepdims=True)) / np.sqrt(raw.var(1, keepdims=True) + 1e-3)
    r, c, g = np.split(normed * scale + shift, 3, axis=1)
    k = scipy.special.expit(g - 1)
    expected = k * np.tanh(scipy.special.expit(r) * c) + (1 - k) * state
    np.testing.assert_allclose(gru(inputs, state), expected, atol=1e-5)


def test_the_slow_value_gives_the_returns_and_is_renewed_by_every_100th_update():
    learner, batch = learner_for(slow_value=True, discount=0.5, reward_loss_scale=3), random_batch()
    agent = learner.agent

    def is_copy():
        pairs = zip(agent.behavior.slow_value.weights, agent.behavior.value.weights, strict=True)
        return all(np.array_equal(*pair) for pair in pairs)

    assert is_copy()
    for head, output in (
        (agent.reward, 0),
        (agent.behavior.value, 1),
        (agent.behavior.slow_value, 6),
    ):
        head.stack[-1].kernel.assign(np.zeros((8, 1)))
        head.stack[-1].bias.assign([output])
    metrics, constant = learner.update(batch), 0.5 * np.log(2 * np.pi)
    expected = -0.5 * 6, 0.5 * (1 - 3) ** 2 + constant
    assert (metrics["actor_loss"], metrics["value_loss"]) == pytest.approx(expected, rel=1e-5)
    errors = 0.5 * batch["reward"] ** 2 + constant
    assert metrics["reward_loss"] == pytest.approx(3 * errors.mean(), rel=1e-5)
    renewals = []
    for number in (20, 50, 99, 100, 101, 200):
        agent.behavior.value_optimizer.restore(
            agent.behavior.value_optimizer.state() | {"count": number - 1}
        )
        learner.update(batch)
        renewals += [number] * is_copy()
    assert renewals == [100, 200]


@given(st.integers(1, 20), st.data())
def test_every_row_has_the_same_chance_to_start_a_rollout(length, data):
    count, chosen = data.draw(st.integers(1, length)), []
    for draw in range(length):
        times = start_times(length, count, SimpleNamespace(integers=lambda *_, n=draw: n)).numpy()
        assert len({*times}) == count
        chosen += list(times)
    assert np.bincount(chosen).tolist() == [count] * length


def test_the_entropy_bonus_grows_with_the_spread_of_the_returns():
    def actor_loss(actent, gain):
        learner = learner_for(action_dist="auto", actent=actent, discount=0)
        head = learner.agent.reward.stack[-1]
        head.kernel.assign(gain * head.kernel)
        metrics = learner.update(random_batch())
        return metrics["actor_loss"], metrics["action_ent"]

    (plain, entropy), (with_bonus, _) = actor_loss(0, 0), actor_loss(0.1, 0)
    assert plain - with_bonus == pytest.approx(0.1 * entropy, rel=1e-4)
    small, large = (actor_loss(0, gain)[0] - actor_loss(0.1, gain)[0] for gain in (1e3, 1e4))
    assert large == pytest.approx(10 * small, rel=1e-2)
    assert small > entropy


def test_one_class_is_refused():
    with pytest.raises(UsageError, match="at least 2, or 0"):
        DreamerConfig.from_values({"stoch_classes": 1})
