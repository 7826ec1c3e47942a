"""Incident folders: a report, a plot and the data to replay a fault. Imports no TensorFlow."""

import json
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dreamer_tf.errors import UsageError
from dreamer_tf.runs import checkpoints, migrations, storage, trees
from dreamer_tf.runs.migrations import INCIDENT, INCIDENT_LOG

_REPORT, _REPLAY, _PLOT = "report.json", "replay.npz", "norms.png"
_NAME = re.compile(r"(\d+)-step\d+")


def log(directory: Path, entry: Mapping[str, Any]) -> None:
    """Adds a line to `log.jsonl`, which lists every intervention."""
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / "log.jsonl").open("a") as file:
        file.write(json.dumps({"version": migrations.version_of(INCIDENT_LOG), **entry}) + "\n")


def add(
    directory: Path, kept: int, report: Mapping[str, Any], replay: Mapping[str, Any]
) -> Path | None:
    """Writes a new incident folder and returns it, unless `kept` leaves no place for one.

    At most `kept` folders stay: the first, which is nearest to the cause, and the newest.
    """
    names = (_NAME.fullmatch(path.name) for path in directory.glob("*"))
    older = sorted((int(name[1]), name[0]) for name in names if name)
    if kept <= min(len(older), 1):
        return None
    for _, name in older[1 : max(1, len(older) + 2 - kept)]:
        shutil.rmtree(directory / name)
    folder = directory / f"{older[-1][0] + 1 if older else 1:04d}-step{report['step']}"
    folder.mkdir(parents=True)
    trees.write(folder / _REPLAY, migrations.version_of(INCIDENT), replay)
    _plot(folder / _PLOT, report["headline"], report["optimizers"], report["history"])
    storage.write_json(folder / _REPORT, INCIDENT, report, indent=1)
    return folder


def read(folder: Path) -> dict[str, Any]:
    """Returns the `replay` that the incident was written with, in the newest format."""
    path = folder / _REPLAY
    if not path.is_file():
        inside = sorted([*folder.glob(f"*/{_REPLAY}"), *folder.glob(f"incidents/*/{_REPLAY}")])
        hint = f" Did you mean {inside[0].parent}?" if inside else ""
        raise UsageError(f"{folder} is not an incident folder: it has no {_REPLAY}.{hint}")
    return checkpoints.named(path, lambda file: trees.read(file, INCIDENT))


def _plot(path: Path, title: str, optimizers: Sequence[str], history: Sequence[Any]) -> None:
    from matplotlib.figure import Figure  # It takes a second to import, and is rarely needed.
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(7, 4.6), layout="constrained")
    panels = figure.subplots(2, sharex=True, height_ratios=[2, 1])
    updates = [row[0] for row in history]
    for axes, column, label in zip(panels, (1, 2), ("Gradient norm", "Loss scale"), strict=True):
        values = np.array([row[column] for row in history], float).reshape(-1, len(optimizers))
        axes.plot(updates, values, ".-", markersize=3, linewidth=0.8, label=optimizers)
        axes.axvline(updates[-1] if updates else 0, color="red", linestyle=":", label="fault")
        axes.set(ylabel=label, yscale="log" if (values > 0).any() else "linear")
        axes.grid(alpha=0.3)
    panels[0].set_title(title[0].upper() + title[1:], size=10)
    panels[0].legend(fontsize=8)
    panels[1].set_xlabel("Update")
    panels[1].xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.savefig(path, dpi=110)
