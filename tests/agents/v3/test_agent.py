"""DreamerV3's networks and update, against the published sizes and a float64 reference."""

import dataclasses
import functools
import types

import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Discrete

from dreamer_tf import cli
from dreamer_tf.agents.dreamer.method import LatentPolicy
from dreamer_tf.agents.dreamer.v3.agent import DreamerV3
from dreamer_tf.envs.spec import Spec
from dreamer_tf.guard.update.learner import Learner
from dreamer_tf.guard.update.program import Refused
from dreamer_tf.guard.update.signs import Signs
from dreamer_tf.guard.update.watched import weights_of
from dreamer_tf.numerics import kernels
from dreamer_tf.numerics.noise import ZeroNoise
from tests.agents.v3.reference import Reference
from tests.agents.v3.support import EVERYTHING, batch_for, learner_for, refusals, shaken
from tests.faults import PLACES, Injector, check_matrix
from tests.own_envs import floats
from tests.support import ConstantNoise, flat, image_spaces, noise, relative_error

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
DISCRETE = Spec.from_gym({"speed": floats(3)}, Discrete(5))


def preset(name, spaces):
    return DreamerV3(cli.read_config(["--agent=v3", f"--configs={name}"]), spaces)


@pytest.mark.slow
def test_the_published_sizes_and_initial_weights():
    assert preset("size1m", Spec.from_gym({"x": floats(24)}, floats(6))).optimizer.size == 640_867
    agent = preset("size12m", image_spaces(6))
    assert agent.optimizer.size == 10_494_158
    weights = {name: weight.numpy() for name, weight in weights_of(agent.modules).items()}
    fans = {
        "rssm/gates": 2048,
        "rssm/core": 8 * (256 + 768),
        "encoder/h1": 25 * 32,
        "actor/hout": 256e4,
    }
    for layer, fan_in in fans.items():
        kernel = weights[f"{layer}/kernel"] * np.sqrt(fan_in)
        assert (kernel.std(), np.abs(kernel).max()) == pytest.approx((1, 2 * 1.1368), rel=0.04)
    assert not any(
        weights[f"{head}/hout/kernel"].any() for head in ("reward", "value", "slow_value")
    )
    np.testing.assert_array_equal(weights["slow_value/h2/kernel"], weights["value/h2/kernel"])


def referenced(spaces, precision="32", **options):
    """A learner whose draws are those of the reference."""
    options |= {"noise": ConstantNoise}
    learner = shaken(learner_for(spaces, precision, options=options, free_nats=2.2, actent=0.1))
    learner.agent.optimizer.loss_scale.scale.assign(8.0)
    return learner


def assert_matches_the_reference(learner, spaces, tolerance):
    before, batch = learner.state()["weights"], batch_for(spaces)
    reference = Reference(before, learner.agent.config, spaces.actions.discrete)
    losses, bounds, latents = reference.results(batch)

    results, after = learner.update(batch), learner.state()["weights"]
    assert {name: results[name] for name in losses} == pytest.approx(losses, rel=tolerance)
    total = sum(losses.values()) - 0.9 * losses["rep_loss"] - 0.7 * losses["repval_loss"]
    assert results["model_loss"] == pytest.approx(total, rel=tolerance)
    assert relative_error(results["latents"], latents) < tolerance
    assert relative_error(after["return_range/running/bounds"], bounds) < tolerance / 50
    slow_kernel = 0.98 * before["slow_value/h0/kernel"] + 0.02 * after["value/h0/kernel"]
    assert relative_error(after["slow_value/h0/kernel"], slow_kernel) < 1e-6


@pytest.mark.parametrize(
    ("spaces", "on_gpu", "precision", "tolerance"),
    [
        (EVERYTHING, False, "32", 1e-4),
        (EVERYTHING, True, "32", 1e-4),
        (DISCRETE, False, "32", 1e-4),
        (EVERYTHING, False, "16", 2e-2),
    ],
)
def test_an_eager_update_matches_the_reference(spaces, on_gpu, precision, tolerance, monkeypatch):
    monkeypatch.setattr(kernels, "on_gpu", lambda: on_gpu)
    assert_matches_the_reference(referenced(spaces, precision, eager=True), spaces, tolerance)


@pytest.mark.slow
def test_a_graph_matches_the_reference_and_refuses_every_fault():
    injector = Injector(referenced(EVERYTHING))
    assert_matches_the_reference(injector.learner, EVERYTHING, 1e-4)
    # No optimiser owns the slow critic and the return range.
    assert refusals(injector, batch := batch_for(EVERYTHING)) == (6 * 9 + 3 * 2) * 2
    assert check_matrix(injector, batch, places=("forward", "backward")) == (2 * 9 + 2) * 2
    # Whom a weight or a moment blames follows from its name alone.
    assert check_matrix(injector, batch, ["value", "slow_value"], PLACES[3:5]) == 3 * 2


@pytest.mark.slow
def test_a_gpus_program_matches_the_reference_and_refuses_every_fault(monkeypatch):
    monkeypatch.setattr(kernels, "on_gpu", lambda: True)
    spaces = dataclasses.replace(EVERYTHING, actions=DISCRETE.actions)
    injector = Injector(referenced(spaces, xla=True))
    assert_matches_the_reference(injector.learner, spaces, 1e-4)
    assert refusals(injector, batch_for(spaces)) == (6 * 9 + 3 * 2) * 2


