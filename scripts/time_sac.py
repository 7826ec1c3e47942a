"""Times SAC on HalfCheetah in turns with SBX and Stable-Baselines3.

Each takes one update for each step, in float32, with two hidden layers of 256 and batches of 256.
Start-up is what the first round, with its warm-up, takes beyond a usual one.
Other flags go to our trainer.
"""

import argparse
import contextlib
import resource
import statistics
import tempfile
import time
from pathlib import Path

from sac_runs import HALF_CHEETAH, peer
from time_update import hardware_line, seconds, spread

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
    times: dict[str, list[float]] = {}
    with contextlib.ExitStack() as stack:
        start = time.perf_counter()
        runner = our_runner(Path(stack.enter_context(tempfile.TemporaryDirectory())), flags)
        stack.callback(runner.cleanup)
        runner.step()
        firsts, peers = {"softlearning": time.perf_counter() - start}, {}
        for library in PEERS:
            start = time.perf_counter()
            peers[library] = stack.enter_context(peer(library, 0, WARMUP))
            peers[library](STEPS)
            firsts[library] = time.perf_counter() - start
        for _ in range(arguments.rounds):
            times.setdefault("softlearning", []).append(seconds(runner.step))
            for library, ask in peers.items():
                times.setdefault(library, []).append(ask(STEPS))
                time.sleep(0.3)  # Its threads spin for a while.
        peaks = {library: ask("memory") for library, ask in peers.items()}
    peaks["softlearning"] = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(hardware_line(), f"Medians of {arguments.rounds} rounds, with their range:")
    print(f"{'':20}{'Steps a second':20}{'Ours, as a ratio':24}{'Start-up, s':14}Peak memory, GB")
    for name, turns in times.items():
        rates = spread([STEPS / turn for turn in turns], 0)
        ratios = spread([b / a for a, b in zip(times["softlearning"], turns, strict=True)], 2)
        start_up = firsts[name] - statistics.median(turns)
        print(f"{name:20}{rates:20}{ratios:24}{start_up:<14.0f}{peaks[name] / 1e9:.2f}")


if __name__ == "__main__":
    main()
