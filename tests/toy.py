"""Small environments. Worker processes import this file, so it must not import TensorFlow."""

import ctypes
import os
import signal
import sys
import time

import gymnasium as gym
import numpy as np


class PhysicsError(RuntimeError):
    """Named like that of dm_control."""


class Lamp(gym.Env):
    """A lamp lights the left or right half of the image, and pushing towards it pays up to 1.

    The side is drawn for each episode, so a policy that cannot see scores 0 on average.
    """

    def __init__(self, discrete=False, length=None, fault=None, fault_at=3, pay=1, pay_from=0):
        self.observation_space = gym.spaces.Dict(
            image=gym.spaces.Box(0, 255, (64, 64, 3), np.uint8),
            sensor=gym.spaces.Box(-np.inf, np.inf, (2,)),
        )
        self.action_space = gym.spaces.Discrete(2) if discrete else gym.spaces.Box(-1, 1, (1,))
        self.discrete, self.length, self.fault, self.fault_at = discrete, length, fault, fault_at
        self.total_steps, self.pay, self.pay_from = 0, pay, pay_from
        # One dictionary, written again and again, as some simulators do.
        self.observation = {"image": np.zeros((64, 64, 3), np.uint8), "sensor": np.zeros(2, "f")}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side, self.t = self.np_random.choice([-1, 1]), 0
        self.observation["image"][:] = 0
        if self.fault != "blank":
            self.observation["image"][:, slice(32, 64) if self.side > 0 else slice(32)] = 255
        self.observation["sensor"][:] = 0
        if self.fault == "reset":
            self.observation["sensor"][0], self.fault = np.inf, None
        return self.observation, {}

    def step(self, action):
        self.t += 1
        self.total_steps += 1
        reward = self.pay * self.side * (2 * action - 1 if self.discrete else action[0])
        reward *= self.total_steps > self.pay_from
        self.observation["sensor"][:] = self.t
        match self.fault if self.fault_at in (self.total_steps, "always") else None:
            case "raise":
                raise ZeroDivisionError("the lamp broke")
            case "exit":
                raise SystemExit
            case "physics":
                raise PhysicsError("mjWARN_BADQACC")
            case "die":
                os.kill(os.getpid(), signal.SIGKILL)
            case "hang":
                time.sleep(30)
            case "native":  # Locks a held mutex, which no signal interrupts.
                print("stuck", flush=True)
                library, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
                library.pthread_mutex_lock(mutex), library.pthread_mutex_lock(mutex)
            case "observation":
                self.observation["sensor"][1] = np.nan
            case "reward":
                reward = 1e39
            case "introspect":
                hidden = (
                    os.environ["CUDA_VISIBLE_DEVICES"] == "" and "tensorflow" not in sys.modules
                )
                self.observation["sensor"][:] = os.getpid(), hidden
        return self.observation, reward, self.t == self.length, False, {}


class Aim(gym.Env):
    """Pays minus the squared distance of the action from the first of two random numbers.

    Args:
        spikes: By the instance's step, what replaces the first number.
        drop_rate: The share of steps at which the second is NaN.
        spread: Multiplies both numbers, as `pay` does the reward.
    """

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, spikes=(), drop_rate=0, length=20, pay=1, spread=1):
        self.spikes, self.drop_rate, self.length = dict(spikes), drop_rate, length
        self.pay, self.spread, self.total_steps = pay, spread, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.draw(), {}

    def step(self, action):
        self.t, self.total_steps = self.t + 1, self.total_steps + 1
        reward, seen = -self.pay * float(action[0] - self.target) ** 2, self.draw()
        seen[0] = self.spikes.get(self.total_steps, seen[0])
        if self.np_random.uniform() < self.drop_rate:
            seen[1] = np.nan
        return seen, reward, False, self.t == self.length, {}

    def draw(self):
        numbers = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        self.target = numbers[0]
        return self.spread * numbers
