"""Trains PPO, XQC or a small Dreamer on one core, and scores its last policy on new episodes.

A run lasts to the end of its steps, or for so many minutes of processor time. Seeds run side by
side, one on each core. A finished run goes on if it is given more minutes, and an unfinished one
starts anew, since its time counts. Other flags go to the trainer.
"""

import json
import math
import os
import re
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import learning
import masked_taxi
from learning_runs import returns

from dreamer_tf.runs.summary import summary


class Trial(NamedTuple):
    """Runs, and what they should reach.

    Attributes:
        target: For the mean score over all tasks and seeds, unless a `share` is given.
        share: Of the runs, that must each reach the target.
        within: Steps. With these, the score is the first evaluation in the run to reach the target.
    """

    flags: str
    tasks: str
    target: float
    minutes: float = math.inf
    seeds: tuple[int, ...] = (0, 1, 2)
    share: float | None = None
    within: int | None = None
    episodes: int = 10


_XQC, _TIMED = "--agent xqc --configs cpu", "--steps 1e7 --eval_episodes 0"
_DISCRETE = f"{_XQC} --eval_every 1000 --eval_episodes 10"
_PPO = "--agent ppo --eval_episodes 0"
_STATE, _PIXELS = (f"--configs {x} --eval_episodes 0" for x in ("cpu_quick_state", "cpu_quick"))
_EASY = "dmc_cartpole_swingup dmc_cup_catch dmc_finger_spin"
TRIALS = {
    "quick_state": Trial(_STATE, "dmc_walker_walk", 850, 20),
    "quick_state_others": Trial(_STATE, f"{_EASY} dmc_reacher_easy", 700, 20, seeds=(0,)),
    "quick_state_cartpole": Trial(_STATE, "gym_CartPole-v1", 475, 3),
    "quick": Trial(_PIXELS, "dmc_walker_walk", 650, 120, seeds=(0, 1)),
    "quick_others": Trial(_PIXELS, f"{_EASY} dmc_cheetah_run", 450, 120, seeds=(0,)),
    "readme_walker": Trial(_XQC, "dmc_walker_walk", 900, seeds=tuple(range(1, 9)), share=7 / 8),
    "xqc_walker": Trial(f"{_XQC} {_TIMED}", "dmc_walker_walk", 900, 10),
    "xqc_cheetah": Trial(f"{_XQC} {_TIMED}", "dmc_cheetah_run", 500, 15),
    "xqc_finger": Trial(f"{_XQC} {_TIMED}", "dmc_finger_spin", 600, 15),
    "xqc_cup": Trial(f"{_XQC} {_TIMED}", "dmc_cup_catch", 900, 15),
    "xqc_half_cheetah": Trial(f"{_XQC} {_TIMED}", "gym_HalfCheetah-v5", 6500, 20),
    "xqc_hopper": Trial(f"{_XQC} {_TIMED}", "gym_Hopper-v5", 2000, 20),
    "xqc_cartpole": Trial(_DISCRETE, "gym_CartPole-v1", 475, share=0.5, within=20_000),
    "xqc_acrobot": Trial(_DISCRETE, "gym_Acrobot-v1", -100, share=0.5, within=20_000),
    "xqc_pixels": Trial(
        f"--agent xqc --configs cpu_pixels {_TIMED}",
        f"dmc_walker_walk {_EASY}",
        500,
        30,
        seeds=(0, 1),
    ),
    "ppo_half_cheetah": Trial(f"{_PPO} --steps 1e6", "gym_HalfCheetah-v5", 2000, share=0.5),
    # The best policy's mean is 7.9, and a single undelivered passenger in 100 takes off 2.
    "ppo_taxi": Trial(f"{_PPO} --steps 3e5", "py_masked_taxi:make", 7, share=0.5, episodes=100),
}
_SCRIPTS = Path(__file__).absolute().parent
_DREAMER = [sys.executable, str(_SCRIPTS.parents[1] / "dreamer.py")]


