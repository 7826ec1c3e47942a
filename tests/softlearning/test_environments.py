import json

import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf

from dreamer_tf.engine.driver import finished
from dreamer_tf.errors import UsageError
from dreamer_tf.runs import checkpoints, trees
from softlearning_tf import cli
from softlearning_tf.algorithms.method import build_algorithm
from softlearning_tf.experiments.environments import (
    MultiGoal,
    check_name,
    spec_of,
    start_environment,
)
from softlearning_tf.experiments.episodes import collector_of, rollout
from softlearning_tf.experiments.variant import EnvironmentConfig, RunParams, Variant
from tests.envs.awkward import PICTURE
from tests.softlearning.support import CONFIG, LEGACY, train
from tests.softlearning.test_command import planned

OPTIONS = "environment_params.training.kwargs"
PLANES = "--task=gym_tests.envs.awkward:AwkwardPlanes-v0"  # A camera whose channels come first.


class Counter(gym.Env):
    """Writes its step, times `gain`, into one dictionary. The reward is the first action."""

    def __init__(self, low=0.0, high=10.0, ends_at=None, gain=1.0):
        self.action_space = gym.spaces.Box(low, high, (1,))
        self.observation_space = gym.spaces.Dict({"t": gym.spaces.Box(0, 10, (1,))})
        self._ends_at, self._gain, self._seen = ends_at, gain, {"t": np.zeros(1, np.float32)}

    def reset(self, seed=None, options=None):
        self._t = self._seen["t"][0] = 0
        return self._seen, {}

    def step(self, action):
        self._t += 1
        self._seen["t"][0] = self._t * self._gain
        return self._seen, action[0], self._t == self._ends_at, False, {}


gym.register("Counter-v3", Counter, max_episode_steps=3)


def opened(domain="Counter", task="v3", universe="gym", length=5, warn=pytest.fail, **kwargs):
    config = EnvironmentConfig(universe=universe, domain=domain, task=task, kwargs=kwargs)
    return start_environment(config, "training", length, RunParams(), warn)


def episode(env, action=0.0):
    actions = np.full((1, env.actions.size), action, np.float32)
    return finished(rollout(env, lambda *_: actions, lambda _: np.ones(2, int))).episodes[0].steps


def test_an_environment_that_reuses_its_dictionary_is_stored_step_by_step():
    assert episode(opened()).observation["t"].ravel().tolist() == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("options", "terminals"),
    [
        ({}, [0, 0, 0, 0, 0]),
        ({"unwrap_time_limit": False}, [0, 0, 0]),
        ({"ends_at": 4}, [0, 0, 0, 1]),
        ({"ends_at": 5}, [0, 0, 0, 0, 1]),
    ],
)
def test_only_a_real_end_is_terminal(options, terminals):
    assert episode(opened(**options)).is_terminal[1:].tolist() == terminals


@pytest.mark.parametrize(("unwrap", "length"), [(True, 1010), (False, 1000)])
def test_the_control_suites_time_limit_bootstraps(unwrap, length):
    source = opened("pendulum", "swingup", "dm_control", 1010, unwrap_time_limit=unwrap)
    steps = episode(source)
    assert (steps.discount[1:].tolist(), steps.is_terminal.any()) == ([1] * length, False)


@pytest.mark.parametrize(("action", "sent"), [(-1, 0), (0.5, 7.5), (3, 10)])
def test_actions_are_mapped_to_the_bounds_and_stored_as_chosen(action, sent):
    steps = episode(opened(), action)
    assert (steps.reward[1], steps.action[1, 0]) == (sent, action)


def test_infinite_action_bounds_are_named_and_can_be_passed_through():
    with pytest.raises(UsageError, match=r"infinite action bounds.*rescale_action_range to null"):
        opened(high=np.inf)
    assert episode(opened(high=np.inf, rescale_action_range=None), 0.5).reward[1] == 0.5


def test_an_environment_that_draws_from_numpys_global_generator_is_seeded(monkeypatch):
    monkeypatch.setattr(Counter, "step", lambda self, _: (self._seen, np.random.rand(), 0, 0, {}))
    first, second = (episode(opened()).reward[1:].tolist() for _ in range(2))
    assert first == second
    assert len(set(first)) == 5


def test_spikes_are_clipped_or_rescaled_but_an_infinity_is_still_a_fault():
    assert episode(opened(gain=1e6, observation_clip=4)).observation["t"][:3, 0].tolist() == [
        0,
        4,
        4,
    ]
    rescaled = episode(opened(gain=5, rescale_observation_range=(-1, 1))).observation["t"]
    assert rescaled[:4, 0].tolist() == [-1, 0, 1, 1]
    warnings = []
    source = opened(gain=np.inf, observation_clip=4, warn=warnings.append)
    collector_of(source, lambda *_: np.zeros((1, 1)), lambda: np.ones(2, int)).step()
    assert "the observation t is not finite: entry 0 is inf" in warnings[0]


