"""Reads score files: `{task: {method: score}}`, or a list of runs with their curves."""

import collections
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dreamer_tf.errors import UsageError
from dreamer_tf.runs.console import Console
from dreamer_tf.runs.plots.curves import Curve, Panel
from dreamer_tf.runs.plots.logs import number, read_json
from dreamer_tf.runs.plots.search import our_task


def read_scores(paths: Sequence[Path]) -> dict[str, Panel]:
    """The baselines of each task, from files or from the JSON files in folders."""
    files: dict[str, Path] = {}
    for path in paths:
        named = (
            sorted([*path.glob("*.json"), *path.glob("*.json.gz")])
            if os.path.isdir(path)
            else [path]
        )
        if not named:
            raise UsageError(f"--scores {path} holds no .json file.")
        files |= {os.path.realpath(file): file for file in named}
    panels: dict[str, Panel] = collections.defaultdict(Panel)
    curves: dict[Path, dict[tuple[str, str], list[Curve]]] = {}
    for file in files.values():
        document = read_json(file, _with_arrays)
        try:
            if isinstance(document, list):
                curves[file] = _runs_in(document)
            else:
                _add_scores(document, panels, file)
        except (AttributeError, LookupError, TypeError, ValueError):
            raise UsageError(
                f"{file} is not a score file. It should hold {{task: {{method: score}}}}, or a "
                "list of runs with task, method, and equally long xs and ys."
            ) from None
    # The official DreamerV3 has a file for each kind of input, with the same names in each.
    counts = collections.Counter(key for found in curves.values() for key in found)
    for file, found in curves.items():
        is_apart = file.suffix == ".gz" and any(counts[key] > 1 for key in found)
        for (task, method), runs in found.items():
            name = f"{method} in {file.name.removesuffix('.json.gz')}" if is_apart else method
            panels[task].baseline_runs.setdefault(name, []).extend(runs)
    return dict(panels)


def _add_scores(document: Any, panels: dict[str, Panel], file: Path) -> None:
    for name, scores in document.items():
        task = our_task(name)
        for method, score in scores.items():
            if score is not None and math.isfinite(score):
                if (earlier := panels[task].baseline_scores.get(method, score)) != score:
                    Console().warn(f"{file} replaces the score {earlier:g} of {method} on {task}.")
                panels[task].baseline_scores[method] = float(score)


def _with_arrays(block: dict[str, Any]) -> dict[str, Any]:
    """A list takes four times the memory."""
    lists = (key for key in ("xs", "ys") if isinstance(block.get(key), list))
    return block | {key: np.fromiter(map(number, block[key]), float) for key in lists}


def _runs_in(document: Any) -> dict[tuple[str, str], list[Curve]]:
    """By task and method."""
    found: dict[tuple[str, str], list[Curve]] = {}
    for run in document:
        points = np.stack([run["xs"], run["ys"]]).astype(float, copy=False)
        if (points := points[:, ~np.isnan(points).any(axis=0)]).size:
            seeds = found.setdefault((our_task(str(run["task"])), str(run["method"])), [])
            seeds.append(Curve(*points))
    return found
