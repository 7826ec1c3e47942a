"""Compares two checkouts or commits on tiny seeded runs, whole and interrupted then resumed.

It fails unless they agree, bit for bit, on each checkpoint's learner, on episodes, metrics, console
text and file names, and on every other stored value that both have. An entry that only one side's
checkpoints or JSON files have is noted. Runs are cached by the contents of the source.
"""

import argparse
import csv
import difflib
import fcntl
import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import compare_runs
import numpy as np

ROOT = Path(__file__).resolve().parents[2]
SOURCE = ("dreamer_tf", "softlearning_tf", "configs", "tests/toy.py")
ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "TF_NUM_INTRAOP_THREADS": "1",  # Or the first run in the process would choose for the others.
    "XLA_FLAGS": "--xla_backend_optimization_level=0",  # Quicker to compile.
}
# Names of values that a seed does not decide, and formats' versions.
UNSEEDED = re.compile(
    r"fps|second|(^|/)times?/|time_(this|total|since)|timestamp|creation_time"
    r"|(^|/)(time|date|pid|hostname|written|version|base_port|(experiment_|trial_)?id)$"
)
LEARNER = re.compile(r":(\w+/)*(learner|weights|optimizers|policies)/")
MASKS = {
    r"\d{8}T\d{6}-[0-9a-f]{32}": "<episode>",
    r"\d{4}-\d\d-\d\d[T_ ]\d\d[-:]\d\d[-:]\d\d([.,]\d+)?": "<date>",
    r"\d\d:\d\d:\d\d": "<time>",
    r"tfevents\.[^/]*": "tfevents",
    r"(fps|Time Elapsed:|port|base_port:) [\d.]+": r"\1 <number>",
}
Entries = dict[str, Any]


def checkout(name: str, cache: Path) -> Path:
    """Returns the folder `name`, or one that holds the source of that commit."""
    if Path(name, "dreamer_tf").is_dir():
        return Path(name).resolve()
    git = ["git", "-C", str(ROOT)]
    found = subprocess.run([*git, "rev-parse", "-q", "--verify", name], capture_output=True)
    if found.returncode:
        sys.exit(f"{name} is neither a checkout nor a commit.")
    folder = cache / found.stdout.decode().strip()
    folder.mkdir(parents=True, exist_ok=True)
    archive = subprocess.check_output([*git, "archive", name, *SOURCE, "tests/__init__.py"])
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder


def trained(source: Path, names: list[str], cache: Path) -> Path:
    """Trains those runs that the cache lacks, in one process, and returns the folder of all."""
    digest = hashlib.sha1(Path(compare_runs.__file__).read_bytes())
    for path in sorted(p for part in SOURCE for p in (source / part, *(source / part).rglob("*"))):
        if path.suffix in (".py", ".yaml"):
            digest.update(bytes(path.relative_to(source)) + path.read_bytes())
    folder = cache / digest.hexdigest()[:12]
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Another comparison may be training the same runs.
        if missing := [name for name in names if not (folder / name / "done").exists()]:
            subprocess.run(
                [sys.executable, compare_runs.__file__, folder, *missing],
                env=os.environ | ENVIRONMENT | {"PYTHONPATH": str(source)},
                check=True,
            )
    return folder


def masked(text: str, folder: Path) -> str:
    text = text.replace(str(folder), ".")
    for pattern, replacement in MASKS.items():
        text = re.sub(pattern, replacement, text)
    return text


