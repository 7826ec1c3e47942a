"""The staged update, on an agent that is small enough to follow by hand."""

import functools
import itertools

import numpy as np
import pytest
import tensorflow as tf

from dreamer_tf.errors import NumericalFault
from dreamer_tf.guard.update.learner import Learner
from dreamer_tf.guard.update.watched import Watched, weights_of
from dreamer_tf.numerics import runtime
from dreamer_tf.numerics.layers import Dense
from dreamer_tf.numerics.optimizer import Optimizer
from tests.faults import stored
from tests.support import flat

pytestmark = pytest.mark.grappler  # Its rewrites could hide a NaN.
slow = functools.partial(pytest.param, marks=pytest.mark.slow)

HEALTHY = {"x": np.full((4, 1), 0.5, np.float32)}


class Line(Watched):
    def __init__(self, name):
        super().__init__(name)
        self.layer = Dense(1, kernel_initializer="ones", name="h")
        self(tf.zeros([1, 1]))

    def call(self, x):
        return tf.cast(self.layer(x), tf.float32)


class TwoStages:
    """A critic, a copy of it, and an actor that learns from the critic's new weights."""

    def __init__(self, float16):
        self.modules = self.critic, self.actor, self.copy = [
            *map(Line, ["critic", "actor", "copy"])
        ]
        self.optimizers = [
            Optimizer(m.name, weights_of([m]), 0.1, clip=1, float16=float16)
            for m in self.modules[:2]
        ]
        # Faults are switched on at run time: added to a loss, or multiplied into a gradient.
        self.loss_offset, self.gradient_factor = tf.Variable(0.0), tf.Variable(1.0)

    def update(self, step, batch):
        @tf.custom_gradient
        def spoiled(x):
            return x, lambda upstream: upstream * factor

        factor = self.gradient_factor.read_value()
        critic_loss = tf.reduce_mean(tf.tanh(self.critic(batch["x"])))
        step.minimize(self.optimizers[0], {"critic_loss": critic_loss})
        with step.staged():
            value = tf.reduce_mean(self.critic(self.actor(batch["x"])))
            step.assign(self.copy.layer.kernel, self.critic.layer.kernel.value)
        step.minimize(self.optimizers[1], {"actor_loss": spoiled(value) / 8 + self.loss_offset})
        return {"value": value}


@functools.cache
def compiled_once(precision, xla, mode):
    runtime.set_precision(precision)
    learner = Learner(TwoStages(precision == "16"), seed=0, xla=xla, mode=mode)
    return learner, learner.state()


def fresh(precision, xla=False, mode="guard"):
    learner, state = compiled_once(precision, xla, mode)
    learner.restore(state)
    learner.agent.loss_offset.assign(0), learner.agent.gradient_factor.assign(1)
    return learner


def assert_refused(learner, batch, culprit):
    before = stored(learner)
    with pytest.raises(NumericalFault, match=f"{culprit} is not finite"):
        learner.update(batch)
    assert stored(learner) == before


every_mode = pytest.mark.parametrize(
    ("precision", "xla"),
    [(p, False) for p in ("32", "16", "bf16")] + [slow(p, True) for p in ("32", "16", "bf16")],
)


@every_mode
def test_a_later_stage_reads_the_staged_weights(precision, xla):
    learner = fresh(precision, xla)
    metrics = learner.update(HEALTHY)
    # Adam's first step moves each weight by the learning rate: the critic becomes 0.9 x - 0.1.
    assert metrics["value"] == pytest.approx(0.9 * 0.5 - 0.1, rel=0.02)
    assert [w.numpy().item() for w in learner.weights.values()] == pytest.approx(
        [0.9, -0.1, 0.9, -0.1, 0.9, 0.0], rel=1e-3
    )


@every_mode
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_fault_anywhere_changes_nothing(precision, xla, bad):
    assert_refused(fresh(precision, xla), {"x": HEALTHY["x"] * bad}, "the batch's x")

    learner = fresh(precision, xla)
    learner.agent.critic.layer.bias.assign([bad])  # The tanh behind it would hide an infinity.
    assert_refused(learner, HEALTHY, "the output of critic")

    learner = fresh(precision, xla)
    learner.agent.loss_offset.assign(bad)  # In the last stage, after a sound first one.
    assert_refused(learner, HEALTHY, "actor_loss")

    learner = fresh(precision, xla)
    learner.agent.optimizers[1].moments[1].assign([bad, 0])
    assert_refused(learner, HEALTHY, "the step of the actor optimiser")


