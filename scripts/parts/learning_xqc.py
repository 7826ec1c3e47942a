"""Trains `--agent xqc --configs cpu` on one core for so many minutes, and scores its last policy.

Seeds run side by side, one on each core. A finished run goes on if it is given more minutes,
and an unfinished one starts anew, since its time counts. Other flags go to the trainer.
"""

import json
import math
import re
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import learning

from dreamer_tf.runs.summary import summary

# The task, the minutes of processor time, and the target.
TRIALS = {
    "xqc_walker": ("dmc_walker_walk", 10, 900),
    "xqc_cheetah": ("dmc_cheetah_run", 15, 500),
    "xqc_finger": ("dmc_finger_spin", 15, 600),
    "xqc_cup": ("dmc_cup_catch", 15, 900),
    "xqc_half_cheetah": ("gym_HalfCheetah-v5", 20, 6500),
    "xqc_hopper": ("gym_Hopper-v5", 20, 2000),
}
_DREAMER = [sys.executable, str(Path(__file__).parents[2] / "dreamer.py")]


def outcome(logdir: Path, flags: list[str], minutes: float, core: int) -> dict[str, Any]:
    record, left = logdir.with_suffix(".json"), minutes
    earlier = json.loads(record.read_text()) if record.exists() else {"minutes": math.inf}
    if earlier["minutes"] == minutes:
        return earlier
    record.unlink(missing_ok=True)
    if earlier["minutes"] < minutes:
        left -= earlier["minutes"]
    else:
        shutil.rmtree(logdir, ignore_errors=True)
    logdir.parent.mkdir(parents=True, exist_ok=True)
    pinned = ["taskset", "--cpu-list", str(core), *_DREAMER]
    with logdir.with_suffix(".txt").open("w") as log:
        process = subprocess.Popen([*pinned, f"--logdir={logdir}", *flags], stdout=log, stderr=log)
        while process.poll() is None and learning.processor_minutes(process) < left:
            time.sleep(0.5)
        ended_early = process.poll() is not None
        process.terminate()
        if process.wait() and ended_early:
            sys.exit(f"The run has failed: see {log.name}.")
    scored = subprocess.check_output([*pinned, "evaluate", str(logdir), "--episodes=10"], text=True)
    run = summary(logdir)
    faults = [*run["incidents"], *run["findings"], *[None] * run["counts"]["env_faults"]]
    score = float(re.findall(r"Mean return (\S+),", scored)[0])
    result = {"minutes": minutes, "score": score, "step": run["step"], "faults": faults}
    record.write_text(json.dumps(result))
    return result


def main() -> int:
    arguments, flags = learning.parse(__doc__, TRIALS, timed=True)
    task, minutes, target = TRIALS[arguments.name]
    minutes = arguments.minutes or minutes
    runs = learning.seed_folders(arguments, arguments.name, *flags)
    own = f"--agent=xqc --configs=cpu --task={task} --steps=1e7 --eval_episodes=0".split()
    results = learning.on_each_core(
        lambda seed, core: outcome(runs[seed], [*own, f"--seed={seed}", *flags], minutes, core),
        runs,
    )
    for seed, result in zip(runs, results, strict=True):
        faults = len(result["faults"])
        print(f"Seed {seed}: {result['score']:.0f} at step {result['step']}, with {faults} faults.")
    mean = statistics.mean(result["score"] for result in results)
    print(f"Mean {mean:.0f} after {minutes:g} minutes; the target is {target}.")
    return 0 if mean >= target and not any(result["faults"] for result in results) else 1


if __name__ == "__main__":
    sys.exit(main())
