"""PPO's steps in a processor second on 1,024 CartPoles, beside Stable-Baselines3's, on one core.

Collecting and learning both count, from the end of the first round of updates. The peer gets the
same batched simulator through an adapter, and then the separate copies that its users would have.
Its default rollout of 2,048 steps for each copy is cut to ours, which leaves the work for each step
as it is.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

import learning
from referee import our_command, reports
from sac_runs import PEERS_PYTHON

from dreamer_tf import cli
from dreamer_tf.agents.ppo.config import PPOConfig
from dreamer_tf.runs.console import markdown

COPIES = 1024
FLAGS = f"--agent ppo --task gym_CartPole-v1 --envs {COPIES} --steps 1e9"
LARGE = "--batch_size 8192 --epochs 4"


def speed(command: list[object], seconds: float) -> float:
    """Times whole rounds of collecting and learning, for at least so many `seconds`."""
    with reports(command, min(os.sched_getaffinity(0)), Path("logdir/batched.txt")) as rounds:
        first = next(rounds)
        last = next(each for each in rounds if each.seconds >= first.seconds + seconds)
    return (last.step - first.step) / (last.seconds - first.seconds)


def our_speed(flags: str, seconds: float) -> float:
    with tempfile.TemporaryDirectory() as folder:
        return speed(our_command("", 0, Path(folder), flags), seconds)


def main() -> None:
    parser = argparse.ArgumentParser("scripts/benchmark batched", description=__doc__)
    parser.add_argument("--seconds", type=float, default=15, help="of each timing")
    seconds, script = parser.parse_args().seconds, Path(__file__).with_name("peer_batched.py")
    ours = {flags: our_speed(flags, seconds) for flags in (FLAGS, f"{FLAGS} {LARGE}")}
    rows = [["Batch settings", "Ours", "SB3, batched", "Ratio", "SB3, separate", "Ratio"]]
    for flags, is_equal in ((FLAGS, False), *((flags, True) for flags in ours)):
        config = cli.read_config(flags.split())
        assert isinstance(config, PPOConfig)
        settings, name = {"n_steps": config.rollout_length}, "Each one's defaults"
        if is_equal:
            settings |= {"batch_size": config.batch_size, "n_epochs": config.epochs}
            name = f"Both {config.epochs} epochs in batches of {config.batch_size}"
        rows.append([name, f"{ours[flags]:.0f}"])
        for kind in ("batched", "separate"):
            theirs = speed([PEERS_PYTHON, script, COPIES, kind, json.dumps(settings)], seconds)
            rows[-1] += f"{theirs:.0f}", f"{ours[flags] / theirs:.1f}"
    print(f"Steps in a processor second of {learning.processor_name()}:")
    print(markdown(rows, words=1))


if __name__ == "__main__":
    main()
