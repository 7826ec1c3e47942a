"""Gymnasium, factory and Atari tasks, and what is observed of them."""

import contextlib
import json
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest

from dreamer_tf import cli
from dreamer_tf.agents.dreamer.v1.config import DreamerConfig
from dreamer_tf.envs import rendering
from dreamer_tf.envs.actions import Actions
from dreamer_tf.envs.spec import Spec
from dreamer_tf.envs.tasks import find_task
from dreamer_tf.errors import UsageError
from dreamer_tf.runs.folder import RunFolder
from dreamer_tf.settings import presets
from tests.support import ROOT

OWN = "gym_tests.own_envs:"
PUSH = np.float32([0, 1])


def opened(task, **settings):
    config = DreamerConfig.from_values({"task": task, **settings})
    return contextlib.closing(find_task(config, 0).open())


def shapes(task, **settings):
    wanted = DreamerConfig.from_values({"task": task, **settings}).wanted_observation
    with opened(task, **settings) as env:
        spaces = Spec.from_gym(env.observation_space, Actions.from_gym(env.action_space), wanted)
        observation = env.reset(seed=0)[0]
    return {key: observation[key].shape for key in spaces.observations}


def episode(env, action):
    """Its length, and whether it was terminated and truncated."""
    env.reset(seed=0)
    steps = (env.step(action)[2:4] for _ in range(5000))
    return next((t, *map(bool, ends)) for t, ends in enumerate(steps, 1) if any(ends))


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        ("dmc_walker_walk", (2, 1000, False, "image")),
        ("atari_pong", (2, 1000, False, "image")),
        ("gym_Pendulum-v1", (1, None, True, None)),
        ("py_a:b", (1, None, True, None)),
    ],
)
def test_defaults_follow_the_kind_of_task(task, expected):
    config = DreamerConfig.from_values({"task": task})
    assert (config.action_repeat, config.time_limit, config.pcont) == expected[:3]
    assert config.wanted_observation == expected[3]


@pytest.mark.parametrize(
    ("settings", "length"), [({}, 200), ({"time_limit": 300}, 300), ({"action_repeat": 3}, 67)]
)
def test_a_time_limit_truncates(settings, length):
    with opened("gym_Pendulum-v1", **settings) as env:
        assert episode(env, np.zeros(1)) == (length, False, True)


@pytest.mark.parametrize("timed_out", [False, True])
@pytest.mark.parametrize("factory", ["OldGym", "DeepMind"])
def test_older_interfaces_tell_an_end_from_a_time_limit(factory, timed_out):
    with opened(f"py_tests.own_envs:{factory}", env_kwargs={"timed_out": timed_out}) as env:
        assert episode(env, PUSH) == (2, not timed_out, timed_out)
        env.reset(seed=0)
        assert env.step(PUSH)[1] == 1
        assert env.metadata["time_limit"] is None


