"""Repeats a check of MAX, and fails if it misses its target.

max_car explores the mountain car, max_losses fits the default ensemble, max_cheetah repeats the
reported failure at full size, and max_few plans from few samples. Finished runs are not repeated.
Other words go to the trainer.
"""

import sys
from pathlib import Path

import learning

from dreamer_tf.numerics import runtime
from dreamer_tf.runs.summary import summary
from softlearning_tf.exploration.buffer import Buffer
from softlearning_tf.exploration.command import read_config
from softlearning_tf.exploration.config import CAR
from softlearning_tf.exploration.environments import MaxEnvironment

REPORTED_LOSSES = {50: -1.1, 200: -3.9}  # By epochs.
REPORTED_RUN = ["max_explore", "env_noise_stdev=0.02", "n_exploration_steps=256"]


def run(logdir: Path, *words: str) -> dict[str, float]:
    """The last value of each metric."""
    learning.softlearning("max", "with", *words, f"--logdir={logdir}")
    lines = learning.json_lines(logdir / "metrics.jsonl")
    return {key: value for line in lines for key, value in line.items()}


def max_car(root: Path, words: list[str]) -> learning.Verdict:
    car = ["cpu", f"env_name={CAR}", *words]
    # The evaluations that count are those of `exploit`.
    brief = ["policy_exploit_episodes=0", "policy_exploit_reactive_updates=0"]
    ours, random = (
        run(root / mode, mode, *car, *brief)["coverage"]
        for mode in ("max_explore", "random_explore")
    )
    buffer = max(root.glob("max_explore/*.buffer"), key=lambda path: int(path.stem))
    score = run(root / "exploit", "exploit", *car, f"buffer_file={buffer}")["average_return"]
    line = f"MAX visits {ours:.0f} cells and random actions {random:.0f}; exploit scores {score:g}"
    return line, ours >= 2 * random and score == 100


def max_losses(root: Path, words: list[str]) -> learning.Verdict:
    config = read_config(["with", *REPORTED_RUN, *words, "policy_replay_size=1"])
    assert config
    runtime.start()
    runtime.set_precision(config.precision or "32")
    from dreamer_tf import seeds
    from dreamer_tf.engine.driver import finished
    from softlearning_tf.exploration.evaluation import TransitionCollector
    from softlearning_tf.exploration.planner import Planner

    seed, buffer = config.seed or 0, Buffer(config.n_warm_up_steps, 19, 6)
    env, rng = MaxEnvironment(config, "exploration", print), seeds.generator(seed, "actions")
    collector = TransitionCollector(
        env, lambda _: env.actions.random(1, rng)[0], lambda: int(rng.integers(2**31))
    )
    while buffer.size < buffer.capacity:
        if transition := collector.transition():
            buffer.add(*transition)
    planner = Planner(config, env.spec, buffer.capacity, root)
    losses = {epochs: finished(planner.fit(buffer, epochs, seed)) for epochs in REPORTED_LOSSES}
    line = ", ".join(f"{loss:.2f} after {epochs} epochs" for epochs, loss in losses.items())
    return line, all(abs(losses[n] - reported) <= 0.4 for n, reported in REPORTED_LOSSES.items())


def max_cheetah(root: Path, words: list[str]) -> learning.Verdict:
    metrics = run(root, *REPORTED_RUN, "n_eval_episodes=1", *words)
    line = ", ".join(f"{key} {value:.3g}" for key, value in metrics.items() if "task_" in key)
    return line, not (metrics["skips"] or metrics["rollbacks"])


def max_few(root: Path, words: list[str]) -> learning.Verdict:
    faults = {}
    for count in (128, 256):
        steps = f"n_warm_up_steps={count}", f"n_exploration_steps={count + 2}"
        run(root / str(count), "cpu", *REPORTED_RUN[:2], *steps, "n_eval_episodes=1", *words)
        faults[count] = len(summary(root / str(count))["incidents"])
    line = ", ".join(f"{n} incidents after {count} steps" for count, n in faults.items())
    return line, not any(faults.values())


CHECKS = {check.__name__: check for check in (max_car, max_losses, max_cheetah, max_few)}


def main() -> int:
    arguments, words = learning.parse(__doc__, CHECKS)
    runs, check = learning.seed_folders(arguments, arguments.name, *words), CHECKS[arguments.name]
    return learning.judge(runs, lambda seed, root: check(root, [f"seed={seed}", *words]))


if __name__ == "__main__":
    sys.exit(main())
