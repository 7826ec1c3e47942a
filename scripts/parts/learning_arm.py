"""From the CSV log of a scripted controller on a simulated arm to ONNX, in three commands.

The arm is MuJoCo's Reacher without its cost of control, by which standing still would have most of
the gain over random actions. `arm` logs the rewards, and `arm_imitation` none. Other flags go to
the trainer.
"""

import csv
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import learning
import numpy as np
import onnxruntime

Policy = Callable[[np.ndarray], np.ndarray]

LOGGED, SCORED, LEAST_SHARE = range(1000, 1200), range(100), 0.9
COLUMNS = [*(f"joint_{number}" for number in range(10)), "cmd_1", "cmd_2", "reward"]
KEYS = "--dataset_keys=state=joint_*,action=cmd_*,episode=run_id"
TRAINING = ["--agent=xqc", "--configs=cpu", "--offline", "--updates=3000"]


def controller(seen: np.ndarray) -> np.ndarray:
    """Pulls the fingertip to the target through the Jacobian's transpose, with damping."""
    tip, elbow = seen[4:6] + seen[8:], 0.1 * seen[[0, 2]]
    torques = [seen[8] * y - seen[9] * x for x, y in (tip, tip - elbow)]
    return np.clip(np.multiply([40, 60], torques) - 0.04 * seen[6:8], -1, 1)


def steps(policy: Policy, seeds: range) -> Iterator[tuple[int, np.ndarray, np.ndarray, float]]:
    """Yields each step's episode, observation, action and reward."""
    env: gym.Env[Any, Any] = gym.make("Reacher-v5", reward_control_weight=0)
    for seed in seeds:
        seen, is_over = env.reset(seed=seed)[0], False
        while not is_over:
            following, reward, _, is_over, _ = env.step(action := policy(seen))
            yield seed, seen, action, float(reward)
            seen = following


def score(policy: Policy) -> float:
    return sum(reward for *_, reward in steps(policy, SCORED)) / len(SCORED)


def write_log(path: Path, has_rewards: bool) -> None:
    rng, count = np.random.default_rng(0), len(COLUMNS) - (not has_rewards)
    played = steps(lambda seen: np.clip(controller(seen) + rng.normal(0, 0.05, 2), -1, 1), LOGGED)
    with path.open("w", newline="") as file:
        (writer := csv.writer(file)).writerow(["run_id", *COLUMNS[:count]])
        for episode, seen, action, reward in played:
            writer.writerow([episode, *(f"{x:.5f}" for x in [*seen, *action, reward][:count])])


def dreamer(*words: object) -> None:
    program = Path(__file__).parents[2] / "dreamer.py"
    subprocess.run([sys.executable, program, *map(str, words)], check=True)


def main() -> int:
    arguments, flags = learning.parse(__doc__, ["arm", "arm_imitation"])
    runs, rng = learning.seed_folders(arguments, arguments.name, *flags), np.random.default_rng(0)
    best, random = score(controller), score(lambda _: rng.uniform(-1, 1, 2))
    has_rewards = arguments.name == "arm"

    def check(seed: int, run: Path) -> learning.Verdict:
        run.parent.mkdir(parents=True, exist_ok=True)
        write_log(log := run.with_name("log.csv"), has_rewards)
        own = f"--logdir={run}", f"--seed={seed}", f"--dataset={log}"
        dreamer("data", log, KEYS)
        dreamer(*own, KEYS, *TRAINING, *["--cloning=1"] * (not has_rewards), *flags)
        dreamer("export", run, "--format=onnx", f"--export_dir={run / 'policy'}")
        model = onnxruntime.InferenceSession(run / "policy/policy.onnx")
        reached = score(
            lambda x: model.run(["env_action"], {"obs_state": x[None].astype("f4")})[0][0]
        )
        share = (reached - random) / (best - random)
        peers = f"the controller's {best:.2f} over the {random:.2f} of random actions"
        return f"{reached:.2f}, which is {share:.0%} of the gain of {peers}", share >= LEAST_SHARE

    return learning.judge(runs, check)


if __name__ == "__main__":
    sys.exit(main())
