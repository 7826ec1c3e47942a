"""Every system opens the same tasks, with the same checks."""

import contextlib
import json
import subprocess
import sys
import types

import numpy as np
import pytest

from dreamer_tf.engine.loop import agents, pools
from dreamer_tf.envs.config import TaskConfig
from dreamer_tf.envs.pool import EnvironmentPool
from dreamer_tf.envs.tasks import find_task
from dreamer_tf.errors import UsageError
from dreamer_tf.runs.console import Console
from softlearning_tf.experiments import environments as sac
from softlearning_tf.experiments.variant import Variant
from softlearning_tf.exploration import environments as exploration
from softlearning_tf.exploration.config import MaxConfig
from softlearning_tf.mlagents.config import Document
from softlearning_tf.mlagents.run import Options, Run
from tests.envs.awkward import PICTURE, Plain
from tests.softlearning.test_command import planned
from tests.support import ROOT

GYM, PY = "gym_tests.envs.awkward:Awkward", "py_tests.envs.awkward:"
HALF = np.float32([0.5])
SYSTEMS = pytest.mark.parametrize("system", ["dreamer", "sac", "max", "mlagents"])


def variant_of(task, options):
    flags = [f"--task={task}", f"--env_kwargs={json.dumps(options)}"]
    return Variant.from_values(planned(*flags)[0].variant)


def pool_of(system, task, options, warn=pytest.fail, **settings):
    if system == "sac":
        variant = variant_of(task, options)
        config = variant.environment_params.evaluation
        pool = sac.start_environment(config, "training", None, variant.run_params, warn)
    elif system == "max":
        config = MaxConfig(max_exploration=True, env_name=task, env_kwargs=options, seed=0)
        pool = exploration.MaxEnvironment(config, "exploration", warn)
    else:
        opener = find_task(TaskConfig(task=task, env_kwargs=options, **settings), 0).open
        pool = EnvironmentPool(opener, "training", 1, parallel="none", timeout=60, warn=warn)
    return contextlib.closing(pool)


@contextlib.contextmanager
def game_of(task, options, warn=pytest.fail, **flags):
    values = {"behaviors": {"A": {"trainer_type": "sac"}}, "env_settings": {"seed": 0}}
    run = Run(
        Document.model_validate(values), Options(task=task, env_kwargs=options, **flags), None
    )
    with run.games(types.SimpleNamespace(say=print, warn=warn), None, 0, {}) as [game]:
        yield game


def first_step(system, task, **options):
    """All numbers that the system observes after the action 0.5."""
    if system == "mlagents":
        with game_of(task, options) as game:
            game.send({"A": HALF[None]})
            parts = game.receive(None).steps["A"][:1].observation.values()
    else:
        with pool_of(system, task, options) as pool:
            pool.begin([0], lambda _: 0)
            parts = pool.step([0], HALF[None]).observation.values()
    return np.concatenate([np.ravel(part) for part in parts]).tolist()


@SYSTEMS
@pytest.mark.parametrize(
    "task",
    [
        *(f"{GYM}{name}-v0" for name in ("ArrayReward", "GlobalRandom", "OldMethods", "NoGym")),
        f"{GYM}Nested-v0",
        f"{PY}NoGym",
    ],
)
def test_an_awkward_task_takes_its_options_repeats_and_may_leave_its_bounds(system, task):
    first, again = (first_step(system, task, gain=6) for _ in range(2))
    assert first == again
    assert (0 < first[0] < 1, first[-1]) == (True, 3)


@pytest.mark.parametrize("system", ["sac", "max", "mlagents"])
def test_a_system_says_how_it_reads_each_key(system, capsys):
    first_step(system, f"{GYM}Nested-v0")
    first_step(system, "dmc_cartpole_balance")
    assert "a/start as 1 features, b as 1 features, c as 1 features." in capsys.readouterr().out


def test_a_camera_that_is_left_out_is_named(capsys):
    task, said = "gym_tests.own_envs:Camera-v0", []
    config = agents.config_from({"agent": "sac", "task": task, "eval_episodes": 0})
    session = types.SimpleNamespace(console=Console(), check_stop=int, opened=lambda pool: pool)
    pools.open_all(find_task(config, 0), config, session, said.append)[0].training.close()
    with game_of(task, {}, observation="state"), game_of(task, {}):
        printed = capsys.readouterr().out
    notice = "It leaves out the camera front; to learn from that, give --observation both."
    assert (said[-1].count(notice), printed.count(notice), printed.count("Observing")) == (1, 1, 2)


