"""The doctor's report. Its smoke tests run in other processes, so a crash is reported too."""

import contextlib
import functools
import getpass
import importlib.metadata
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from dreamer_tf import hardware
from dreamer_tf.errors import RunError
from dreamer_tf.numerics.runtime import PRECISION_NAMES
from dreamer_tf.registry import DEFAULT_AGENT, FAMILIES

Result = dict[str, Any]

_PACKAGES = (
    "dreamer-tf", "tensorflow", "keras", "tensorflow-probability", "numpy", "mujoco", "dm-control",
    "gymnasium", "nvidia-cuda-nvcc-cu12", "nvidia-cudnn-cu12",
)  # fmt: skip
_FEATURES = {"avx2", "avx512f", "avx512_bf16", "amx_bf16"}
_TOLERANCE = 1e-2  # Of a metric. Rounding gives far less, and a wrong kernel far more.
_LONGEST = 300  # Characters of an error.


def examine(say: Callable[[str], None]) -> None:
    """Says what it finds, line by line. Raises a `RunError` if an agent fails."""

    def show(title: str, text: str) -> None:
        say(f"{title:14}{anonymous(text)}")

    features = " ".join(sorted(_FEATURES & hardware.cpu_features())) or "no AVX2"
    memory = f"{hardware.memory_bytes() / 1e9:.0f} GB"
    show("System", f"{platform.system()} {platform.machine()}, Python {platform.python_version()}")
    show("Processor", f"{os.cpu_count()} threads, {features}, {memory}")
    show("Packages", ", ".join(_versions()))
    failed = []
    with contextlib.ExitStack() as stack:
        references: Callable[[], Mapping[str, Result]] | None = None
        for result in stack.enter_context(_smoke_tests()):
            if "device" in result:
                show("Device", result["device"])
                show("Renderer", result["renderer"])
                for warning in result["warnings"]:
                    show("Warning", warning)
                if result["gpu"]:
                    on_cpu = stack.enter_context(_smoke_tests("reference"))
                    references = functools.cache(functools.partial(_by_agent, on_cpu))
            elif "seconds" in result:
                time, precision = 1000 * result["seconds"], PRECISION_NAMES[result["precision"]]
                agent = FAMILIES[DEFAULT_AGENT].capitalize()
                show("Speed", f"{agent}'s default update takes {time:.0f} ms in {precision}")
            else:
                name = result["agent"]
                is_sound, words = verdict(result, references and references().get(name, {}))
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
    command = [sys.executable, "-P", "-m", "dreamer_tf.doctor.smoke_tests", *arguments]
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
                yield {"agent": "The rest", "error": f"exit status {status}. {last}"}

        try:
            yield results()
        finally:
            child.kill()


def _by_agent(results: Iterator[Result]) -> dict[str, Result]:
    return {result["agent"]: result for result in results if "agent" in result}


def _versions() -> Iterator[str]:
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            yield f"{name} {importlib.metadata.version(name)}"