class Odd(gym.Env):
    """Its attributes have names that mean something else elsewhere."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, reward=0, info=None):
        self.time_limit, self.seed, self.env = 3, 7, gym.make("Pendulum-v1")
        self.reward, self.info, self._max_episode_steps = reward, info, np.inf

    def reset(self, *, seed=None, options=None):
        return np.zeros(1), {}

    def step(self, action):
        return np.zeros(1), self.reward, False, False, self.info


def suite():
    rendering.load_dm_control(renders=False)
    from dm_control import suite

    return suite.load("cartpole", "balance", task_kwargs={"time_limit": 11})


@pytest.mark.parametrize(("factory", "declared"), [("Odd", None), ("suite", 1100)])
def test_only_a_real_time_limit_counts_as_one(factory, declared):
    with opened(f"py_{__name__}:{factory}") as env:
        assert env.metadata["time_limit"] == declared
        assert episode(env, np.zeros(1)) == (declared or 1000, False, True)


def test_a_reward_may_be_an_array_of_one_and_info_none():
    with opened(f"py_{__name__}:Odd", env_kwargs={"reward": [2]}, action_repeat=2) as env:
        env.reset()
        assert env.step(np.zeros(1))[1:] == (4, False, False, {})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reward": [1, 2]}, r"\[1, 2\] as the reward, not one number"),
        ({"reward": None}, "None as the reward"),
        ({"info": {"discount": 15}}, "must be from 0 to 1"),
        ({"info": {"discount": "none"}}, "not one number"),
    ],
)
def test_an_unusable_reward_or_discount_is_named(options, message):
    with opened(f"py_{__name__}:Odd", env_kwargs=options) as env:
        env.reset()
        with pytest.raises(UsageError, match=message):
            env.step(np.zeros(1))


def test_actions_without_both_bounds_keep_their_whole_range():
    low, high = np.float32([5, -np.inf, -np.inf, -9]), np.float32([np.inf, 0, np.inf, np.inf])
    centre, radius, *_ = Actions.from_gym(gym.spaces.Box(low, high)).scaling()
    assert (centre.tolist(), radius.tolist()) == ([6, -1, 0, 0], [1] * 4)


def test_an_old_gym_is_seeded_and_rendered():
    with opened("py_tests.own_envs:OldGym", observation="both") as env:
        assert env.reset(seed=3)[0]["state"] == np.random.default_rng(3).uniform(size=1)
        np.testing.assert_array_equal(env.step(PUSH)[0]["image"], np.full((30, 20, 3), 100))


def test_a_module_is_found_in_the_current_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    (tmp_path / "beside_me.py").write_text("from gymnasium import make")
    assert shapes("py_beside_me:make", env_kwargs={"id": "CartPole-v1"}) == {"state": (4,)}


@pytest.mark.parametrize(
    ("task", "settings", "expected"),
    [
        (f"{OWN}Camera-v0", {}, {"front": (3, 40, 90), "joints": (2, 3)}),
        (f"{OWN}Camera-v0", {"observation": "image"}, {"front": (3, 40, 90)}),
        (f"{OWN}Camera-v0", {"observation": "state"}, {"joints": (2, 3)}),
        (f"{OWN}Nested-v0", {}, {"0/x": (2,), "1": (2, 20, 20)}),
        (f"{OWN}Note-v0", {"observation_keys": "speed"}, {"speed": (1,)}),
        ("gym_CartPole-v1", {"observation": "image"}, {"image": (400, 600, 3)}),
        ("gym_Hopper-v5", {"observation": "both"}, {"image": (64, 64, 3), "state": (11,)}),
        ("dmc_cartpole_balance", {"observation": "state"}, {"position": (3,), "velocity": (2,)}),
        (
            "dmc_cartpole_balance",
            {"observation_keys": "image, velocity"},
            {"image": (64, 64, 3), "velocity": (2,)},
        ),
    ],
)
def test_what_is_observed(task, settings, expected):
    assert shapes(task, **settings) == expected


@pytest.mark.parametrize(
    ("task", "settings", "message"),
    [
        (f"{OWN}Note-v0", {}, "The observation note is a Text"),
        (f"{OWN}Keys-v0", {"observation_keys": "stat"}, "Did you mean state?"),
        (f"{OWN}Camera-v0", {"observation": "both", "observation_keys": "front"}, "needs a state"),
        ("py_tests.own_envs:no_environment", {}, "SimpleNamespace, not an environment"),
        ("py___main__:<lambda>", {}, "Give that function to dreamer_tf.Agent as make_env"),
        ("dmc_cartpole_balance", {"camera": "side"}, r"no camera side, only .* 0 \(fixed\)"),
        ("gym_Hopper-v5", {"observation": "image", "camera": "side"}, "no camera side"),
        ("gym_Pendulum-v1", {"env_kwargs": '{"gravity": 1}'}, "gravity"),
    ],
)
def test_what_cannot_work_is_named(task, settings, message):
    with pytest.raises(UsageError, match=message):
        shapes(task, **settings)


def known_backend():
    """Returns code that spares a new process the search for a backend, which takes a second."""
    answer = f"None if backend == {rendering.choose_backend()!r} else 'broken'"
    return f"from dreamer_tf.envs import rendering; rendering._try = lambda backend: {answer}"


def test_a_camera_has_a_number_or_a_name():
    frames = []
    for camera in (None, 1, "lookatcart"):
        with opened("dmc_cartpole_balance", camera=camera) as env:
            frames.append(env.reset(seed=0)[0]["image"].tobytes())
    assert frames[0] != frames[1] == frames[2]


@pytest.mark.slow
@pytest.mark.parametrize("task", ["dmc_walker_walk", "gym_Hopper-v5"])
def test_state_loads_no_opengl_and_an_image_can_still_follow(task, monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", rendering.choose_backend())
    program = f"""
{known_backend()}
from dreamer_tf.envs.tasks import TaskConfig, find_task
for kind in ("state", "image"):
    env = find_task(TaskConfig(task="{task}", observation=kind), 0).open()
    observation, libraries = env.reset()[0], open("/proc/self/maps").read()
    print(any(name in libraries for name in ("libEGL", "libGL", "OSMesa")))
