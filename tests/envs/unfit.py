"""Environments that are shared, or keep running statistics."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box

from tests.own_envs import DeepMind, OldGym


class Counter(gym.Env):
    """Observes its step, of three, and pays 1."""

    observation_space, action_space = Box(0, 3, (1,)), Box(-1, 1, (1,))
    closed = 0

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.observe(), self.report()

    def step(self, action):
        self.t += 1
        return self.observe(), 1.0, self.t == 3, False, self.report()

    def observe(self):
        return np.float32([self.t])

    def report(self):
        return {}

    def close(self):
        self.closed += 1


class Forwarding:
    """A wrapper of no library, which passes on every attribute."""

    def __init__(self, env):
        self._env = env

    def __getattr__(self, name):
        return getattr(self._env, name)


ONE, ONE_OLD, ONE_DM = Counter(), OldGym(), DeepMind()
gym.register("TheOne-v0", lambda: ONE, max_episode_steps=3)


def shared(kind="bare"):
    return {
        "bare": ONE,
        "wrapped": gym.wrappers.ClipReward(gym.wrappers.TimeLimit(ONE, 3), 0, 1),
        "old": Forwarding(ONE_OLD),
        "dm_env": Forwarding(ONE_DM),
    }[kind]


class Whitened(gym.wrappers.NormalizeObservation):
    pass


class OldNormalizer(Forwarding):
    """Has the attribute of the old Gym's `NormalizeObservation`, which no switch freezes."""

    def __init__(self, env):
        super().__init__(env)
        self.obs_rms = object()


class NormalizeObservation(gym.ObservationWrapper):
    """Has only the name in common with Gymnasium's."""

    def observation(self, observation):
        return observation / 3


def normalized(wrapper, frozen=False):
    kinds = gym.wrappers.NormalizeObservation, gym.wrappers.NormalizeReward, Whitened, OldNormalizer
    env = {kind.__name__: kind for kind in kinds}.get(wrapper, NormalizeObservation)(Counter())
    if frozen:
        env.update_running_mean = False
    return Forwarding(env) if wrapper == "OldNormalizer" else gym.wrappers.TimeLimit(env, 3)
