"""`--agent xqc` with discrete actions, and imitation by the whole SAC family."""

import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

from dreamer_tf import Agent, seeds
from dreamer_tf.engine.loop import agents
from dreamer_tf.envs.spec import MASK, Spec
from dreamer_tf.errors import UsageError
from dreamer_tf.guard.update.learner import Learner
from dreamer_tf.numerics.noise import Noise
from tests.own_envs import floats
from tests.softlearning.reference import DiscreteReference
from tests.softlearning.support import make_batch
from tests.softlearning.test_agents import settings
from tests.softlearning.test_own_masks import Doors
from tests.softlearning.test_xqc import ACTOR, RATES
from tests.support import noise, relative_error

SIZES = {"num_units": 8, "mlp_layers": 2}
MASKED = Spec.from_gym({MASK: Box(0, 1, (5,)), "x": floats(3)}, MultiDiscrete([3, 2]))


def masked_batch(seed, rows=12):
    """Some next masks are empty in one branch or in both, at real ends and at others."""
    rng, actions = np.random.default_rng(seed), MASKED.actions
    batch = make_batch(MASKED, seed, rows) | {"action": actions.random(rows, rng)}
    now, following = np.float32(rng.random((2, rows, 5)) < 0.6)
    following[:2], following[2:4, 3:] = 0, 0
    now = np.maximum(now, batch["action"])
    return batch | {f"observations/{MASK}": now, f"next_observations/{MASK}": following}


@pytest.mark.slow
def test_updates_match_a_float64_reference():
    flags = {"policy_units": 6, "atoms": 21, "initial_alpha": 0.3, **SIZES, **RATES}
    learner = Learner(agents.build(settings("xqc", **flags), MASKED).agent, 0, eager=True)
    reference = DiscreteReference(learner.state()["weights"], learner.agent.config, None)
    for update, kind in enumerate([ACTOR, {}, ACTOR]):
        draws = Noise(seeds.key(0, "update", update))
        reference.draw = lambda kind, shape, n=draws: np.float64(getattr(n, kind)(shape))
        batch = masked_batch(update) | kind
        expected, metrics = reference.xqc(batch), learner.update(batch)
        assert {k: metrics[k] for k in expected} == pytest.approx(expected, rel=2e-4, abs=1e-4)
    weights = learner.state()["weights"]
    for name in (name for name in weights if "kernel" in name or "temperature" in name):
        assert relative_error(weights[name], reference.weights[name]) < 1e-3, name


@pytest.mark.slow
def test_it_takes_the_best_door_that_is_open_and_never_a_closed_one():
    config = {"agent": "xqc", "configs": "debug", "prefill": 60, "eval_episodes": 0}
    rates = {"Q_lr": 0.02, "policy_lr": 0.02, "tau": 0.2, "policy_delay": 1, "critics": 1}
    agent = Agent(config | rates | {"num_units": 16, "batch_size": 32}, Doors)
    agent.train(240)
    assert agent.evaluate(1) == [2 + 2 + 1]


@pytest.mark.parametrize(
    ("agent", "actions", "flags", "message"),
    [
        ("sac", Discrete(2), {}, "Use --agent ppo or xqc"),
        ("sql", MultiBinary(2), {}, "Use --agent ppo or xqc"),
        ("xqc", MultiBinary(257), {}, "at most 512 discrete choices, and there are 514"),
        ("xqc", Discrete(2), {"target_entropy": -1}, "must be above 0"),
    ],
)
def test_what_cannot_be_learnt_is_refused(agent, actions, flags, message):
    with pytest.raises(UsageError, match=message):
        settings(agent, **flags).fitted_to(Spec.from_gym({"x": floats(1)}, actions))


@pytest.mark.slow
@pytest.mark.parametrize(("agent", "actions"), [("sql", Box(-1, 1, (2,))), ("xqc", Discrete(2))])
def test_with_no_rewards_the_policy_alone_learns_the_recorded_actions(agent, actions):
    data = {"offline": True, "dataset": "log", "dataset_reward": "none", "updates": 1}
    spec = Spec.from_gym({"x": floats(1)}, actions)
    method = agents.build(settings(agent, policy_lr=0.02, **data, **SIZES), spec)
    learner, batch = Learner(method.agent, 0), make_batch(spec, rows=16)
    batch["observations/x"] = x = np.sign(batch["observations/x"])
    batch["action"] = np.float32(x * [1, -1] > 0) * (1 if agent == "xqc" else 0.5)
    for _ in range(200):
        metrics = learner.update(batch)
    assert set(metrics) == {"cloning_loss", "policy_grad_norm"}
    policy = method.evaluation_policy
    chosen, _ = policy({"x": tf.constant(x)}, policy.initial_state(16), noise())
    np.testing.assert_allclose(chosen, batch["action"], atol=0.1)
