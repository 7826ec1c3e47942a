"""Every system refuses shared copies and running statistics."""

import gymnasium as gym
import pytest

from dreamer_tf import cli
from dreamer_tf.envs.config import TaskConfig
from dreamer_tf.envs.pool import EnvironmentPool
from dreamer_tf.envs.tasks import find_task
from dreamer_tf.envs.wrappers import ActionRepeat
from dreamer_tf.errors import UsageError
from tests.envs import unfit
from tests.envs.test_systems import SYSTEMS, first_step, game_of, pool_of

PY = "py_tests.envs.unfit:"


def opened(system, task, **options):
    return game_of(task, options) if system == "mlagents" else pool_of(system, task, options)


def task_of(factory):
    return find_task(TaskConfig(task="py_own:make"), 0, factory)


@SYSTEMS
@pytest.mark.parametrize("task", [f"{PY}shared", "gym_tests.envs.unfit:TheOne-v0"])
def test_an_open_environment_is_no_second_copy_until_it_is_closed(system, task):
    with opened(system, task):
        closed = unfit.ONE.closed
        with pytest.raises(UsageError, match=r"already open.* a new object"):
            first_step(system, f"{PY}shared", kind="wrapped")
        assert unfit.ONE.closed == closed  # The first copy still needs it.
    assert first_step(system, task) == [1]


@pytest.mark.parametrize("parallel", ["none", "thread"])
@pytest.mark.parametrize("kind", ["bare", "wrapped", "old", "dm_env"])
def test_a_pool_of_one_object_is_refused_and_lets_it_go(kind, parallel):
    task = task_of(lambda: unfit.shared(kind))
    options = {"parallel": parallel, "timeout": 60, "warn": pytest.fail}
    with pytest.raises(UsageError, match="already open"):
        EnvironmentPool(task.open, "training", 2, **options)
    EnvironmentPool(task.open, "training", 1, **options).close()


def test_an_environment_that_fails_to_close_may_be_opened_again():
    env = unfit.Counter()
    env.close = lambda: 1 / 0
    first = task_of(lambda: env).open()
    with pytest.raises(ZeroDivisionError):
        first.close()
    assert task_of(lambda: env).open().unwrapped is env


def test_training_and_evaluation_do_not_share_an_object(tmp_path, capsys):
    assert cli.main(["--agent=sac", f"--task={PY}shared", f"--logdir={tmp_path}"]) == 2
    assert "already open" in capsys.readouterr().err


@SYSTEMS
@pytest.mark.parametrize("wrapper", ["NormalizeObservation", "NormalizeReward", "Whitened"])
def test_running_statistics_are_refused_by_name_unless_frozen(system, wrapper):
    with pytest.raises(UsageError, match=f"^{wrapper} in .* Remove it.* update_running_mean"):
        first_step(system, f"{PY}normalized", wrapper=wrapper)
    assert first_step(system, f"{PY}normalized", wrapper=wrapper, frozen=True) == [1]


def test_a_wrapper_is_known_by_its_statistics_and_not_by_its_name_or_a_switch_that_it_ignores():
    with pytest.raises(UsageError, match=r"^OldNormalizer in .*range\)\.$"):
        first_step("dreamer", f"{PY}normalized", wrapper="OldNormalizer", frozen=True)
    assert first_step("dreamer", f"{PY}normalized", wrapper="own") == pytest.approx([1 / 3])


def test_the_discounts_of_a_repeated_action_are_multiplied():
    env = gym.Wrapper(gym.Env())
    discounts = iter([{"discount": 0.5}, {}, {"discount": 0.5}])
    env.step = lambda action: (0, 1.0, False, False, next(discounts))
    assert ActionRepeat(env, 3, None).step(0)[4] == {"discount": 0.25}
