"""Dreamer under the guard: the fault matrix, and replicas."""

import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Discrete

from dreamer_tf.agents.dreamer.v1.agent import Dreamer
from dreamer_tf.agents.dreamer.v1.config import DreamerConfig
from dreamer_tf.envs.spec import Spec
from dreamer_tf.guard.update.learner import Learner
from dreamer_tf.numerics import kernels, runtime
from dreamer_tf.numerics.replicas import Replicas, Shard
from tests.agents.v1.test_agent import TINY, random_batch
from tests.agents.v3.support import refusals
from tests.faults import PLACES, Injector, check_matrix, diagnosed
from tests.own_envs import floats, pixels
from tests.support import image_spaces, relative_error

pytestmark = pytest.mark.slow

V2_RULES = {
    "action_dist": "trunc_normal",
    "slow_value": True,
    "kl_balance": 0.8,
    "gru_norm": True,
    "stoch_classes": 4,
}
# The only places at which the precision matters: weights and moments are always float32.
PASSES = ("forward", "backward")


def learner_on(devices=1, precision="32", options=None, spaces=None, **settings):
    """It runs eagerly, unless it is given `options`."""
    runtime.set_precision(precision)
    replicas = Replicas([f"CPU:{index}" for index in range(devices)])
    with replicas.scope():
        agent = Dreamer(DreamerConfig(**TINY | settings), spaces or image_spaces())
    return Learner(agent, seed=0, replicas=replicas, **options or {"eager": True})


def batch_of(rows):
    parts = [random_batch(2, seed) for seed in range(rows // 2)]
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


@pytest.mark.grappler
def test_fault_matrix():
    observations = {"image": pixels(64, 64, 3), "gear": Discrete(3), "speed": floats(3)}
    spaces = Spec.from_gym(observations, floats(2))
    batch = random_batch(2) | {"gear": np.ones((2, 2), "f"), "speed": np.ones((2, 2, 3), "f")}
    injector = Injector(learner_on(1, "32", {"mode": "guard"}, spaces, pcont=True))
    assert refusals(injector, batch) == (9 * 6 + 3) * 2  # No optimiser owns the scaler.
    assert check_matrix(injector, batch, places=PASSES) == (9 * 2 + 1) * 2
    # Whom a weight or a moment blames follows from its name and its optimiser.
    assert check_matrix(injector, batch, ["scaler", "rssm", "actor"], PLACES[3:5]) == 5 * 2


@pytest.mark.parametrize(
    ("precision", "mode", "settings", "cases"),
    [("bf16", "guard", {"pcont": True}, 7 * 2), ("16", "strict", V2_RULES, 6 * 2 + 1)],
    ids=["bf16", "strict float16 with V2's rules"],
)
def test_faults_in_16_bits(precision, mode, settings, cases):
    injector = Injector(learner_on(1, precision, {"mode": mode}, **settings))
    assert check_matrix(injector, random_batch(2), places=PASSES) == cases * 2


def test_a_gpus_update_is_one_guarded_program_from_bytes_to_one_vector(monkeypatch):
    monkeypatch.setattr(kernels, "on_gpu", lambda: True)
    injector = Injector(learner := learner_on(1, "16", {"xla": True}, pcont=True))
    batch = random_batch(2)
    assert check_matrix(injector, batch, places=PASSES) == 7 * 2 * 2
    assert check_matrix(injector, batch, ["rssm"], PLACES[2:]) == 4 * 2

    injector.clear()
    expected = learner_on(1, "16", pcont=True).update(batch)
    actual = learner.update(learner.upload(batch), np.full(3, 1e7, np.float32))
    losses = [name for name in expected if "grad" not in name]
    assert [actual[k] for k in losses] == pytest.approx([expected[k] for k in losses], rel=1e-2)
    [(graph, _)] = learner.compiled._graphs.values()
    assert graph.function_def.attr["_XlaMustCompile"].b
    assert [x.dtype for x in graph.inputs if x.shape.rank == 5] == [tf.uint8]
    assert [x.shape.rank for x in graph.outputs] == [1]


def differences(one, other, batch):
    """Between the metrics of two learners, and between their gradients as Adam has kept them."""
    results = []
    for learner in (one, other):
        metrics = learner.update(batch)
        results.append(metrics | {o.name: o.moments[0].numpy() for o in learner.agent.optimizers})
    return {key: relative_error(results[1][key], value) for key, value in results[0].items()}


def test_four_replicas_share_a_batch_of_fifty_and_give_the_update_of_one():
    batch = batch_of(50)
    batch["valid"][:20, 1] = False  # So the replicas' means have unequal weights.
    one, four = (learner_on(devices, free_nats=0, grad_clip=1) for devices in (1, 4))
    assert max(differences(one, four, batch).values()) < 1e-4
    for weight in four.weights.values():
        assert len({copy.numpy().tobytes() for copy in four.replicas.copies(weight.value)}) == 1


def test_two_replicas_give_the_update_of_one_with_halves_on_both_sides_of_free_nats(monkeypatch):
    batch = batch_of(4)
    batch["action"][2:] *= 30

    def divergence(rows):
        meter.restore(start)
        return meter.update(batch | {"valid": batch["valid"] & rows[:, None]})["div"]

    meter = learner_on(free_nats=0)
    start, first = meter.state(), np.arange(4) < 2
    low, high = sorted([divergence(first), divergence(~first)])
    assert high > 1.5 * low
    settings = {"free_nats": float(0.75 * low + 0.25 * high), "kl_scale": 1000}
    one = learner_on(1, **settings)
    assert max(differences(one, learner_on(2, **settings), batch).values()) < 1e-4

    one.restore(start)
    monkeypatch.setattr(Shard, "total", lambda self, values: values)
    assert differences(one, learner_on(2, **settings), batch)["model"] > 0.01


def test_two_replicas_agree_on_v2s_rules_and_both_refuse_a_fault_of_one(monkeypatch):
    injector, batch = Injector(learner_on(2, options={"mode": "guard"}, **V2_RULES)), batch_of(4)
    errors = differences(learner_on(1, **V2_RULES), injector.learner, batch)
    assert max(errors.values()) < 1e-3, errors
    for place in ("forward", "backward", "last weight"):
        injector.clear()
        injector.inject("decoder", place, np.inf, replica=1)
        finding = diagnosed(injector.learner, batch)
        assert (finding.culprit, finding.replicas) == ("decoder", (1,))

    # If the replicas did not agree, replica 0 would train on alone.
    monkeypatch.setattr(Shard, "total", lambda self, values: values)
    injector = Injector(learner_on(2))
    injector.inject("decoder", "forward", np.inf, replica=1)
    with pytest.raises(AssertionError):
        diagnosed(injector.learner, batch)
