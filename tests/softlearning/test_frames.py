"""Frame stacks in replay, in acting and in exports, and XQC's shared encoder."""

import collections
import json
import shutil

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from dreamer_tf import Agent
from dreamer_tf.agents.frames import FrameStack
from dreamer_tf.agents.stacked_policy import StackedPolicy
from dreamer_tf.engine.loop import agents
from dreamer_tf.engine.loop.stored_run import smoke_test
from dreamer_tf.errors import UsageError
from dreamer_tf.guard.update.acting import PolicyRunner
from dreamer_tf.guard.update.learner import Learner
from dreamer_tf.replay.bounds import OutlierBounds
from softlearning_tf.algorithms.hindsight import Hindsight
from softlearning_tf.algorithms.replay import Transitions
from softlearning_tf.algorithms.shared_encoder import contrastive_losses
from tests.deploy.support import dreamer, logged_actions
from tests.faults import Injector, check_matrix
from tests.own_envs import Drawn, floats, pixels
from tests.softlearning.test_agents import SMALL, newest, settings, spaces_of, task
from tests.support import ROOT, read_metrics

TINY = {"agent": "xqc", "configs": "debug", "observation": "image", "critics": 1, "mlp_layers": 1}


def stacks_of(frames, count):
    """An episode's stacks, as a queue gives them that starts full of the first frame."""
    queue = collections.deque([frames[0]] * count, count)
    return [queue.append(frame) or np.concatenate(queue, axis=-1) for frame in frames]


def random_frames(rng, count, shape=(2, 3, 2)):
    return rng.choice(np.uint8([0, 1, 77, 254, 255]), (count, *shape))


def steps_of(numbers, has_ended=False):
    """Each step's action is its number."""
    discount = np.float32([1] * (len(numbers) - 1) + [not has_ended])
    return {"action": np.float32(numbers)[:, None], "reward": 0 * discount, "discount": discount}


@given(
    st.lists(st.tuples(st.integers(1, 7), st.booleans()), min_size=1, max_size=6),
    st.integers(1, 20),
    st.integers(2, 4),
    st.integers(1, 4),
)
def test_replay_stacks_the_frames_that_the_policy_saw(episodes, capacity, count, n_step):
    rng, frames, expected = np.random.default_rng(0), FrameStack(count, {"eye": (2, 3, 2)}), {}
    replay = Transitions(capacity, OutlierBounds(0), 0.9, n_step, frames=frames, lists_actions=True)
    for length, has_ended in episodes:
        seen, numbers = random_frames(rng, length + 1), [*len(expected) + np.arange(length) + 1]
        replay.add_episode({"eye": seen}, steps_of(numbers, has_ended))
        stacks = stacks_of(seen, count)
        for t, number in enumerate(numbers):
            actions = (numbers[t:] + [0] * n_step)[:n_step]
            expected[number] = stacks[t], stacks[min(t + n_step, length)], actions

    batch = replay.sample(np.arange(capacity))

    assert set(batch["action"][:, 0]) == set([*expected][-capacity:])
    keys = "observations/eye", "next_observations/eye", "action_sequence"
    for row, number in enumerate(batch["action"][:, 0]):
        np.testing.assert_equal([batch[key][row] for key in keys], [*expected[number]])
    assert replay.pool.since(0)["columns"]["observations/eye"].shape[1:] == (2, 3, 2)


def test_hindsight_scores_single_frames_and_a_goal_is_not_stacked():
    def score(goals):
        return np.float32((goals.achieved == goals.desired).all(axis=(1, 2, 3))), None

    spec = spaces_of(achieved_goal=pixels(8, 8, 3), desired_goal=pixels(8, 8, 3))
    frames, her = settings().frames_of(spec), Hindsight("final", 1.0, score)
    replay = Transitions(9, OutlierBounds(0), 0.9, hindsight=her, frames=frames)
    seen = random_frames(np.random.default_rng(0), 5)
    replay.add_episode({"achieved_goal": seen, "desired_goal": 0 * seen}, steps_of(range(4)))

    batch = replay.sample(np.arange(4))

    np.testing.assert_equal(batch["observations/achieved_goal"], stacks_of(seen, 3)[:-1])
    np.testing.assert_equal(batch["next_observations/achieved_goal"], stacks_of(seen, 3)[1:])
    np.testing.assert_equal(batch["observations/desired_goal"], [seen[-1]] * 4)
    assert batch["reward"].tolist() == [0, 0, 0, 1]


