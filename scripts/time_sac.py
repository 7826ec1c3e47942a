"""Times SAC on HalfCheetah in turns with SBX and Stable-Baselines3.

Each takes one update for each step, in float32, with two hidden layers of 256 and batches of 256.
Start-up, warm-up and the first updates are not timed. Other flags go to our trainer.
"""

import argparse
import tempfile
from pathlib import Path

from sac_runs import HALF_CHEETAH, rows_of, train, train_peer
from time_update import spread

WARMUP, UNTIMED, STEPS = 1000, 1000, 2000
PEERS = ("sbx", "stable_baselines3")


def our_rate(flags: list[str]) -> float:
    settings = {"num_warmup_samples": WARMUP, "epoch_length": UNTIMED, "eval_n_episodes": 0}
    length = [f"--total-steps={UNTIMED + STEPS}", "--checkpoint-frequency=1000"]
    with tempfile.TemporaryDirectory() as root:
        trial = train(Path(root), [*HALF_CHEETAH, "--seed=0", *length, *flags], settings, True)
        return STEPS / sum(row["time_this_iter_s"] for row in rows_of(trial)[1:])


def main() -> None:
    parser = argparse.ArgumentParser("scripts/benchmark sac", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    arguments, flags = parser.parse_known_args()
    ours: list[float] = []
    theirs: dict[str, list[float]] = {}
    for number in range(arguments.rounds):
        ours.append(our_rate(flags))
        for library in PEERS:
            result = train_peer(
                library, f"--warmup={WARMUP}", f"--untimed={UNTIMED}", f"--steps={STEPS}"
            )
            theirs.setdefault(f"{library} {result['version']}", []).append(result["rate"])
        latest = ", ".join(f"{name} {rates[-1]:.0f}" for name, rates in theirs.items())
        print(f"Round {number + 1}: ours {ours[-1]:.0f}, {latest}", flush=True)
    print(f"Steps a second: medians of {len(ours)} rounds, with the lowest and the highest:")
    print(f"{'softlearning':26}{spread(ours, 0)}")
    for name, rates in theirs.items():
        ratios = [own / rate for own, rate in zip(ours, rates, strict=True)]
        print(f"{name:26}{spread(rates, 0):20}ours is {spread(ratios, 2)} times that")


if __name__ == "__main__":
    main()
