"""Trains Dreamer on one task with a preset, one seed after another, and draws the curves.

Finished runs are not repeated, and unfinished ones resume. Other flags go to the trainer.
"""

import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import learning
from matplotlib.figure import Figure

from dreamer_tf import Agent

LAUNCHER = Path(__file__).parents[2] / "dreamer.py"
LAST_EPISODES = 5
FRESH_EPISODES = 10


class Trial(NamedTuple):
    task: str
    preset: str
    target: float
    seeds: tuple[int, ...]
    flags: str = ""


TRIALS = {
    "walker": Trial("dmc_walker_walk", "cpu", 200, (0, 1)),
    "walker_state": Trial("dmc_walker_walk", "cpu_state", 250, (0, 1, 2)),
    "cartpole": Trial("gym_CartPole-v1", "cpu_gym", 400, (0, 1, 2)),
    "v3_walker": Trial(
        "dmc_walker_walk",
        "cpu",
        80,
        (0, 1, 2),
        "--agent v3 --observation state --action_repeat 2 --steps 60000",
    ),
    "v3_cartpole": Trial("gym_CartPole-v1", "cpu", 400, (0, 1, 2), "--agent v3"),
    "v3_recall": Trial("py_recall:Recall", "cpu", 0.9, (0, 1, 2), "--agent v3 --steps 8000"),
}


def returns(logdir: Path, kind: str) -> list[tuple[int, float]]:
    lines = learning.json_lines(logdir / "metrics.jsonl")
    return [(line["step"], line[f"{kind}/return"]) for line in lines if f"{kind}/return" in line]


def score(name: str, logdir: Path) -> tuple[float, str]:
    """New episodes; or where frames are slow to draw, the run's last evaluations."""
    if name == "walker":
        last = [score for _, score in returns(logdir, "test")[-LAST_EPISODES:]]
        listed = ", ".join(f"{score:.0f}" for score in last)
        return statistics.mean(last), f"over the last evaluations ({listed})"
    agent = Agent.load(logdir)
    usual, deterministic = (
        statistics.mean(agent.evaluate(FRESH_EPISODES, policy=policy))
        for policy in ("mode", "deterministic")
    )
    return usual, f"over {FRESH_EPISODES} episodes (deterministic: {deterministic:.3g})"


def draw(runs: dict[int, Path], title: str, path: Path) -> None:
    figure = Figure(figsize=(6.4, 3.4), layout="constrained")
    axes = figure.subplots()
    for number, (seed, logdir) in enumerate(runs.items()):
        color = f"C{number}"
        axes.plot(*zip(*returns(logdir, "train"), strict=True), color=color, alpha=0.25, lw=1)
        tests = zip(*returns(logdir, "test"), strict=True)
        axes.plot(*tests, "o-", color=color, markersize=3, label=f"seed {seed}")
    axes.set(xlabel="Environment steps", ylabel="Episode return", xlim=0, ylim=0)
    axes.set_title(f"{title}: evaluation (dots) and training (faint)", size=10)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


def main() -> int:
    words = sys.argv[1:]
    if not words or words[0].startswith("-"):  # Or a flag's value would be taken for the name.
        words.insert(0, "walker")
    arguments, flags = learning.parse(__doc__, TRIALS, words)
    trial, root = TRIALS[arguments.name], arguments.logdir / arguments.name
    runs = {seed: root / f"seed{seed}" for seed in arguments.seeds or trial.seeds}

    summary, scores = [], []
    for seed, logdir in runs.items():
        start = os.times()
        command = [
            sys.executable,
            str(LAUNCHER),
            f"--task={trial.task}",
            f"--configs={trial.preset}",
            *trial.flags.split(),
        ]
        command += [f"--logdir={logdir}", f"--seed={seed}", *flags]
        if status := subprocess.call(
            command, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        ):
            return status
        end = os.times()
        minutes, busy = (end.elapsed - start.elapsed) / 60, (sum(end[2:4]) - sum(start[2:4])) / 60
        mean, detail = score(arguments.name, logdir)
        scores.append(mean)
        summary.append(
            f"Seed {seed}: mean {mean:.3g} {detail}; {minutes:.1f} minutes in this call, "
            f"and {busy:.1f} of processor time."
        )
    draw(runs, f"{trial.task}, {trial.preset}", root / "curve.png")
    print(*summary, f"Curves: {root / 'curve.png'}", sep="\n")
    if min(scores) <= trial.target:
        print(f"A seed did not pass {trial.target}.", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
