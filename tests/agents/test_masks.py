"""The Dreamers on a game with a mask and nested actions, judged by the game's own count."""

import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

from dreamer_tf import Agent, RunError
from dreamer_tf.agents.dreamer.v1.config import DreamerConfig
from dreamer_tf.agents.dreamer.v1.method import explore
from dreamer_tf.envs.actions import Actions
from dreamer_tf.envs.spec import Spec
from tests.agents.v3.support import learner_for
from tests.support import noise

LENGTH = 6
RUN = {"configs": "debug", "envs": 1, "eval_every": 1e6, "batch_size": 8, "batch_length": 6}


class Workshop(gym.Env):
    """Pays for a lit lamp, the last tool that is allowed, and any levers' opposite ends.

    The tools are out of use in turn. The last mask of an episode is empty.
    """

    observation_space = Box(0, 1, (1,))

    def __init__(self, has_levers, ledger):
        parts = {"lamp": MultiBinary(1), "tool": Discrete(3, start=1)}
        self.action_space = Dict(parts | ({"levers": Box(-2, 2, (2,))} if has_levers else {}))
        self.ledger = ledger

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.first = 0, self.np_random.integers(3)
        return self._observe()

    def step(self, action):
        assert action in self.action_space, action
        self.ledger.append(bool(self.mask[1 + action["tool"]]))
        best, levers = np.flatnonzero(self.mask)[-1] - 1, action.get("levers", np.zeros(2))
        rewards = action["lamp"][0], action["tool"] == best, levers @ [0.25, -0.25]
        self.t += 1
        observation, info = self._observe()
        return observation, sum(map(float, rewards)), False, self.t == LENGTH, info

    def _observe(self):
        self.mask = np.int8([1, 1, *(np.arange(3) != (self.first + self.t) % 3)])
        return np.float32([self.t / LENGTH]), {"action_mask": self.mask * (self.t < LENGTH)}


def played(agent, env, seed):
    """An episode by `predict`. Returns its score, and each step's observation, mask and action."""
    (observation, info), state, score, steps = env.reset(seed=seed), None, 0, []
    for _ in range(LENGTH):
        mask = info["action_mask"]
        action, state = agent.predict(observation, state, deterministic=True, action_masks=mask)
        steps.append((observation, mask, action))
        observation, reward, *_, info = env.step(action)
        score += reward
    return score, *tf.nest.map_structure(lambda *x: np.stack(x), *steps)


def check_imagination(agent, env):
    """From two observations, the model must foresee the masks that follow, and obey them."""
    for seed in range(3):
        _, seen, masks, taken = played(agent, env, seed)
        before = tf.nest.map_structure(lambda x: x[None, [0, 0]], taken)
        model = agent.world_model
        latent = model.observe(seen[None, :2], before, action_masks=masks[None, :2])
        dream = model.imagine(latent, horizon=2, decode=True)
        np.testing.assert_array_equal(dream["action_mask"][0], masks[2:4])
        np.testing.assert_array_equal(dream["observation"]["action_mask"][0], masks[2:4])
        assert masks[[1, 2], 1 + dream["action"]["tool"][0]].all()
    again = model.imagine(latent, dream["action"], decode=True)
    np.testing.assert_allclose(again["latent"], dream["latent"], atol=1e-4)


@pytest.mark.slow
def test_v3_learns_a_masked_hybrid_task():
    ledger = []
    config = RUN | {"agent": "v3", "steps": 360, "train_ratio": 48, "horizon": 2, "warmup": 20}
    config |= {"deter_size": 32, "hidden_size": 32, "num_units": 32, "stoch_size": 6, "bins": 41}
    config |= {"model_lr": 3e-3, "rec_scale": 3, "discount_horizon": 2, "actent": 3e-2}
    agent = Agent(config, lambda: Workshop(True, ledger))
    agent.train()
    env = Workshop(True, ledger)
    # With any one part left to chance, a step pays at most 2.5 on average.
    assert np.mean([played(agent, env, seed)[0] for seed in range(5)]) > 2.7 * LENGTH
    check_imagination(agent, env)
    assert len(ledger) > 360
    assert all(ledger)


@pytest.mark.slow
def test_v1_sends_no_forbidden_action_and_learns_the_mask():
    ledger = []
    config = RUN | {"steps": 300, "prefill": 240, "pretrain": 250, "train_steps": 1, "horizon": 2}
    config |= {"deter_size": 32, "num_units": 32, "model_lr": 5e-3, "free_nats": 0.5}
    config |= {"expl_amount": 0.5, "eval_noise": 0.5}
    agent = Agent(config, lambda: Workshop(False, ledger))
    agent.train()
    agent.evaluate(5)
    check_imagination(agent, Workshop(False, ledger))
    assert len(ledger) > 330
    assert all(ledger)


def test_v1_refuses_mixed_actions_by_name():
    spec = Spec.from_gym({"state": Workshop.observation_space}, Workshop(True, []).action_space)
    with pytest.raises(
        RunError, match=r"mix continuous and discrete parts\. Use --agent ppo or v3"
    ):
        DreamerConfig().fitted_to(spec)


@pytest.mark.parametrize(("kind", "share"), [("epsilon_greedy", 0.4), ("completely_random", 1)])
def test_random_choices_are_uniform_among_the_allowed(kind, share):
    first, mask = (tf.tile([row], [20_000, 1]) for row in ([1.0, 0, 0, 0, 1], [1.0, 0, 1, 0, 1]))
    actions = explore(kind, first, 0.4, noise(), Actions.from_gym(MultiDiscrete([3, 2])), mask)
    np.testing.assert_allclose(np.mean(actions, 0), [1 - share / 2, 0, share / 2, 0, 1], 0.05)


def test_a_mask_that_allows_nothing_gets_its_likeliest_choice_in_imagination():
    spaces = {"action_mask": MultiBinary(5), "state": Workshop.observation_space}
    agent = learner_for(Spec.from_gym(spaces, MultiDiscrete([3, 2]))).agent
    agent.mask.weights[-1].assign([-9, -1, -5, 2, 3])
    latents, observed = tf.zeros([2, agent.latent_size]), tf.constant([[1.0, 0, 1, 0, 0], [0] * 5])
    np.testing.assert_array_equal(agent.allowed(latents), [[0, 1, 0, 1, 1]] * 2)
    np.testing.assert_array_equal(
        agent.allowed(latents, observed), [[1, 0, 1, 0, 1], [0, 1, 0, 0, 1]]
    )
