"""Hindsight relabelling."""

import functools

import gymnasium as gym
import numpy as np
import pytest

from dreamer_tf.envs.goals import INFO, Goals, encoded_info, scores_of
from dreamer_tf.errors import UsageError
from dreamer_tf.replay.bounds import OutlierBounds
from softlearning_tf import cli
from softlearning_tf.algorithms.hindsight import Hindsight
from softlearning_tf.algorithms.replay import Transitions
from tests.deploy.support import dreamer
from tests.support import read_metrics


class Slide(gym.Env):
    """A point that is paid 0 within 0.05 of its goal, which ends the episode, and else -1."""

    action_space = gym.spaces.Box(-1, 1, (1,))
    observation_space = gym.spaces.Dict(achieved_goal=action_space, desired_goal=action_space)

    def __init__(self, scale=1):
        self.scale, self.calls_from_outside = scale, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal = self.np_random.uniform(-1, 1, (2, 1))
        return {"achieved_goal": self.place, "desired_goal": self.goal}, {}

    def step(self, action):
        self.place = np.clip(self.place + 0.2 * action, -1, 1)
        reward = self.compute_reward(self.place, self.goal, {})
        seen = {"achieved_goal": self.place, "desired_goal": self.goal}
        return seen, reward * self.scale, reward == 0, False, {"asked": self.calls_from_outside}

    def compute_reward(self, achieved, desired, info):
        return -1.0 * (np.abs(achieved - desired)[..., 0] > 0.05)

    def compute_terminated(self, achieved, desired, info):
        self.calls_from_outside += 1
        return abs(achieved[0] - desired[0]) <= 0.05


class Boxed(Slide):
    """Its goals are matrices, which it will not take flat."""

    _goal = gym.spaces.Box(-1, 1, (1, 1))
    observation_space = gym.spaces.Dict(achieved_goal=_goal, desired_goal=_goal)

    def reset(self, **options):
        return {key: x[None] for key, x in super().reset(**options)[0].items()}, {}

    def step(self, action):
        seen = {"achieved_goal": self.place[None], "desired_goal": self.goal[None]}
        return seen, self.compute_reward(*seen.values(), {}), False, False, {}

    def compute_reward(self, achieved, desired, info):
        assert achieved.shape[-2:] == desired.shape[-2:] == (1, 1)
        return -np.abs(achieved - desired)[..., 0, 0]

    def compute_terminated(self, achieved, desired, info):
        return False


def relabelled(env, episodes, strategy="future", share=1.0, size=1000, count=4000):
    """A batch from `episodes`, which are observations and steps, and the pool that holds them."""
    her = Hindsight(strategy, share, functools.partial(scores_of, env))
    transitions = Transitions(size, OutlierBounds(0), 0.9, hindsight=her)
    for observations, steps in episodes:
        transitions.add_episode(observations, steps)
    before = transitions.pool.since(0)
    batch = transitions.sample(np.random.default_rng(0).integers(2**62, size=count))
    np.testing.assert_equal(transitions.pool.since(0), before)
    return batch


def episode(places, rewards, goals=0, has_ended=False, infos=()):
    places = np.float32(places)[:, None]
    steps = {
        "action": places[1:],
        "reward": np.float32(rewards),
        "discount": np.ones_like(places[1:, 0]),
    }
    steps["discount"][-1] = not has_ended
    steps |= {INFO: np.array(list(map(encoded_info, infos)))} if infos else {}
    return {"achieved_goal": places, "desired_goal": 0 * places + np.float32(goals)}, steps


