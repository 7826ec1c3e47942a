"""The utilities and both updates, against the published values and plain float64."""

import math

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from dreamer_tf.guard.update.learner import Learner
from dreamer_tf.numerics import rules
from softlearning_tf.exploration import objectives
from softlearning_tf.exploration.config import CHEETAH
from softlearning_tf.exploration.ensemble import EnsembleDynamics, Normalizer, Prediction
from softlearning_tf.exploration.objectives import Transitions, renyi_divergence
from softlearning_tf.exploration.sac import SAC
from tests.exploration.support import SPEC, make_buffer, make_config
from tests.support import ConstantNoise, relative_error


def prediction(means, variances):
    return Prediction(*(tf.constant(x, tf.float32) for x in (means, np.log(variances))))


@pytest.mark.parametrize("xla", [False, True])
@pytest.mark.parametrize(("decay", "expected"), [(0.1, 0.92611), (1, 0.84906)])
def test_renyi_check_values(decay, expected, xla):
    members = prediction(
        [[[0, 0]], [[1, -1]], [[0.5, 2]]], [[[0.1, 0.2]], [[0.05, 0.3]], [[0.01, 0.1]]]
    )
    found = tf.function(renyi_divergence, jit_compile=xla)(members, decay)
    assert float(found[0]) == pytest.approx(expected, abs=1e-5)


@given(st.integers(0, 999), st.integers(1, 6), st.floats(-3, 6), st.floats(0, 1))
def test_renyi_bounds(seed, members, log_spread, decay):
    rng = np.random.default_rng(seed)
    means = rng.normal(0, 10**log_spread, (members, 5, 4))
    variances = np.exp(rng.uniform(-5, -1, means.shape))
    found = renyi_divergence(prediction(means, variances), decay).numpy()
    assert (found <= math.log(members) + 1e-5).all()
    assert (renyi_divergence(prediction(means, variances), 0).numpy() >= -1e-5).all()
    alike = prediction(means[[0] * members], variances[[0] * members])
    assert np.abs(renyi_divergence(alike, decay)).max() < 1e-5


def test_renyi_is_not_clipped_at_zero():
    unequal = prediction(np.zeros((2, 1, 19)), np.exp([[[-5] * 19], [[-1] * 19]]))
    assert renyi_divergence(unequal, 1)[0] < -1


def test_the_cheetahs_tasks():
    move = Transitions(None, tf.fill([1, 6], 0.5), 7 + tf.range(19.0)[None], tf.ones([1], bool))
    rewards = {task.name: float(task.reward(move)[0]) for task in objectives.tasks(CHEETAH)}
    assert rewards == pytest.approx({"running": 7 - 0.15, "flipping": 19 - 0.15})


def fresh_dynamics(**keys):
    dynamics, buffer = EnsembleDynamics(make_config(**keys), SPEC), make_buffer()
    learner = Learner(dynamics, 0, eager=True)
    learner.restart(0, dynamics.new_weights(buffer, np.random.default_rng(0)))
    return dynamics, learner, buffer.transitions()


@pytest.mark.parametrize("measure", ["cp_stdev", "traj_stdev", "pred_err"])
def test_other_utilities_ignore_rows_that_are_not_valid(measure):
    dynamics, _, data = fresh_dynamics(utility_measure=measure, utility_action_norm_penalty=0.3)
    states, actions, deltas = (rows.astype(float) for rows in data.values())
    predicted = dynamics.predict(data["states"], data["actions"])
    means = states + predicted.mean.numpy() * deltas.std(0) + deltas.mean(0)
    expected = {
        "cp_stdev": means.std(0, ddof=1).sum(1),
        "traj_stdev": (deltas / deltas.std(0))[:20].std(0, ddof=1).sum(),
        "pred_err": (((means.mean(0) - states - deltas) / states.std(0)) ** 2).sum(1),
    }[measure] - 0.3 * actions[:, 0] ** 2
    following = data["states"] + data["deltas"]
    following[20:] = np.nan
    reward = objectives.utility(dynamics.config, dynamics.normalizer).reward

    def of_first(count):
        real = data["states"], data["actions"], following, np.arange(30) < count
        return reward(Transitions(*map(tf.constant, real), predicted)).numpy()[:count]

    assert relative_error(of_first(20), expected[:20]) < 1e-4
    assert np.isfinite(of_first(1)).all()


