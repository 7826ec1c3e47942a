"""Times Dreamer's update, in turns with a large float32 matrix product and an unguarded one."""

import math
import os
import platform
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from flops import gflop
from gymnasium.spaces import Box
from peak_memory import peak_bytes

from dreamer_tf import cli, hardware
from dreamer_tf.engine.loop import stored_run
from dreamer_tf.engine.loop.config import LoopConfig
from dreamer_tf.envs.actions import Actions
from dreamer_tf.envs.faults.readings import ConstantCheck, FiniteCheck
from dreamer_tf.envs.spec import Spec
from dreamer_tf.envs.steps import Steps
from dreamer_tf.errors import RunError
from dreamer_tf.numerics import runtime
from dreamer_tf.runs import checkpoints

ACTION_SIZE = 6  # walker_walk's.
SPACES = Spec.from_gym(
    {"image": Box(0, 255, (64, 64, 3), np.uint8)}, Actions.from_gym(Box(-1, 1, (ACTION_SIZE,)))
)
MATRIX_SIDE = 3072
ROUNDS = 7
STEPS = 5  # Dreamer's actions for each update.
PAIRS = 20  # The guard's cost takes at least so many pairs.
ERROR, PAIR_SECONDS = 0.4, 600  # It ends at that standard error in percent, or else after so long.


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def spread(values: list[float], digits: int) -> str:
    median, low, high = (f"{f(values):.{digits}f}" for f in (statistics.median, min, max))
    return f"{median} ({low} to {high})"


def hardware_line() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else []
    features = sorted(hardware.cpu_features() & {"avx2", "avx512f", "avx512_bf16", "amx_bf16"})
    return f"{os.cpu_count()} threads of {[*names, platform.machine()][0]}: {', '.join(features)}."


def beside_peak(work: Callable[[], object]) -> tuple[list[float], list[float]]:
    """In turns: the GFLOP/s of a large matrix product, and the seconds of `work`."""
    import tensorflow as tf

    matrix = tf.random.stateless_normal([MATRIX_SIDE, MATRIX_SIDE], [0, 0])
    product = tf.function(lambda x: tf.reduce_sum(x @ x))
    peaks, times = [], []
    for _ in range(ROUNDS):
        fastest = min(seconds(lambda: product(matrix).numpy()) for _ in range(3))
        peaks.append(2 * math.pow(MATRIX_SIDE, 3) / fastest / 1e9)
        times.append(seconds(work))
    return peaks, times


def standard_error(values: list[float]) -> float:
    return statistics.stdev(values) / math.sqrt(len(values))


def check_seconds() -> float:
    """For one step with an image and a walker's state."""
    rng, finite, constant = np.random.default_rng(0), FiniteCheck(), ConstantCheck(["image"])
    image = np.zeros((1, 64, 64, 3), np.uint8)
    states = rng.standard_normal((5000, 1, 24), np.float32)
    steps = [Steps.of([0], {"image": image, "state": x}, reward=rng.random(1)) for x in states]
    start = time.perf_counter()
    for step in steps:
        finite(step)
        constant.look(step)
    return (time.perf_counter() - start) / len(steps)


def extra_percent(guarded: Callable[[], object], plain: Callable[[], object]) -> list[float]:
    """How much longer `guarded` takes, in pairs whose order alternates."""
    shares: list[float] = []
    end = time.monotonic() + PAIR_SECONDS
    while len(shares) < PAIRS or (standard_error(shares) > ERROR and time.monotonic() < end):
        order = (guarded, plain) if len(shares) % 2 else (plain, guarded)
        times = {work: seconds(work) for work in order}
        shares.append(100 * (times[guarded] / times[plain] - 1))
    return shares


def measure(config: LoopConfig) -> None:
    device = runtime.start()
    precision = config.precision or "32"
    runtime.set_precision(precision)
    config = config.model_copy(update={"precision": precision})

    import tensorflow as tf

    from dreamer_tf.guard.config import GuardContext
    from dreamer_tf.guard.monitor import checkup
    from dreamer_tf.guard.recover.recovery import Guard
    from dreamer_tf.guard.update.learner import Learner

    print(hardware_line())
    print(f"Device {device.name}, precision {precision}, TensorFlow {tf.__version__}", flush=True)
    start = time.perf_counter()
    runtime.reserve_memory(config.update_memory(SPACES))
    agent, batch = stored_run.smoke_test(config.stored())
    learner = Learner(agent, config.seed, mode=config.check_numerics, xla=device.gpu)
    learner.update(batch)
    first_done = time.perf_counter() - start

    peaks, updates = beside_peak(lambda: learner.update(batch))
    print(f"Medians of {ROUNDS} rounds, with the lowest and the highest:")
    print(f"Matrix product  {spread(peaks, 0)} GFLOP/s")
    print(f"Update          {spread(updates, 3)} s")
    if parts := gflop(config, learner.weights):
        work = sum(parts.values())
        shares = [100 * work / t / p for t, p in zip(updates, peaks, strict=True)]
        listed = ", ".join(f"{name} {count:.0f}" for name, count in parts.items())
        print(f"Share of peak   {spread(shares, 0)} %, at {work:.0f} GFLOP an update: {listed}")
        best = 100 * work / min(updates) / max(peaks)
        print(f"                {best:.0f} % for the fastest update against the fastest product")
    begun = first_done - statistics.median(updates)
    print(
        f"First update    done {first_done:.1f} s after building began, so begun by {begun:.1f} s"
    )
    print(f"Peak memory     {peak_bytes() / 1e9:.2f} GB")

    if precision != "32":
        runtime.set_precision("32")
        wide = Learner(stored_run.smoke_test(config.stored()).agent, config.seed, xla=device.gpu)
        pairs = [
            [seconds(partial(x.update, batch)) for x in (wide, learner)] for _ in range(ROUNDS + 1)
        ]
        print(f"Against float32 {spread([a / b for a, b in pairs[1:]], 2)} times as fast")

    unguarded = Learner(agent, config.seed, mode="off", xla=device.gpu)
    unguarded.update(batch)
    with tempfile.TemporaryDirectory() as folder:
        guard = Guard(learner, config, GuardContext(Path(folder), None, {}, "", print))
        guard.start()
        costs = extra_percent(
            lambda: guard.update(batch, 0, batch["reward"]), lambda: unguarded.update(batch)
        )
        snapshot = seconds(lambda: checkpoints.write(Path(folder, "timed"), learner.state()))
    learner.examine(batch)
    for_each_update = {
        "snapshots": snapshot / config.snapshot_every,
        "checkups": seconds(lambda: learner.examine(batch)) / checkup.EVERY,
        f"checking {STEPS} steps": STEPS * check_seconds(),
    }
    more = {name: 100 * t / statistics.median(updates) for name, t in for_each_update.items()}
    print(
        f"Guard's cost    {statistics.mean(costs):.2f} ± {standard_error(costs):.2f} % against off "
        f"over {len(costs)} pairs, with the median {statistics.median(costs):.2f}"
    )
    for name, share in more.items():
        print(f"                {share:.2f} % more for {name}")


if __name__ == "__main__":
    runtime.claim_process()  # As the command does, which then imports less of TensorFlow.
    try:
        if settings := cli.read_config(sys.argv[1:]):
            measure(settings)
    except RunError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_code)
