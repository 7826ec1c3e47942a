import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from dreamer_tf.numerics import rules
from dreamer_tf.numerics.optimizer import LossScale, Optimizer

CLIPS = {xla: tf.function(rules.clip_by_norm, jit_compile=xla) for xla in (False, True)}


def make_weights():
    rng = np.random.default_rng(0)
    shapes = {"encoder/h1/kernel": (3, 4), "encoder/h1/bias": (4,), "reward/h0/kernel": (2, 2)}
    return {name: keras.Variable(rng.normal(size=s).astype("f")) for name, s in shapes.items()}


def stepper(optimizer, loss):
    @tf.function
    def step():
        proposal = optimizer.propose(loss())
        writes = optimizer.weight_writes(proposal) + optimizer.state_writes(proposal)
        for variable, value in writes:
            variable.assign(value)

    return step


def quartic(weights):
    return tf.reduce_sum([tf.reduce_sum((w.value - 1) ** 4) for w in weights.values()])


@pytest.mark.parametrize("clip", [0.0, 2.0])
@pytest.mark.parametrize("float16", [False, True])
def test_matches_keras_adam(clip, float16):
    ours, theirs = make_weights(), make_weights()
    step = stepper(
        Optimizer("model", ours, 0.05, clip=clip, float16=float16), lambda: quartic(ours)
    )
    stock = keras.optimizers.Adam(0.05, global_clipnorm=clip or None)
    for _ in range(20):
        step()
        with tf.GradientTape() as tape:
            loss = quartic(theirs)
        stock.apply(tape.gradient(loss, list(theirs.values())), list(theirs.values()))
    for name in ours:
        np.testing.assert_allclose(ours[name].numpy(), theirs[name].numpy(), atol=2e-5)


def test_decay_shrinks_the_weights_whose_name_matches():
    weights, before = make_weights(), make_weights()
    optimizer = Optimizer("model", weights, 0.0, decay=0.25, decay_pattern="^model/enc.*kernel")
    stepper(optimizer, lambda: quartic(weights))()
    shares = [np.mean(weights[name].numpy() / before[name].numpy()) for name in weights]
    assert shares == pytest.approx([0.75, 1, 1])


@pytest.mark.parametrize("xla", [False, True])
@given(exponent=st.integers(-12, 37), seed=st.integers(0, 99))
def test_clipping_matches_float64_at_any_size(xla, exponent, seed):
    gradient = (np.random.default_rng(seed).normal(size=16) * 10.0**exponent).astype(np.float32)
    clipped, norm = CLIPS[xla](gradient, 100.0)
    exact = np.linalg.norm(gradient.astype(float))
    assert float(norm) == pytest.approx(exact, rel=1e-5)
    np.testing.assert_allclose(clipped, gradient.astype(float) * min(1, 100 / exact), rtol=1e-5)


@pytest.mark.parametrize(("entry", "expected"), [(0.0, 0.0), (3e38, 50.0)])
def test_clipping_at_the_ends_of_float32(entry, expected):
    clipped, _ = rules.clip_by_norm(tf.fill([4], entry), 100.0)
    np.testing.assert_allclose(clipped, expected, rtol=1e-6)


def test_loss_scale_halves_doubles_and_stays_within_bounds():
    scaling = LossScale(dynamic=True)

    @tf.function
    def adjust(finite, times):
        for _ in tf.range(times):
            for variable, value in scaling.adjusted(finite):
                variable.assign(value)

    def after(finite, times):
        adjust(tf.constant(finite), tf.constant(times))
        return float(scaling.scale)

    assert after(True, 1999) == 2**15
    assert after(False, 1) == 2**14
    assert after(True, 1999) == 2**14
    assert after(True, 1) == 2**15
    assert after(True, 30_000) == 2**24
    assert after(False, 200) == 2**-10
    assert int(scaling.overflows) == 201
