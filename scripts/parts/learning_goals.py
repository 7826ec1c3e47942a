"""Trains SAC on FetchReach with sparse rewards, with hindsight and without. Flags go to both."""

import sys
from pathlib import Path

import learning

from dreamer_tf import Agent, cli

FLAGS = (
    "--agent=sac --configs=cpu --task=py_fetch:reach --steps=14000 "
    "--discount=0.95 --eval_episodes=0"
)
EPISODES, TARGET = 50, 0.9


def main() -> int:
    arguments, flags = learning.parse(__doc__, ["fetch_reach"])

    def success(seed: int, logdir: Path, share: float) -> float:
        own = [f"--logdir={logdir}", f"--seed={seed}", f"--hindsight={share}"]
        if status := cli.main([*FLAGS.split(), *own, *flags]):
            sys.exit(status)
        return Agent.load(logdir).evaluate(EPISODES).info["is_success"]

    def check(seed: int, folder: Path) -> learning.Verdict:
        ours, plain = success(seed, folder / "hindsight", 0.8), success(seed, folder / "plain", 0)
        return f"{ours:.0%} succeed with hindsight, and {plain:.0%} without", ours >= TARGET

    return learning.judge(learning.seed_folders(arguments, arguments.name, *flags), check)


if __name__ == "__main__":
    sys.exit(main())
