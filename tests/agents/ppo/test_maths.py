"""PPO's update and normaliser against float64, and under the guard."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, MultiDiscrete
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from dreamer_tf.agents.ppo.networks import Normalizer
from dreamer_tf.engine.loop import agents
from dreamer_tf.envs.spec import Spec
from dreamer_tf.guard.update.learner import Learner
from dreamer_tf.numerics import runtime
from tests.faults import PLACES, Injector, check_matrix, diagnosed

ROWS = 12
SEEN = {"state": Box(-9, 9, (3,)), "action_mask": Box(0, 1, (5,))}
ACTIONS = Dict(push=Box(-1, 1, (2,)), tool=MultiDiscrete([3, 2]))


def new_learner(seen=SEEN, xla=False, **flags):
    spec = Spec.from_gym(seen, ACTIONS)
    config = agents.config_from({"agent": "ppo", "num_units": 8, "cnn_depth": 2, **flags})
    return Learner(agents.build(config.fitted_to(spec), spec).agent, 0, xla=xla)


def new_batch(rng):
    chosen = np.hstack([np.eye(n)[rng.integers(n, size=ROWS)] for n in (3, 2)])
    batch = {name: rng.normal(size=ROWS) for name in ("reward", "return", "advantage")}
    batch |= {
        "observation/state": rng.normal(size=(ROWS, 3)),
        "observation/action_mask": np.maximum(chosen, rng.random((ROWS, 5)) < 0.5),
        "action": np.hstack([rng.normal(size=(ROWS, 2)), chosen]),
        "log_prob": rng.normal(-4, 0.5, ROWS),
    }
    return {name: values.astype(np.float32) for name, values in batch.items()}


def forward(weights, module, features):
    for layer in ("h0", "h1", "hout"):
        features = features @ weights[f"{module}/{layer}/kernel"].astype(float)
        features = features + weights[f"{module}/{layer}/bias"]
        features = features if layer == "hout" else np.tanh(features)
    return features


@pytest.mark.slow
def test_the_update_has_the_papers_losses_and_descends_their_sum():
    rng = np.random.default_rng(0)
    flags = {"entropy_weight": 0.3, "value_weight": 0.7, "clip_range": 0.25, "grad_clip": 0}
    learner, batch = new_learner(xla=True, **flags), new_batch(rng)
    learner.load_weights({k: rng.normal(0, 0.4, w.shape) for k, w in learner.weights.items()})
    weights = {k: x.astype(float) for k, x in learner.state()["weights"].items()}

    def losses(w):
        mask, action = batch["observation/action_mask"], batch["action"].astype(float)
        features = np.hstack([mask, batch["observation/state"]])
        features = (features - w["normalizer/mean"]) * w["normalizer/scale"]
        outputs = forward(w, "actor", features)
        gaussian = stats.norm(outputs[:, :2], np.exp(w["deviation/log"]))
        log_prob, entropy = gaussian.logpdf(action[:, :2]).sum(1), gaussian.entropy().sum(1)
        for part in (slice(0, 3), slice(3, 5)):
            probs = special.softmax(np.where(mask[:, part], outputs[:, 2:][:, part], -np.inf), 1)
            log_prob += np.log((probs * action[:, 2:][:, part]).sum(1))
            entropy += special.entr(probs).sum(1)
        ratio, gain = np.exp(log_prob - batch["log_prob"]), batch["advantage"]
        return {
            "policy_loss": -np.minimum(ratio * gain, ratio.clip(0.75, 1.25) * gain).mean(),
            "value_loss": np.square(forward(w, "critic", features)[:, 0] - batch["return"]).mean(),
            "entropy": entropy.mean(),
            "approx_kl": (ratio - 1 - np.log(ratio)).mean(),
            "clip_fraction": (np.abs(ratio - 1) > 0.25).mean(),
        }

    expected, metrics = losses(weights), learner.update(batch)
    assert 0 < expected["clip_fraction"] < 1
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    # After one step, Adam's first moment is a tenth of the gradient.
    moments = learner.state()["optimizers"]["policy"]
    for name in learner.agent.optimizers[0].weights:
        nudge = 1e-6 * rng.normal(size=weights[name].shape)
        after = losses(weights | {name: weights[name] + nudge})
        factors = {"policy_loss": 1, "value_loss": 0.7, "entropy": -0.3}
        change = sum(factor * (after[k] - expected[k]) for k, factor in factors.items())
        assert (10 * moments[f"moment1/{name}"] * nudge).sum() == pytest.approx(change, rel=1e-2)


@given(st.integers(0, 1000), st.sampled_from([1e-3, 1, 1e20]), st.sampled_from([0, 100]))
def test_the_normalizer_has_the_moments_of_all_its_rows(seed, scale, offset):
    rng, normalizer = np.random.default_rng(seed), Normalizer("normalizer", 2)
    parts = [rng.normal(offset + i, 1 + i, (rng.integers(2, 50), 2)) * scale for i in range(4)]
    parts = [part.astype(np.float32) * np.float32([1, 0]) for part in parts]  # One is constant.
    for part in parts:
        normalizer.absorb(part)
    rows = np.concatenate(parts)
    expected = stats.zscore(rows[:, 0].astype(float))
    np.testing.assert_allclose(normalizer(rows), np.c_[expected, 0 * expected], 1e-3, 1e-3)
    assert np.asarray(normalizer(np.float32([[1e30, -1]]))).tolist() == [[10, -10]]


@pytest.mark.slow
def test_the_guard_names_every_module():
    learner = new_learner(SEEN | {"image": Box(0, 255, (8, 8, 1), np.uint8)})
    batch = new_batch(rng := np.random.default_rng(0))
    batch["observation/image"] = rng.integers(256, size=(ROWS, 64, 64, 3), dtype=np.uint8)
    injector = Injector(learner)
    assert check_matrix(injector, batch, ["encoder", "actor", "critic"]) == 2 * 3 * len(PLACES)
    for module in ("normalizer", "deviation"):
        for value in (np.nan, np.inf):
            injector.inject(module, "first weight", value)
            assert diagnosed(learner, batch).culprit == module
            injector.undo()


@pytest.mark.slow
def test_float16_scales_the_loss_and_agrees_with_float32():
    batch = new_batch(np.random.default_rng(0))
    exact = new_learner().update(batch)
    runtime.set_precision("16")
    learner = new_learner()
    learner.agent.optimizers[0].loss_scale.scale.assign(64)
    assert learner.update(batch) == pytest.approx(exact, rel=0.02)
    assert learner.scaling_metrics() == {"policy_loss_scale": 64, "policy_overflows": 0}
