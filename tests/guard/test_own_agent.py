"""An agent made of stock Keras layers: nested, with bare weights, batch norm and dropout."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from dreamer_tf.guard.config import GuardConfig, GuardContext
from dreamer_tf.guard.recover.recovery import Guard
from dreamer_tf.guard.update.acting import PolicyRunner
from dreamer_tf.guard.update.learner import Learner
from dreamer_tf.guard.update.watched import Watched, weights_of
from dreamer_tf.numerics import runtime
from dreamer_tf.numerics.layers import GRU
from dreamer_tf.numerics.optimizer import Optimizer
from dreamer_tf.numerics.replicas import Replicas
from tests.faults import diagnosed, stored
from tests.support import flat

X = np.random.default_rng(0).normal(2, 3, (5, 3)).astype("f")
BATCH = {"x": X, "y": X.sum(axis=1)}
MEAN, VARIANCE = (f"net/batch_normalization/moving_{name}" for name in ("mean", "variance"))
SEED = "net/body/dropout/seed_generator_state"


class Chain(Watched):
    def __init__(self, *stack, name="net", shape=(3,), extras=lambda net: []):
        super().__init__(name)
        self.stack, self.extras = list(stack), extras(self)
        self(tf.zeros([2, *shape]))

    def call(self, x, training=False):
        for layer in self.stack:
            x = layer(x, training=training)
        return x


class Net(Chain):
    def __init__(self):
        body = [layers.Dense(8, "tanh"), layers.Dropout(0.25, seed=0), layers.Dense(1)]
        super().__init__(
            layers.BatchNormalization(),
            keras.Sequential(body, name="body"),
            extras=lambda net: net.add_weight(name="log_std", shape=(), initializer="zeros"),
        )

    def predict_mean(self, x):
        return tf.cast(self(x, training=True)[:, 0], tf.float32) * tf.exp(self.extras.value)


class Regression:
    def __init__(self, net=None, loss=None):
        self.net = net or Net()
        self.modules, self._loss = [self.net], loss or self._squared_error
        self.optimizers = [Optimizer("net", weights_of(self.modules), 1e-2)]

    def update(self, step, batch):
        return {"loss": step.minimize(self.optimizers[0], {"loss": self._loss(step, batch)})}

    def _squared_error(self, step, batch):
        return step.mean(tf.square(self.net.predict_mean(batch["x"]) - batch["y"]))


def learner_for(devices=1, precision="32", **options):
    runtime.set_precision(precision)
    replicas = Replicas([f"CPU:{index}" for index in range(devices)])
    with replicas.scope():
        return Learner(Regression(), 0, replicas=replicas, **options)


def test_every_weight_is_named_alike_in_each_instance():
    norm = ("gamma", "beta", "moving_mean", "moving_variance")
    expected = [
        "net/log_std",
        *(f"net/batch_normalization/{name}" for name in norm),
        *("net/body/dense/kernel", "net/body/dense/bias", SEED),
        *("net/body/dense_1/kernel", "net/body/dense_1/bias"),
    ]
    assert list(weights_of([Net()])) == list(weights_of([Net()])) == expected


def test_names_that_keras_makes_up_within_layers_are_stable_too():
    def names():
        inputs = keras.Input([4])
        net = Chain(
            layers.Bidirectional(layers.LSTM(2)),
            keras.Model(inputs, layers.Dense(1)(inputs)),
            shape=(1, 3),
            extras=lambda net: [
                *(net.add_weight(shape=()) for _ in range(2)),
                *(keras.random.SeedGenerator(seed) for seed in range(2)),
            ],
        )
        weights = weights_of([net])
        assert {*map(id, weights.values())} == {*map(id, net.variables)}
        return list(weights)

    assert names() == names()


def test_our_gru_has_only_the_weights_that_stored_runs_hold():
    cell = GRU(2, name="gru")
    cell.build((None, 2))
    net = Chain(extras=lambda net: cell)
    expected = [f"net/gru/{name}" for name in ("kernel", "recurrent_kernel", "bias")]
    assert list(weights_of([net])) == expected


def test_a_repeated_name_is_refused():
    with pytest.raises(ValueError, match="net/h/kernel"):
        weights_of([Chain(layers.Dense(3, name="h"), layers.Dense(3, name="h"))])
    with pytest.raises(ValueError, match="net/dense/kernel"):
        weights_of([Chain(layers.Dense(3)), Chain(layers.Dense(3))])


def test_a_shared_weight_is_stored_with_each_module_and_trained_once():
    shared = layers.Dense(3, use_bias=False, name="h")
    first, second = Chain(shared, keras.Sequential([shared])), Chain(shared, name="other")
    weights = weights_of([first, second, first])
    assert list(weights) == ["net/h/kernel", "other/h/kernel"]
    assert list(Optimizer("net", weights, 0.1).weights) == ["net/h/kernel"]


def test_frozen_layers_are_stored_and_not_trained():
    # Keras does not pass this argument on to the layer within.
    half_frozen = keras.Sequential([layers.Dense(3)], trainable=False, name="body")
    with pytest.raises(ValueError, match=r"net/body.*trainable = False"):
        weights_of([Chain(half_frozen)])

    body = keras.Sequential([layers.Dense(3, use_bias=False)], name="body")
    net = Chain(body, layers.Dense(1, use_bias=False))
    body.trainable = False
    assert list(weights_of([net])) == ["net/body/dense/kernel", "net/dense/kernel"]
    assert list(Optimizer("net", weights_of([net]), 0.1).weights) == ["net/dense/kernel"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{}, {"eager": True}, {"xla": True}, {"mode": "strict"}, {"devices": 2}, {"precision": "bf16"}],
    ids=str,
)
def test_an_update_changes_every_weight_or_none(options):
    learner = learner_for(**options)
    before = learner.state()["weights"]
    learner.update(BATCH)
    after = learner.state()["weights"]
    assert len(after) == 10
    assert [name for name in after if np.array_equal(after[name], before[name])] == []
    assert after.keys() - learner.agent.optimizers[0].weights.keys() == {MEAN, VARIANCE, SEED}
    tolerance = 1e-2 if "precision" in options else 1e-5
    for copy in learner.replicas.copies(learner.weights[MEAN].value):
        np.testing.assert_allclose(copy, 0.01 * X.mean(axis=0), rtol=tolerance)

    for key in BATCH:  # The forward pass meets the NaN in `x`, and is sound with that in `y`.
        state = stored(learner)  # The replay that diagnoses it must change nothing either.
        assert diagnosed(learner, BATCH | {key: BATCH[key] * np.nan}).kind == "data"
        assert stored(learner) == state


def test_a_statistic_that_alone_overflows_is_a_fault():
    finding = diagnosed(learner_for(), BATCH | {"x": X * 1e20})
    assert (finding.culprit, finding.label) == ("net", f"the new value of {VARIANCE}")


def test_another_instance_continues_bit_for_bit():
    first, second = learner_for(), learner_for()
    first.update(BATCH)
    second.restore(first.state())
    assert first.update(BATCH) == second.update(BATCH)
    assert flat(first.state()) == flat(second.state())


def test_a_rollback_restores_the_statistics(tmp_path):
    learner = learner_for()
    setting = GuardContext(tmp_path / "incidents", tmp_path / "snapshots", {}, "diagnose", print)
    guard, start = Guard(learner, GuardConfig(), setting), flat(learner.state()["weights"])
    guard.start()
    guard.update(BATCH, 0, np.zeros(1))
    learner.agent.net.stack[0].moving_mean.assign([np.nan, 0, 0])
    guard.update(BATCH, 1, np.zeros(1))
    assert guard.rollbacks == 1
    assert flat(learner.state()["weights"]) == start


def test_each_forward_pass_builds_on_the_writes_before_it():
    def loss(step, batch):
        net(batch["x"], training=True)
        with step.staged():
            net(batch["x"], training=True)
        step.follow(zip(target.weights, net.weights, strict=True), 1.0)
        return step.mean(net(batch["x"], training=True))

    net, target = (Chain(layers.BatchNormalization(momentum=0.5), name=n) for n in ("net", "copy"))
    Learner(Regression(net, loss), 0).update(BATCH)
    np.testing.assert_allclose(net.stack[0].moving_mean, 7 / 8 * X.mean(axis=0), rtol=1e-5)
    np.testing.assert_allclose(target.stack[0].moving_mean, 3 / 4 * X.mean(axis=0), rtol=1e-5)


def test_no_gradient_passes_through_a_written_statistic():
    def loss(step, batch):
        net(batch["x"], training=True)
        return step.mean(net(batch["x"]))

    norm = layers.BatchNormalization(momentum=0, center=False, scale=False)
    net = Chain(layers.Dense(1, kernel_initializer="ones"), norm)
    metrics = Learner(Regression(net, loss), 0).update(BATCH)
    slopes = np.append(X.mean(axis=0), 1) / np.sqrt(X.sum(axis=1).var() + 1e-3)
    assert metrics["net_grad_norm"] == pytest.approx(np.linalg.norm(slopes), rel=1e-5)


def test_the_losses_of_regularisers_can_be_read():
    def loss(step, batch):
        net(batch["x"])
        return tf.reduce_sum(net.losses)

    penalties = {f"{of}_regularizer": keras.regularizers.L2(1) for of in ("kernel", "activity")}
    net = Chain(layers.Dense(1, kernel_initializer="ones", **penalties))
    net(X)
    expected = float(sum(net.losses))
    assert Learner(Regression(net, loss), 0).update(BATCH)["loss"] == pytest.approx(expected)


@pytest.mark.filterwarnings("ignore:.*unbuilt state")
def test_what_cannot_be_staged_is_refused_by_name():
    def refused(net, forward, message):
        learner = Learner(Regression(net, lambda step, batch: step.mean(forward(batch["x"]))), 0)
        before = flat(learner.state()["weights"])
        with pytest.raises(ValueError, match=message):
            learner.update(BATCH)
        assert flat(learner.state()["weights"]) == before

    net = Chain(layers.BatchNormalization())
    refused(net, lambda x: tf.map_fn(lambda y: net(y, training=True), x[None]), "moving_mean.*loop")
    # An error within `tf.map_fn` leaves this set, and replicas could then no longer be made.
    tf.compat.v1.get_variable_scope()._caching_device = None
    net = Chain(layers.SpectralNormalization(layers.Dense(1)))
    refused(net, lambda x: net(x, training=True), "kernel.*optimiser")
    net = Chain(layers.Dense(1), extras=lambda net: layers.Dense(1, name="late"))
    refused(net, net.extras, "late/kernel.*before")


def test_replaying_an_action_writes_nothing():
    class Policy:
        inputs = ("x",)

        def initial_state(self, batch_size):
            return tf.zeros([batch_size, 0])

        def __call__(self, observation, state, noise):
            return net(observation["x"], training=True), state

    net = Chain(layers.BatchNormalization())
    runner = PolicyRunner(Policy(), len(X))
    inputs = {"state": runner.state, "is_first": np.zeros(len(X), bool), "key": np.zeros(2, "i8")}
    runner.probe(inputs | {"observation": {"x": X}})
    assert not net.stack[0].moving_mean.numpy().any()
