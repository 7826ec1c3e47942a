"""The three kinds of update against float64, their faults, the encoders, and both exports."""

import numpy as np
import onnx
import onnxruntime
import pytest
import tensorflow as tf

from dreamer_tf.engine.export import Exportable, write
from dreamer_tf.errors import UsageError
from dreamer_tf.guard.update.learner import Learner
from dreamer_tf.numerics import runtime
from dreamer_tf.replay.bounds import OutlierBounds
from softlearning_tf.mlagents import export
from softlearning_tf.mlagents.agent import BehaviorAgent
from softlearning_tf.mlagents.config import BehaviorConfig
from softlearning_tf.mlagents.games import sensor
from softlearning_tf.mlagents.networks import Normalizer
from softlearning_tf.mlagents.policy import Policy
from tests.faults import Injector, check_matrix, diagnosed
from tests.mlagents.reference import Reference
from tests.mlagents.support import (
    HYBRID,
    HYBRID_SENSORS,
    described,
    flat_action,
    observations_for,
    random_action,
)
from tests.support import ConstantNoise, noise, relative_error

SIGNALS = {"extrinsic": (0.9, 2), "curiosity": (0.8, 0.1), "gail": (0.7, 0.5), "rnd": (0.6, 0.3)}
NETWORK = {
    "hidden_units": 6,
    "num_layers": 1,
    "normalize": True,
    "vis_encode_type": "fully_connected",
}
RATE = np.array(1e-3, np.float32)


def make_config(vail=True, **network):
    own = {"network_settings": NETWORK | network}
    signals = {name: {"gamma": g, "strength": s, **own} for name, (g, s) in SIGNALS.items()}
    signals["gail"] |= {"demo_path": "a", "use_actions": True, "use_vail": vail}
    cloning = {"demo_path": "a"}
    return BehaviorConfig(
        trainer_type="sac", reward_signals=signals, behavioral_cloning=cloning, **own
    )


def make_learner(spec, config, **options):
    """With no weight at its first, special value."""
    learner, rng = Learner(BehaviorAgent(config, spec, 0), 0, **options), np.random.default_rng(0)
    weights = learner.state()["weights"]
    spread = {name: 0.03 if "image" in name else 0.3 for name in weights}
    learner.load_weights(
        {k: v + rng.uniform(-1, 1, v.shape) * spread[k] for k, v in weights.items()}
    )
    return learner


def make_batches(spec):
    """For SAC, the reward modules and cloning."""
    rng, rows = np.random.default_rng(1), {}
    for prefix in ("", "next_", "demo/"):
        for index, values in enumerate(observations_for(spec, rng, 6)):
            rows[f"{prefix}observations/{index}"] = values
    for prefix in ("", "demo/"):
        rows[f"{prefix}actions"] = np.array([random_action(spec, rng) for _ in range(6)])
        rows[f"{prefix}dones"] = rng.permutation(6) < 2
    rows["rewards"] = rng.normal(size=6).astype(np.float32)
    if spec.actions.counts:
        chosen = rows["actions"][:, spec.actions.continuous :]
        rows["action_masks"] = np.maximum(chosen, rng.random(chosen.shape) < 0.6)
    demo = {key: values for key, values in rows.items() if key.startswith("demo/")}
    own = {key: values for key, values in rows.items() if key not in demo}
    return own | {"rate": RATE}, rows, demo | {"cloning_rate": RATE}


