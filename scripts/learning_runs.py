"""Trains walker_walk from pixels with the cpu preset, one seed after another, and draws the curves.

Finished runs are not repeated, and unfinished ones resume. Other flags go to the trainer.
"""

import argparse
import json
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

from matplotlib.figure import Figure

LAUNCHER = Path(__file__).parent.parent / "dreamer.py"
LAST_EPISODES = 5
TARGET = 200


def returns(logdir: Path, kind: str) -> list[tuple[int, float]]:
    lines = map(json.loads, (logdir / "metrics.jsonl").read_text().splitlines())
    return [(line["step"], line[f"{kind}/return"]) for line in lines if f"{kind}/return" in line]


def draw(runs: dict[int, Path], path: Path) -> None:
    figure = Figure(figsize=(6.4, 3.4), layout="constrained")
    axes = figure.subplots()
    for number, (seed, logdir) in enumerate(runs.items()):
        color = f"C{number}"
        axes.plot(*zip(*returns(logdir, "train"), strict=True), color=color, alpha=0.25, lw=1)
        tests = zip(*returns(logdir, "test"), strict=True)
        axes.plot(*tests, "o-", color=color, markersize=3, label=f"seed {seed}")
    axes.set(xlabel="Environment steps", ylabel="Episode return", xlim=0, ylim=0)
    axes.set_title("walker_walk from pixels: evaluation (dots) and training (faint)", size=10)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


def main() -> int:
    parser = argparse.ArgumentParser("scripts/learn", description=__doc__, allow_abbrev=False)
    parser.add_argument("--logdir", type=Path, default=Path("logdir/learn"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    arguments, flags = parser.parse_known_args()
    root = arguments.logdir.expanduser()
    runs = {seed: root / f"seed{seed}" for seed in arguments.seeds}

    signal.signal(signal.SIGINT, lambda *_: None)  # The trainer gets it too, and must save first.
    summary, scores = [], []
    for seed, logdir in runs.items():
        start = time.monotonic()
        command = [sys.executable, str(LAUNCHER), "--task=dmc_walker_walk", "--configs=cpu"]
        if status := subprocess.call([*command, f"--logdir={logdir}", f"--seed={seed}", *flags]):
            return status
        last = [score for _, score in returns(logdir, "test")[-LAST_EPISODES:]]
        scores.append(statistics.mean(last))
        summary.append(
            f"Seed {seed}: mean {scores[-1]:.0f} over the last evaluations "
            f"({', '.join(f'{score:.0f}' for score in last)}); "
            f"{(time.monotonic() - start) / 60:.1f} minutes in this call."
        )
    draw(runs, root / "curve.png")
    print(*summary, f"Curves: {root / 'curve.png'}", sep="\n")
    if min(scores) <= TARGET:
        print(f"A seed did not pass {TARGET}.", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