@pytest.mark.parametrize("strategy", ["future", "final", "episode", "random"])
def test_goals_come_from_the_right_rows_and_are_scored_anew(strategy):
    lengths = enumerate([4, 1, 6], start=1)  # The oldest episode loses its first two rows.
    episodes = [episode(10 * number + np.arange(n + 1), [-1] * n) for number, n in lengths]
    batch = relabelled(Slide(), episodes, strategy, 0.75, size=9)
    here, goals = (batch[f"observations/{k}_goal"][:, 0] for k in ("achieved", "desired"))
    reached = {1: [13, 14], 2: [21], 3: list(range(31, 37))}
    for place in (12, 13, 20, *range(30, 36)):
        own = reached[place // 10]
        expected = {"future": [x for x in own if x > place], "final": own[-1:], "episode": own}
        everywhere = [x for some in reached.values() for x in some]
        assert set(goals[here == place]) == {0, *expected.get(strategy, everywhere)}
    assert np.mean(goals > 0) == pytest.approx(0.75, abs=0.03)
    np.testing.assert_array_equal(batch["next_observations/desired_goal"][:, 0], goals)
    np.testing.assert_array_equal(batch["is_terminal"], goals == here + 1)
    np.testing.assert_array_equal(batch["reward"], batch["is_terminal"] - 1.0)


def test_a_crash_keeps_its_penalty_and_its_end_but_a_success_does_not():
    crash, success = episode([5, 6, 7], [-1, -6], 0, True), episode([2, 1, 0], [-1, 0], 0, True)
    batch = relabelled(Slide(), [crash, success], "episode")
    after, goals = (batch[f"next_observations/{k}_goal"][:, 0] for k in ("achieved", "desired"))
    np.testing.assert_array_equal(batch["reward"], -1.0 * (after != goals) - 5 * (after == 7))
    np.testing.assert_array_equal(batch["is_terminal"], (after == goals) | (after == 7))
    np.testing.assert_array_equal(batch["discounts"], np.float32(0.9))


@pytest.mark.parametrize("goals", [[[1], [9], [9]], [[9], [1], [9]]])
def test_a_step_that_changes_the_goal_was_paid_for_one_of_the_two(goals):
    batch = relabelled(Slide(), [episode([0, 1, 2], [0, -1], goals)])
    after, goals = (batch[f"next_observations/{k}_goal"][:, 0] for k in ("achieved", "desired"))
    np.testing.assert_array_equal(batch["reward"], -1.0 * (after != goals))


def test_each_step_is_scored_with_its_own_info():
    env, efforts = (
        Slide(),
        [{"cost": {"motors": np.full(n, 0.5)}, "name": object()} for n in (1, 30)],
    )
    env.compute_reward = lambda a, d, info: -abs(a - d)[0] * info["cost"]["motors"].sum()
    episodes = [
        episode([0, n], [-n * n / 2], infos=[x]) for n, x in zip((1, 30), efforts, strict=True)
    ]
    batch = relabelled(env, episodes, "random", count=50)
    after, goals = (batch[f"next_observations/{k}_goal"][:, 0] for k in ("achieved", "desired"))
    np.testing.assert_array_equal(batch["reward"], -abs(after - goals) * after / 2)
    with pytest.raises(UsageError, match=r"needs info\['cost'\]"):
        relabelled(env, [episode([0, 1], [-1])])


@pytest.mark.parametrize(
    "use", [dict, len, lambda x: x.update(a=1), lambda x: x.__setitem__("a", 1), lambda x: "a" in x]
)
def test_compute_reward_may_use_info_in_any_way(use):
    env, goals = Slide(), np.zeros((2, 1))
    env.compute_reward = lambda a, d, info: [use(info), isinstance(info, dict) * 3.0][1]
    infos = np.array([encoded_info({"contacts": [[1, 2], [3]]})] * 2)
    assert scores_of(env, Goals(goals, goals, infos))[0].tolist() == [3, 3]


def test_a_rare_reward_that_follows_the_goal_but_not_compute_reward_is_refused():
    with pytest.raises(UsageError, match="gives -0 for a step whose reward was 100"):
        relabelled(Slide(), [episode(np.arange(-50, 1), [-1] * 49 + [100])])


def test_rewards_must_come_by_the_row():
    env, goals = Slide(), Goals(*np.zeros((3, 3, 1)))
    env.compute_reward = lambda *_: 0.0
    with pytest.raises(UsageError, match="one reward for each row"):
        scores_of(env, goals)
    env.compute_reward = lambda *_: [0, -np.inf, 0]
    with pytest.raises(UsageError, match=r"gives -inf for the achieved goal \[0.0\]"):
        scores_of(env, goals)
    with pytest.raises(UsageError, match="has compute_reward"):
        scores_of(gym.Env(), goals)


@pytest.mark.no_xla
@pytest.mark.slow
def test_both_commands_relabel_and_refuse_what_does_not_fit(tmp_path, capsys, monkeypatch):
    sampled, sample = [], Hindsight.sample
    monkeypatch.setattr(Hindsight, "sample", lambda *a: sampled.append(1) or sample(*a))
    flags = {"agent": "sac", "configs": "debug", "hindsight": 0.8, "prefill": 20, "steps": 60}
    flags |= {"task": f"py_{__name__}:Slide", "time_limit": 10, "eval_episodes": 0}
    flags |= {"critics": 1, "mlp_layers": 1}
    for number, (more, message) in enumerate(
        [
            ({"n_step": 2}, "needs --n_step 1"),
            ({"task": "gym_Pendulum-v1"}, "needs the observation achieved_goal"),
            (
                {"env_kwargs": {"scale": 2}, "parallel": "thread", "steps": 300},
                "for a step whose reward was -2",
            ),
        ]
    ):
        assert dreamer(logdir=tmp_path / str(number), **flags | more) == 2
        assert message in capsys.readouterr().err
    sampled.clear()
    assert (dreamer(logdir=tmp_path / "run", **flags), len(sampled)) == (0, 40)
    assert {line.get("train/asked", 0) for line in read_metrics(tmp_path / "run")} == {0}
    assert dreamer(logdir=tmp_path / "run", steps=61) == 0  # Its episodes hold their info.
    sampled.clear()
    words = f"""run_example_debug examples.development --algorithm SAC
        --task py_{__name__}:Boxed --local-dir {tmp_path} --total-steps 5
        --set replay_pool_params.class_name=HindsightExperienceReplayPool
        --set algorithm_params.config.num_warmup_samples=20
        --set algorithm_params.config.eval_n_episodes=0
        --set sampler_params.config.max_path_length=10"""
    assert (cli.main(words.split()), len(sampled)) == (0, 5)
