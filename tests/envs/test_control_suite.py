import contextlib
import gc
import os
import subprocess
import sys

import numpy as np
import pytest

from dreamer_tf.envs import rendering
from dreamer_tf.envs.config import TaskConfig
from dreamer_tf.envs.tasks import find_task
from dreamer_tf.errors import RunError
from tests.support import LEGACY, ROOT


def opened(name, repeat=2, limit=1000, **settings):
    config = TaskConfig(task=name, action_repeat=repeat, time_limit=limit, **settings)
    return contextlib.closing(find_task(config, 0).open())


@pytest.mark.slow
def test_every_task_steps_and_every_domain_shows_something():
    rendering.choose_backend()
    from dm_control import suite

    assert len(suite.ALL_TASKS) > 40
    drawn = dict(suite.ALL_TASKS)  # A domain's tasks share a camera, and a GL context is slow.
    for domain, task in suite.ALL_TASKS:
        kind = "image" if drawn[domain] == task else "state"
        with opened(f"dmc_{domain}_{task}", observation=kind, render_quality="draft") as env:
            env.reset(seed=0)
            observation, reward, *_ = env.step(np.ones(env.action_space.shape, np.float32))
        if kind == "image":
            assert observation["image"].shape == (64, 64, 3)
            assert observation["image"].std() > 1, (domain, task)
        assert np.isfinite(reward)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["dmc_walker_walk", "gym_Hopper-v5"])
def test_a_draft_frame_is_nearly_the_full_one(task):
    frames = []
    for quality in ("full", "draft", "plain"):
        config = TaskConfig(task=task, observation="image", render_quality=quality)
        with contextlib.closing(find_task(config, 0).open()) as env:
            frames.append(env.reset(seed=0)[0]["image"].astype(float))
    draft, plain = (np.abs(frames[0] - frame).mean() for frame in frames[1:])
    assert 0 < draft < min(3, plain)


@pytest.mark.slow
def test_gymnasiums_renderers_do_not_spoil_each_other():
    hopper, swimmer = (
        find_task(TaskConfig(task=f"gym_{name}-v5", observation="image"), 0)
        for name in ("Hopper", "Swimmer")
    )
    with contextlib.closing(hopper.open()) as env:
        frames = [env.reset(seed=0)[0]["image"]]
        with contextlib.closing(swimmer.open()):
            frames.append(env.reset(seed=0)[0]["image"])
        gc.collect()
        frames.append(env.reset(seed=0)[0]["image"])
    assert frames[0].any()
    assert (np.array(frames) == frames[0]).all()


def test_walker_matches_the_bare_suite_and_renders_once_per_action(monkeypatch):
    with opened("dmc_walker_walk", repeat=4) as env:
        from dm_control import suite

        bare, action = suite.load("walker", "walk", {"random": 5}), np.linspace(-1, 1, 6)
        bare.reset(), env.reset(seed=5)
        steps = [bare.step(action) for _ in range(4)]
        renders, render = [], env.unwrapped.render
        monkeypatch.setattr(env.unwrapped, "render", lambda: renders.append(1) or render())
        observation, reward, *_ = env.step(action)
        assert len(renders) == 1
        assert reward == pytest.approx(sum(step.reward for step in steps))
        np.testing.assert_array_equal(observation["image"], bare.physics.render(64, 64, 0))
        bare.physics.free()
    original = np.load(next((LEGACY / "plain/episodes").iterdir()))
    assert {key: (value.shape, value.dtype) for key, value in observation.items()} == {
        key: (original[key].shape[1:], original[key].dtype)
        for key in set(original) - {"action", "reward", "discount"}
    }


def test_actions_map_to_finite_bounds_and_pass_through_others():
    with opened("dmc_quadruped_walk", observation="state") as env:
        space = env.unwrapped.action_space
        assert (space.high != 1).any()
        np.testing.assert_allclose(env.action(np.ones(12)), space.high)
        np.testing.assert_allclose(env.action(-np.ones(12)), space.low)
    with opened("dmc_lqr_lqr_2_1", observation="state") as env:
        assert env.action(np.array([0.25])) == [0.25]


def test_the_suites_own_limit_is_no_terminal_state():
    with opened("dmc_cup_catch", repeat=600, limit=5000, observation="state") as env:
        env.reset(seed=0)
        results = [env.step(np.zeros(2))[2:] for _ in range(2)]
    assert results == [(False, False, {"discount": 1}), (False, True, {"discount": 1})]


@pytest.mark.parametrize(
    ("platform", "chosen", "working", "expected"),
    [
        ("linux", None, {"egl", "osmesa"}, "egl"),
        ("linux", None, {"osmesa"}, "osmesa"),
        ("linux", "osmesa", {"egl", "osmesa"}, "osmesa"),
        ("darwin", None, {"egl", "glfw"}, "glfw"),
    ],
)
def test_order_of_renderers(monkeypatch, platform, chosen, working, expected):
    monkeypatch.setattr(sys, "platform", platform)
    monkeypatch.setenv("MUJOCO_GL", chosen or "")
    monkeypatch.setattr(rendering, "_try", lambda backend: None if backend in working else "broken")
    assert rendering.choose_backend.__wrapped__() == os.environ["MUJOCO_GL"] == expected


def test_a_users_broken_renderer_is_not_replaced(monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "vulkan")
    with pytest.raises(RunError, match=r"MUJOCO_GL=vulkan .*RuntimeError"):
        rendering.choose_backend.__wrapped__()


@pytest.mark.slow
def test_osmesa_renders_and_exits_in_silence(monkeypatch):
    monkeypatch.delenv("PYOPENGL_PLATFORM", raising=False)  # Left by dm_control in this process.
    if problem := rendering._try("osmesa"):
        pytest.skip(f"no OSMesa here: {problem}")
    program = (
        "from dreamer_tf.envs.tasks import TaskConfig, find_task;"
        "env = find_task(TaskConfig(), 0).open();"
        "print(env.reset()[0]['image'].std() > 10); env.close()"
    )
    environment = os.environ | {"MUJOCO_GL": "osmesa"}
    result = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert (result.stdout, result.stderr) == ("True\n", "")
