"""Environments that each depart from Gymnasium's interface in one way, as published ones do."""

import os
import random
import types

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

PICTURE = np.arange(24 * 20 * 3).reshape(24, 20, 3).astype(np.uint8)


class Plain(gym.Env):
    """Shows its start and the last action, times `gain`."""

    observation_space = Box(-1, 1, (2,))
    action_space = Box(-1, 1, (1,))

    def __init__(self, gain=1):
        self.gain = gain

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.start = self.draw()
        return self.observe(0), {}

    def step(self, action):
        return self.observe(action[0]), self.reward(), False, False, {}

    def draw(self):
        return self.np_random.uniform()

    def observe(self, action):
        return np.float32([self.start, self.gain * action])

    def reward(self):
        return 1


class ArrayReward(Plain):
    def reward(self):
        return np.ones(1)


class GlobalRandom(Plain):
    def draw(self):
        return random.random() * np.random.rand()


class OldMethods(Plain):
    def reset(self):
        return super().reset()[0]

    def step(self, action):
        return self.observe(action[0]), 1, False, {}


class NoGym:
    """Neither it nor its spaces have a class of any Gym."""

    observation_space = types.SimpleNamespace(low=-1, high=1, shape=(2,), dtype=np.float32)
    action_space = types.SimpleNamespace(low=-1, high=1, shape=(1,), dtype=np.float32)

    observation_spec = None  # As adapters that pass on attributes have.

    def __init__(self, gain):
        self.inner = OldMethods(gain)
        self.reset, self.step = self.inner.reset, self.inner.step

    def seed(self, seed):
        self.inner.np_random = np.random.default_rng(seed)


class Nested(Plain):
    observation_space = Dict(a=Dict(start=Box(0, 1, ())), b=Discrete(1), c=Box(-1, 1, (1, 1)))

    def observe(self, action):
        return {"a": {"start": self.start}, "b": 0, "c": [[self.gain * action]]}


class LargestBounds(Plain):
    action_space = Box(np.finfo(np.float32).min, np.finfo(np.float32).max, (1,))


class Fixed(Plain):
    """Always gives `value`, of that `shape` and `dtype`, for a space of `[16, 16]` images."""

    def __init__(self, value, dtype, shape=(16, 16), white=255):
        self.observation_space = Box(0, white, (16, 16), np.uint8 if white > 1 else np.float32)
        self.frame = np.full(shape, value, dtype)

    def observe(self, action):
        return self.frame


class Planes(Plain):
    """`PICTURE` with its channels first."""

    def __init__(self, floats=False):
        self.frame = np.moveaxis(PICTURE, 2, 0) / (np.float32(255) if floats else 1)
        self.frame = self.frame.astype(np.float32 if floats else np.uint8)
        self.observation_space = Box(0, 1 if floats else 255, (3, 24, 20), self.frame.dtype)

    def observe(self, action):
        return self.frame


class Fussy(Plain):
    """Draws only if it was told to when it was made, and SDL's driver is not the dummy."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, render_mode=None):
        super().__init__()
        self.render_mode, self.draws = render_mode, render_mode == "rgb_array"

    def render(self):
        return PICTURE * (self.draws and os.environ.get("SDL_VIDEODRIVER") != "dummy")


class Brittle(Plain):
    def step(self, action):
        return super().step(action) if action[0] < 0.9 else {}["plug"]


class Robot(Plain):
    """Imports MuJoCo late, and draws with it unasked."""

    def __init__(self, camera):
        import mujoco

        super().__init__()
        model = mujoco.MjModel.from_xml_string(
            '<mujoco><worldbody><geom size="1" rgba="1 0 0 1"/></worldbody></mujoco>'
        )
        mujoco.mj_forward(model, data := mujoco.MjData(model))
        if camera:
            with mujoco.Renderer(model, 16, 16) as renderer:
                renderer.update_scene(data)
                assert renderer.render().max() > 50


for _kind in (Plain, NoGym, *Plain.__subclasses__()):
    gym.register(f"Awkward{_kind.__name__}-v0", _kind, max_episode_steps=4)
