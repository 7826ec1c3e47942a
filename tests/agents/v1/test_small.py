"""The small presets, and the networks for small images."""

import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf

from dreamer_tf import Agent, RunError
from dreamer_tf.agents.dreamer.v1.config import DreamerConfig
from dreamer_tf.agents.dreamer.v1.patches import as_images, as_patches
from dreamer_tf.agents.features import ImageScaler
from dreamer_tf.engine.loop import command
from dreamer_tf.envs.spec import Spec
from dreamer_tf.guard.update.program import Compiled
from dreamer_tf.runs.folder import RunFolder
from dreamer_tf.sweep import trials
from dreamer_tf.sweep.config import SweepConfig
from tests.agents.dreamers.support import batch_for, learner_for
from tests.faults import Injector, check_matrix
from tests.own_envs import floats, pixels

SMALL = Spec.from_gym({"eye": pixels(16, 16, 2)}, floats(2), sides=(16, 16))


def test_patches_are_squares_of_pixels_in_blocks_of_four():
    images = np.arange(2 * 16 * 16 * 3).reshape(2, 16, 16, 3)
    expected = [
        image[y + down : y + down + 4, x + right : x + right + 4].ravel()
        for image in images
        for y in (0, 8)
        for x in (0, 8)
        for right in (0, 4)
        for down in (0, 4)
    ]
    np.testing.assert_array_equal(patches := as_patches(tf.constant(images)), expected)
    np.testing.assert_array_equal(as_images(patches, (16, 16, 3)), images)


def test_small_images_are_standardised_and_come_back():
    frames = np.random.default_rng(0).integers([[0], [200]], [[50], [250]], (40, 2, 2, 1))
    scaler = ImageScaler((2, 2, 1))
    scaler.calibrate([{"eye": frames[:10]}, {"eye": frames[10:]}], ["eye"])
    scaled = scaler(np.float32(frames / 255)).numpy()
    np.testing.assert_allclose([*scaled.mean(axis=0).flat, scaled.std()], [0] * 4 + [1], atol=1e-4)
    np.testing.assert_allclose(255 * scaler.inverse(scaled), frames, atol=1e-3)


@pytest.mark.slow
def test_faults_in_the_networks_for_small_images_are_named():
    learner = learner_for("v1", False, spec=SMALL, image_size=16, dense_act="norm_swish")
    modules, places = ["image_scaler", "encoder", "decoder"], ("forward", "backward")
    assert check_matrix(Injector(learner), batch_for(SMALL), modules, places) == 10


@pytest.mark.parametrize(
    ("given", "repeat", "discount"),
    [
        ({}, 4, 0.97),
        ({"task": "dmc_cup_catch", "action_repeat": 2}, 2, 0.97),
        ({"task": "gym_CartPole-v1"}, 1, 0.99),
    ],
)
def test_a_preset_repeats_actions_only_in_the_control_suite(tmp_path, given, repeat, discount):
    (later := tmp_path / "later.yaml").write_text("discount: 0.5")
    for names, expected in (("cpu_quick_state", discount), (f"cpu_quick_state,{later}", 0.5)):
        chosen = command.with_presets(given | {"configs": names, "logdir": tmp_path})
        config = command.training_config(chosen)
        assert (config.action_repeat, config.discount) == (repeat, expected)


def test_each_trial_of_a_sweep_gets_the_settings_of_its_task_and_an_earlier_one_its_own(tmp_path):
    options = SweepConfig.from_values({"tasks": "dmc_cup_catch,gym_CartPole-v1"})

    def configs(preset):
        found = trials.methods({"configs": [preset], "logdir": tmp_path}, options)
        return [trial.config for trial in trials.trials_of(tmp_path, found, options).values()]

    assert [config.action_repeat for config in configs("cpu_quick_state")] == [4, 1]
    first, _ = earlier = configs("cpu_quick_state_v0.1")
    first.logdir.mkdir(parents=True)
    RunFolder(first.logdir).save_settings("v1", first.stored())
    assert configs("cpu_quick_state") == earlier


def test_a_state_has_no_image_size():
    agent = Agent({"configs": "cpu_quick_state", "image_size": 32}, lambda: gym.make("CartPole-v1"))
    with pytest.raises(RunError, match="--image_size 32 needs an image"):
        agent.train()


@pytest.mark.slow
def test_a_small_run_moves_on_to_xla(monkeypatch):
    monkeypatch.setattr(DreamerConfig, "PLAIN_UPDATES", 1)
    compiled, init = [], Compiled.__init__

    def noting(self, trace, **options):
        compiled.append((self, "_trace_update" in str(trace) and options["xla"]))
        init(self, trace, **options)

    monkeypatch.setattr(Compiled, "__init__", noting)
    config = {"configs": "cpu_quick_state", "task": "gym_CartPole-v1", "prefill": 1, "pretrain": 3}
    config |= {"horizon": 2, "mlp_layers": 1, "batch_length": 7, "eval_episodes": 0}
    assert any("model_loss" in line for line in Agent(config).train(1))
    assert [each.traces for each, is_xla_update in compiled if is_xla_update] == [1]
