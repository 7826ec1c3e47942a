"""Times SAC on HalfCheetah in turns with SBX and Stable-Baselines3.

Each takes one update for each step, in float32, with two hidden layers of 256 and batches of 256.
Start-up is what the first round, with its warm-up, takes beyond a usual one.
Other flags go to our trainer.
"""

import argparse
import contextlib
import statistics
import tempfile
import time
from pathlib import Path

from peak_memory import peak_bytes
from sac_runs import HALF_CHEETAH, peer
from time_update import hardware_line, spread

from softlearning_tf.experiments import examples
from softlearning_tf.experiments.folders import TrialSession
from softlearning_tf.experiments.plan import make_plan
from softlearning_tf.experiments.runner import ExperimentRunner

WARMUP = 1000
STEPS = 500  # A turn. They are short, so that all three meet the same state of the machine.
PAUSE = 0.3  # Threads spin for a while after their work.
PEERS = ("sbx", "stable_baselines3")


def our_runner(folder: Path, flags: list[str]) -> ExperimentRunner:
    """Its `step` is an epoch of `run_example_local`, with no evaluation."""
    name, *words = HALF_CHEETAH
    settings = {"num_warmup_samples": WARMUP, "epoch_length": STEPS, "eval_n_episodes": 0}
    words += [f"--set=algorithm_params.config.{key}={value}" for key, value in settings.items()]
    example = examples.load(name)
    args = example.get_parser().parse_args([*words, "--seed=0", *flags])
    [trial] = make_plan(name, example, args, print).trials
    return ExperimentRunner(trial.variant, TrialSession(folder))


def main() -> None:
    parser = argparse.ArgumentParser("scripts/benchmark sac", description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    arguments, flags = parser.parse_known_args()
    times: dict[str, list[float]] = {name: [] for name in ("softlearning", *PEERS)}
    updates: dict[str, list[float]] = {name: [] for name in times}
    with contextlib.ExitStack() as stack:
        start = time.perf_counter() - time.process_time()  # With the imports, as for the peers.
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
            start = time.perf_counter()
            row = runner.step()
            times["softlearning"].append(time.perf_counter() - start)
            updates["softlearning"].append(row["times"]["train"] / STEPS)
            for library, ask in peers.items():
                time.sleep(PAUSE)
                times[library].append(ask(STEPS))
                updates[library].append(ask("update"))
            time.sleep(PAUSE)
        peaks = {library: ask("memory") for library, ask in peers.items()}
    peaks["softlearning"] = peak_bytes()
    print(hardware_line(), f"Medians of {arguments.rounds} rounds, with their range:")
    titles = (
        "",
        "Steps a second",
        "Ours, as a ratio",
        "Update, ms",
        "Start-up, s",
        "Peak memory, GB",
    )
    print("".join(f"{title:22}" for title in titles))
    for name, turns in times.items():
        cells = (
            name,
            spread([STEPS / turn for turn in turns], 0),
            spread([b / a for a, b in zip(times["softlearning"], turns, strict=True)], 2),
            spread([1000 * update for update in updates[name]], 1),
            f"{firsts[name] - statistics.median(turns):.0f}",
            f"{peaks[name] / 1e9:.2f}",
        )
        print("".join(f"{cell:22}" for cell in cells))


if __name__ == "__main__":
    main()