@pytest.mark.parametrize("count", [2, 4])
def test_a_policy_sees_each_rows_own_frames_since_its_reset(count):
    class Mirror:
        inputs = ("a", "b")

        def __call__(self, seen, state, noise):
            rows = [tf.reshape(tf.cast(seen[key], tf.float32), [2, -1]) for key in self.inputs]
            return tf.concat(rows, axis=1), state

    shapes, rng = {"a": (2, 3, 2), "b": (2, 3, 1)}, np.random.default_rng(0)
    runner = PolicyRunner(StackedPolicy(Mirror(), FrameStack(count, shapes)), 2)
    seen = {key: random_frames(rng, 14, x).reshape(7, 2, *x) for key, x in shapes.items()}
    starts = np.array([[0, 0, 0, 0, 0, 5, 5], [0, 0, 2, 3, 3, 3, 3]]).T
    for t, start in enumerate(starts):
        shown = runner({key: x[t] for key, x in seen.items()}, start == t, np.zeros(2, int))
        for row in range(2):
            stacks = [stacks_of(x[start[row] : t + 1, row], count)[-1] for x in seen.values()]
            np.testing.assert_equal(shown[row], np.concatenate(stacks, axis=None))


def test_images_are_stacked_by_default_and_the_flags_need_one():
    image, state = spaces_of(x=pixels(9, 9, 3)), spaces_of(x=floats(3))
    assert [settings().fitted_to(spec).frame_stack for spec in (image, state)] == [3, 1]
    for name, value in (("frame_stack", 2), ("image_size", 32)):
        with pytest.raises(UsageError, match=f"--{name} {value} needs an image"):
            settings(**{name: value}).fitted_to(state)


@pytest.mark.parametrize(
    ("agent", "has_image", "flags", "lacks"),
    [
        ("sac", False, {"image_shift": 4}, "images"),
        ("xqc", False, {"image_shift": 2}, "images"),
        ("xqc", False, {"latent_size": 8}, "images"),
        ("xqc", True, {"latent_size": 8, "shared_encoder": False}, "the shared encoder"),
        ("xqc", True, {"latent_scale": 0, "feature_extractor": "a:b"}, "the shared encoder"),
    ],
)
def test_a_setting_of_a_missing_part_is_refused(agent, has_image, flags, lacks):
    image = spaces_of(x=pixels(9, 9, 3))
    spec, (name, value) = image if has_image else spaces_of(x=floats(3)), next(iter(flags.items()))
    with pytest.raises(UsageError, match=f"--{name} {value} has no effect without {lacks}") as no:
        settings(agent, **flags).require_used(spec)
    advised = str(no.value).split()[-1].removesuffix(".")
    settings(agent, **flags | {name: advised}).require_used(spec)
    settings(agent, **{name: value}).require_used(image)
    settings(agent, **flags).fitted_to(spec)  # A stored run that has such a setting still opens.


def test_the_contrastive_loss_is_the_cross_entropy_of_standardised_cosines():
    predicted, actual = np.random.default_rng(0).normal(3, 2, (2, 6, 4))
    targets = (actual - actual.mean(axis=0)) / np.sqrt(actual.var(axis=0) + 1e-3)
    norm = np.linalg.norm
    odds = np.exp([[10 * p @ t / norm(p) / norm(t) for t in targets] for p in predicted])
    losses = contrastive_losses(tf.constant(predicted, "float32"), tf.constant(actual, "float32"))
    np.testing.assert_allclose(losses, -np.log(np.diag(odds) / odds.sum(axis=1)), 1e-4, 1e-5)


def test_the_encoder_takes_off_the_mean_frame_of_each_image():
    spec = spaces_of(a=pixels(64, 64, 1), b=pixels(64, 64, 3))
    encoder = agents.build(
        settings("xqc", cnn_depth=1, mlp_layers=1, critics=1), spec
    ).agent.encoder
    rng = np.random.default_rng(0)
    a, b = random_frames(rng, 7, (64, 64, 1)), random_frames(rng, 7, (64, 64, 3))
    encoder.calibrate([{"a": a[:2], "b": b[:2]}, {"a": a[2:], "b": b[2:]}])
    stacks = np.concatenate([a] * 3 + [b] * 3, axis=-1)
    np.testing.assert_allclose(encoder.mean, stacks.mean(axis=0), 1e-5)
    assert 1 / float(encoder.scale) == pytest.approx((stacks - stacks.mean(axis=0)).std(), 1e-4)


