"""What the scripts behind `scripts/learn` share."""

import argparse
import concurrent.futures
import json
import os
import queue
import signal
import subprocess
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

Verdict = tuple[str, bool]  # What was reached, and whether that meets the target.
_Job = TypeVar("_Job")
_Result = TypeVar("_Result")


def parse(
    description: str | None,
    names: Collection[str],
    words: list[str] | None = None,
    timed: bool = False,
) -> tuple[argparse.Namespace, list[str]]:
    """The script's `name`, `logdir` and `seeds`, and the words that are left for the trainer."""
    parser = argparse.ArgumentParser("scripts/learn", description=description, allow_abbrev=False)
    parser.add_argument("name", choices=names)
    parser.add_argument("--logdir", type=lambda x: Path(x).expanduser(), default="logdir/learn")
    parser.add_argument("--seeds", type=int, nargs="+")
    if timed:
        parser.add_argument("--minutes", type=float, help="of processor time, for each seed")
    signal.signal(signal.SIGINT, lambda *_: None)  # The trainer gets it too, and must save first.
    return parser.parse_known_args(words)


def seed_folders(arguments: argparse.Namespace, *words: str) -> dict[int, Path]:
    """Below a folder named after `words`, so that other flags do not resume these runs."""
    root = arguments.logdir.absolute() / " ".join(words).replace("/", "_")
    return {seed: root / f"seed{seed}" for seed in arguments.seeds or (0, 1, 2)}


def judge(runs: Mapping[int, Path], check: Callable[[int, Path], Verdict]) -> int:
    """Checks each seed, then prints all verdicts. Returns the exit status."""
    verdicts = {seed: check(seed, folder) for seed, folder in runs.items()}
    for seed, (line, met) in verdicts.items():
        print(f"Seed {seed}: {line}.{'' if met else ' That misses the target.'}")
    return 0 if all(met for _, met in verdicts.values()) else 1


def on_each_core(work: Callable[[_Job, int], _Result], jobs: Iterable[_Job]) -> list[_Result]:
    """Calls `work` side by side, with each job and the number of a core that is free."""
    cores = queue.SimpleQueue[int]()
    for core in os.sched_getaffinity(0):
        cores.put(core)

    def on_a_free_core(job: _Job) -> _Result:
        core = cores.get()
        try:
            return work(job, core)
        finally:
            cores.put(core)

    with concurrent.futures.ThreadPoolExecutor(cores.qsize()) as workers:
        return list(workers.map(on_a_free_core, jobs))


def processor_minutes(process: subprocess.Popen[Any]) -> float:
    """The time that a process has run for, which other work on its core does not add to."""
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK") / 60


def softlearning(*words: str) -> None:
    """Runs that command. If it fails, the script ends with its status."""
    if status := subprocess.call([sys.executable, "-m", "softlearning_tf", *words]):
        sys.exit(status)


def json_lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]
