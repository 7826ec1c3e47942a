"""What the recorded updates of the original do not cover."""

import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Discrete, MultiDiscrete

from dreamer_tf.agents.dreamer.v1.agent import Dreamer
from dreamer_tf.agents.dreamer.v1.config import DreamerConfig
from dreamer_tf.agents.dreamer.v1.method import DreamerMethod, explore
from dreamer_tf.errors import NumericalFault, UsageError
from dreamer_tf.guard.update.acting import PolicyRunner
from dreamer_tf.guard.update.learner import Learner
from dreamer_tf.guard.update.watched import weights_of
from dreamer_tf.numerics import kernels, runtime
from dreamer_tf.numerics.replicas import Replicas
from tests.support import ConstantNoise, flat, image_spaces, noise, relative_error

TINY = {"deter_size": 8, "stoch_size": 3, "num_units": 8, "cnn_depth": 1, "horizon": 2}
KEY = np.array([1, 2])


def method_for(actions=2, **settings):
    return DreamerMethod(DreamerConfig(**TINY | settings), image_spaces(actions))


def tiny(actions=2, **settings):
    return method_for(actions, **settings).agent


def random_batch(length=3, seed=0):
    rng, shape = np.random.default_rng(seed), (2, length)
    return {
        "image": rng.integers(0, 256, (*shape, 64, 64, 3), np.uint8),
        "action": rng.uniform(-1, 1, (*shape, 2)).astype(np.float32),
        "reward": rng.normal(0, 3, shape).astype(np.float32),
        "discount": np.ones(shape, np.float32),
        "valid": np.ones(shape, bool),
        "is_terminal": np.zeros(shape, bool),
    }


def learner_for(eager=True, **settings):
    return Learner(tiny(**settings), seed=0, eager=eager, noise=ConstantNoise)


def test_default_parameter_counts():
    sizes = {o.name: o.size for o in Dreamer(DreamerConfig(), image_spaces(6)).optimizers}
    assert sizes == {"model": 5_296_820, "actor": 578_412, "value": 413_601}


@pytest.mark.parametrize(("precision", "dtype"), [("16", "float16"), ("bf16", "bfloat16")])
def test_only_hidden_layers_compute_in_16_bits(precision, dtype):
    runtime.set_precision(precision)
    agent = tiny(pcont=True)
    layers = {f"{m.name}/{layer.name}": layer for m in agent.modules for layer in m.layers}
    assert {name for name, layer in layers.items() if layer.compute_dtype != dtype} == {
        *("rssm/img3", "rssm/obs2", "decoder/h5"),
        *(f"{head}/hout" for head in ("reward", "pcont", "value", "actor")),
    }
    assert {weight.value.dtype for weight in weights_of(agent.modules).values()} == {tf.float32}


def test_padding_changes_nothing():
    short, junk = random_batch(2), random_batch(1, seed=1) | {"valid": np.zeros((2, 1), bool)}
    padded = {key: np.concatenate([short[key], junk[key]], axis=1) for key in short}
    expected = learner_for(free_nats=0).update(short)
    assert learner_for(free_nats=0).update(padded) == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "devices"), [("32", 1), ("16", 2)])
def test_chunks_of_frames_change_nothing(precision, devices, monkeypatch):
    runtime.set_precision(precision)
    results = []
    for frames in (2, 100):
        monkeypatch.setattr(kernels, "_CHUNK", frames)
        replicas = Replicas([f"CPU:{index}" for index in range(devices)])
        with replicas.scope():
            learner = Learner(agent := tiny(cnn_depth=4), 0, eager=True, replicas=replicas)
        agent.model_optimizer.loss_scale.scale.assign(8.0)
        learner.update(random_batch())
        results.append(agent.model_optimizer.by_weight(agent.model_optimizer.moments[0].numpy()))
    chunked, whole = results
    errors = [relative_error(chunked[name], whole[name]) for name in whole if "coder" in name]
    assert all(error < {"32": 1e-5, "16": 1e-2}[precision] for error in errors)


def test_no_rollout_starts_from_a_terminal_row():
    learner, batch = learner_for(), random_batch(2)
    start = learner.state()

    def actor_loss(last_row_terminal, last_row_valid):
        learner.restore(start)
        batch["is_terminal"][:, 1], batch["valid"][:, 1] = last_row_terminal, last_row_valid
        return learner.update(batch)["actor_loss"]

    assert actor_loss(True, True) == actor_loss(False, False) != actor_loss(False, True)


