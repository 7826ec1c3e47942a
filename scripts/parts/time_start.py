"""Times the commands of PPO, SAC and XQC on one core, up to the end of their first updates.

That includes Python's start, the prefill or first rollout, and compiling.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import learning
from referee import our_command, reports

TARGET = 7
COMMANDS = (
    "--agent ppo --task gym_CartPole-v1",
    "--agent sac --configs cpu --task gym_Pendulum-v1",
    "--agent xqc --configs cpu --task gym_Pendulum-v1",
    "--agent xqc --configs cpu --task dmc_walker_walk",
)


def first_update(flags: str, seed: int) -> tuple[float, float]:
    """The seconds of processor time, and those on the clock."""
    with tempfile.TemporaryDirectory() as folder:
        command, core = our_command("", seed, Path(folder), flags), min(os.sched_getaffinity(0))
        start = time.monotonic()
        with reports(command, core, Path("logdir/start.txt")) as updates:
            return next(updates).seconds, time.monotonic() - start


def main() -> int:
    parser = argparse.ArgumentParser("scripts/benchmark start", description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    seeds, medians = parser.parse_args().seeds, []
    print(f"On {learning.processor_name()}; the target is {TARGET} processor seconds.")
    for flags in COMMANDS:
        seconds, clock = zip(*(first_update(flags, seed) for seed in seeds), strict=True)
        medians.append(statistics.median(seconds))
        each = ", ".join(f"{x:.1f}" for x in seconds)
        on_the_clock = f"{statistics.median(clock):.1f} on the clock"
        print(f"{flags}: {medians[-1]:.1f} ({each}), and {on_the_clock}.", flush=True)
    return int(max(medians) > TARGET)


if __name__ == "__main__":
    sys.exit(main())