def outcome(trial: Trial, logdir: Path, flags: list[str], core: int) -> dict[str, Any]:
    """Trains and scores one run, unless that is on record."""
    record, ledger = logdir.with_suffix(".json"), logdir.with_suffix(".ledger")
    earlier = json.loads(record.read_text()) if record.exists() else {}
    if earlier.get("minutes") == trial.minutes:
        return earlier
    record.unlink(missing_ok=True)
    if not (goes_on := earlier.get("minutes", math.inf) < trial.minutes):
        shutil.rmtree(logdir, ignore_errors=True)
        ledger.unlink(missing_ok=True)
    before = 60 * earlier["minutes"] if goes_on else 0
    logdir.parent.mkdir(parents=True, exist_ok=True)
    pinned = ["taskset", "--cpu-list", str(core), *_DREAMER]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), masked_taxi.LEDGER: str(ledger)}
    with logdir.with_suffix(".txt").open("w") as log:
        command, seconds = [*pinned, f"--logdir={logdir}", *flags], before
        process = subprocess.Popen(command, stdout=log, stderr=log, env=env)
        while process.poll() is None and seconds < 60 * trial.minutes:
            time.sleep(0.5)
            seconds = before + learning.processor_seconds(process.pid)
        has_ended = process.poll() is not None
        process.terminate()
        if process.wait() and has_ended:
            sys.exit(f"The run has failed: see {log.name}.")
    evaluate = [*pinned, "evaluate", str(logdir), f"--episodes={trial.episodes}"]
    scored, run = subprocess.check_output(evaluate, text=True, env=env), summary(logdir)
    result = {
        "minutes": trial.minutes,
        "seconds": seconds,
        "score": float(re.findall(r"Mean return (\S+),", scored)[0]),
        "step": run["step"],
        "faults": learning.faults_in(logdir) + [x["name"] for x in run["findings"]],
        "reached": first_step_at(trial.target, logdir),
    }
    if ledger.exists():
        result["actions"], result["forbidden"] = masked_taxi.counts(ledger)
    record.write_text(json.dumps(result))
    return result


def first_step_at(target: float, logdir: Path) -> int | None:
    """The step of the run's first evaluation whose mean reaches `target`."""
    scores: dict[int, list[float]] = {}
    for step, score in returns(logdir, "test"):
        scores.setdefault(step, []).append(score)
    return next((step for step, x in scores.items() if statistics.fmean(x) >= target), None)


def in_words(result: dict[str, Any]) -> str:
    words = f"{result['score']:.1f} at step {result['step']}, after {result['seconds']:.0f} s"
    if result["reached"] is not None:
        words += f"; an evaluation first reached the target at step {result['reached']}"
    if "actions" in result:
        words += f"; {result['forbidden']} of {result['actions']} actions were forbidden"
    return f"{words}. Faults, remedies and findings: {', '.join(result['faults']) or 'none'}."


def main() -> int:
    arguments, flags = learning.parse(__doc__, TRIALS, timed=True)
    trial = TRIALS[arguments.name]
    trial = trial._replace(minutes=arguments.minutes or trial.minutes)
    arguments.seeds, tasks = arguments.seeds or trial.seeds, trial.tasks.split()
    folders, own = learning.seed_folders(arguments, arguments.name, *flags), trial.flags.split()
    if trial.within:
        own += f"--steps={trial.within}", f"--stop_at_return={trial.target}"

    def run(job: tuple[int, str], core: int) -> dict[str, Any]:
        seed, task = job
        logdir = folders[seed].parent / task / folders[seed].name if tasks[1:] else folders[seed]
        result = outcome(trial, logdir, [*own, f"--task={task}", f"--seed={seed}", *flags], core)
        print(f"{task}, seed {seed}: {in_words(result)}", flush=True)
        return result

    results = learning.on_each_core(run, [(seed, task) for seed in folders for task in tasks])
    mean = statistics.fmean(result["score"] for result in results)
    passes = [result["score"] >= trial.target for result in results]
    if trial.within:
        passes = [(x["reached"] or math.inf) <= trial.within for x in results]
    is_met = statistics.fmean(passes) >= trial.share if trial.share else mean >= trial.target
    is_met &= not any(result["faults"] or result.get("forbidden") for result in results)
    within = f" within {trial.within} steps" * bool(trial.within)
    print(
        f"The mean is {mean:.1f}, and {sum(passes)} of {len(passes)} runs reach "
        f"{trial.target:g}{within}. That {'meets' if is_met else 'misses'} the target."
    )
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
