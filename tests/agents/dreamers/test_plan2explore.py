"""Plan2Explore's ensemble, its second actor, and who acts when."""

import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Discrete

from dreamer_tf.agents.dreamer.disagreement import Disagreement
from dreamer_tf.engine.loop import agents
from dreamer_tf.envs.spec import Spec
from dreamer_tf.errors import UsageError
from dreamer_tf.guard.update.acting import PolicyRunner
from dreamer_tf.guard.update.learner import Learner
from tests.agents.dreamers.support import (
    after_update,
    batch_for,
    both,
    differing,
    learner_for,
    method_for,
)
from tests.agents.v3 import support as v3
from tests.faults import Injector, check_matrix
from tests.own_envs import floats

EXPLORE = {"expl_behavior": "Plan2Explore", "disag_models": 3}
EXPLORER = {"expl_actor", "expl_value"}


def test_the_disagreement_and_its_loss_match_a_float64_loop_over_the_members():
    rng = np.random.default_rng(0)
    ensemble = Disagreement(4, [5, 6, 2], lambda latents: latents[:, :2], rng)
    latents, actions, following = (rng.normal(size=(7, n)).astype("f") for n in (3, 2, 3))
    for weight in ensemble.weights:
        assert weight.numpy().std(axis=0).all() == (weight.name == "kernel")
        weight.assign(rng.normal(size=weight.shape))
    predictions = []
    for first, shift, last, bias in zip(*(np.float64(w) for w in ensemble.weights), strict=True):
        hidden = np.hstack([latents, actions]) @ first + shift
        predictions.append(np.where(hidden > 0, hidden, np.expm1(hidden)) @ last + bias)
    deviation, loss = ensemble(latents, actions, following)
    np.testing.assert_allclose(deviation, np.std(predictions, axis=0).mean(axis=1), rtol=1e-5)
    errors = sum(0.5 * np.square(each - following[:, :2]).sum(axis=1) for each in predictions)
    np.testing.assert_allclose(loss, errors, rtol=1e-5)


def test_members_that_agree_pass_back_a_finite_gradient():
    ensemble = Disagreement(2, [2, 1], lambda latents: latents, np.random.default_rng(0))
    with tf.GradientTape() as tape:
        tape.watch(zeros := tf.zeros([1, 1]))
        deviation, _ = ensemble(zeros, zeros, zeros)
    assert tape.gradient(deviation, zeros).numpy() == 0


@both
def test_exploring_leaves_the_model_and_the_tasks_actor_as_they_would_be(agent):
    (_, greedy), (metrics, exploring) = (
        after_update(learner_for(agent, **x)) for x in ({}, EXPLORE)
    )
    assert differing(greedy, exploring) == set()
    added = {k.partition("/")[0] for k in exploring.keys() - greedy.keys() if exploring[k].any()}
    assert added == {"disagreement", *EXPLORER}
    assert {"disagreement", "disagreement_loss", "expl_actor_loss", "expl_value_loss"} < {*metrics}


@both
@pytest.mark.parametrize("scale", [0, 1])
def test_without_reward_gradients_the_explorer_knows_of_rewards_only_by_its_scale(agent, scale):
    learner = learner_for(agent, **EXPLORE, reward_grad=False, expl_extr_scale=scale, model_lr=0.01)
    start, gradients = learner.state(), []
    for sign in (1, -1):
        learner.restore(start)
        learner.update(batch := batch_for() | {"reward": sign * batch_for()["reward"]})
        gradients.append(after_update(learner, batch)[1])
    assert differing(*gradients) == {"reward", "actor", "value", *(EXPLORER if scale else ())}


def test_v3_scales_the_explorers_small_returns_up_but_not_the_tasks():
    metrics = Learner(method_for("v3", **EXPLORE).agent, 0, eager=True).update(batch_for())
    assert metrics["expl_return_scale"] < 0.1 < metrics["return_scale"] == 1


@both
@pytest.mark.parametrize(("until", "expected"), [(0, [1, 1, 1]), (100, [1, 1, 0])])
def test_the_explorer_collects_until_its_step_and_is_never_evaluated(agent, until, expected):
    spec, quiet = Spec.from_gym({"x": floats(1)}, Discrete(2)), {"v1": {"expl_amount": 0}}
    method = method_for(agent, spec, **EXPLORE, prefill=0, expl_until=until, **quiet.get(agent, {}))
    method.agent.behavior.actor.stack[-1].bias.assign([50, 0])
    method.agent.explorer.actor.stack[-1].bias.assign([0, 50])
    policies = method.training_policy, method.evaluation_policy, method.sampling_policy
    collect, *others = (PolicyRunner(policy, 1, eager=True) for policy in policies)
    inputs = {"x": np.zeros((1, 1), "f")}, np.ones(1, bool), np.zeros(2, np.int64)
    for step, choice in zip((0, 99, 100), expected, strict=True):
        assert method.explore(step)["expl_share"] == choice
        assert [act(*inputs).argmax() for act in (collect, *others)] == [choice, 0, 0]


@both
@pytest.mark.slow
def test_a_fault_in_any_of_its_networks_is_refused_and_named(agent):
    injector, modules = Injector(learner_for(agent, False, **EXPLORE)), ["disagreement", *EXPLORER]
    assert (
        check_matrix(injector, batch_for(), modules, ("forward", "backward", "last weight")) == 18
    )


@pytest.mark.slow
def test_v3_explores_alike_on_two_replicas_and_in_16_bits():
    one, two, narrow = (
        v3.shaken(v3.learner_for(v3.STATE, precision, devices, {"eager": True}, **EXPLORE))
        for precision, devices in (("32", 1), ("32", 2), ("bf16", 1))
    )
    expected, *others = (each.update(v3.batch_for()) for each in (one, two, narrow))
    for actual, tolerance in zip(others, (1e-3, 0.2), strict=True):
        for name in ("disagreement", "disagreement_loss", "bonus_grad_norm", "expl_value_loss"):
            assert actual[name] == pytest.approx(expected[name], rel=tolerance)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"expl_until": 5}, "--expl_until needs --expl_behavior plan2explore"),
        ({"bonus_lr": 0.1}, "--bonus_lr needs"),
        ({"expl_behavior": "random"}, "'greedy' or 'plan2explore'"),
        (EXPLORE | {"expl_until": 5}, "must be above --prefill"),
        (EXPLORE | {"disag_models": 1}, "greater than or equal to 2"),
        (EXPLORE | {"offline": True, "dataset": "data", "updates": 1}, "rules out --offline"),
    ],
)
def test_a_setting_that_cannot_be_used_is_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        agents.config_from(settings)