@pytest.mark.parametrize(
    ("continuous", "branches", "mode"),
    [
        (2, (), "eager"),
        (0, (3, 2), "eager"),
        (2, (3, 2), "eager"),
        pytest.param(2, (3, 2), "xla", marks=pytest.mark.slow),
    ],
)
def test_each_loss_matches_float64(continuous, branches, mode):
    spec = described(HYBRID_SENSORS, continuous, branches)
    learner = make_learner(spec, make_config(bool(branches)), noise=ConstantNoise, **{mode: True})
    sac, signals, cloning = make_batches(spec)

    def reference():
        return Reference(learner.state()["weights"], spec, signals)

    def check(batch, expected, changed):
        before, metrics = learner.state()["weights"], learner.update(batch)
        assert {tag: metrics[tag] for tag in expected} == pytest.approx(expected, rel=2e-4)
        after = learner.state()["weights"]
        assert {k.split("/")[0] for k in after if (after[k] != before[k]).any()} == set(
            changed.split()
        )
        return before, after

    def check_slope(optimizer, name, weights, loss):
        """After one step, Adam's first moment is a tenth of the clipped gradient."""
        nudge = 1e-4 * np.random.default_rng(0).normal(size=weights[name].shape)
        up, down = (
            loss(Reference(weights | {name: weights[name] + x}, spec, signals))
            for x in (nudge, -nudge)
        )
        moment = learner.state()["optimizers"][optimizer][f"moment1/{name}"]
        norm = learner.norms_and_scales[
            0, [o.name for o in learner.agent.optimizers].index(optimizer)
        ]
        assert 10 * max(1, norm / 100) * (moment * nudge).sum() == pytest.approx(
            (up - down) / 2, rel=5e-3
        )

    def curiosity_loss(reference):
        forward, inverse = reference.curiosity()
        return 10 * (0.2 * forward + 0.8 * inverse).mean()

    def gail_loss(reference):
        parts, beta = reference.signal_losses(), reference.w.get("gail/beta/value", 0)
        kl = parts.get("Losses/GAIL KL Loss", 0)
        return parts["Losses/GAIL Loss"] + parts["Policy/GAIL Grad Mag Loss"] + beta * (kl - 0.5)

    trained = "policy Q1 Q2 value value_target temperature"
    losses, slopes = reference().sac_losses(SIGNALS, is_curious=False)
    before, after = check(sac, losses, trained)
    for optimizer, module in (("policy", "policy"), ("critic", "Q1"), ("critic", "value")):
        tag = f"Losses/{module.capitalize()} Loss"
        check_slope(
            optimizer,
            f"{module}/h0/bias",
            before,
            lambda r, tag=tag: r.sac_losses(SIGNALS, False)[0][tag],
        )
    moment = learner.state()["optimizers"]["temperature"]["moment1/temperature/alpha/log"]
    assert relative_error(moment, 0.1 * np.array(slopes)) < 2e-4
    moved = 0.995 * before["value_target/h0/kernel"] + 0.005 * after["value/h0/kernel"]
    assert relative_error(after["value_target/h0/kernel"], moved) < 1e-6

    before, after = check(signals, reference().signal_losses(), "curiosity gail rnd rnd_target")
    check_slope("curiosity", "curiosity/h0/bias", before, curiosity_loss)
    check_slope("gail", "gail/h0/bias", before, gail_loss)
    count, expert = before["gail/statistics/count"], reference().inputs("demo/")[:, :5]
    mean = (count * before["gail/statistics/mean"] + expert.sum(0)) / (count + 6)
    assert relative_error(after["gail/statistics/mean"], mean) < 1e-5
    check(sac, reference().sac_losses(SIGNALS, is_curious=True)[0], trained)
    check(cloning, {"Losses/Pretraining Loss": reference().cloning_loss()}, "policy")


@pytest.mark.slow
def test_a_fault_names_its_module():
    spec = described([sensor((3,))], 2, (3,))
    injector = Injector(learner := make_learner(spec, make_config(normalize=False)))
    sac, signals, cloning = make_batches(spec)
    assert check_matrix(injector, sac, ["policy", "Q1", "Q2", "value", "temperature"]) == 2 * 5 * 6
    assert (
        check_matrix(injector, sac, ["value_target", "curiosity", "gail", "rnd"], ["forward"]) == 8
    )
    assert (
        check_matrix(injector, signals, ["gail"], ["forward", "last weight", "first moment"]) == 6
    )
    injector.inject("gail", "backward", np.nan)  # Its penalty makes a slope part of the output.
    assert diagnosed(learner, signals).culprit == "gail"
    for module in ("curiosity", "rnd"):
        assert (
            check_matrix(injector, signals, [module], ["forward", "backward", "last weight"]) == 6
        )
    assert (
        diagnosed(learner, cloning | {"demo/actions": cloning["demo/actions"] * 3e38}).culprit
        == "cloning"
    )
    assert (
        diagnosed(learner, cloning | {"cloning_rate": RATE * 0 + np.float32(3.4e38)}).culprit
        == "cloning"
    )
    learner.agent.optimizers[-1].moments[0][:1].assign([np.nan])
    assert diagnosed(learner, cloning).culprit == "cloning"


@pytest.mark.slow
def test_float16_learns_through_convolutions():
    runtime.set_precision("16")
    learner = Learner(
        BehaviorAgent(make_config(vis_encode_type="match3"), HYBRID, 0), 0, eager=True
    )
    for optimizer in learner.agent.optimizers:
        optimizer.loss_scale.scale.assign(16)
    for batch in make_batches(HYBRID):
        assert np.isfinite(list(learner.update(batch).values())).all()
    assert all(state["count"] == 1 for state in learner.state()["optimizers"].values())


def test_the_normalizer_has_a_prior_of_one_row():
    rows, normalizer = np.random.default_rng(0).normal(5, 3, (40, 2)), Normalizer(2)
    for part in np.split(rows, [7, 8]):
        normalizer.absorb(part)
    seen = np.vstack([rows, [0, 0]])
    expected = ((rows - seen.mean(0)) / np.sqrt(seen.var(0) + 1 / 41)).clip(-5, 5)
    assert relative_error(normalizer(tf.constant(rows, tf.float32)), expected) < 1e-5


def convolutions(*layers):
    return sum(size * size * inputs * filters + filters for inputs, filters, size in layers)


