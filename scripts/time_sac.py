"""Times SAC on HalfCheetah in turns with SBX and Stable-Baselines3.

Each takes one update for each step, in float32, with two hidden layers of 256 and batches of 256.
Start-up, warm-up and the first round are not timed. Other flags go to our trainer.
"""

import argparse
import contextlib
import tempfile
import time
from pathlib import Path

from sac_runs import HALF_CHEETAH, peer
from time_update import seconds, spread

from softlearning_tf.algorithms import examples
from softlearning_tf.algorithms.experiments.plan import make_plan
from softlearning_tf.algorithms.runner import ExperimentRunner, Surroundings

WARMUP = 1000
STEPS = 500  # A turn. They are short, so that all three meet the same state of the machine.
PEERS = ("sbx", "stable_baselines3")


def our_runner(folder: Path, flags: list[str]) -> ExperimentRunner:
    """Its `step` is an epoch of `run_example_local`, with no evaluation."""
    name, *words = HALF_CHEETAH
    settings = {"num_warmup_samples": WARMUP, "epoch_length": STEPS, "eval_n_episodes": 0}
    words += [f"--set=algorithm_params.config.{key}={value}" for key, value in settings.items()]
    example = examples.load(name)
    args = example.get_parser().parse_args([*words, "--seed=0", *flags])
    [trial] = make_plan(name, example, args, print).trials
    return ExperimentRunner(trial.variant, Surroundings(folder))


def main() -> None:
    parser = argparse.ArgumentParser("scripts/benchmark sac", description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    arguments, flags = parser.parse_known_args()
    ours: list[float] = []
    theirs: dict[str, list[float]] = {library: [] for library in PEERS}
    with contextlib.ExitStack() as stack:
        peers = {library: stack.enter_context(peer(library, 0, WARMUP)) for library in PEERS}
        runner = our_runner(Path(stack.enter_context(tempfile.TemporaryDirectory())), flags)
        stack.callback(runner.cleanup)
        for _ in range(arguments.rounds + 1):
            ours.append(STEPS / seconds(runner.step))
            for library, ask in peers.items():
                theirs[library].append(STEPS / ask(STEPS))
                time.sleep(0.3)  # Its threads spin for a while.
    print(f"Steps a second: medians of {arguments.rounds} rounds, with the lowest and the highest:")
    print(f"{'softlearning':20}{spread(ours[1:], 0)}")
    for name, rates in theirs.items():
        ratios = [own / rate for own, rate in zip(ours[1:], rates[1:], strict=True)]
        print(f"{name:20}{spread(rates[1:], 0):20}ours is {spread(ratios, 2)} times that")


if __name__ == "__main__":
    main()
