"""`doctor`: checks that training works on this machine.

The smoke tests run in a child process, so that a crash is reported too. The child runs this module,
and prints each result as a line of JSON.
"""

import contextlib
import getpass
import importlib.metadata
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from dreamer_tf import hardware
from dreamer_tf.engine import stored_run
from dreamer_tf.engine.device import warnings_on
from dreamer_tf.engine.loop.stored_run import smoke_test as default_smoke_test
from dreamer_tf.engine.stored_run import SmokeTest
from dreamer_tf.envs import rendering
from dreamer_tf.errors import NumericalFault, RunError
from dreamer_tf.numerics import runtime
from dreamer_tf.registry import DEFAULT_AGENT, FAMILIES
from dreamer_tf.version import __version__

Result = dict[str, Any]

_PACKAGES = (
    "tensorflow", "keras", "tensorflow-probability", "numpy", "mujoco", "dm-control", "gymnasium",
    "nvidia-cuda-nvcc-cu12", "nvidia-cudnn-cu12",
)  # fmt: skip
_FEATURES = {"avx2", "avx512f", "avx512_bf16", "amx_bf16"}
_TOLERANCE = 1e-2  # A metric's relative error. Rounding gives far less, a wrong kernel far more.
_LONGEST = 300  # The most characters that are shown of an error.
_TIMED_UPDATES = 10


def examine(say: Callable[[str], None]) -> None:
    """Reports on the machine and on each agent. Raises a `RunError` if an agent fails."""

    def show(title: str, text: str) -> None:
        say(f"{title:14}{anonymous(text)}")

    features = " ".join(sorted(_FEATURES & hardware.cpu_features())) or "no AVX2"
    memory = f"{hardware.memory_bytes() / 1e9:.0f} GB"
    show("System", f"{platform.system()} {platform.machine()}, Python {platform.python_version()}")
    show("Processor", f"{os.cpu_count()} threads, {features}, {memory}")
    show("Packages", ", ".join(_versions()))
    failed, on_cpu, references = [], None, dict[str, Result]()
    with contextlib.ExitStack() as stack:
        for result in stack.enter_context(_smoke_tests()):
            if "device" in result:
                show("Device", result["device"])
                show("Renderer", result["renderer"])
                for warning in result["warnings"]:
                    show("Warning", warning)
                if result["gpu"]:
                    on_cpu = stack.enter_context(_smoke_tests("reference"))
            elif "seconds" in result:
                update = f"{FAMILIES[DEFAULT_AGENT].capitalize()}'s default update"
                precision = runtime.PRECISION_NAMES[result["precision"]]
                show("Speed", f"{update} takes {1000 * result['seconds']:.0f} ms in {precision}")
            else:
                name = result["agent"]
                references |= {each["agent"]: each for each in on_cpu or () if "agent" in each}
                is_sound, words = verdict(result, references.get(name, {}) if on_cpu else None)
                show(name, words if is_sound else f"FAILED: {words}")
                failed += [] if is_sound else [name]
    if failed:
        raise RunError(f"Failed: {', '.join(failed)}. Please add the lines above to a bug report.")
    say("Every agent works on this machine.")


def verdict(result: Result, reference: Result | None) -> tuple[bool, str]:
    """Says whether a smoke test has passed, and how. On a GPU, `reference` is the CPU's result."""
    if "error" in result:
        return False, " ".join(result["error"].split())[:_LONGEST]
    if not result["refused"]:
        return False, "an update with a NaN was not refused"
    if reference is None:
        return True, "updates, and refuses a NaN"
    if "metrics" not in reference:
        return False, "it does not run on the CPU, so nothing can be compared"
    errors = {
        name: abs(result["metrics"][name] - value) / max(abs(value), 0.01)
        for name, value in reference["metrics"].items()
    }
    if wrong := [name for name, error in errors.items() if not error <= _TOLERANCE]:
        ours, theirs = (each["metrics"][wrong[0]] for each in (result, reference))
        return False, f"{wrong[0]} is {ours:.4g}, but {theirs:.4g} on the CPU"
    return True, f"agrees with the CPU to {max(errors.values()):.0e}, and refuses a NaN"


def anonymous(text: str) -> str:
    """Removes folders, and the names of the user and the host, which an error may hold."""
    text = re.sub(r"(?<![\w:.])/(?:[^\s/]+/)+", "…/", text.replace(str(Path.home()), "/home"))
    names = [platform.node()]
    with contextlib.suppress(KeyError, OSError):  # A container's user may have no name.
        names.append(getpass.getuser())
    for name in filter(None, names):
        text = re.sub(rf"(?<![\w-]){re.escape(name)}(?![\w-])", "…", text)
    return text


@contextlib.contextmanager
def _smoke_tests(*arguments: str) -> Iterator[Iterator[Result]]:
    """Starts the smoke tests, and yields their results as they come."""
    command = [sys.executable, "-P", "-m", "dreamer_tf.doctor", *arguments]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with (
        tempfile.TemporaryFile("w+", errors="replace") as errors,
        subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=errors, text=True, env=env
        ) as child,
    ):

        def results() -> Iterator[Result]:
            yield from (json.loads(line) for line in child.stdout or () if line.startswith("{"))
            if status := child.wait():
                errors.seek(0)
                last = " ".join(errors.read().split())[-_LONGEST:]
                yield {"agent": "Test process", "error": f"exit status {status}. {last}"}

        try:
            yield results()
        finally:
            child.kill()


def _versions() -> Iterator[str]:
    yield f"dreamer-tf {__version__}"
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            yield f"{name} {importlib.metadata.version(name)}"


def _measured(is_reference: bool) -> Iterator[Result]:
    """Yields results for the device, each agent and a GPU's speed. The reference uses the CPU."""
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
        except Exception as error:  # Whether the other agents work says much about the cause.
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

    learner, batch = Learner(smoke_test.agent, 0, xla=True), smoke_test.batch
    times = timeit.repeat(lambda: learner.update(batch), repeat=1 + _TIMED_UPDATES, number=1)
    return statistics.median(times[1:])


def _renderer() -> str:
    try:
        rendering.load_dm_control(renders=True)
    except RunError as error:
        return f"none. {error}"
    return str(rendering.backend_in_use())


if __name__ == "__main__":
    runtime.claim_process()
    for result in _measured(is_reference=sys.argv[1:] == ["reference"]):
        print(json.dumps(result), flush=True)
