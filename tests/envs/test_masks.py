"""A mask in any form becomes an observation, and every kind of action reaches its environment."""

import contextlib
import re

import gymnasium as gym
import numpy as np
import pytest
import yaml
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from dreamer_tf import Agent
from dreamer_tf.engine.driver import finished
from dreamer_tf.engine.evaluation import play
from dreamer_tf.engine.loop.recording import Recording
from dreamer_tf.engine.loop.trainer import episode_collector
from dreamer_tf.envs.config import TaskConfig
from dreamer_tf.envs.pool import EnvironmentPool
from dreamer_tf.envs.spec import MASK, Spec
from dreamer_tf.envs.tasks import find_task
from dreamer_tf.errors import UsageError
from softlearning_tf import cli
from tests.envs.test_systems import SYSTEMS, first_step, game_of
from tests.envs.unfit import Counter
from tests.mlagents.support import TINY_PPO
from tests.support import ROOT

MASKED = "py_tests.envs.test_masks:Masked"
FORMS = {"info": r'info\["action_mask"\]', "observation": "the observation", "method": "the method"}
MASKS = [[1, 0, 1, 0, 0], [0, 1, 0, 1, 0], [1, 0, 0, 0, 1]]


class Masked(Counter):
    """At step t, it allows only the choices t % 2 and t of its two branches."""

    def __init__(self, form, discrete=True):
        self.form = form
        if discrete:
            self.action_space = MultiDiscrete([2, 3])
        if form == "observation":
            self.observation_space = Dict(t=self.observation_space, action_mask=Box(0, 1, (5,)))
        if form == "method":
            self.action_masks = lambda: [*np.eye(2)[self.t % 2], *np.eye(3)[self.t]]  # Not at 3.

    def mask(self):
        return np.arange(2) == self.t % 2, np.arange(3) == self.t

    def observe(self):
        t = super().observe()
        return {"t": t, "action_mask": np.hstack(self.mask())} if self.form == "observation" else t

    def report(self):
        is_given = self.form == "info" or (self.form == "late" and self.t == 1)
        return {"action_mask": self.mask()} if is_given else {}

    def render(self):
        return np.zeros((16, 16, 3), np.uint8)


class Strict(gym.Wrapper):
    """Notes the actions of each episode, and fails a test at one that is foreign or forbidden."""

    def reset(self, **options):
        observation, self.info = self.env.reset(**options)
        self.actions = []
        return observation, self.info

    def step(self, action):
        assert self.action_space.contains(action)
        assert MASK not in self.info or self.info[MASK][action]
        self.actions.append(action)
        *results, self.info = self.env.step(action)
        return *results, self.info


def pool_of(factory, size=1, **settings):
    task = find_task(TaskConfig(task="py_own:make", **settings), 0, factory)
    return EnvironmentPool(task.open, "training", size, timeout=60, warn=pytest.fail)


def played(pool, episodes=1):
    """Returns episodes of random actions, with their raw observations in `extras`."""
    spec, rng = Spec.from_gym(pool.observation_spaces, pool.actions), np.random.default_rng(0)

    def act(seen, is_first, _):
        return pool.actions.random(len(is_first), rng, seen.get(MASK))

    with contextlib.closing(pool):
        arguments = pool, spec, act, 0, lambda its: (its.count,), Recording.keep_raw
        return finished(play(episode_collector(*arguments, episodes=episodes), episodes))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("seen", [None, "image", "keys"])
def test_a_mask_in_any_form_is_observed_whatever_else_is(form, seen):
    keys = ["t" if form == "observation" else "state"]
    settings = {"observation_keys": keys} if seen == "keys" else {"observation": seen}
    pool = pool_of(lambda: Masked(form), 2, **settings)
    spec = Spec.from_gym(pool.observation_spaces, pool.actions, settings.get("observation"))
    assert spec.has_mask
    assert list(spec.observations) == [MASK, "image" if seen == "image" else keys[0]]
    for episode in played(pool, 3):
        masks = episode.steps.observation[MASK]
        assert (masks[:3].tolist(), masks.dtype) == (MASKS, np.float32)
        assert episode.steps.action[1:].tolist() == MASKS


def test_a_time_limit_keeps_the_mask_of_its_last_observation():
    [episode] = played(pool_of(lambda: gym.wrappers.TimeLimit(Masked("method"), 2)))
    assert episode.steps.observation[MASK].tolist() == MASKS


@pytest.mark.parametrize("repeat", [1, 3])
def test_no_forbidden_action_reaches_a_taxi_and_its_time_limit_holds(repeat):
    env = Strict(gym.make("Taxi-v4", max_episode_steps=60))
    [episode] = played(pool_of(lambda: env, action_repeat=repeat))
    assert (len(env.actions), episode.score) == (60, -60)
    assert episode.length == 60 if repeat == 1 else 20 < episode.length < 60


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ([1, 1, 0, 0, 0], "environment 0, at step 1 of an episode, the action mask allows no"),
        ([1, 1, 1], "has 3 entries, not 5"),
        ([0, -np.inf, 0, 0, 0], "holds -inf, but takes only 0 or 1"),
        ("left", "does not fit the actions"),
    ],
)
def test_an_unusable_mask_is_named_and_is_no_fault_of_the_simulator(mask, message):
    env = Masked("info")
    env.mask = lambda: mask if env.t else MASKS[0]
    with pytest.raises(UsageError, match=message):
        played(pool := pool_of(lambda: env))
    assert pool.faults == 0


