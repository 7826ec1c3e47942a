"""Times Dreamer's update, in turns with a large float32 matrix product."""

import math
import resource
import statistics
import sys
import time
from collections.abc import Callable

import numpy as np

from dreamer_tf import cli
from dreamer_tf.agents.v1.config import DreamerConfig
from dreamer_tf.errors import RunError
from dreamer_tf.numerics import runtime

DEFAULT_UPDATE_GFLOP = 950
ACTION_SIZE = 6  # walker_walk's.
MATRIX_SIDE = 3072
ROUNDS = 7


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def spread(values: list[float], digits: int) -> str:
    median, low, high = (f"{f(values):.{digits}f}" for f in (statistics.median, min, max))
    return f"{median} ({low} to {high})"


def random_batch(config: DreamerConfig) -> dict[str, np.ndarray]:
    rng, shape = np.random.default_rng(0), (config.batch_size, config.batch_length)
    return {
        "image": rng.integers(0, 256, (*shape, 64, 64, 3), np.uint8),
        "action": rng.uniform(-1, 1, (*shape, ACTION_SIZE)).astype(np.float32),
        "reward": rng.random(shape, np.float32),
        "discount": np.ones(shape, np.float32),
        "is_terminal": np.zeros(shape, bool),
        "valid": np.ones(shape, bool),
    }


def measure(config: DreamerConfig) -> None:
    device = runtime.start()
    precision = config.precision or "32"
    runtime.set_precision(precision)

    import tensorflow as tf

    from dreamer_tf.agents.v1.agent import Dreamer
    from dreamer_tf.guard.learner import Learner

    print(f"Device {device.name}, precision {precision}, TensorFlow {tf.__version__}", flush=True)
    batch = random_batch(config)
    start = time.perf_counter()
    learner = Learner(Dreamer(config, ACTION_SIZE), config.seed, xla=device.gpu)
    learner.update(batch)
    first_done = time.perf_counter() - start

    matrix = tf.random.stateless_normal([MATRIX_SIDE, MATRIX_SIDE], [0, 0])
    product = tf.function(lambda x: tf.reduce_sum(x @ x))
    peaks, updates = [], []
    for _ in range(ROUNDS):
        fastest = min(seconds(lambda: product(matrix).numpy()) for _ in range(3))
        peaks.append(2 * math.pow(MATRIX_SIDE, 3) / fastest / 1e9)
        updates.append(seconds(lambda: learner.update(batch)))

    print(f"Medians of {ROUNDS} rounds, with the lowest and the highest:")
    print(f"Matrix product  {spread(peaks, 0)} GFLOP/s")
    print(f"Update          {spread(updates, 3)} s")
    sizes = {"batch_size", "batch_length", "horizon", *config.WEIGHT_SETTINGS}
    if config.model_dump(include=sizes) == DreamerConfig().model_dump(include=sizes):
        shares = [100 * DEFAULT_UPDATE_GFLOP / t / p for t, p in zip(updates, peaks, strict=True)]
        print(f"Share of peak   {spread(shares, 0)} %, at {DEFAULT_UPDATE_GFLOP} GFLOP an update")
        best = 100 * DEFAULT_UPDATE_GFLOP / min(updates) / max(peaks)
        print(f"                {best:.0f} % for the fastest update against the fastest product")
    begun = first_done - statistics.median(updates)
    print(
        f"First update    done {first_done:.1f} s after building began, so begun by {begun:.1f} s"
    )
    unit = 1 if sys.platform == "darwin" else 1024
    print(
        f"Peak memory     {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9:.2f} GB"
    )


if __name__ == "__main__":
    try:
        if settings := cli.read_config(sys.argv[1:]):
            measure(settings)
    except RunError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_code)