def leaves(node: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """The values of nested dictionaries by path, with each array as a digest."""
    if isinstance(node, dict):
        for key, value in node.items():
            yield from leaves(value, f"{name}/{key}".lstrip("/"))
    elif isinstance(node, list) and any(isinstance(item, dict) for item in node):
        yield from leaves(dict(enumerate(node)), name)
    elif isinstance(node, np.ndarray):
        yield name, f"{node.dtype}{list(node.shape)} {hashlib.sha1(node.tobytes()).hexdigest()[:8]}"
    elif not UNSEEDED.search(name):
        yield name, node


def read_arrays(path: Path) -> Entries:
    """Reads an `.npz` file as it is stored, with neither side's code."""
    with np.load(path) as file:
        arrays = dict(file)
    tree = json.loads(arrays.pop("tree").item()) if "tree" in arrays else {}
    plain = {key: value for key, value in leaves(tree) if not key.endswith("$array")}
    return plain | dict(leaves({k: v for k, v in arrays.items() if v.dtype.kind not in "US"}))


def read_events(path: Path) -> Iterator[dict[str, Any]]:
    """TensorBoard's numbers."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.util.tensor_util import make_ndarray

    data, at = path.read_bytes(), 0
    while at < len(data):  # A record is its length, a checksum, an event and a checksum.
        size = int.from_bytes(data[at : at + 8], "little")
        event, at = Event.FromString(data[at + 12 : at + 12 + size]), at + size + 16
        for value in event.summary.value:
            is_number = value.tensor.dtype == 1
            number = make_ndarray(value.tensor).tolist() if is_number else value.simple_value
            if not UNSEEDED.search(value.tag):
                yield {"step": event.step, value.tag: number}


def read_run(folder: Path) -> tuple[dict[str, list[str]], Entries]:
    """Returns the lists of lines that must be equal, and the other stored values by path."""
    console = masked((folder / "console.txt").read_text(), folder)
    lists: dict[str, list[str]] = {"console": console.splitlines(), "file names": []}
    values: Entries = {}
    for path in sorted([*folder.glob("run/**/*"), *folder.glob("stopped/**/*")]):
        name, rows = masked(str(path.relative_to(folder)), folder), []
        lists["file names"].append(name)
        if "<episode>" in name:
            lists.setdefault("episodes", []).append(f"{name} {sorted(read_arrays(path).items())}")
        elif path.name in ("timers.json", "episode_index.npz"):  # Timings, and random names.
            continue
        elif path.suffix == ".jsonl" or path.name == "result.json":
            rows = [json.loads(line) for line in path.read_text().splitlines()]
        elif path.suffix in (".npz", ".json"):
            stored = read_arrays(path) if path.suffix == ".npz" else json.loads(path.read_text())
            values |= {f"{name}:{k}": masked(repr(v), folder) for k, v in leaves(stored)}
        elif path.suffix == ".csv":
            rows = list(csv.DictReader(path.read_text().splitlines()))
        elif "tfevents" in name:
            rows = list(read_events(path))
        for row in rows:
            lines = (masked(f"{key} {value}", folder) for key, value in leaves(row))
            lists.setdefault(name, []).extend(lines)
    for name in lists.keys() & {"file names", "episodes"}:  # Their order is that of random names.
        lists[name].sort()
    return lists, values


def differences(old: Path, new: Path) -> tuple[list[str], list[str]]:
    """Returns what differs between two runs, and the entries that only one of them has."""
    (old_lists, old_values), (new_lists, new_values) = read_run(old), read_run(new)
    found, notes = [], set()
    statuses = [line.split()[-1] for line in new_lists["console"] if line.startswith("Exit status")]
    if statuses[:1] != ["143" if new.name.endswith("resumed") else "0"] or {*statuses[1:]} - {"0"}:
        found.append(f"The commands ended with {statuses}: {new_lists['console'][-2:]}")
    if not any(map(LEARNER.search, new_values)):
        found.append("No checkpoint holds a learner.")
    for key in sorted(old_values | new_values, key=lambda key: (not LEARNER.search(key), key)):
        before, after = old_values.get(key), new_values.get(key)
        if before != after and ((before and after) or LEARNER.search(key)):
            found.append(f"{key}: {before} -> {after}")
        elif before != after:
            notes.add("-+"[before is None] + "/".join(key.rpartition(":")[2].split("/")[:2]))
    for name in old_lists | new_lists:
        lines = difflib.unified_diff(old_lists.get(name, []), new_lists.get(name, []), n=0)
        found += [f"{name}: {line}" for line in list(lines)[2:] if not line.startswith("@@")]
    return found, sorted(notes)


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/compare", description=__doc__)
    parser.add_argument("old", help="A checkout or a commit.")
    parser.add_argument("new", nargs="?", default=str(ROOT), help="By default, this checkout.")
    parser.add_argument("--only", nargs="+", choices=compare_runs.CASES, default=compare_runs.CASES)
    kinds = compare_runs.KINDS
    parser.add_argument("--runs", nargs="+", choices=kinds, default=kinds[:2])
    parser.add_argument("--lines", type=int, default=4, help="Differences shown for each file.")
    parser.add_argument(
        "--cache", type=Path, default=Path(tempfile.gettempdir(), "dreamer-compare")
    )
    options = parser.parse_args()
    cache, failed = options.cache.resolve(), False
    names = [f"{system}-{kind}" for system in options.only for kind in options.runs]
    old, new = (trained(checkout(side, cache), names, cache) for side in (options.old, options.new))
    print(f"Old runs: {old}\nNew runs: {new}")
    for name in names:
        found, notes = differences(old / name, new / name)
        failed |= bool(found)
        print(f"{name}: {f'{len(found)} differences' if found else 'the same'}")
        files = [line.partition(":")[0] for line in found]
        for index, line in enumerate(found):
            if files[:index].count(files[index]) < options.lines:
                print(f"  {line:.240}")
        if notes:
            print("  On one side only:", *notes)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
