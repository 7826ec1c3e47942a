import shlex

import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

from dreamer_tf import cli
from dreamer_tf.engine.loop import duration
from dreamer_tf.envs.spec import Spec

IMAGE, STATE = {"image": spaces.Box(0, 255, (64, 64, 3), np.uint8)}, {"x": spaces.Box(-1, 1, (3,))}
BOX, CHOICE = spaces.Box(-1, 1, (2,)), spaces.Discrete(3)


def test_multiplications_are_those_of_the_definitions():
    @tf.function(autograph=False)
    def update(images, filters, weights):
        tf.matmul(weights, weights, transpose_a=True)  # Nothing needs it, so it never runs.
        outputs = tf.reshape(tf.nn.conv2d(images, filters, 2, "VALID"), [2, 45]) @ weights
        return outputs, tf.gradients(outputs, [images, filters, weights])

    given = tf.ones([2, 8, 8, 3]), tf.ones([4, 4, 3, 5]), tf.ones([45, 7])
    forward = (2 * 3 * 3) * (4 * 4 * 3 * 5) + 2 * 45 * 7
    assert duration.multiplications(update.get_concrete_function(*given).graph) == 3 * forward


@pytest.mark.parametrize(
    ("flags", "given", "actions", "expected"),
    [
        ("", IMAGE, BOX, [("xqc", "image"), ("xqc", "state")]),
        ("--task atari_pong", IMAGE, CHOICE, [("xqc", "image")]),
        (
            """--task gym_A --env_kwargs '{"a": "b c"}' --time_limit 7""",
            STATE,
            BOX,
            [("xqc", None)],
        ),
        ("--task gym_A --agent v3", STATE, CHOICE, [("ppo", None)]),
        ("--task gym_A", IMAGE | STATE, CHOICE, [("xqc", "both"), ("ppo", "state")]),
        ("--task gym_A", IMAGE, spaces.Tuple([BOX, CHOICE]), [("ppo", None)]),
    ],
)
def test_the_commands_suit_the_task_and_keep_its_flags(flags, given, actions, expected, tmp_path):
    config = cli.read_config(["--logdir", str(tmp_path / "my run"), *shlex.split(flags)])
    (tmp_path / "my run-state").mkdir()
    lines = duration.warning(config, Spec.from_gym(given, actions), given, "long").splitlines()
    others = [cli.read_config(shlex.split(x)[1:]) for x in lines if x.startswith("  dreamer ")]
    assert [(other.agent, other.observation) for other in others] == expected
    assert len({config.logdir, *(other.logdir for other in others)}) == 1 + len(others)
    for other in others:
        assert (other.task, other.env_kwargs) == (config.task, config.env_kwargs)
        assert not other.logdir.exists()
        if config.task == "gym_A":
            assert (other.time_limit, other.action_repeat) == (config.time_limit, 1)


@pytest.mark.parametrize(("flags", "is_long"), [("", True), ("--configs cpu", False)])
def test_only_a_run_that_may_be_long_is_counted(flags, is_long, tmp_path):
    config = cli.read_config(["--logdir", str(tmp_path), *flags.split()])
    updates = config.steps * config.train_steps // config.train_every
    assert duration.is_worth_counting(config, Spec.from_gym(IMAGE, BOX), updates) == is_long
