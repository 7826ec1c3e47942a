"""The production update against one recorded from the original program."""

import numpy as np
import pytest
import tensorflow as tf

from dreamer_tf.agents.dreamer.v1 import agent as agent_module
from dreamer_tf.agents.dreamer.v1 import behavior, legacy
from dreamer_tf.agents.dreamer.v1.config import DreamerConfig
from dreamer_tf.guard.update.learner import Learner
from dreamer_tf.numerics import kernels, runtime
from tests.support import LEGACY, LEGACY_FLAGS, ConstantNoise, image_spaces, relative_error


class Recorded(agent_module.Dreamer):
    """Runs the real update, and returns the tensors that pass through it among its metrics."""

    def update(self, step, batch):
        calls = {}

        def spy(patch, owner, name):
            real = getattr(owner, name)

            def recording(*args):
                calls.setdefault(name, []).append(real(*args))
                return calls[name][-1]

            patch.setattr(owner, name, recording)

        with pytest.MonkeyPatch.context() as patch:
            for name in (
                "encoder",
                "decoder",
                "reward",
                "imagine",
                *(["pcont"] * bool(self.pcont)),
            ):
                spy(patch, self, name)
            spy(patch, self.rssm, "observe")
            spy(patch, self.behavior.actor, "distribution")
            spy(patch, behavior, "lambda_returns")
            values = super().update(step, batch)

        states, posterior, prior = calls["observe"][0]
        actor = calls["distribution"][-1]  # At the posterior features, for the entropy.
        values |= {
            "embed": calls["encoder"][0],
            "post/stoch": states.stoch,
            "kl": posterior.distribution.kl_divergence(prior.distribution),
            "image_mean_first": calls["decoder"][0][0, 0],
            "reward_mean": calls["reward"][0],
            "actor/loc": tf.reshape(actor.loc, [4, 8, 6]),
            "actor/scale": tf.reshape(actor.scale, [4, 8, 6]),
            "imagined_feat": tf.stack(calls["imagine"][0].latents[1:]),
            "lambda_return": calls["lambda_returns"][0],
            # The update has no use for these two.
            "prior/stoch": prior.sample(0.5),
            "value_mean": self.behavior.value(states.features),
        }
        for name, belief in (("post", posterior), ("prior", prior)):
            values |= {f"{name}/mean": belief.mean, f"{name}/std": belief.std}
            values[f"{name}/deter"] = states.deter
        if self.pcont:
            values["pcont_mean"] = tf.sigmoid(calls["pcont"][0])
        for proposal in step.proposals.values():
            values |= {f"grad/{name}": gradient for name, gradient in proposal.gradients.items()}
        return values


def errors_of_update(run, precision, **options):
    """The relative error of every recorded value."""
    runtime.set_precision(precision)
    config = DreamerConfig.from_values(LEGACY_FLAGS[run])
    learner = Learner(Recorded(config, image_spaces(6)), seed=0, noise=ConstantNoise, **options)
    shapes = {name: tuple(weight.shape) for name, weight in learner.weights.items()}
    learner.load_weights(legacy.read_variables(LEGACY / run / "variables.pkl", config, shapes)[1])
    for optimizer in learner.agent.optimizers:
        optimizer.loss_scale.scale.assign(
            64.0
        )  # Where a float16 run settles after its first skips.

    expected = dict(np.load(LEGACY / run / "expected.npz"))
    batch = {key[6:]: expected.pop(key) for key in list(expected) if key.startswith("batch/")}
    actual = learner.update(
        batch | {"valid": np.ones((4, 8), bool), "is_terminal": np.zeros((4, 8), bool)}
    )
    assert set(actual) == {*expected, "action_ent"}
    return {key: relative_error(actual[key], value) for key, value in expected.items()}


@pytest.mark.grappler
@pytest.mark.parametrize(
    ("run", "how"),
    [("plain", "eager"), ("pcont", "graph"), pytest.param("pcont", "xla", marks=pytest.mark.slow)],
)
def test_float32_reproduces_every_value_of_the_original(run, how, monkeypatch):
    monkeypatch.setattr(kernels, "on_gpu", lambda: how == "xla")  # The kernels of a GPU.
    errors = errors_of_update(run, "32", xla=how == "xla", eager=how == "eager")
    assert {key: error for key, error in errors.items() if not error < 1e-4} == {}


@pytest.mark.parametrize("run", ["plain", pytest.param("pcont", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("precision", "epsilon"), [("16", 2.0**-10), ("bf16", 2.0**-7)])
def test_16_bit_formats_agree_to_their_precision(run, precision, epsilon):
    errors = errors_of_update(run, precision, eager=True)
    # The actor loss is a mean of returns of both signs, and ReLUs switch on or off with rounding.
    limits = {key: 40 if "grad" in key or key == "actor_loss" else 6 for key in errors}
    assert {key: e / epsilon for key, e in errors.items() if not e < limits[key] * epsilon} == {}
    assert errors["embed"] > epsilon / 100  # It did compute in 16 bits.
