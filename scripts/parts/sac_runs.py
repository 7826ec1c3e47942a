"""Starts SAC runs for the scripts that measure them: ours, and the peers'."""

import contextlib
import json
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import learning

PEERS_PYTHON = Path(sys.prefix, "sac/bin/python")  # `prepare_peers` installs it.
HALF_CHEETAH = ["examples.development", "--algorithm=SAC", "--domain=HalfCheetah", "--task=v5"]


def train(root: Path, arguments: list[str], settings: Mapping[str, Any]) -> Path:
    """Starts or resumes the one trial below `root`, and returns its folder.

    Args:
        settings: Those of `algorithm_params.config`.
    """
    words = [*arguments, f"--local-dir={root}", "--exp-name=run", "--restore=auto"]
    words += [f"--set=algorithm_params.config.{key}={value}" for key, value in settings.items()]
    learning.softlearning("run_example_local", *words)
    return next(root.rglob("result.json")).parent


def rows_of(trial: Path) -> list[dict[str, Any]]:
    return learning.json_lines(trial / "result.json")


@contextlib.contextmanager
def peer(library: str, seed: int, warmup: int) -> Iterator[Callable[[int | str], Any]]:
    """Yields a function that sends `peer_sac.py` a line, and returns its answer."""
    script = Path(__file__).with_name("peer_sac.py")
    command = [str(word) for word in (PEERS_PYTHON, script, library, seed, warmup)]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process:

        def ask(request: int | str) -> Any:
            assert process.stdout
            print(request, file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield ask