def test_clipped_rewards_and_decay_by_name():
    batch = random_batch(1)
    frozen = {"model_lr": 0, "actor_lr": 0, "value_lr": 0}
    learner = learner_for(
        clip_rewards="tanh", weight_decay=0.5, weight_decay_pattern="model/encoder/h1/k", **frozen
    )
    learner.agent.reward.stack[-1].kernel.assign(np.zeros((8, 1)))
    before = learner.state()["weights"]
    expected = np.mean(0.5 * np.tanh(batch["reward"]) ** 2 + 0.5 * np.log(2 * np.pi))
    assert learner.update(batch)["reward_loss"] == pytest.approx(expected, rel=1e-5)
    before["encoder/h1/kernel"] /= 2
    assert flat(learner.state()["weights"]) == flat(before)


def test_a_new_episode_forgets_even_a_nan_state():
    (method := method_for()).explore(0)
    policy = method.training_policy
    runner, observation = PolicyRunner(policy, 2), {"image": random_batch()["image"][:, 0]}
    first = runner(observation, np.array([True, True]), KEY)
    second = runner(observation, np.array([True, False]), KEY)
    assert (second == first).all(axis=1).tolist() == [True, False]
    np.testing.assert_array_equal(runner.state[:, -2:], second)  # The noisy action is fed back.
    runner.state *= np.nan
    np.testing.assert_array_equal(runner(observation, np.array([True, True]), KEY), first)


def test_nan_logits_give_no_action_though_their_argmax_is_finite():
    method = method_for(Discrete(2), action_dist="onehot")
    method.agent.behavior.actor.stack[-1].bias.assign([np.nan, 0])
    runner = PolicyRunner(method.evaluation_policy, 2)
    with pytest.raises(NumericalFault, match="the output of actor"):
        runner({"image": random_batch()["image"][:, 0]}, np.array([True, True]), KEY)

    unguarded = PolicyRunner(runner._policy, 2, mode="off")
    assert unguarded({"image": random_batch()["image"][:, 0]}, np.ones(2, bool), KEY).sum() == 2


def test_exploration_modes():
    zeros, first = tf.zeros([20_000, 4]), tf.one_hot([0] * 20_000, 4)
    box, four = image_spaces(4).actions, image_spaces(Discrete(4)).actions
    gaussian = explore("additive_gaussian", zeros, 0.3, noise(), box).numpy()
    assert (gaussian.std(), gaussian.max()) == (pytest.approx(0.3, abs=0.01), 1)
    uniform = explore("completely_random", zeros, 0.3, noise(), box).numpy()
    assert (uniform.mean(), uniform.var()) == pytest.approx((0, 1 / 3), abs=0.01)
    for kind, shares in (("epsilon_greedy", [0.7, 0.1, 0.1, 0.1]), ("completely_random", 0.25)):
        actions = explore(kind, first, 0.4, noise(), four).numpy()
        assert (actions.sum(axis=1) == 1).all()
        np.testing.assert_allclose(actions.mean(axis=0), shares, atol=0.01)


def test_each_part_of_an_action_is_explored_on_its_own():
    space, first = image_spaces(MultiDiscrete([2, 4])).actions, [[1.0, 0, 1, 0, 0, 0]] * 20_000
    actions = explore("epsilon_greedy", tf.constant(first), 0.4, noise(), space).numpy()
    np.testing.assert_allclose(actions.mean(axis=0), [0.8, 0.2, 0.7, 0.1, 0.1, 0.1], atol=0.01)
    assert (actions[:, 0] * actions[:, 2]).mean() == pytest.approx(0.8 * 0.7, abs=0.01)


def test_exploration_halves_down_to_its_floor():
    method = method_for(expl_amount=0.4, expl_decay=100, expl_min=0.05)
    amounts = [method.explore(step)["expl_amount"] for step in (0, 100, 200, 10**9)]
    assert amounts == pytest.approx([0.4, 0.2, 0.1, 0.05])


def test_the_open_loop_video_sees_only_five_frames():
    method, batch = method_for(cnn_depth=4), random_batch(7)
    agent = method.agent
    for layer in (*agent.encoder.stack, *agent.decoder.stack[2:]):
        layer.kernel.assign(3 * layer.kernel)  # Or every picture rounds to the same grey.

    def model_panel(blanked):
        images = batch["image"].copy()
        images[:, blanked] = 0
        video = method.videos(batch | {"image": images}, KEY)["openl"]
        np.testing.assert_array_equal(video[:, :64], np.concatenate(images, axis=2))
        return video[:, 64:128]

    assert np.array_equal(model_panel([5, 6]), model_panel([]))
    assert not np.array_equal(model_panel([4])[5:], model_panel([])[5:])


def test_a_decay_pattern_that_matches_nothing_is_refused():
    with pytest.raises(UsageError, match="matches no weight"):
        tiny(weight_decay=0.1, weight_decay_pattern="kernal")
