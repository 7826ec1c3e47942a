import math

import numpy as np
import pytest

from dreamer_tf import seeds
from dreamer_tf.numerics.noise import Noise
from softlearning_tf.algorithms import networks
from tests.softlearning.reference import Reference
from tests.softlearning.support import make_agent, make_batch
from tests.support import flat, relative_error

# Large and unequal, so that a stage that read stale weights, or another's rate, would show.
RATES = {"Q_lr": 0.03, "policy_lr": 0.02, "reward_scale": 2.0, "discount": 0.9}
SAC = RATES | {"alpha_lr": 0.1}
SQL = RATES | {"value_n_particles": 5, "kernel_n_particles": 7, "kernel_update_ratio": 0.5}


@pytest.mark.parametrize(
    ("algorithm", "config", "how"),
    [
        ("SAC", SAC, "graph"),
        ("SAC", SAC | {"actor_Q": "min", "alpha_policy": "old"}, "eager"),
        ("SQL", SQL, "eager"),
        pytest.param("SAC", SAC, "xla", marks=pytest.mark.slow),
        pytest.param("SQL", SQL, "xla", marks=pytest.mark.slow),
    ],
)
def test_updates_match_a_float64_reference(algorithm, config, how):
    agent = make_agent(algorithm, xla=how == "xla", run={"run_eagerly": how == "eager"}, **config)
    learner = agent.learner
    reference = Reference(learner.state()["weights"], agent.agent.config, None)
    for update in range(3):
        noise = Noise(seeds.key(0, "update", update))
        reference.draw = lambda kind, shape, n=noise: np.float64(getattr(n, kind)(shape))
        batch = make_batch(seed=update)
        expected, metrics = getattr(reference, algorithm.lower())(batch), learner.update(batch)
        assert {name: metrics[name] for name in expected} == pytest.approx(expected, rel=2e-4)
    state = learner.state()
    for name, weight in reference.weights.items():
        assert relative_error(state["weights"][name], weight) < 2e-4, name
    for optimizer in learner.agent.optimizers:  # Adam's step alone would hide a wrong factor.
        for name in optimizer.weights:
            moment = state["optimizers"][optimizer.name][f"moment1/{name}"]
            assert relative_error(moment, reference.moments[name][0]) < 2e-4, name


def test_targets_start_as_copies_rest_at_tau_0_and_copy_at_tau_1():
    learner = make_agent(run={"run_eagerly": True}).learner

    def weights(module):
        stored = learner.state()["weights"].items()
        return flat({k.partition("/")[2]: v for k, v in stored if k.startswith(f"{module}/")})

    first = weights("Q_1")
    assert weights("Q_1_target") == first != weights("Q_0")
    learner.update(make_batch(tau=0))
    assert weights("Q_1_target") == first != weights("Q_1")
    learner.update(make_batch(tau=1))
    assert weights("Q_1_target") == weights("Q_1")


@pytest.mark.slow
@pytest.mark.parametrize(("target", "bound"), [(50, networks.HIGHEST), (-1e6, networks.LOWEST)])
def test_the_temperature_stays_positive_and_finite_under_an_unreachable_target(target, bound):
    learner = make_agent(target_entropy=target, alpha_lr=5.0, critics=1).learner
    alphas = [learner.update(make_batch(seed=n))["alpha"] for n in range(300)]
    assert all(0 < alpha < math.inf for alpha in alphas)
    assert alphas[-1] == pytest.approx(bound, rel=1e-4)


def test_without_a_target_entropy_the_temperature_stays_at_one():
    learner = make_agent(target_entropy=None, run={"run_eagerly": True}).learner
    assert [learner.update(make_batch())["alpha"] for _ in range(2)] == [1, 1]