def mlp(weights, name, hidden, activation):
    layers = [key.removesuffix("kernel") for key in weights if key.startswith(f"{name}/")]
    *inner, last = (layer for layer in layers if layer.endswith("/"))

    def dense(layer, x):
        return x @ weights[f"{layer}kernel"].astype(float) + weights[f"{layer}bias"]

    for layer in inner:
        hidden = activation(dense(layer, hidden))
    return dense(last, hidden)


def leaky(x):
    return np.maximum(x, 0.01 * x)


@pytest.mark.parametrize(
    ("name", "activation", "squash"),
    [("swish", lambda x: x / (1 + np.exp(-x)), False), ("leaky_relu", leaky, True)],
)
def test_the_model_loss_leaves_out_padding(name, activation, squash):
    _, learner, data = fresh_dynamics(non_linearity=name, squash_actions=squash)
    seen = data | {"actions": np.tanh(data["actions"])} if squash else data
    states, actions, deltas = (
        ((x - x.mean(0)) / x.std(0)).reshape(3, 10, -1) for x in seen.values()
    )
    outputs = mlp(learner.state()["weights"], "ensemble", np.dstack([states, actions]), activation)
    log_variance = -5 + 4 / (1 + np.exp(-outputs[..., 2:]))
    expected = ((outputs[..., :2] - deltas) ** 2 / np.exp(log_variance) + log_variance)[
        :, :7
    ].mean()
    batch = {key: rows.reshape(3, 10, -1) for key, rows in data.items()}
    loss = learner.update(batch | {"valid": np.arange(10) < 7})["loss"]
    assert loss == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("name", "variance"), [("swish", 2 / 203), ("tanh", 2 / 200), ("linear", 2 / 203)]
)
def test_first_weights(name, variance):
    weights = fresh_dynamics(non_linearity=name, n_hidden=200, ensemble_size=8)[1].state()[
        "weights"
    ]
    first = weights["ensemble/h0/kernel"]
    assert first.var() == pytest.approx(variance, rel=0.05)
    assert (np.abs(first).max() <= math.sqrt(3 * variance)) == (name == "swish")
    assert weights["ensemble/hout/kernel"].var() == pytest.approx(2 / 204, rel=0.05)


def test_a_constant_dimension_stays_finite_and_constant():
    dynamics, learner, _ = fresh_dynamics()
    buffer = make_buffer(1)
    learner.restart(0, dynamics.new_weights(buffer, np.random.default_rng(0)))
    mean = dynamics.predict(tf.ones([1, 2]), tf.ones([1, 1])).mean
    changes = dynamics.normalizer.raw_deltas(mean).numpy()
    assert np.abs(changes - buffer.transitions()["deltas"]).max() < 1e-4


def test_a_large_weight_decay_pulls_each_weight_towards_zero():
    _, learner, data = fresh_dynamics(weight_decay=1e9, learning_rate=1e-3)
    name = next(key for key in learner.weights if "kernel" in key)
    before = learner.weights[name].numpy()
    batch = {key: rows.reshape(3, 10, -1) for key, rows in data.items()}
    learner.update(batch | {"valid": np.ones(10, bool)})
    expected = before - 1e-3 * np.sign(before)  # Adam's first step has the size of its rate.
    np.testing.assert_allclose(learner.weights[name].numpy(), expected, atol=1e-6)


def test_torch_adam_clips_then_decays():
    rng = np.random.default_rng(0)
    weights, mean, square = rng.normal(size=6), 0, 0
    moments = [tf.zeros([6])] * 2
    for count in (1, 2, 3):
        gradient = rng.normal(size=6) * [100, 1, 1, 1e-8, 1e-8, 0]
        given = [tf.constant(x, tf.float32) for x in (gradient, weights)]
        rule = rules.TorchAdam(limit=5, decay=1e-8)
        step, moments = rule(given[0], moments, tf.constant(count), 0.1, given[1:])
        gradient = gradient.clip(-5, 5) + 1e-8 * weights
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        expected = 0.1 * mean / (1 - 0.9**count) / (np.sqrt(square / (1 - 0.999**count)) + 1e-8)
        assert relative_error(step, expected) < 1e-5


