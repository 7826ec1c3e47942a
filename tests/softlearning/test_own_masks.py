"""A user's `Algorithm` on a task with an action mask, or with frame stacks."""

import gymnasium as gym
import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium.spaces import Box, Discrete, MultiDiscrete, Tuple

from dreamer_tf import Agent, Algorithm, RunError
from dreamer_tf.engine.loop import agents
from dreamer_tf.envs.spec import Spec
from dreamer_tf.errors import UsageError
from tests.own_envs import floats, pixels
from tests.support import noise


class Doors(gym.Env):
    """Forbids the door whose number is the time. At its end, it allows none."""

    observation_space, action_space = Box(0, 3, (1,)), Discrete(3)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros(1, "f"), {"action_mask": np.arange(3) != 0}

    def step(self, action):
        assert action != self.t
        self.t += 1
        mask = (np.arange(3) != self.t) & (self.t < 3)
        return np.full(1, self.t, "f"), float(action), self.t == 3, False, {"action_mask": mask}


class Stubborn(Algorithm):
    """Always asks for choice 1, and reports how its batches' masks differ from those of `Doors`."""

    def __init__(self, observation_space, action_space):
        self.shape = action_space.shape
        layers = [keras.Input(observation_space.shape), keras.layers.Dense(1)]
        self.net = self.watch("net", keras.Sequential(layers))
        self.adam = self.optimizer("net", [self.net], 1e-3)

    def act(self, observation, noise, mask):
        Stubborn.given = observation, mask
        return tf.ones([tf.shape(mask)[0], *self.shape], tf.int32)

    def update(self, step, batch):
        step.minimize(self.adam, {"loss": step.mean(self.net(batch["observation"]))})
        doors = tf.range(3.0)
        wrong = batch["mask"] != (doors != batch["observation"])
        return {"wrong": wrong | (batch["next_mask"] != (doors != batch["next_observation"]))}


class Blind(Stubborn):
    def explore(self, observation, noise, steps):
        raise AssertionError


@pytest.mark.eager
@pytest.mark.slow
def test_it_gets_both_masks_and_no_forbidden_action_is_sent():
    config = {"agent": Stubborn, "prefill": 9, "log_every": 3, "eval_episodes": 1}
    agent = Agent(config, Doors)
    assert {line["wrong"] for line in agent.train(15) if "wrong" in line} == {0}
    assert agent.evaluate(1) == [1 + 0 + 1]  # The first allowed door stands in for the second.
    assert set(agent.evaluate(12, policy="sample")) == {2, 4}


def test_one_that_cannot_see_the_mask_is_refused_by_name():
    with pytest.raises(RunError, match="Blind cannot obey an action mask, since its `explore`"):
        Agent({"agent": Blind}, Doors).train(9)


def test_it_sees_stacks_and_without_a_mask_all_is_allowed():
    config = agents.config_from({"agent": f"{__name__}:Stubborn", "image_size": 8})
    spec = Spec.from_gym({"eye": pixels(8, 8, 3)}, MultiDiscrete([2, 3]), sides=(8, 8))
    policy = agents.build(config, spec).sampling_policy
    action, _ = policy({"eye": tf.ones([1, 8, 8, 3], tf.uint8)}, policy.initial_state(1), noise())
    assert action.numpy().tolist() == [[0, 1, 0, 1, 0]]
    observation, mask = Stubborn.given
    assert (observation.shape, mask.numpy().tolist()) == ((1, 8, 8, 9), [[True] * 5])


@pytest.mark.parametrize("agent", ["sac", "xqc", f"{__name__}:Stubborn"])
def test_mixed_actions_are_refused(agent):
    spec = Spec.from_gym({"x": floats(1)}, Tuple([floats(1), Discrete(2)]))
    with pytest.raises(UsageError, match=r"cannot mix continuous and discrete .* --agent ppo"):
        agents.config_from({"agent": agent}).fitted_to(spec)
