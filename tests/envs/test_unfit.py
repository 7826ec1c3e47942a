"""Every system refuses shared copies, running statistics, and masks that it cannot obey."""

import contextlib
import re

import gymnasium as gym
import numpy as np
import pytest

from dreamer_tf import cli
from dreamer_tf.envs.config import TaskConfig
from dreamer_tf.envs.pool import EnvironmentPool
from dreamer_tf.envs.tasks import find_task
from dreamer_tf.envs.wrappers import ActionRepeat
from dreamer_tf.errors import UsageError
from tests.envs import unfit
from tests.envs.test_systems import SYSTEMS, first_step, game_of, pool_of
from tests.support import ROOT

PY = "py_tests.envs.unfit:"
FORMS = {"info": r'info\["action_mask"\]', "observation": "the observation", "method": "the method"}
FORMS["late"] = FORMS["info"]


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


@SYSTEMS
@pytest.mark.parametrize("form", FORMS)
def test_no_system_takes_a_mask_on_continuous_actions(system, form):
    with pytest.raises(UsageError, match=f"mask as {FORMS[form]}.* Hide the mask with a wrapper"):
        first_step(system, f"{PY}masked", form=form, discrete=False)


def played(factory):
    with contextlib.closing(task_of(factory).open()) as env:
        env.reset(seed=0)
        return env.step(np.float32([1, 0, 1, 0, 0]))[1]


@pytest.mark.parametrize("form", FORMS)
def test_an_agent_that_cannot_obey_a_mask_names_one_that_can(form):
    with pytest.raises(UsageError, match=f"mask as {FORMS[form]}.*softlearning mlagents"):
        played(lambda: unfit.masked(form))


def test_a_mask_can_be_hidden_as_the_manual_says():
    page, names = (ROOT / "docs/environments.md").read_text(), {}
    exec(re.findall(r"```python\n(# unmasked.py.*?)```", page, re.S)[0], names)
    hide = names["HideMask"]
    assert played(lambda: hide(unfit.masked("info"))) == 1
    assert played(lambda: hide(unfit.masked("method"))) == 1
    assert played(lambda: gym.wrappers.FilterObservation(unfit.masked("observation"), ["t"])) == 1
    task_of(names["taxi"]).open().reset(seed=0)
    with pytest.raises(UsageError, match="offers an action mask"):
        task_of(lambda: names["taxi"]().env).open().reset(seed=0)


def test_the_mask_of_an_environment_that_another_merely_uses_is_not_offered():
    env = unfit.Masked("none")
    env.env = unfit.Masked("method")
    assert played(lambda: env) == 1


@pytest.mark.parametrize("form", ["info", "observation", "method"])
def test_mlagents_gets_the_mask_of_each_decision_in_any_form(form):
    masks = []
    with game_of(f"{PY}masked", {"form": form}) as game:
        for _ in range(4):
            masks.append(game.receive(None).steps["A"].mask[-1].tolist())
            game.send({"A": np.float32([[1, 0, 1, 0, 0]])})
    assert masks == [[1, 0, 1, 0, 0], [0, 1, 0, 1, 0], [1, 0, 0, 0, 1], [1, 0, 1, 0, 0]]


def test_a_refusal_is_no_fault_of_the_simulator():
    with pool_of("dreamer", f"{PY}masked", {"form": "info"}) as pool:
        with pytest.raises(UsageError, match="offers an action mask"):
            pool.begin([0], lambda _: 0)
        assert pool.faults == 0


def test_the_discounts_of_a_repeated_action_are_multiplied():
    env = gym.Wrapper(gym.Env())
    discounts = iter([{"discount": 0.5}, {}, {"discount": 0.5}])
    env.step = lambda action: (0, 1.0, False, False, next(discounts))
    assert ActionRepeat(env, 3).step(0)[4] == {"discount": 0.25}
