"""A user's module of environments. It imports neither this project nor TensorFlow."""

import itertools
import json
import types

import dm_env
import gymnasium as gym
import numpy as np
from dm_env import specs
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple


def floats(*shape, bound=1.0, dtype=np.float32):
    return Box(-bound, bound, shape, dtype)


def pixels(*shape):
    return Box(0, 255, shape, np.uint8)


# Observations, actions and the length of an episode.
KINDS = {
    "Wide": (floats(14, bound=1e5), Discrete(100, start=-7), 12),
    "Brief": (Discrete(5, start=2), Box(np.float32([0, -5]), np.float32([10, -4])), 3),
    "Camera": (Dict(front=pixels(3, 40, 90), joints=floats(2, 3, dtype=float)), floats(2, 2), 9),
    "Keys": (
        Dict({"state": floats(2), "action": floats(3), "a/b": floats(1), "a_b": MultiBinary(2)}),
        MultiDiscrete([3, 2], start=[1, 0]),
        7,
    ),
    "Nested": (Tuple([Dict(x=MultiDiscrete([2, 3])), pixels(2, 20, 20)]), Discrete(3), 5),
    "Arm": (Dict(eye=pixels(8, 8, 3), joints=floats(2, 3, dtype=float)), floats(2, bound=3), 6),
    "Tall": (Dict(eye=pixels(64, 48), context=floats(3)), floats(1), 6),
    "Note": (Dict(note=Text(5), speed=floats(1)), floats(1), 5),
}


class Drawn(gym.Env):
    """Shows the same draws from its space in each episode, and pays the sum of the action.

    Args:
        log: A file that gets a line for each action.
    """

    def __init__(self, kind, log=None, bonus=0):
        self.observation_space, self.action_space, self.length = KINDS[kind]
        self.log, self.bonus = log, bonus

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self._observe(), {}

    def step(self, action):
        assert action in self.action_space, action
        if self.log:
            with open(self.log, "a") as file:
                print(json.dumps(np.asarray(action).tolist()), file=file)
        self.t += 1
        done = self.t == self.length
        info = {"is_success": done, "text": "not a scalar", "huge": 1e300, "far": -np.inf}
        return self._observe(), float(np.sum(action)) + self.bonus, done, False, info

    def _observe(self):
        self.observation_space.seed(self.t)
        return self.observation_space.sample()


for name in KINDS:
    gym.register(f"{name}-v0", Drawn, max_episode_steps=50, kwargs={"kind": name})


class Uneven(Drawn):
    """A grid. Each copy's episodes are shorter than those of the one before."""

    lengths = itertools.count(20, -2)

    def __init__(self):
        super().__init__("Brief")
        self.observation_space, self.length = Box(2, 2, (8, 8), np.uint8), next(self.lengths)


class OldGym:
    """Of the old Gym: four values, `seed`, and spaces that are not Gymnasium's."""

    observation_space = type("Box", (), {"low": np.zeros(1), "high": np.ones(1), "dtype": float})()
    action_space = type("Discrete", (), {"n": 2})()

    def __init__(self, timed_out=False):
        self.timed_out = timed_out

    def seed(self, seed):
        self.rng = np.random.default_rng(seed)

    def reset(self):
        self.t = 0
        return self.rng.uniform(size=1)

    def step(self, action):
        self.t += 1
        info = {"TimeLimit.truncated": True} if self.timed_out and self.t == 2 else {}
        return self.rng.uniform(size=1), action, self.t == 2, info

    def render(self, mode="human"):
        return np.full((30, 20, 3), 100 * self.t, np.uint8) if mode == "rgb_array" else None


class DeepMind(dm_env.Environment):
    def __init__(self, timed_out=False):
        self.timed_out = timed_out

    def observation_spec(self):
        return specs.Array((1,), float)

    def action_spec(self):
        return specs.DiscreteArray(2)

    def reset(self):
        self.t = 0
        return dm_env.restart(np.zeros(1))

    def step(self, action):
        self.t += 1
        last = dm_env.truncation if self.timed_out else dm_env.termination
        return (last if self.t == 2 else dm_env.transition)(action, np.full(1, self.t))


def no_environment():
    return types.SimpleNamespace()