@pytest.mark.parametrize("precision", ["32", "bf16"])
def test_without_loss_scaling_a_bad_gradient_is_a_fault(precision):
    learner = fresh(precision)
    learner.agent.gradient_factor.assign(np.inf)
    assert_refused(learner, HEALTHY, "the gradient of the actor optimiser")


def test_a_huge_finite_gradient_is_clipped():
    learner = fresh("32")
    learner.agent.gradient_factor.assign(1e25)
    assert learner.update(HEALTHY)["actor_grad_norm"] == pytest.approx(
        1e25 / 8 * 0.9 * 1.25**0.5, 1e-3
    )
    assert learner.agent.actor.layer.kernel.numpy().item() == pytest.approx(0.9, rel=1e-3)


@pytest.mark.parametrize("xla", [False, slow(True)])
def test_overflow_skips_one_optimiser_and_is_a_fault_at_the_floor(xla):
    learner = fresh("16", xla)
    learner.agent.gradient_factor.assign(np.inf)
    for _ in range(25):
        learner.update(HEALTHY)
    assert learner.agent.actor.layer.kernel.numpy().item() == 1
    assert learner.agent.critic.layer.kernel.numpy().item() < 0
    assert learner.scaling_metrics() == {
        "critic_loss_scale": 2**15,
        "critic_overflows": 0,
        "actor_loss_scale": 2**-10,
        "actor_overflows": 25,
    }
    assert_refused(learner, HEALTHY, "the gradient of the actor optimiser")


def test_strict_lets_routine_overflow_pass_and_raises_in_check_numerics_at_the_floor():
    learner = fresh("16", mode="strict")
    learner.agent.gradient_factor.assign(np.inf)
    for _ in range(25):
        learner.update(HEALTHY)
    assert learner.scaling_metrics()["actor_overflows"] == 25
    before = stored(learner)
    with pytest.raises(NumericalFault, match="gradient") as refusal:
        learner.update(HEALTHY)
    assert "CheckNumerics" in refusal.value.__context__.message
    assert stored(learner) == before


def test_off_trains_on_a_nan_but_still_scales_the_loss():
    learner = fresh("32", mode="off")
    learner.update({"x": HEALTHY["x"] * np.nan})
    assert np.isnan(learner.agent.critic.layer.kernel.numpy())

    learner = fresh("16", mode="off")
    learner.agent.gradient_factor.assign(np.inf)
    learner.update(HEALTHY)
    assert learner.agent.actor.layer.kernel.numpy().item() == 1
    assert learner.scaling_metrics()["actor_loss_scale"] == 2**14


def test_a_restored_learner_continues_bit_for_bit():
    first = fresh("16")
    first.agent.optimizers[0].loss_scale.scale.assign(2.0**18)
    for _ in range(5):
        first.update(HEALTHY)
    runtime.set_precision("16")
    second = Learner(TwoStages(float16=True), seed=0)
    second.restore(first.state())
    first.update(HEALTHY), second.update(HEALTHY)
    assert first.scaling_metrics()["critic_overflows"] > 0
    assert flat(second.state()) == flat(first.state())
    assert second.compiled.traces == 1


@pytest.mark.slow
@pytest.mark.parametrize("together", [False, True])
def test_a_warm_up_changes_nothing_and_also_compiles_for_later_updates(together, monkeypatch):
    learner = Learner(TwoStages(False), 0, xla=True, together=together, plain_updates=3)
    before = flat(learner.state())
    learner.warm_up([HEALTHY])
    assert flat(learner.state()) == before
    monkeypatch.setattr(tf, "function", lambda *_, **__: pytest.fail("It has traced."))
    for _ in range(4):
        list(learner.update_all([HEALTHY] * min(learner.most_together, 2)))
    assert learner.updates == 4 + together


@pytest.mark.parametrize(("xla", "plain"), [(False, 0), slow(True, 0), slow(True, 1)])
def test_updates_that_share_a_call_are_those_of_single_calls_up_to_a_refusal(xla, plain):
    batches = [
        {"x": HEALTHY["x"] * n} | ({"mark": np.ones(4, bool)} if n % 2 else {}) for n in range(6)
    ]
    batches[4] = {"x": HEALTHY["x"] * np.nan}
    alone = fresh("32", xla)
    together = Learner(TwoStages(False), 0, xla=xla, together=True, plain_updates=plain)
    results = itertools.chain(
        *map(together.update_all, filter(None, [batches[:plain], batches[plain:]]))
    )
    for batch in batches[:4]:
        assert next(results) == pytest.approx(alone.update(batch), rel=1e-6)
    with pytest.raises(NumericalFault, match="the batch's x"):
        next(results)
    assert together.updates == 5
    for name, values in alone.state()["weights"].items():
        np.testing.assert_allclose(together.weights[name], values, rtol=1e-6)
