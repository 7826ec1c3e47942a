"""The clock and the evaluations by which our runs and the peers' are timed alike.

A run calls its `Referee` between updates, and `reports` reads what that says. The peers'
environment imports this file too, so it imports nothing of this project's packages.
"""

import compileall
import contextlib
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from learning import processor_seconds

EPISODES = 10
SPACING = 0.05  # Between two evaluations, as a share of the processor time so far.
WALKER, WALKER_REPEAT = "walker_walk", 2


class Task(NamedTuple):
    """What counts as solving a task.

    Attributes:
        slack: An evaluation is given up once its episodes fall short of the threshold by this much
            in sum. A good policy would need about all ten to make up for that.
        least_gap: Processor seconds between two evaluations, where they are costly.
    """

    threshold: float
    slack: float
    least_gap: float = 0


TASKS = {
    "CartPole-v1": Task(475, 225),
    "Acrobot-v1": Task(-100, 270),
    "LunarLander-v3": Task(200, 600, 0.5),
    "Pendulum-v1": Task(-200, 700),
    "Hopper-v5": Task(2000, 3500),
    WALKER: Task(800, 1000, 3),
}


class Report(NamedTuple):
    """Where a run stands after an update.

    Attributes:
        seconds: Processor time, with start-up and child processes, and without evaluations.
        score: The mean return of the evaluation's episodes, if there is a task.
    """

    seconds: float
    step: int
    score: float | None


class Walker(gym.Env[Any, np.ndarray]):
    """The Control Suite's task from state, which is one vector if `is_flat`."""

    def __init__(self, is_flat: bool) -> None:
        from dm_control import suite

        self._env, self._is_flat = suite.load("walker", "walk"), is_flat
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (24,))
        self.action_space = gym.spaces.Box(-1, 1, (6,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._env.task.random.seed(seed)
        return self._seen(self._env.reset().observation), {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        steps = [self._env.step(action) for _ in range(WALKER_REPEAT)]
        reward = sum(step.reward for step in steps)
        return self._seen(steps[-1].observation), reward, False, steps[-1].last(), {}

    def _seen(self, parts: dict[str, np.ndarray]) -> Any:
        if not self._is_flat:
            return parts
        return np.concatenate([np.ravel(part) for part in parts.values()], dtype=np.float32)


def open_task(name: str, is_flat: bool = True) -> gym.Env[Any, Any]:
    return Walker(is_flat) if name == WALKER else gym.make(name, disable_env_checker=True)


class Referee:
    """Prints a `Report` after the first update, and then as the time grows by `SPACING`.

    It takes the standard output for itself. Whatever else is printed goes to the standard error.

    Args:
        task: One of `TASKS`; with any other name, nothing is evaluated.
    """

    def __init__(self, task: str, seed: int, is_flat: bool = True) -> None:
        self._name, self._task, self._is_flat = task, TASKS.get(task), is_flat
        self._starts = np.random.default_rng([seed, *b"evaluation"])
        self._env: gym.Env[Any, Any] | None = None
        self._due, self._evaluating, self._updates = 0.0, 0.0, 0
        self._output = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)

    def __call__(self, step: int, updates: int, act: Callable[[Any], Any]) -> None:
        """Reports if that is due, and the policy `act` has changed since the last call."""
        has_changed, self._updates = updates != self._updates, updates
        if not has_changed or (start := time.process_time()) < self._due:
            return
        seconds = processor_seconds(os.getpid()) - self._evaluating
        score = self._score(self._task, act) if self._task else None
        print(json.dumps([round(seconds, 2), step, score]), file=self._output, flush=True)
        end = time.process_time()
        self._evaluating += end - start
        self._due = end + max(SPACING * seconds, self._task.least_gap if self._task else 0)

    def _score(self, task: Task, act: Callable[[Any], Any]) -> float:
        env = self._env = self._env or open_task(self._name, self._is_flat)
        returns: list[float] = []
        for seed in self._starts.integers(2**31, size=EPISODES).tolist():
            (observation, _), total, is_over = env.reset(seed=seed), 0.0, False
            while not is_over:
                observation, reward, terminated, truncated, _ = env.step(act(observation))
                total, is_over = total + float(reward), terminated or truncated
            returns.append(total)
            if len(returns) * task.threshold - sum(returns) > task.slack:
                break
        return statistics.fmean(returns)


class RunFailed(Exception):
    """A run has ended with an error."""


@contextlib.contextmanager
def reports(command: Sequence[object], core: int, log: Path) -> Iterator[Iterator[Report]]:
    """Starts a run on one core, gives its reports as they come, and stops it as the block ends."""

    def read() -> Iterator[Report]:
        assert process.stdout
        yield from (Report(*json.loads(line)) for line in process.stdout)
        if status := process.wait():
            raise RunFailed(f"A run has ended with the status {status}: see {log}.")

    log.parent.mkdir(parents=True, exist_ok=True)
    pinned = [str(word) for word in ("taskset", "--cpu-list", core, *command)]
    with (
        log.open("w") as file,
        subprocess.Popen(pinned, stdout=subprocess.PIPE, stderr=file, text=True) as process,
    ):
        try:
            yield read()
        finally:
            process.terminate()
            process.communicate()  # A run of ours saves first, and may report once more.


def our_command(task: str, seed: int, logdir: Path, flags: str) -> list[object]:
    """The `dreamer` command with those flags, whose evaluations the referee takes over."""
    for package in Path(__file__).parents[2].glob("*_tf"):  # As pip has compiled the peers.
        compileall.compile_dir(package, quiet=1)
    own = f"--logdir={logdir}", f"--seed={seed}", "--eval_episodes=0"
    return [
        sys.executable,
        Path(__file__).with_name("refereed.py"),
        task,
        seed,
        *flags.split(),
        *own,
    ]