def sac_batch(seed=0):
    rng = np.random.default_rng(seed)
    shapes = {"states": (6, 2), "following": (6, 2), "actions": (6, 1), "rewards": (6,)}
    batch = {key: rng.normal(size=shape).astype(np.float32) for key, shape in shapes.items()}
    batch |= {"ends": np.arange(6) % 3 == 0, "in_sample": np.array(False)}
    return batch | {"alpha": np.array(0.4, np.float32)}


def test_a_bootstrapped_value_is_bounded_by_the_rewards():
    agent = SAC(make_config(), Normalizer(SPEC), SPEC)
    learner = Learner(agent, 0, eager=True)
    weights = {name: np.zeros(weight.shape) for name, weight in learner.weights.items()}
    learner.load_weights(weights | {"value_target/hout/bias": [1e9]})
    batch = sac_batch() | {"largest_reward": np.array(3, np.float32)}
    target = batch["rewards"] + 0.99 * ~batch["ends"] * 2 * (3 + 0.4) / 0.01
    assert learner.update(batch)["Q_0_loss"] == pytest.approx((target**2).mean() / 2, rel=1e-4)


@pytest.mark.parametrize(
    ("xla", "in_sample"),
    [(False, False), pytest.param(True, False, marks=pytest.mark.slow), (False, True)],
)
def test_the_agents_losses_and_target(xla, in_sample):
    agent = SAC(make_config(), Normalizer(SPEC), SPEC)
    learner = Learner(agent, 0, xla=xla, eager=not xla, noise=ConstantNoise)
    learner.restart(0, agent.new_weights(np.random.default_rng(0)))
    first = learner.state()["weights"]
    kernel = first["policy/h1/kernel"]
    assert np.allclose(kernel @ kernel.T, np.eye(8), atol=1e-5)
    assert (first["value/h0/kernel"] == first["value_target/h0/kernel"]).all()
    rng = np.random.default_rng(1)
    learner.load_weights({k: v + rng.normal(0, 0.3, v.shape) for k, v in first.items()})
    weights, batch = learner.state()["weights"], sac_batch() | {"in_sample": np.array(in_sample)}
    batch["actions"] *= 30  # So that some are worth less than the policy's.

    def net(name, *inputs):
        return mlp(weights, name, np.hstack(inputs), leaky)

    states = batch["states"]
    mean, raw = net("policy", states).T
    log_scale = -20 + 11 * (np.tanh(raw) + 1)
    drawn = mean + 0.5 * np.exp(log_scale)
    log_prob = -0.125 - log_scale - math.log(2 * math.pi) / 2 + 2 * np.log(np.cosh(drawn))
    values = [net(Q, states, np.tanh(drawn)[:, None])[:, 0] for Q in ("Q_0", "Q_1")]
    soft = np.minimum(*values) - 0.4 * log_prob
    target = (
        batch["rewards"] + 0.99 * ~batch["ends"] * net("value_target", batch["following"])[:, 0]
    )
    stored = {Q: net(Q, states, batch["actions"])[:, 0] for Q in ("Q_0", "Q_1")}
    expected = {f"{Q}_loss": ((value - target) ** 2).mean() / 2 for Q, value in stored.items()}
    capped = np.min([soft, *stored.values()], axis=0)
    assert 0 < (capped < soft).sum() < len(soft)
    worth = capped if in_sample else soft
    expected["value_loss"] = ((net("value", states)[:, 0] - worth) ** 2).mean() / 2
    expected["policy_loss"] = (0.001 * (mean**2 + log_scale**2) - soft).mean()
    metrics = learner.update(batch)
    assert {key: metrics[key] for key in expected} == pytest.approx(expected, rel=1e-4)
    after = learner.state()["weights"]
    moved = 0.995 * weights["value_target/h1/kernel"] + 0.005 * after["value/h1/kernel"]
    assert relative_error(after["value_target/h1/kernel"], moved) < 1e-6