@pytest.mark.parametrize(
    ("names", "only", "keys"),
    [
        (("cartpole", "balance", "dm_control"), True, ["pixels"]),
        (("cartpole", "balance", "dm_control"), False, ["pixels", "position", "velocity"]),
        (("Pendulum", "v1", "gym"), False, ["observations", "pixels"]),
    ],
)
def test_pixels_have_the_size_that_was_asked_for(names, only, keys):
    pixels = {"pixels_only": only, "render_kwargs": {"width": 24, "height": 16}}
    observations = episode(opened(*names, pixel_wrapper_kwargs=pixels)).observation
    assert sorted(observations) == keys
    assert (observations["pixels"].shape, observations["pixels"].dtype) == ((6, 16, 24, 3), "uint8")
    assert np.ptp(observations["pixels"]) > 0


@pytest.mark.parametrize(
    ("domain", "task", "installed"),
    [
        ("HalfCheetah", "v3", "HalfCheetah-v5"),
        ("Ant", "Parameterizable-v3", "Ant-v5"),
        ("Pendulum", "v1", None),
    ],
)
def test_only_a_retired_version_is_replaced_and_with_a_notice(domain, task, installed):
    notices = []
    check_name(EnvironmentConfig(domain=domain, task=task), notices.append)
    assert [n.split("so ")[1].split()[0] for n in notices] == [installed] * bool(installed)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"domain": "CartPole", "task": "v1"}, "need continuous actions"),
        ({"domain": "Pendulum", "task": "v9"}, "Unknown environment Pendulum-v9"),
        ({"gian": 2}, "refuses one of its kwargs.*gian"),
        ({"observation_keys": ["tt"]}, "no observation tt. Did you mean t?"),
    ],
)
def test_what_cannot_work_is_named(options, message):
    with pytest.raises(UsageError, match=message):
        opened(**options)


def test_a_mujoco_task_leaves_nothing_in_the_current_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert episode(opened("HalfCheetah")).observation["observations"].shape == (6, 17)
    assert not list(tmp_path.iterdir())


def test_multi_goal_pays_for_force_and_distance_and_ends_near_a_goal():
    env = MultiGoal(init_sigma=0)
    env.reset(seed=0)
    steps = [env.step(np.array([0, -2.0]))[1:3] for _ in range(5)]
    assert steps == [(-46, False), (-39, False), (-34, False), (-31, False), (-20, True)]


@pytest.mark.parametrize(
    ("flags", "length"),
    [
        ("--domain=Counter --task=v3", 3),
        ("--set=environment_params.training.domain=Counter --task=v3", 3),
        ("--domain=Counter --task=v3 --set=sampler_params.config.max_path_length=5", 5),
        (f"--domain=Counter --task=v3 --set={OPTIONS}.max_episode_steps=2000", 1000),
        (f"--domain=Counter --task=v3 --set={OPTIONS}.unwrap_time_limit=true", 1000),
        ("--domain=Pendulum", 200),
    ],
)
def test_only_the_user_lengthens_an_environments_own_limit(flags, length):
    variant = Variant.from_values(planned(*flags.split())[0].variant)
    for config in dict(variant.environment_params).values():
        limit = variant.sampler_params.config.max_path_length
        source = start_environment(config, "training", limit, RunParams(), pytest.fail)
        assert len(episode(source).reward[1:]) == length


def test_simulate_policy_keeps_the_environments_limit_unless_told(capsys):
    for words, length in (([], 200), (["-l300"], 300)):
        assert cli.main(["simulate_policy", str(LEGACY / "checkpoint_4"), "-n1", *words]) == 0
        assert f"in {length} steps" in capsys.readouterr().out


@pytest.mark.parametrize("floats", [False, True])
def test_channels_first_reach_a_convnet_as_channels_last(floats):
    [trial] = planned(PLANES, f"--env_kwargs={json.dumps({'floats': floats})}")
    variant = Variant.from_values(trial.variant)
    pool = start_environment(variant.environment_params.training, "training", 1, RunParams(), print)
    features = build_algorithm(variant.agent, spec_of(pool)).policy.features
    np.testing.assert_allclose(
        features({"observations": tf.constant(episode(pool).observation["observations"][:1])}),
        features.encoders["observations"](tf.constant(PICTURE[None])),
        atol=1e-4,
    )


@pytest.mark.no_xla
def test_a_trial_of_version_1_that_flattened_its_camera_goes_on_and_is_scored(tmp_path):
    flags = [PLANES, "--exp-name=a", "--restore=auto", f"--set={CONFIG}.n_train_repeat=0"]
    trial = train(tmp_path, *flags, "--total-steps=20", "--set=run_params.find_images=false")
    state = checkpoints.read(path := trial / "checkpoint_1/state.npz")
    [box] = state["spaces"]["observations"].values()
    boxes = {"observations": {key: box[key] for key in ("shape", "dtype", "bounds")}}
    state["spaces"] = {"observations": boxes, "actions": state["spaces"]["actions"]}
    state["counters"]["env_faults"] = state.pop("env_faults")
    trees.write(path, 1, {k: v for k, v in state.items() if k not in ("system", "finds_images")})
    variant = json.loads((path := trial / "checkpoint_1/params.json").read_text())
    del variant["run_params"]["find_images"]
    path.write_text(json.dumps(variant))

    assert cli.main(["evaluate", str(trial), "--episodes=1"]) == 0
    train(tmp_path, *flags, "--total-steps=40")
    weights = checkpoints.read(trial / "checkpoint_2/state.npz")["learner"]["weights"]
    assert weights["policy/h0/kernel"].shape == (PICTURE.size, 8)