@pytest.mark.parametrize(
    ("kind", "side", "weights", "features"),
    [
        ("simple", 20, convolutions((4, 16, 8), (16, 32, 4)), 32),
        ("nature_cnn", 36, convolutions((4, 32, 8), (32, 64, 4), (64, 64, 3)), 64),
        ("match3", 5, convolutions((4, 35, 3), (35, 144, 3)), 144),
        (
            "resnet",
            15,
            convolutions((4, 16, 3), *[(16, 16, 3)] * 4, (16, 32, 3), *[(32, 32, 3)] * 9),
            32,
        ),
    ],
)
def test_encoders_take_their_smallest_image(kind, side, weights, features):
    def policy(side):
        spec = described((sensor((side, side, 4), "uint8"),), 1, ())
        return Policy(
            BehaviorConfig(trainer_type="sac", network_settings={"vis_encode_type": kind}),
            spec,
            np.random.default_rng(0),
        )

    stack = policy(side).actor.stack
    assert sum(layer.count_params() for layer in stack[:-4]) == weights
    assert tuple(stack[-4].kernel.shape) == (features, 128)
    with pytest.raises(UsageError, match="too small"):
        policy(side - 1)


def test_a_goal_of_variable_length_must_be_the_only_one():
    goals, rng = (
        (sensor((3, 2), is_goal=True), sensor((2,), is_goal=True)),
        np.random.default_rng(0),
    )
    with pytest.raises(UsageError, match="goal of variable length"):
        Policy(BehaviorConfig(), described(goals, 1, ()), rng)
    plain = BehaviorConfig(network_settings={"goal_conditioning_type": "none"})
    for config, sensors in ((plain, goals), (BehaviorConfig(), goals[:1])):
        layers = Policy(config, described(sensors, 1, ()), rng).actor.stack
        assert not any("goal" in layer.name for layer in layers)


@pytest.mark.exports
@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "continuous", "branches"), [("resnet", 2, (3, 2)), ("match3", 0, (4,))]
)
def test_both_exports_act_as_the_agent(kind, continuous, branches, tmp_path):
    sensors = (sensor((3,)), sensor((15, 16, 4), "uint8"), sensor((2,)))
    spec = described(sensors, continuous, branches)
    config = BehaviorConfig(
        trainer_type="sac", network_settings=NETWORK | {"vis_encode_type": kind}
    )
    learner, rng = make_learner(spec, config), np.random.default_rng(0)
    state = {
        "counters": {"has_met_mask": False},
        "config": config.model_dump(),
        "spaces": spec.to_json(),
        "barracuda": False,
        "learner": learner.state(),
        "bounds": OutlierBounds(0).state(),
    }
    seen = [np.repeat(x, 100, axis=0) for x in observations_for(spec, rng, 8)]
    some = [random_action(spec, rng)[continuous:] for _ in range(16)]
    masks = np.repeat(np.maximum(some[:8], some[8:]), 100, axis=0)
    policy = learner.agent.policy
    choices = policy.choices(
        policy.normalized(policy.raw({str(i): tf.constant(x) for i, x in enumerate(seen)})), masks
    )
    likeliest = np.stack([np.argmax(logs, axis=1) for logs in choices.log_probs], axis=1)
    median = choices.continuous.median().numpy() if continuous else np.zeros((800, 0))

    export.write_onnx(state, tmp_path / "a.onnx")
    model = onnx.load(tmp_path / "a.onnx")
    onnx.checker.check_model(model)
    assert model.opset_import[0].version == 9
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    feed = {
        "obs_0": seen[0],
        "obs_1": np.float32(seen[1].transpose(0, 3, 1, 2) / 255),
        "obs_2": seen[2],
    }
    names = [output.name for output in session.get_outputs()]
    out = dict(zip(names, session.run(None, feed | {"action_masks": masks}), strict=True))
    assert (out["version_number"].tolist(), out["memory_size"].tolist()) == ([3], [0])
    assert out["discrete_action_output_shape"].tolist() == [list(branches)]
    assert out["discrete_actions"].dtype == out["deterministic_discrete_actions"].dtype == np.int64
    assert (out["deterministic_discrete_actions"] == likeliest).all()
    drawn = np.array([flat_action(spec, [], row) for row in out["discrete_actions"]])
    assert (drawn <= masks).all()
    assert np.abs(drawn.mean(0) - np.exp(np.hstack(choices.log_probs)).mean(0)).max() < 0.07
    nodes = model.graph.node  # With one seed for all, the branches would draw the same numbers.
    assert not any(attribute.name == "seed" for node in nodes for attribute in node.attribute)
    assert len(names) == (8 if continuous else 5)
    if continuous:
        assert out["continuous_action_output_shape"].tolist() == [2]
        assert np.abs(out["deterministic_continuous_actions"] - median).max() < 1e-4
        spread = choices.continuous.sample(noise()).numpy().std(0)
        assert out["continuous_actions"].std(0) == pytest.approx(spread, rel=0.2)

    write(Exportable("it", True, lambda: export.serving(state)), tmp_path / "saved")
    loaded = tf.saved_model.load(str(tmp_path / "saved"))
    answer = loaded.serving_default(*seen, masks)["env_action"]
    assert np.abs(answer - np.hstack([median, likeliest])).max() < 1e-4
