"""An awkward environment, and a ledger of what it really gave and was sent.

It imports nothing of the product.
"""

import collections
import dataclasses
import functools
import math

import gymnasium as gym
import numpy as np

BOOK = []  # Every episode that has begun, in all copies.


@dataclasses.dataclass
class Page:
    """One episode. `copy` numbers the environments in the order in which they were opened."""

    copy: int
    observations: list
    actions: list = dataclasses.field(default_factory=list)
    rewards: list = dataclasses.field(default_factory=list)
    is_over: bool = False
    is_terminal: bool = False

    @property
    def score(self):
        return math.fsum(self.rewards)

    def rows(self, repeat=1):
        """The episode as a run should store it, if each action was held for `repeat` steps."""
        count, starts = len(self.rewards), range(0, len(self.rewards), repeat)
        seen = [self.observations[min(t + repeat, count)] for t in starts]
        return {
            "state": np.float32([self.observations[0], *seen]),
            "action": np.float32([[0], *self.actions[::repeat]]),
            "reward": np.float32([0, *(math.fsum(self.rewards[t : t + repeat]) for t in starts)]),
            "discount": np.float32([1] * len(seen) + [not self.is_terminal]),
        }


class Ledger(gym.Wrapper):
    copies = 0

    def __init__(self, env):
        super().__init__(env)
        self.copy, Ledger.copies = Ledger.copies, Ledger.copies + 1

    def reset(self, **options):
        observation, info = self.env.reset(**options)
        self.page = Page(self.copy, [observation.copy()])
        BOOK.append(self.page)
        return observation, info

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.page.observations.append(observation.copy())
        self.page.actions.append(np.array(action))
        self.page.rewards.append(reward)
        self.page.is_over, self.page.is_terminal = terminated or truncated, terminated
        return observation, reward, terminated, truncated, info


class Awkward(gym.Env):
    """Has heavy tails, a lidar's no-hit value, and crashes with a huge force and a huge penalty.

    Args:
        crash: The chance of one in each step.
        broken: Every so many episodes, a reward is NaN.
    """

    observation_space = gym.spaces.Box(-np.inf, np.inf, (3,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, tail=1.0, no_hit=65535.0, penalty=-1e5, crash=0.05, longest=12, broken=0):
        self.tail, self.no_hit, self.penalty = tail, no_hit, penalty
        self.crash, self.longest, self.broken, self.episodes = crash, longest, broken, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left, self.episodes = self.np_random.integers(1, self.longest + 1), self.episodes + 1
        return self.observe(False), {}

    def step(self, action):
        self.left -= 1
        has_crashed = bool(self.np_random.random() < self.crash)
        reward = self.penalty if has_crashed else float(action[0]) + self.np_random.standard_t(1.5)
        if self.broken and self.episodes % self.broken == 0:
            reward = math.nan
        return self.observe(has_crashed), reward, has_crashed, bool(self.left == 0), {}

    def observe(self, has_crashed):
        rng = self.np_random
        distance = self.no_hit if rng.random() < 0.05 else rng.uniform(1, 4)
        return np.float32([rng.standard_t(self.tail), distance, 1e12 if has_crashed else 0.1])


def make(**options):
    return Ledger(Awkward(**options))


class EnvPool:
    """Acts as EnvPool does: unbatched spaces, a fixed seed, and a reset in the next step."""

    observation_space, action_space = Awkward.observation_space, Awkward.action_space
    recv = None

    def __init__(self, num_envs, seed, batch_size=None, **options):
        self.config = {"num_envs": num_envs, "max_episode_steps": 100}
        self.envs = [make(**options) for _ in range(num_envs)]
        for id, env in enumerate(self.envs):
            env.np_random = np.random.default_rng(seed + id)
        self.info = {"env_id": np.arange(batch_size or num_envs)}

    def __len__(self):
        return len(self.envs)

    def reset(self):
        return np.stack([env.reset()[0] for env in self.envs]), self.info

    def step(self, actions):
        rows = [
            (env.reset()[0], 0, False, False) if env.page.is_over else env.step(action)[:4]
            for env, action in zip(self.envs, actions, strict=True)
        ]
        seen, rewards, terminated, truncated = map(np.array, zip(*rows, strict=True))
        return seen, rewards, terminated, truncated & ~terminated, self.info

    def close(self):
        pass


BATCHES = [*(mode.value for mode in gym.vector.AutoresetMode), "EnvPool"]


def batch(num_envs, seed, kind="NextStep", **options):
    if kind == "EnvPool":
        return EnvPool(num_envs, seed, **options)
    makers = [functools.partial(make, **options)] * num_envs
    return gym.vector.SyncVectorEnv(makers, copy=False, autoreset_mode=kind)


def new_book():
    BOOK.clear()
    Ledger.copies = 0


def finished(copies=None):
    return [page for page in BOOK if page.is_over and (copies is None or page.copy in copies)]


def require_same_episodes(episodes, pages, repeat=1):
    """Each of `episodes` is the rows of one of `pages`, and no page is missing."""

    def key(rows):
        return rows["state"].tobytes()

    expected = collections.defaultdict(list)
    for page in pages:
        expected[key(page.rows(repeat))].append(page.rows(repeat))
    assert len(episodes) == len(pages) > 0
    for episode in episodes:
        rows = expected[key(episode)].pop()
        for name in ("action", "reward", "discount"):
            np.testing.assert_allclose(episode[name], rows[name], rtol=1e-6, atol=1e-7)


gym.register("Ledger-v0", make, disable_env_checker=True)
