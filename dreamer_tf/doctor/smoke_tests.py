"""The doctor's work that needs TensorFlow. As a program, it prints lines of JSON."""

import json
import statistics
import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from dreamer_tf.engine import stored_run
from dreamer_tf.engine.diagnosis import SmokeTest
from dreamer_tf.engine.loop.stored_run import smoke_test as default_smoke_test
from dreamer_tf.engine.start import warnings_on
from dreamer_tf.envs import rendering
from dreamer_tf.errors import NumericalFault, RunError
from dreamer_tf.numerics import runtime

_TIMED_UPDATES = 10


def results(is_reference: bool) -> Iterator[dict[str, Any]]:
    """Yields the machine, then each agent, then on a GPU the time. The reference uses the CPU."""
    renderer = None if is_reference else _renderer()
    device = runtime.start(devices="cpu" if is_reference else "auto")
    capability = ", compute capability {}.{}".format(*device.capability) if device.gpu else ""
    yield {
        "device": device.name + capability,
        "gpu": device.gpu,
        "renderer": renderer,
        "warnings": list(warnings_on(device)),
    }
    for name, build in stored_run.smoke_tests().items():
        try:
            yield {"agent": name, **tried(build(), device.gpu)}
        except Exception as error:  # The others may yet work, which says much about the cause.
            yield {"agent": name, "error": f"{type(error).__name__}: {error}"}
    if device.gpu:
        runtime.set_precision(precision := device.default_precision())
        yield {"precision": precision, "seconds": _update_seconds(default_smoke_test({}))}


def tried(smoke_test: SmokeTest, xla: bool) -> dict[str, Any]:
    """Returns an update's metrics, and whether a NaN weight is refused and changes nothing."""
    from dreamer_tf.guard.update.learner import Learner

    learner, rng = Learner(smoke_test.agent, 0, xla=xla), np.random.default_rng(0)
    trained = [w for optimizer in smoke_test.agent.optimizers for w in optimizer.weights.values()]
    for weight in trained:  # The same on any device, and no layer of zeros hides those before it.
        weight.assign(rng.normal(0, 0.2, weight.shape))
    metrics = {k: float(v) for k, v in learner.update(smoke_test.batch).items() if not np.ndim(v)}
    trained[0].assign(np.full(trained[0].shape, np.nan))
    before, is_refused = learner.state()["weights"], False
    try:
        learner.update(smoke_test.batch)
    except NumericalFault:
        after = learner.state()["weights"]
        is_refused = all(np.array_equal(before[k], after[k], equal_nan=True) for k in before)
    return {"metrics": metrics, "refused": is_refused}


def _update_seconds(smoke_test: SmokeTest) -> float:
    from dreamer_tf.guard.update.learner import Learner

    learner, times = Learner(smoke_test.agent, 0, xla=True), []
    for _ in range(1 + _TIMED_UPDATES):
        start = time.perf_counter()
        learner.update(smoke_test.batch)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def _renderer() -> str:
    try:
        rendering.load_dm_control(renders=True)
    except RunError as error:
        return f"none. {error}"
    return str(rendering.backend_in_use())


if __name__ == "__main__":
    runtime.claim_process()
    for result in results(is_reference=sys.argv[1:] == ["reference"]):
        print(json.dumps(result), flush=True)
