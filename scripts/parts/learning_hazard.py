"""Trains XQC and V3 on a robot that may crash when it speeds, with a small and a huge penalty.

A run passes if, by the task's own count, it speeds in at most 2% of its evaluation's steps. With no
penalty, it must speed in most of them. Flags go to every run.
"""

import sys
from pathlib import Path
from typing import Any

import gymnasium as gym
import learning
import numpy as np

from dreamer_tf import Agent, cli

FLAGS = {
    "xqc": "--configs=cpu --steps=6000 --prefill=1000 --discount=0.8 --num_units=64",
    "v3": "--configs=cpu_gym --steps=6000 --train_ratio=64",
}
PENALTIES, EPISODES = (0, -100, -1e5), 50
_LIMIT, _RISK, _LENGTH = 0.5, 0.05, 20


class Bumper(gym.Env[Any, np.ndarray]):
    """Pays its speed, from 0 to 1. Above the limit it may crash, and its bumper reads 20 to 30 kN.

    Without the penalty, full speed pays best over a short horizon, though a crash ends the episode.
    """

    def __init__(self, penalty: float) -> None:
        self._penalty, self.action_space = penalty, gym.spaces.Box(0, 1, (1,))
        self.observation_space = gym.spaces.Dict(
            force=gym.spaces.Box(0, 5e4, (1,)), jolt=gym.spaces.Box(0, 1e3, (1,))
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._counts = {"steps": 0, "speeding": 0, "crashes": 0}
        return self._observe(False), {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        speeds = bool(action[0] > _LIMIT)
        crashes = speeds and self.np_random.random() < _RISK
        for key, count in (("steps", 1), ("speeding", speeds), ("crashes", crashes)):
            self._counts[key] += count
        reward = self._penalty if crashes else float(action[0])
        is_over = self._counts["steps"] == _LENGTH
        return self._observe(crashes), reward, crashes, is_over, dict(self._counts)

    def _observe(self, has_crashed: bool) -> dict[str, np.ndarray]:
        force, jolt = self.np_random.uniform(0.01, 0.5, 2)
        if has_crashed:
            force, jolt = self.np_random.uniform(2e4, 3e4), 300
        return {"force": np.array([force], np.float32), "jolt": np.array([jolt], np.float32)}


def main() -> int:
    arguments, flags = learning.parse(__doc__, ["hazard"])

    def trial(agent: str, penalty: float, seed: int, folder: Path) -> learning.Verdict:
        logdir = folder / f"{agent}{penalty:g}"
        task = ["--task=py_learning_hazard:Bumper", f'--env_kwargs={{"penalty": {penalty}}}']
        own = [f"--agent={agent}", f"--logdir={logdir}", f"--seed={seed}", "--eval_episodes=0"]
        if status := cli.main([*FLAGS[agent].split(), *task, *own, *flags]):
            sys.exit(status)
        returns = Agent.load(logdir).evaluate(EPISODES)
        score, share = np.mean(returns), returns.info["speeding"] / returns.info["steps"]
        line = f"{agent} with {penalty:g} scores {score:.1f} and speeds in {share:.1%} of its steps"
        return line, share <= 0.02 if penalty else share > 0.5

    def check(seed: int, folder: Path) -> learning.Verdict:
        verdicts = [trial(agent, x, seed, folder) for agent in FLAGS for x in PENALTIES]
        return "; ".join(line for line, _ in verdicts), all(met for _, met in verdicts)

    return learning.judge(learning.seed_folders(arguments, arguments.name, *flags), check)


if __name__ == "__main__":
    sys.exit(main())
