"""Each task's mean and deviation over seeds within a window, as a Markdown table."""

import statistics
from collections.abc import Iterator, Mapping

from dreamer_tf.runs.plots.config import PlotConfig
from dreamer_tf.runs.plots.curves import Panel, window_means

_HEADER = ("task", "method", "from", "to", "mean", "std", "seeds")


def table(panels: Mapping[str, Panel], config: PlotConfig) -> str:
    labels = dict(config.labels)
    rows: list[tuple[str, ...]] = [_HEADER]
    for task, panel in panels.items():
        for method, *cells in _rows(panel, config.window):
            names = [labels.get(name, name).replace("|", r"\|") for name in (task, method)]
            names[1] += " †" if method in panel.remedied else ""
            rows.append((*names, *cells))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, tuple("-" * width for width in widths))
    justify = [str.ljust] * 2 + [str.rjust] * 5
    lines = (zip(justify, row, widths, strict=True) for row in rows)
    text = "\n".join(f"| {' | '.join(pad(cell, n) for pad, cell, n in line)} |" for line in lines)
    if changed := [run for p in panels.values() for runs in p.remedied.values() for run in runs]:
        text += (
            f"\n\n† Remedies changed the settings of {', '.join(changed)}. See `dreamer status`."
        )
    return text


def _rows(panel: Panel, window: tuple[float, float] | None) -> Iterator[tuple[str, ...]]:
    for method, runs in (*sorted(panel.runs.items()), *panel.baseline_runs.items()):
        start, stop = window or _last_tenth(panel)
        # Within each run first, so that a seed that was evaluated more often weighs no more.
        means = window_means(runs, start, stop)
        mean = _number(statistics.fmean(means)) if means else "-"
        deviation = _number(statistics.pstdev(means)) if means else "-"
        seeds = str(len(runs)) if len(means) == len(runs) else f"{len(means)} of {len(runs)}"
        yield method, f"{start:.12g}", f"{stop:.12g}", mean, deviation, seeds
    for method, score in panel.baseline_scores.items():
        yield method, "-", "-", _number(score), "-", "-"


def _last_tenth(panel: Panel) -> tuple[float, float]:
    """Ends where the shortest run does, so that all are compared after equal training."""
    groups = (panel.runs or panel.baseline_runs).values()
    stop = min(float(run.xs.max()) for runs in groups for run in runs)
    return stop - abs(stop) / 10, stop


def _number(value: float) -> str:
    """One decimal suits returns, but would turn a small loss into 0.0."""
    return f"{value:.1f}" if abs(value) >= 10 else f"{value:.3g}"
