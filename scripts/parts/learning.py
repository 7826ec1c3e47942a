"""What the scripts behind `scripts/learn` share."""

import argparse
import concurrent.futures
import contextlib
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


def on_each_core(
    work: Callable[[_Job, int], _Result], jobs: Iterable[_Job], most: int | None = None
) -> list[_Result]:
    """Calls `work` side by side on at `most` so many cores, with each job and a free core."""
    cores = queue.SimpleQueue[int]()
    for core in sorted(os.sched_getaffinity(0))[:most]:
        cores.put(core)

    def on_a_free_core(job: _Job) -> _Result:
        core = cores.get()
        try:
            return work(job, core)
        finally:
            cores.put(core)

    with concurrent.futures.ThreadPoolExecutor(cores.qsize()) as workers:
        return list(workers.map(on_a_free_core, jobs))


def processor_seconds(pid: int) -> float:
    """The time that a process and its children have run for. Other work does not add to it."""
    seconds, folder = 0.0, Path(f"/proc/{pid}")
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # One may end meanwhile.
        fields = (folder / "stat").read_text().rpartition(")")[2].split()
        seconds += sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")
        for children in folder.glob("task/*/children"):
            seconds += sum(processor_seconds(int(child)) for child in children.read_text().split())
    return seconds


def processor_name() -> str:
    """The model's name and numbers, since a virtual machine may give many models one name."""
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    facts = {key.strip(): value.strip() for key, _, value in lines}
    model = facts.get("model", facts.get("CPU part"))
    return f"{facts.get('model name', 'ARM')} (family {facts.get('cpu family')}, model {model})"


def faults_in(logdir: Path) -> list[str]:
    """Words each of a run's incidents and remedies, and the faults of its environment."""
    from dreamer_tf.runs.summary import summary  # The peers' environment imports this file too.

    run = summary(logdir)
    faults = [f"{x.get('kind')} at step {x.get('step')}" for x in run["incidents"]]
    faults += [f"the remedy {remedy}" for remedy in run["remedies"]]
    count = run["counts"].get("env_faults")
    return faults + [f"{count} faults of the environment"] * bool(count)


def softlearning(*words: str) -> None:
    """Runs that command. If it fails, the script ends with its status."""
    if status := subprocess.call([sys.executable, "-m", "softlearning_tf", *words]):
        sys.exit(status)


def json_lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]