print(observation["image"].std() > 10)
env.close()
"""
    result = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True)
    assert (result.stdout.split(), result.stderr) == ([b"False", b"True", b"True"], b"")


@pytest.mark.slow
@pytest.mark.parametrize("first", ["dmc_cartpole_balance", "py_mine:make"])
def test_a_factory_can_render_with_dm_control_after_a_look_at_a_state(first, tmp_path, monkeypatch):
    rendering.choose_backend()
    monkeypatch.delenv("MUJOCO_GL", raising=False)
    (tmp_path / "mine.py").write_text(
        "from dm_control import suite\nmake = lambda: suite.load('cartpole', 'balance')"
    )
    program = f"""
{known_backend()}
from dreamer_tf.envs.tasks import TaskConfig, find_task
find_task(TaskConfig(task="{first}", observation="state"), 0)
env = find_task(TaskConfig(task="py_mine:make", observation="image"), 0).open()
print(env.reset()[0]["image"].std() > 10)
env.close()
"""
    result = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True)
    assert result.stdout == b"True\n", result.stderr


def test_atari_has_the_minimal_actions_moves_without_repeat_and_ends_with_a_life():
    with opened("atari_breakout", action_repeat=1, time_limit=5000) as env:
        fire = np.float32([0, 1, 0, 0])
        assert Actions.from_gym(env.action_space).counts == (4,)
        assert episode(env, fire)[1:] == (True, False)
        assert env.unwrapped.ale.lives() == 4
        env.reset(seed=1)
        assert env.unwrapped.ale.lives() == 5
        assert len({env.step(fire)[0]["image"].tobytes() for _ in range(20)}) > 10


def test_atari_may_go_on_to_the_last_life():
    options = {"action_repeat": 4, "time_limit": 9000, "env_kwargs": {"one_life": False}}
    with opened("atari_breakout", **options) as env:
        assert episode(env, np.float32([0, 1, 0, 0]))[1:] == (True, False)
        assert env.unwrapped.ale.lives() == 0


def test_atari_without_its_extra_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "ale_py", None)
    with pytest.raises(UsageError, match=r"\[atari\]"):
        opened("atari_pong")


def commanded(words):
    config = cli.read_config(words.split())
    return config, contextlib.closing(find_task(config, 0).open())


gym.register("Short-v0", "gymnasium.envs.classic_control:PendulumEnv", max_episode_steps=40)


@pytest.mark.parametrize("agent", ["v1", "v3"])
def test_no_preset_lengthens_an_environments_own_limit(agent, tmp_path):
    (mine := tmp_path / "mine.yaml").write_text("time_limit: 45")
    cases = {
        **{f"--configs {name}": 40 for name in presets.names(agent) if name != "atari100k"},
        "--configs debug --time_limit 60": 60,
        f"--configs debug,{mine}": 45,
        "--configs debug --task gym_Pendulum-v1": {"v1": 100, "v3": 50}[agent],
    }
    for words, length in cases.items():
        config, task = commanded(f"--agent {agent} --task gym_Short-v0 --observation state {words}")
        with task as env:
            assert episode(env, np.zeros(1))[0] * config.action_repeat == length, words


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "actions", "image", "sticky", "lives"),
    [
        ("", 18, (96, 96, 1), 0.25, 0),
        ('--configs atari100k --env_kwargs {"difficulty":0}', 4, (64, 64, 3), 0, 0),
        ("--logdir stored", 4, (64, 64, 3), 0.25, 4),
    ],
)
def test_v3_plays_atari_by_the_official_protocols(
    words, actions, image, sticky, lives, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "stored").mkdir()
    old = {"agent": "v3", "task": "atari_breakout", "action_repeat": 4, "time_limit": 108000}
    stored = {"version": 1, "agent": "v3", "settings": old}
    (tmp_path / "stored/settings.json").write_text(json.dumps(stored))
    config, opening = commanded(f"--agent v3 --task atari_breakout {words}")
    assert (config.action_repeat, config.time_limit) == (4, 108_000)
    with opening as env:
        sides, _ = config.image_sides({(210, 160)})
        spaces = Spec.from_gym(
            env.observation_space, Actions.from_gym(env.action_space), "image", sides
        )
        assert (spaces.actions.counts, spaces.images["image"].prepared_shape) == ((actions,), image)
        assert env.unwrapped.ale.getFloat("repeat_action_probability") == sticky
        assert episode(env, np.eye(actions)[1])[1:] == (True, False)
        assert env.unwrapped.ale.lives() == lives
    RunFolder(tmp_path / "stored").save_settings("v3", config.stored())
    assert cli.read_config(["--logdir", "stored"]).stored() == config.stored()


@pytest.mark.parametrize(("limit", "is_told"), [(30, False), (40, False), (41, True)])
def test_a_time_limit_that_cannot_extend_a_factorys_own_gets_a_notice(limit, is_told):
    with opened("py_gymnasium:make", env_kwargs={"id": "Short-v0"}, time_limit=limit) as env:
        assert episode(env, np.zeros(1))[0] == min(limit, 40)
        assert ["after 40 steps" in x for x in env.metadata["notices"]] == [True] * is_told


@pytest.mark.parametrize(("bounds", "is_told"), [(None, True), ("[0, 9]", False)])
def test_actions_without_bounds_get_a_notice(bounds, is_told):
    def make():
        env = gym.make("Pendulum-v1")
        env.action_space = gym.spaces.Box(0, np.inf, (1,))
        return env

    config = DreamerConfig.from_values({"observation": "state", "action_bounds": bounds})
    with find_task(config, 0, make).open() as env:
        assert any("--action_bounds" in x for x in env.metadata["notices"]) == is_told