@SYSTEMS
def test_the_largest_float_is_no_bound(system):
    if system == "sac":
        with pytest.raises(UsageError, match="infinite action bounds"):
            first_step(system, f"{GYM}LargestBounds-v0")
    else:
        assert first_step(system, f"{GYM}LargestBounds-v0")[-1] == 0.5


@SYSTEMS
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"value": 0.5, "dtype": "float32"}, "is float32 from 0.5 to 0.5, .* uint8 from 0 to 255"),
        ({"value": 300, "dtype": "int64"}, "is int64 from 300 to 300"),
        ({"value": 200, "dtype": "uint8", "white": 1}, "is uint8 from 200 .* float32 from 0 to 1"),
        ({"value": 1, "dtype": "uint8", "shape": [8, 32]}, r"shape \(8, 32\) .* \(16, 16\)"),
    ],
)
def test_an_observation_unlike_its_space_is_named(system, options, message):
    with pytest.raises(UsageError, match=message):
        first_step(system, f"{GYM}Fixed-v0", **options)


@pytest.mark.parametrize("floats", [False, True])
def test_channels_first_reach_a_convnet_as_channels_last(floats):
    task, options = f"{GYM}Planes-v0", {"floats": floats}
    with game_of(task, options) as game:
        np.testing.assert_array_equal(game.receive(None).steps["A"].observation["0"], [PICTURE])
    with game_of(task, options, find_images=False) as game:
        assert game.specs["A"].observations["0"].shape == ((1440,) if floats else (3, 24, 20))


@pytest.mark.parametrize("task", [f"{GYM}Fussy-v0", f"{PY}Fussy"])
def test_frames_are_real_and_named_if_they_never_change(task, monkeypatch):
    monkeypatch.delenv("SDL_VIDEODRIVER", raising=False)
    with pool_of("dreamer", task, {}, observation="image") as pool:
        frames = [pool.begin([0], lambda _: 0).observation["image"][0] for _ in range(250)]
    np.testing.assert_array_equal(frames[0], PICTURE)
    finding = pool.constant_check.symptoms(is_final=False)["constant_observation"]
    assert finding.evidence == "At each of 250 steps, the observation image was the same frame."


def test_a_game_whose_simulator_crashed_starts_afresh():
    warnings = []
    with game_of(f"{GYM}Brittle-v0", {}, warnings.append) as game:
        reports = []
        for action in (1, 0.5):
            game.send({"A": np.float32([[action]])})
            reports.append(game.receive(None))
        seen = [(r.is_fresh, x[1]) for r in reports for x in r.steps["A"].observation["0"]]
        assert (seen, game.faults) == ([(True, 0), (False, 0.5)], 1)
    assert "KeyError: 'plug'" in warnings[0]


def test_copies_draw_differently_from_the_global_generators_as_they_open():
    def opened():
        task = find_task(TaskConfig(task=f"{PY}Plain"), 0, lambda: Plain(np.random.rand()))
        pool = EnvironmentPool(task.open, "toy", 2, parallel="none", timeout=60, warn=pytest.fail)
        pool.begin([0, 1], lambda _: 0)
        return pool.step([0, 1], np.stack([HALF, HALF])).observation["state"][:, 1].tolist()

    first = opened()
    assert first == opened()
    assert first[0] != first[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "camera"),
    [("", True), ("import mujoco", True), ("rendering._try = lambda _: 'no OpenGL'", False)],
)
def test_a_users_mujoco_draws_with_no_variable_and_needs_no_opengl_otherwise(
    before, camera, monkeypatch
):
    for name in ("MUJOCO_GL", "PYOPENGL_PLATFORM", "DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    program = f"""
from dreamer_tf.envs import rendering
from dreamer_tf.envs.tasks import TaskConfig, find_task
{before}
find_task(TaskConfig(task="{GYM}Robot-v0", env_kwargs={{"camera": {camera}}}), 0).open()
print(bool(rendering.backend_in_use()))
"""
    result = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True
    )
    assert (result.stdout, result.stderr) == (f"{camera}\n", "")
