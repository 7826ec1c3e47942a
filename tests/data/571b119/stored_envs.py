"""The environments that the runs in this folder name. They are stored with them."""

import gymnasium as gym
import numpy as np


class Slide(gym.Env):
    """A point that is paid 0 within 0.05 of its goal, and else -1."""

    action_space = gym.spaces.Box(-1, 1, (1,))
    observation_space = gym.spaces.Dict(achieved_goal=action_space, desired_goal=action_space)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal = self.np_random.uniform(-1, 1, (2, 1)).astype(np.float32)
        return {"achieved_goal": self.place, "desired_goal": self.goal}, {}

    def step(self, action):
        self.place = np.clip(self.place + 0.2 * action, -1, 1)
        reward = self.compute_reward(self.place, self.goal, {})
        return {"achieved_goal": self.place, "desired_goal": self.goal}, reward, False, False, {}

    def compute_reward(self, achieved, desired, info):
        return -1.0 * (np.abs(achieved - desired)[..., 0] > 0.05)


class Glitch(gym.Env):
    """Observes the time and the last action, but reads 1e30 at its fifteenth step."""

    action_space = gym.spaces.Box(-1, 1, (1,))
    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
    steps = 0

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.steps, self.time = self.steps + 1, self.time + 0.1
        seen = np.float32([self.time, 1e30 if self.steps == 15 else action[0]])
        return seen, -abs(float(action[0])), False, False, {}