def test_a_mask_that_first_comes_later_is_not_ignored():
    with pytest.raises(UsageError, match="none at its first reset"):
        played(pool_of(lambda: Masked("late")))


@SYSTEMS
@pytest.mark.parametrize("form", [*FORMS, "late"])
def test_no_system_takes_a_mask_on_continuous_actions(system, form):
    with pytest.raises(UsageError, match=f"mask as {FORMS.get(form, 'info')}.* Hide the mask"):
        first_step(system, MASKED, form=form, discrete=False)


@pytest.mark.parametrize("system", ["sac", "max"])
def test_softlearning_and_max_refuse_discrete_actions_with_a_mask(system):
    with pytest.raises(UsageError, match=r"but .* has MultiDiscrete"):
        first_step(system, MASKED, form="info")


def test_a_mask_can_be_hidden_as_the_manual_says():
    page, names = (ROOT / "docs/reference/environments.md").read_text(), {}
    exec(re.findall(r"```python\n(# unmasked.py.*?)```", page, re.S)[0], names)
    user = Masked("none")
    user.env = Masked("method")  # It merely uses that one.
    for factory in (
        lambda: names["HideMask"](Masked("info")),
        lambda: names["HideMask"](Masked("method")),
        lambda: gym.wrappers.FilterObservation(Masked("observation"), ["t"]),
        lambda: user,
        names["taxi"],
    ):
        assert MASK not in played(pool_of(factory))[0].steps.observation


@pytest.mark.parametrize("form", [*FORMS, "late"])
def test_mlagents_gets_the_mask_of_each_decision_in_any_form(form):
    masks = []
    with game_of(MASKED, {"form": form}) as game:
        assert len(game.specs["A"].observations) == 1 + (form == "observation")
        for _ in range(4):
            masks.append(game.receive(None).steps["A"].extras["action_masks"][-1].tolist())
            game.send({"A": np.float32([[1, 0, 1, 0, 0]])})
    late = [[1] * 5, MASKS[1], [1] * 5, [1] * 5]
    assert masks == (late if form == "late" else [*MASKS, MASKS[0]])


@pytest.mark.parametrize(
    ("space", "joined"),
    [
        (MultiBinary(3), list),
        (Tuple([Discrete(3, start=5), Box(2, 4, (2,))]), lambda a: [*a[1], a[0]]),
        (Dict(fire=MultiBinary(2), turn=Box(-3, 0, (1,))), lambda a: [*a["turn"], *a["fire"]]),
    ],
)
def test_binary_and_nested_actions_are_sent_stored_and_recorded(space, joined, tmp_path):
    env = Strict(Counter())
    env.action_space = space
    [episode] = played(pool := pool_of(lambda: env))
    sent = np.vstack([pool.actions.as_vectors(action) for action in env.actions])
    np.testing.assert_allclose(episode.steps.action[1:], sent, atol=1e-6)
    with contextlib.closing(Recording(tmp_path, 1)) as recording:
        recording.add(episode, pool.actions)
    recorded = np.load(tmp_path / "episode-000001.npz")["action"][1:]
    np.testing.assert_allclose(recorded, list(map(joined, env.actions)), atol=1e-6)
    np.testing.assert_allclose(pool.actions.as_vectors(recorded), sent, atol=1e-6)


class Arm(Counter):
    """Moves a joint, and picks the one tool of three that is allowed."""

    action_space = Dict(move=Box(-2, 2, (1,)), tool=Discrete(3), grip=MultiBinary(1))

    def report(self):
        return {MASK: {"tool": np.arange(3) == self.t, "grip": [1, 1]}}

    def step(self, action):
        assert self.action_space.contains(action)
        assert action["tool"] == self.t
        return super().step(action)


@pytest.mark.slow
@pytest.mark.eager
def test_mlagents_learns_nested_actions_and_then_predicts_only_with_a_mask(tmp_path, capsys):
    (tmp_path / "run.yaml").write_text(yaml.safe_dump({"behaviors": {"Arm": TINY_PPO}}))
    words = f"mlagents {tmp_path}/run.yaml --task py_{__name__}:Arm --results-dir {tmp_path}"
    assert cli.main([*words.split(), "--run-id=run", "--seed=0"]) == 0
    assert "AssertionError" not in "".join(capsys.readouterr())
    agent, mask = Agent.load(tmp_path / "run"), {"tool": [0, 1, 0], "grip": [0, 1]}
    action, _ = agent.predict(np.float32([1]), action_masks=mask)
    assert (action["tool"], action["grip"].tolist()) == (1, [1])
    with pytest.raises(UsageError, match="obeys an action mask"):
        agent.predict(np.float32([1]))
