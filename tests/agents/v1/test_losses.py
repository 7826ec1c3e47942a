import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from dreamer_tf.agents.dreamer.agent import lambda_returns
from dreamer_tf.agents.dreamer.v1.networks import gaussian_loss


@given(horizon=st.integers(2, 9), mixing=st.floats(0, 1), seed=st.integers(0, 99))
def test_lambda_returns_are_the_weighted_mean_of_n_step_returns(horizon, mixing, seed):
    rewards, values, discounts = np.random.default_rng(seed).random((3, horizon, 2), np.float32)

    def n_step(t, n):
        alive = np.cumprod([np.ones(2), *discounts[t : t + n]], axis=0)
        return (alive[:-1] * rewards[t : t + n]).sum(0) + alive[-1] * values[t + n]

    expected = [
        sum((1 - mixing) * mixing ** (n - 1) * n_step(t, n) for n in range(1, horizon - 1 - t))
        + mixing ** (horizon - 2 - t) * n_step(t, horizon - 1 - t)
        for t in range(horizon - 1)
    ]
    actual = lambda_returns(*map(tf.constant, (rewards[:-1], values, discounts[:-1])), mixing)
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_a_perfect_image_costs_the_constant_alone():
    image = tf.ones([1, 1, 64, 64, 3])
    assert float(gaussian_loss(image, image)[0, 0]) == pytest.approx(11_292, abs=0.1)
