"""Repeats a learning task of SAC or SQL, and fails if it misses its target.

Finished runs are not repeated, and unfinished ones resume. Other flags go to the trainer.
"""

import collections
import json
import statistics
import sys
from pathlib import Path

import learning
import numpy as np
from sac_runs import HALF_CHEETAH, peer, rows_of, train

from dreamer_tf.envs.steps import Trajectory
from softlearning_tf.experiments.environments import GOALS
from softlearning_tf.experiments.system import TrialRun

EPISODES = 20
CHEETAH_STEPS, CHEETAH_WARMUP = 40_000, 10_000


def rollouts(trial: Path, count: int, length: int, deterministic: bool) -> list[Trajectory]:
    """Of the final policy."""
    print(f"The guard's counts: {rows_of(trial)[-1]['guard']}")
    played = TrialRun({"logdir": trial}).rollouts(count, deterministic, length, None, 0)
    return [rollout.episodes[0] for rollout in played]


def score(trial: Path, length: int) -> float:
    return statistics.mean(path.score for path in rollouts(trial, EPISODES, length, True))


def pendulum(runs: dict[int, Path], flags: list[str]) -> bool:
    task = ["examples.development", "--algorithm=SAC", "--domain=Pendulum", "--task=v1", *flags]
    scores = {s: score(train(root, [*task, f"--seed={s}"], {}), 200) for s, root in runs.items()}
    for seed, value in scores.items():
        print(f"Seed {seed}: {value:.0f}; the target is -200.")
    return min(scores.values()) > -200


def multi_goal(runs: dict[int, Path], flags: list[str]) -> bool:
    task = ["examples.multi_goal", "--algorithm=SQL", "--total-steps=30000"]
    task += ["--checkpoint-frequency=50", "--set=run_params.plot_frequency=50", *flags]
    counts = {}
    for seed, root in runs.items():
        paths = rollouts(train(root, [*task, f"--seed={seed}"], {}), 100, 30, False)
        ends = [p.steps.observation["observations"][-1] for p in paths if p.steps.is_terminal[-1]]
        goals = collections.Counter(np.linalg.norm(GOALS - end, axis=1).argmin() for end in ends)
        counts[seed] = [goals[np.intp(goal)] for goal in range(len(GOALS))]
    for seed, reached in counts.items():
        print(f"Seed {seed}: of 100 sampled rollouts, the four goals got {reached}.")
    return all(map(all, counts.values()))


def half_cheetah(runs: dict[int, Path], flags: list[str]) -> bool:
    task = [*HALF_CHEETAH, f"--total-steps={CHEETAH_STEPS}", *flags]
    settings = {"epoch_length": 5000, "num_warmup_samples": CHEETAH_WARMUP}
    # The pool must hold the warm-up too, as the peer's does.
    task.append(f"--set=replay_pool_params.config.max_size={CHEETAH_WARMUP + CHEETAH_STEPS}")
    results = {}
    for seed, root in runs.items():
        ours = score(train(root, [*task, f"--seed={seed}"], settings), 1000)
        if not (record := root / "peer.json").exists():
            with peer("stable_baselines3", seed, CHEETAH_WARMUP) as ask:
                ask(CHEETAH_STEPS)
                record.write_text(json.dumps(ask("score")))
        results[seed] = ours, *json.loads(record.read_text())
    for seed, row in results.items():
        print("Seed {}: ours {:.0f}, Stable-Baselines3 {:.0f}, random {:.0f}.".format(seed, *row))
    ours, theirs, random = np.mean(list(results.values()), axis=0)
    share = (ours - random) / (theirs - random)
    print(f"Our gain over the random policy is {share:.0%} of theirs; the target is 80%.")
    return bool(share >= 0.8)


TASKS = {task.__name__: task for task in (pendulum, multi_goal, half_cheetah)}


def main() -> int:
    arguments, flags = learning.parse(__doc__, TASKS)
    met = TASKS[arguments.name](learning.seed_folders(arguments, arguments.name, *flags), flags)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
