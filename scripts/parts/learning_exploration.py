"""Compares Plan2Explore with as many random steps. Rewards train only the task's heads.

explore_car counts the cells of MAX's mountain car that each visits. explore_zero_shot scores the
task's actor, which has never acted, on cartpole_swingup. Other flags go to the trainer.
"""

import re
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import learning
import numpy as np

from dreamer_tf import cli
from dreamer_tf.agents.dreamer.v1.config import DreamerConfig
from softlearning_tf.exploration.config import CAR
from softlearning_tf.exploration.evaluation import coverage

SMALL = "--configs cpu_quick_state --noreward_grad --eval_episodes 0 --nolog_images"
EXPLORE = "--expl_behavior plan2explore --disag_models 5"
CAR_ID, LEAST_SCORE = "MountainCarContinuous-v0", 400
DRIVE = f"--task gym_{CAR_ID} --time_limit 500 --steps 5000 --prefill 500 --train_steps 200"
SWING = "--task dmc_cartpole_swingup --steps 50000"


def dreamer(*words: object) -> str:
    program = Path(__file__).parents[2] / "dreamer.py"
    return subprocess.check_output([sys.executable, program, *map(str, words)], text=True)


def explore_car(root: Path, flags: list[str]) -> learning.Verdict:
    flags = [*f"{SMALL} {DRIVE}".split(), *flags]
    steps = _config(root, flags).steps

    def cells(name: str, *own: str) -> float:
        dreamer(f"--logdir={root / name}", *flags, *own)
        paths = sorted((root / name).glob("episodes/*.npz"), key=lambda x: x.stat().st_mtime)
        states = np.concatenate([np.load(path)["state"][1:] for path in paths])[:steps]
        space = gym.make(CAR_ID).observation_space
        assert isinstance(space, gym.spaces.Box)
        return coverage(CAR, space, states)

    ours = cells("plan2explore", *EXPLORE.split())
    random = cells("random", f"--prefill={steps}", "--pretrain=0")
    line = f"in {steps} steps, Plan2Explore visits {ours:.0f} cells and random actions {random:.0f}"
    return line, ours >= 2 * random


def explore_zero_shot(root: Path, flags: list[str]) -> learning.Verdict:
    config = _config(root, flags := [*f"{SMALL} {SWING}".split(), *flags])
    rounds = (config.steps - config.prefill) // config.train_every
    updates = config.pretrain + rounds * config.train_steps

    def score(name: str, *own: str) -> float:
        dreamer(f"--logdir={root / name}", *flags, *own)
        scored = dreamer("evaluate", root / name, "--episodes=10")
        return float(re.findall(r"Mean return (\S+),", scored)[0])

    ours = score("plan2explore", *EXPLORE.split())
    random = score("random", f"--prefill={config.steps}", f"--pretrain={updates}")
    line = f"{ours:.0f} after exploring, and {random:.0f} after as many random steps and updates"
    return line, ours >= LEAST_SCORE and ours > random


def _config(root: Path, flags: list[str]) -> DreamerConfig:
    config = cli.read_config([f"--logdir={root}", *flags])
    assert isinstance(config, DreamerConfig)
    return config


def main() -> int:
    checks = {check.__name__: check for check in (explore_car, explore_zero_shot)}
    arguments, flags = learning.parse(__doc__, checks)
    runs, check = learning.seed_folders(arguments, arguments.name, *flags), checks[arguments.name]
    return learning.judge(runs, lambda seed, root: check(root, [f"--seed={seed}", *flags]))


if __name__ == "__main__":
    sys.exit(main())
