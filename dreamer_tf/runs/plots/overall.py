"""All tasks together: which methods have them all, and on what scale."""

from collections.abc import Sequence
from typing import NamedTuple

from dreamer_tf.errors import UsageError
from dreamer_tf.runs.console import Console
from dreamer_tf.runs.plots.curves import Curve, Panel

TITLE = "all tasks"
NORMALIZED = f"{TITLE}, normalised"


class Overall(NamedTuple):
    """For each method, its runs in each of one column's panels."""

    title: str
    runs: dict[str, list[list[Curve]]]


def overall(panels: Sequence[Panel], normalize: tuple[str, str] | None) -> Overall:
    """`normalize` names the baselines whose scores become 0 and 1 in each task."""
    scales, runs = [_scale(panel, normalize) for panel in panels], {}
    for method in dict.fromkeys(name for panel in panels for name in panel.curves):
        if lacking := [panel.task for panel in panels if method not in panel.curves]:
            Console().warn(f"{method} is left out of {TITLE}, since it has no run on {lacking[0]}.")
            continue
        runs[method] = [
            [Curve(xs, (ys - zero) / (one - zero)) for xs, ys in panel.curves[method]]
            for panel, (zero, one) in zip(panels, scales, strict=True)
        ]
    if not any(panel.curves for panel in panels):
        Console().warn("--overall needs runs or curves, and takes no baseline that is one number.")
    return Overall(NORMALIZED if normalize else TITLE, runs)


def _scale(panel: Panel, names: tuple[str, str] | None) -> tuple[float, float]:
    if not names:
        return 0, 1
    for name in names:
        if name not in panel.references:
            raise UsageError(f"--normalize: --scores has no score of {name} on {panel.task}.")
    zero, one = (panel.references[name] for name in names)
    if zero == one:
        raise UsageError(f"--normalize: {' and '.join(names)} have the same score on {panel.task}.")
    return zero, one
