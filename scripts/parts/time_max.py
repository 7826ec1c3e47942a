"""Times the fitting of MAX's ensemble, in turns with a large matrix product. Words go to MAX."""

import math
import sys
from pathlib import Path

import numpy as np
from time_update import ROUNDS, beside_peak, hardware_line, spread

from dreamer_tf.envs.actions import Actions
from dreamer_tf.numerics import runtime
from softlearning_tf.exploration.buffer import Buffer, state_spec
from softlearning_tf.exploration.command import read_config

SIZES = 19, 6  # The cheetah's.
UPDATES = 50  # Those of the first fit of a run. Later ones are longer, so their start counts less.


def main() -> None:
    config = read_config(["with", "max_explore", "policy_replay_size=1", *sys.argv[1:]])
    assert config
    runtime.start()
    runtime.set_precision(config.precision or "32")
    from dreamer_tf.engine.driver import finished
    from softlearning_tf.exploration.planner import Planner

    rng, buffer = np.random.default_rng(0), Buffer(config.batch_size, *SIZES)
    for _ in range(buffer.capacity):
        buffer.add(*(rng.normal(size=size) for size in (*SIZES, SIZES[0])))
    spec = state_spec(SIZES[0], Actions.from_sizes(SIZES[1]))
    planner = Planner(config, spec, buffer.capacity, Path())
    finished(planner.fit(buffer, 1, 0))
    weights = planner.dynamics.optimizer.weights
    first, *rest = (math.prod(w.shape) for name, w in weights.items() if name.endswith("kernel"))
    work = 2 * config.batch_size * (2 * first + 3 * sum(rest)) / 1e9  # Inputs need no gradient.

    peaks, fits = beside_peak(lambda: finished(planner.fit(buffer, UPDATES, 0)))
    updates = [fit / UPDATES for fit in fits]
    shares = [100 * work / t / peak for t, peak in zip(updates, peaks, strict=True)]
    print(hardware_line())
    print(f"Medians of {ROUNDS} fits of {UPDATES} updates, new weights and the guard included:")
    print(f"Matrix product  {spread(peaks, 0)} GFLOP/s")
    print(f"Update          {spread(updates, 3)} s")
    print(f"Share of peak   {spread(shares, 0)} %, at {work:.1f} GFLOP an update")


if __name__ == "__main__":
    main()