@pytest.mark.slow
def test_the_critic_and_the_latent_model_train_the_encoder_and_the_policy_does_not():
    def gradient_norm(trains_actor, latent_scale):
        agent, batch = smoke_test(TINY | {"latent_scale": latent_scale})
        batch = {key: x for key, x in batch.items() if trains_actor or key != "trains_actor"}
        return Learner(agent, 0, eager=True).update(batch)["encoder_grad_norm"]

    assert 0 < gradient_norm(False, 0) == gradient_norm(True, 0) < gradient_norm(False, 1)


@pytest.mark.slow
def test_the_guard_names_the_encoder_and_the_latent_model():
    agent, batch = smoke_test(TINY | {"batch_size": 4})
    del batch["trains_actor"]
    assert check_matrix(Injector(Learner(agent, 0)), batch, ["encoder", "latent_model"]) == 24


@pytest.mark.eager
@pytest.mark.slow
def test_predict_and_all_exports_act_on_the_stacks_of_an_evaluation(tmp_path):
    import onnxruntime

    run, log = tmp_path / "run", tmp_path / "log"
    flags = SMALL | TINY | {"task": task("Arm"), "observation": "both", "image_size": 16}
    assert dreamer(logdir=run, **flags | {"steps": 18, "n_step": 3, "updates_per_action": 0.7}) == 0
    assert {"clipped_atoms", "entropy"} <= {key for line in read_metrics(run) for key in line}
    counts = {k: v["count"] for k, v in newest(run)["learner"]["optimizers"].items()}
    assert counts == {"Q_0": 4, "policy": 2, "alpha": 2, "encoder": 4}  # One in three updates.
    assert np.load(next(run.glob("episodes/*.npz")))["eye"].shape == (7, 16, 16, 3)
    assert dreamer("evaluate", run, episodes=1, eval_env_kwargs={"log": str(log)}) == 0
    agent, env = Agent.load(run), Drawn("Arm")
    agent.export(tmp_path / "litert", format="litert")  # It is tried before it is written.
    agent.export(tmp_path / "export", format="onnx")
    model = tf.saved_model.load(str(tmp_path / "export"))
    session = onnxruntime.InferenceSession(tmp_path / "export/policy.onnx")
    seen, state = env.reset()[0], None
    saved, converted = model.initial_state(1), np.zeros((1, 2 * 16 * 16 * 3), np.float32)
    for t, expected in enumerate(logged_actions(log)):
        named = {f"obs_{key}": values[None] for key, values in seen.items()}
        action, state = agent.predict(seen, state, deterministic=True)
        result = model.serving_default(**named, state=saved)
        saved = result["state"]
        other, converted = session.run(["env_action", "next_state"], named | {"state": converted})
        actions = [action, result["env_action"][0], other[0]]
        np.testing.assert_allclose(actions, [expected] * 3, atol=1e-4)
        alone, _ = agent.predict(seen, episode_start=True, deterministic=True)
        assert np.allclose(alone, expected, atol=1e-4) == (t == 0)
        seen = env.step(action)[0]
    with pytest.raises(UsageError, match="remembers earlier steps"):
        agent.predict(seen)


@pytest.mark.eager
@pytest.mark.slow
def test_a_dataset_is_stacked_too(tmp_path):
    rng, data = np.random.default_rng(0), tmp_path / "data"
    data.mkdir()
    steps = {"action": np.arange(5.0)[:, None], "reward": np.arange(5.0), "discount": np.ones(5)}
    np.savez(data / "episode.npz", image=random_frames(rng, 5, (8, 8, 3)), **steps)
    flags = {"offline": True, "updates": 1, "dataset": data, "agent": "sac", "image_size": 8}
    assert dreamer(logdir=tmp_path / "run", **TINY | flags) == 0
    weights = newest(tmp_path / "run")["learner"]["weights"]
    assert weights["policy_encoder/conv0/kernel"].shape[2] == 9


@pytest.mark.eager
@pytest.mark.slow
def test_a_run_from_pixels_of_571b119_keeps_one_frame_and_its_convnets(tmp_path):
    run = shutil.copytree(ROOT / "tests/data/571b119/xqc_pixels", tmp_path / "run")
    image = np.arange(64 * 64 * 3).reshape(64, 64, 3).astype(np.uint8)
    action, state = Agent.load(run).predict(image, deterministic=True)
    assert (action[0], state) == (
        pytest.approx(0.00029982, rel=1e-3),
        None,
    )  # As that release gave.
    before = newest(run)["learner"]["updates"]
    assert dreamer(logdir=run, steps=9) == 0
    assert newest(run)["learner"]["updates"] > before
    stored = json.loads((run / "settings.json").read_text())["settings"]
    assert (stored["frame_stack"], stored["shared_encoder"]) == (1, False)
