"""Starts SAC runs for the scripts that measure them: ours, and the peers'."""

import json
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

PEERS_PYTHON = Path(sys.prefix, "peers/bin/python")  # `prepare_peers` installs it.
HALF_CHEETAH = ["examples.development", "--algorithm=SAC", "--domain=HalfCheetah", "--task=v5"]


def train(
    root: Path, arguments: list[str], settings: Mapping[str, Any], quiet: bool = False
) -> Path:
    """Starts or resumes the one trial below `root`, and returns its folder.

    Args:
        settings: Those of `algorithm_params.config`.
    """
    command = [sys.executable, "-m", "softlearning_tf", "run_example_local", *arguments]
    command += [f"--local-dir={root}", "--exp-name=run", "--restore=auto"]
    command += [f"--set=algorithm_params.config.{key}={value}" for key, value in settings.items()]
    if status := subprocess.call(command, stdout=subprocess.DEVNULL if quiet else None):
        sys.exit(status)
    return next(root.rglob("result.json")).parent


def rows_of(trial: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (trial / "result.json").read_text().splitlines()]


def train_peer(library: str, *flags: str) -> dict[str, Any]:
    command = [PEERS_PYTHON, Path(__file__).with_name("peer_sac.py"), library, *flags]
    return json.loads(subprocess.check_output(command).splitlines()[-1])
