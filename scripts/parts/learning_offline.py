"""Learns walker_walk from 100,000 recorded steps of a half-trained XQC, and then goes on online.

`offline_xqc` and `offline_v3` score the offline policy against the one that recorded. `online_xqc`
counts the steps to a fixed score after that, and from nothing. Each run has one core. Finished runs
are not repeated, and unfinished ones resume. Other flags go to the offline trainer.
"""

import re
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import learning

from dreamer_tf.runs.summary import summary

WALKER = ["--task=dmc_walker_walk", "--observation=state", "--action_repeat=2", "--configs=cpu"]
OFFLINE = {
    "xqc": "--agent=xqc --updates=15000",
    "v3": "--agent=v3 --updates=4500 --stoch_size=32 --classes=8 --num_units=128 --hidden_size=128 "
    "--horizon=5 --model_lr=6e-4",
}
HALF_TRAINED, FIXED_SCORE, EPISODES, LEAST_SHARE = 450, 800, 10, 0.9
TO_A_SCORE = ["--steps=300000", "--eval_every=4000", "--eval_episodes=3"]
_DREAMER = [sys.executable, str(Path(__file__).parents[2] / "dreamer.py")]


def dreamer(core: int, *words: object) -> str:
    command = ["taskset", "--cpu-list", str(core), *_DREAMER, *map(str, words)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def mean_return(core: int, run: Path, *flags: str) -> float:
    """It is kept beside the run, so that no episode is played twice."""
    if not (record := run.with_name(f"{run.name}.txt")).exists():
        record.write_text(dreamer(core, "evaluate", run, *flags))
    return float(re.findall(r"Mean return (\S+),", record.read_text())[0])


def recorded(root: Path, core: int) -> tuple[Path, float]:
    """The dataset, and the mean return in it. Its seed is none of those that are reported."""
    run, data = root / "recorder", root / "data"
    if not run.with_name("recorder.txt").exists():
        shutil.rmtree(data, ignore_errors=True)
        flags = "--agent=xqc", "--seed=100", f"--stop_at_return={HALF_TRAINED}"
        dreamer(core, f"--logdir={run}", *WALKER, *TO_A_SCORE, *flags)
    return data, mean_return(core, run, "--episodes=100", "--policy=sample", f"--record={data}")


def steps_to_score(core: int, run: Path, *flags: str) -> int:
    dreamer(core, f"--logdir={run}", *TO_A_SCORE, f"--stop_at_return={FIXED_SCORE}", *flags)
    return summary(run)["step"]


def main() -> int:
    arguments, flags = learning.parse(__doc__, ["offline_xqc", "offline_v3", "online_xqc"])
    stage, _, agent = arguments.name.partition("_")
    root = arguments.logdir.absolute() / "walker data"
    [(data, target)] = learning.on_each_core(recorded, [root])
    runs = learning.seed_folders(arguments, f"offline_{agent}", *flags)

    def offline(seed: int, core: int) -> float:
        own = f"--logdir={runs[seed]}", f"--seed={seed}", f"--dataset={data}", "--eval_episodes=0"
        if not runs[seed].with_name(f"seed{seed}.txt").exists():
            dreamer(core, *WALKER, "--offline", *OFFLINE[agent].split(), *own, *flags)
        return mean_return(core, runs[seed], f"--episodes={EPISODES}")

    def online(seed: int, core: int) -> tuple[int, int]:
        if not (onward := runs[seed].with_name(f"online{seed}")).exists():
            shutil.copytree(runs[seed], onward)
        anew = *WALKER, f"--agent={agent}", f"--seed={seed}"
        return steps_to_score(core, onward), steps_to_score(core, root / f"{agent}{seed}", *anew)

    scores = learning.on_each_core(offline, runs)
    share = statistics.mean(scores) / target
    print(f"Offline: {', '.join(f'{score:.0f}' for score in scores)}.")
    print(f"That is {share:.0%} of the data's {target:.0f}; the target is {LEAST_SHARE:.0%}.")
    if stage == "offline":
        return int(share < LEAST_SHARE)
    onward, anew = zip(*learning.on_each_core(online, runs), strict=True)
    print(f"Steps to {FIXED_SCORE}: {onward} after offline, and {anew} from nothing.")
    print(f"That is {(share := sum(onward) / sum(anew)):.0%}; the target is at most half.")
    return int(share > 0.5)


if __name__ == "__main__":
    sys.exit(main())
