"""Plots return on walker_walk against processor time: `--agent xqc --configs cpu`, and its peers.

Each run has one core, and ends at the goal or after so many minutes of processor time. Start-up
counts, and evaluations do not. A peer runs with its documented settings and, as `<name>_small`,
with our preset's sizes, batch, learning rate and prefill. Finished runs are not repeated.
"""

import argparse
import json
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import learning
from learning import processor_minutes
from matplotlib.figure import Figure
from sac_runs import PEERS_PYTHON

from dreamer_tf import cli
from softlearning_tf.algorithms.flags import XQCFlags

GOAL, EVAL_EVERY, EPISODES = 800, 4000, 3
OURS = "xqc"
PEERS = {
    "sb3_sac": "Stable-Baselines3 SAC",
    "sbx_sac": "SBX SAC",
    "droq": "SBX DroQ",
    "crossq": "SBX CrossQ",
    "simba": "SBX SimBa",
}
NAMES = [OURS, *(name + size for size in ("_small", "") for name in PEERS)]
FLAGS = ["--agent=xqc", "--configs=cpu", "--task=dmc_walker_walk", "--steps=1e7"]
_SCRIPTS = Path(__file__).parent

Curve = list[tuple[float, float]]  # Minutes, and the mean return of an evaluation.


def command_of(name: str, seed: int, logdir: str) -> list[object]:
    if name == OURS:
        own = f"--seed={seed}", f"--eval_every={EVAL_EVERY}", f"--eval_episodes={EPISODES}"
        return [
            sys.executable,
            _SCRIPTS.parents[1] / "dreamer.py",
            *FLAGS,
            *own,
            f"--logdir={logdir}",
        ]
    ours = cli.read_config(FLAGS)
    assert isinstance(ours, XQCFlags)
    widths = {"pi": ours.policy_units, "qf": ours.num_units}
    small = {
        "net_arch": {part: [width] * ours.mlp_layers for part, width in widths.items()},
        "batch_size": ours.batch_size,
        "learning_rate": ours.Q_lr,
        "learning_starts": ours.prefill // ours.action_repeat,
    }
    peer = name.removesuffix("_small")
    numbers = seed, ours.action_repeat, EVAL_EVERY, EPISODES
    settings = json.dumps(small if peer != name else {})
    return [PEERS_PYTHON, _SCRIPTS / "peer_race.py", peer, *numbers, settings]


def run(name: str, seed: int, minutes: float, core: int) -> Curve:
    curve: Curve = []
    scores: list[float] = []
    spent = evaluating = 0.0
    with tempfile.TemporaryDirectory() as logdir:
        command = map(str, ("taskset", "--cpu-list", core, *command_of(name, seed, logdir)))
        env = os.environ | {"PYTHONUNBUFFERED": "1"}
        with subprocess.Popen(list(command), stdout=subprocess.PIPE, text=True, env=env) as process:
            assert process.stdout
            is_over = threading.Event()

            def watch() -> None:
                while not is_over.wait(1) and processor_minutes(process) - evaluating < minutes:
                    continue
                is_over.set()
                process.kill()

            (watcher := threading.Thread(target=watch)).start()
            for line in process.stdout:
                if line.startswith("Start evaluation"):
                    spent, scores = processor_minutes(process) - evaluating, []
                scores += map(float, re.findall(r"^Test episode .*return (\S+)\.$", line))
                if len(scores) == EPISODES:
                    evaluating = processor_minutes(process) - spent
                    curve.append((spent, statistics.mean(scores)))
                    scores = []
                    if curve[-1][1] >= GOAL:
                        is_over.set()
            has_failed = not is_over.is_set()
            is_over.set()
            watcher.join()
    if has_failed:
        sys.exit(f"{name} has failed.")
    return curve


def minutes_to_goal(curve: Curve) -> float:
    return next((minutes for minutes, score in curve if score >= GOAL), math.inf)


def draw(curves: dict[str, list[Curve]], minutes: float, path: Path) -> None:
    """A line for each seed."""
    figure = Figure(figsize=(8, 3.8), layout="constrained")
    axes = figure.subplots()
    for name, seeds in curves.items():
        peer = name.removesuffix("_small")
        label = PEERS.get(peer, "dreamer-tf XQC") + (", small" if peer != name else "")
        color = "black" if name == OURS else f"C{list(PEERS).index(peer)}"
        for number, curve in enumerate(seeds):
            axes.plot(
                *zip(*curve or [(0, 0)], strict=True),
                "--" if name in PEERS else "-",
                color=color,
                linewidth=2 if name == OURS else 1.1,
                label=None if number else label,
            )
    axes.axhline(GOAL, color="grey", linewidth=0.8)
    axes.set(xlabel="Minutes of processor time", ylabel="Return", xlim=(0, minutes), ylim=(0, 1000))
    axes.set_title("walker_walk from state, on one core", size=10)
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", fontsize=8, frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser("scripts/benchmark race", description=__doc__)
    parser.add_argument("--logdir", type=lambda x: Path(x).expanduser(), default="logdir/race")
    parser.add_argument("--names", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--minutes", type=float, default=8)
    given = parser.parse_args()
    (folder := given.logdir / f"{given.minutes:g} minutes").mkdir(parents=True, exist_ok=True)

    def record(entry: tuple[str, int], core: int) -> None:
        if not (path := folder / "{} {}.json".format(*entry)).exists():
            path.write_text(json.dumps(run(*entry, given.minutes, core)))

    learning.on_each_core(record, [(name, seed) for seed in given.seeds for name in given.names])
    found = {name: sorted(folder.glob(f"{name} *.json")) for name in NAMES}
    curves = {k: [json.loads(p.read_text()) for p in paths] for k, paths in found.items() if paths}
    print(f"{'':16}{f'Minutes to {GOAL}':28}Best return")
    for name, seeds in curves.items():
        times = ", ".join(f"{minutes_to_goal(curve):.1f}" for curve in seeds).replace("inf", "-")
        best = ", ".join(f"{max((score for _, score in curve), default=0):.0f}" for curve in seeds)
        print(f"{name:16}{times:28}{best}")
    draw(curves, given.minutes, folder / "race.png")
    print(f"Curves: {folder / 'race.png'}")


if __name__ == "__main__":
    main()
