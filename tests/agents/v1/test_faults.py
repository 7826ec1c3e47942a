"""Dreamer under the guard: the fault matrix, and replicas."""

import functools

import numpy as np
import pytest

from dreamer_tf.agents.dreamer.v1.agent import Dreamer
from dreamer_tf.agents.dreamer.v1.config import DreamerConfig
from dreamer_tf.envs.actions import Actions
from dreamer_tf.envs.spec import Spec
from dreamer_tf.guard.update.learner import Learner
from dreamer_tf.numerics import runtime
from dreamer_tf.numerics.replicas import Replicas, Shard
from tests.agents.v1.test_agent import TINY, random_batch
from tests.faults import Injector, check_matrix, diagnosed
from tests.own_envs import floats
from tests.support import image_spaces, relative_error

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def learner_on(devices=1, precision="32", options=None, spaces=None, **settings):
    runtime.set_precision(precision)
    replicas = Replicas([f"CPU:{index}" for index in range(devices)])
    with replicas.scope():
        agent = Dreamer(DreamerConfig(**TINY | settings), spaces or image_spaces())
    return Learner(agent, seed=0, replicas=replicas, **options or {})


def batch_of(rows):
    parts = [random_batch(2, seed) for seed in range(rows // 2)]
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


@pytest.mark.parametrize(
    ("precision", "options"),
    [
        ("32", {}),
        slow("bf16", {}),
        slow("16", {"xla": True}),
        slow("16", {"mode": "strict"}),
    ],
    ids=str,
)
def test_fault_matrix(precision, options):
    injector = Injector(learner_on(1, precision, options, pcont=True))
    assert check_matrix(injector, random_batch(2)) == 7 * 6 * 2


@pytest.mark.slow
def test_fault_matrix_of_state_input():
    spaces = Spec.of({"speed": floats(3)}, Actions.of(floats(2)))
    batch = random_batch(2) | {"speed": np.ones((*random_batch(2)["reward"].shape, 3), "f")}
    del batch["image"]
    injector = Injector(learner_on(spaces=spaces))
    assert check_matrix(injector, batch) == (6 * 6 + 3) * 2  # No optimiser owns the scaler.


def differences(one, other, batch):
    """Between the metrics of two learners, and between their gradients as Adam has kept them."""
    results = []
    for learner in (one, other):
        metrics = learner.update(batch)
        results.append(metrics | {o.name: o.moments[0].numpy() for o in learner.agent.optimizers})
    return {key: relative_error(results[1][key], value) for key, value in results[0].items()}


@pytest.mark.slow
def test_four_replicas_share_a_batch_of_fifty_and_give_the_update_of_one():
    batch = batch_of(50)
    batch["valid"][:20, 1] = False  # So the replicas' means have unequal weights.
    one, four = (learner_on(devices, free_nats=0, grad_clip=1) for devices in (1, 4))
    assert max(differences(one, four, batch).values()) < 1e-4
    for weight in four.weights.values():
        assert len({copy.numpy().tobytes() for copy in four.replicas.copies(weight.value)}) == 1


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_fault_on_replica_1_alone_is_refused_on_both(monkeypatch):
    injector, batch = Injector(learner_on(2)), batch_of(4)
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
