"""Learns `clocked_robot.py` with `--updates_when concurrent`, and counts the steps that were late.

It needs two idle cores, so seeds run one after another. Finished runs are not repeated. Other
flags, such as `--agent v3` or `--updates_when due`, go to the trainer.
"""

import os
import statistics
import subprocess
import sys
from pathlib import Path

import clocked_robot
import learning
import numpy as np

FLAGS = [
    "--task=py_clocked_robot:make",
    "--agent=xqc",
    "--configs=cpu",
    "--updates_when=concurrent",
]
FLAGS += ["--steps=2400", "--prefill=240", "--eval_every=1e6", "--eval_episodes=1"]
XQC = ["--updates_per_action=4", "--update_burst=1", "--discount=0.95"]
ON_TIME, LEAST_GAIN, EPISODES = 0.99, 0.8, 20
_SCRIPTS = Path(__file__).parent


def scripted(gain: float) -> float:
    """The mean return of a PD controller; with no gain, of random commands."""
    env, total = clocked_robot.make(clocked=False), 0.0
    env.action_space.seed(0)
    for seed in range(200):
        seen, _ = env.reset(seed=seed)
        for _ in range(clocked_robot.STEPS):
            steering = np.clip(-gain * (seen[:2] + 0.15 * seen[2:]), -1, 1)
            seen, reward, *_ = env.step(steering if gain else env.action_space.sample())
            total += float(reward)
    return total / 200


def main() -> int:
    arguments, flags = learning.parse(__doc__, ["robot"])
    runs = learning.seed_folders(arguments, arguments.name, *flags)
    flags = flags if any("--agent" in flag for flag in flags) else [*XQC, *flags]
    random, controller = scripted(0), scripted(10)

    def dreamer(*words: object) -> str:
        command = [sys.executable, str(_SCRIPTS.parents[1] / "dreamer.py"), *map(str, words)]
        env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        return subprocess.check_output(command, env=env, text=True)

    def check(seed: int, run: Path) -> learning.Verdict:
        dreamer(*FLAGS, f"--logdir={run}", f"--seed={seed}", *flags)
        played = dreamer(
            "evaluate", run, f"--episodes={EPISODES}", '--env_kwargs={"clocked": false}'
        )
        score = float(played.partition("Mean return ")[2].partition(",")[0])
        lines = learning.json_lines(run / "metrics.jsonl")
        late, steps = (
            sum(line.get(f"{kind}/{key}", 0) for line in lines for kind in ("train", "test"))
            for key in ("late", "length")
        )
        words = f"return {score:.1f}; {late:.0f} of {steps} steps late"
        if timed := [line for line in lines if "train/latency_ms" in line]:
            mean = statistics.mean(line["train/latency_ms"] for line in timed)
            worst = max(line["train/latency_max_ms"] for line in timed)
            words += f"; latency {mean:.1f} ms, at most {worst:.1f}"
        gain = (score - random) / (controller - random)
        return words, gain >= LEAST_GAIN and late <= (1 - ON_TIME) * steps

    print(f"Random commands score {random:.1f}, and a PD controller {controller:.1f}.")
    return learning.judge(runs, check)


if __name__ == "__main__":
    sys.exit(main())
