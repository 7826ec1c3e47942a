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


def read_scores(paths: Sequence[Path]) -> dict[str, Panel]:
    """The baselines of each task, from files or from the JSON files in folders."""
    files: dict[str, Path] = {}
    for path in paths:
        found = sorted(path.glob("*.json")) if os.path.isdir(path) else [path]
        if not found:
            raise UsageError(f"--scores {path} holds no .json file.")
        files |= {os.path.realpath(file): file for file in found}
    panels: dict[str, Panel] = collections.defaultdict(Panel)
    for file in files.values():
        document = read_json(file)
        try:
            if isinstance(document, list):
                _add_runs(document, panels)
            else:
                _add_scores(document, panels, file)
        except (AttributeError, KeyError, TypeError, ValueError):
            raise UsageError(
                f"{file} is not a score file. It should hold {{task: {{method: score}}}}, or a "
                "list of runs with task, method, and equally long xs and ys."
            ) from None
    return dict(panels)


def _add_scores(document: Any, panels: dict[str, Panel], file: Path) -> None:
    for task, scores in document.items():
        for method, score in scores.items():
            if score is not None and math.isfinite(score):
                if (earlier := panels[task].baseline_scores.get(method, score)) != score:
                    Console().warn(f"{file} replaces the score {earlier:g} of {method} on {task}.")
                panels[task].baseline_scores[method] = float(score)


def _add_runs(document: Any, panels: dict[str, Panel]) -> None:
    for run in document:
        pairs = ((number(x), number(y)) for x, y in zip(run["xs"], run["ys"], strict=True))
        if points := [pair for pair in pairs if not any(map(math.isnan, pair))]:
            seeds = panels[str(run["task"])].baseline_runs.setdefault(str(run["method"]), [])
            seeds.append(Curve(*np.array(points).T))