@pytest.mark.slow
def test_which_modules_each_loss_trains():
    class Spy:
        """Stands in for the step's `minimize`."""

        def __init__(self, agent):
            self.modules, self.optimizers, self.agent = agent.modules, agent.optimizers, agent

        def update(self, step, batch):
            def minimize(optimizer, terms):
                weights = weights_of(self.modules)
                for term, loss in terms.items():
                    slopes = tf.gradients(loss, [weight.value for weight in weights.values()])
                    names = (n for n, g in zip(weights, slopes, strict=True) if g is not None)
                    reached[term] = {"/".join(name.split("/")[:2]) for name in names}
                raise StopIteration

            step.minimize = minimize
            self.agent.update(step, batch)

    reached = {}
    with pytest.raises(StopIteration):
        Learner(Spy(learner_for().agent), 0).update(batch_for())
    modules = {term: {name.split("/")[0] for name in names} for term, names in reached.items()}
    world = {"state_encoder", "rssm"}
    assert modules == {
        "state_loss": {*world, "state_decoder"},
        "reward_loss": {*world, "reward"},
        "pcont_loss": {*world, "pcont"},
        "dyn_loss": world,
        "rep_loss": world,
        "actor_loss": {"actor"},
        "value_loss": {"value"},
        "repval_loss": {*world, "value"},
    }
    assert [term for term, names in reached.items() if "rssm/prior" in names] == ["dyn_loss"]


def test_only_the_representation_loss_moves_the_posterior_towards_the_prior():
    learner = shaken(learner_for(free_nats=0, options={"eager": True}))
    agent, batch = learner.agent, {k: tf.constant(v) for k, v in batch_for().items()}
    output = agent.rssm.prior[-1].kernel
    output.assign(0 * output)  # So that no gradient passes the prior to earlier states.
    step = types.SimpleNamespace(noise=noise(), mean=tf.reduce_mean, signs=Signs())
    with tf.GradientTape(persistent=True) as tape:
        _, rows, _ = agent._model_losses(step, batch)
    weight = agent.rssm.posterior[-1].bias.value
    moved = [tape.gradient(rows[name], weight).numpy().any() for name in ("dyn_loss", "rep_loss")]
    assert moved == [False, True]


def test_acting_follows_the_latents_of_the_update():
    learner, batch = (
        referenced(DISCRETE, eager=True),
        batch_for(DISCRETE),
    )
    state = np.concatenate([batch["replay/context"], batch["action"][:, 0]], axis=1)
    action, after = LatentPolicy(learner.agent)(
        {"speed": tf.constant(batch["speed"][:, 0])}, state, ZeroNoise()
    )
    assert relative_error(after[:, :-5], learner.update(batch)["latents"][:, 0]) < 1e-5
    np.testing.assert_array_equal(after[:, -5:], action)


def test_latents_are_sampled_with_their_probabilities():
    probs = np.float32([[0.7, 0.2, 0.09, 0.01]] * 3)
    draws = noise().uniform([20_000, 3, 4])
    samples = learner_for().agent.rssm._sample(tf.broadcast_to(probs, draws.shape), draws)
    np.testing.assert_allclose(np.mean(samples, axis=0), probs.ravel(), atol=0.01)


@pytest.mark.parametrize(
    ("precision", "mode"), [("32", "guard"), slow("16", "guard"), slow("bf16", "strict")]
)
def test_a_continue_logit_of_exactly_zero_keeps_all_finite(precision, mode):
    spaces = Spec.from_gym({"speed": floats(14)}, Discrete(100))
    learner = shaken(learner_for(spaces, precision, options={"mode": mode, "eager": True}))
    batch = batch_for(spaces)
    learner.agent.optimizer.loss_scale.scale.assign(8.0)
    start, output = learner.state()["weights"], learner.agent.pcont.stack[-1]
    for _ in range(2):
        output.set_weights([np.zeros(weight.shape) for weight in output.weights])
        results = learner.update(batch)
        assert results["pcont_loss"] == pytest.approx(np.log(2))
        assert all(np.isfinite(value).all() for value in results.values())
    end = learner.state()["weights"]
    assert all(np.isfinite(weight).all() for weight in end.values())
    for name in ("return_range/running/bounds", "actor/hout/bias"):
        assert not np.array_equal(start[name], end[name])

    batch["reward"][1, 2] = np.inf
    with pytest.raises(Refused, match="the batch's reward"):
        learner.update(batch)


@pytest.mark.slow
def test_float16_refuses_every_fault_and_an_overflow_moves_no_statistic():
    injector = Injector(learner := shaken(learner_for(precision="16", horizon=1)))
    learner.agent.optimizer.loss_scale.scale.assign(2.0**24)
    before = flat(learner.state()["weights"])
    assert not np.isfinite(learner.update(batch_for())["model_grad_norm"])
    assert flat(learner.state()["weights"]) == before  # The slow critic and return range too.
    assert check_matrix(injector, batch_for(), places=("forward", "backward")) == (2 * 7 + 2) * 2


@pytest.mark.slow
def test_two_replicas_give_the_update_of_one():
    results = []
    for devices in (1, 2):
        learner = shaken(
            learner_for(devices=devices, options={"eager": devices == 1}, free_nats=0, horizon=1)
        )
        metrics = learner.update(batch_for(rows=3))
        bounds = learner.agent.behavior.return_range.running.bounds.numpy() - [-0.99, 1.98]
        results.append(metrics | {"bounds": bounds, "squares": learner.agent.optimizer.moments[1]})
    one, two = results
    assert all(relative_error(two[name], value) < 1e-3 for name, value in one.items())


def test_rec_entries_weights_each_reconstruction_as_if_it_had_so_many():
    agent = learner_for(EVERYTHING, rec_entries=12, rec_scale=2).agent
    expected = {"image_loss": 24 / (32 * 16 * 2), "state_loss": 24 / 6}
    assert agent._reconstruction_scales == pytest.approx(expected)
