"""Each method's result within a window: for each task, and for all together."""

import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from dreamer_tf.runs.plots import overall
from dreamer_tf.runs.plots.config import PlotConfig
from dreamer_tf.runs.plots.curves import Curve, Panel, window_means
from dreamer_tf.runs.plots.estimates import estimate
from dreamer_tf.runs.tables import markdown, rounded

Row = dict[str, Any]  # None where there is no value.
_WORDS = ("column", "task", "method")


def rows_of(
    panels: Sequence[Panel], together: overall.Overall | None, config: PlotConfig
) -> Iterator[Row]:
    """One column's."""
    windows = [config.window or _last_tenth(panel) for panel in panels]

    def row(task: str, method: str, window: Sequence[float | None], results: Row) -> Row:
        names = dict(zip(_WORDS, (panels[0].column, task, method), strict=True))
        return names | {"from": window[0], "to": window[1]} | results

    for panel, window in zip(panels, windows, strict=True):
        for method, runs in panel.curves.items():
            yield row(panel.task, method, window, _results([runs], [window], config))
        for method, score in panel.baseline_scores.items():
            results = dict.fromkeys(_results([], [], config)) | {config.statistic or "mean": score}
            yield row(panel.task, method, (None, None), results)
    if together:
        shared = windows[0] if len(set(windows)) == 1 else (None, None)
        for method, tasks in together.runs.items():
            yield row(together.title, method, shared, _results(tasks, windows, config))


def in_markdown(rows: Sequence[Row], panels: Sequence[Panel], config: PlotConfig) -> str:
    labels, keys = dict(config.labels), list(rows[0])[len(config.yaxis) == 1 :]
    remedied = {
        (x, method)
        for p in panels
        for method in p.remedied
        for x in (p.task, overall.TITLE, overall.NORMALIZED)
    }

    def cell(row: Row, key: str) -> str:
        if key in _WORDS:
            is_marked = key == "method" and (row["task"], row["method"]) in remedied
            return f"{labels.get(row[key], row[key])}{' †' * is_marked}"
        if row[key] is None or key == "seeds":
            return row[key] or "-"
        return f"{row[key]:.12g}" if key in ("from", "to") else rounded(row[key])

    text = markdown(
        [keys, *([cell(row, key) for key in keys] for row in rows)], len({*_WORDS} & {*keys})
    )
    if changed := dict.fromkeys(
        run for p in panels for runs in p.remedied.values() for run in runs
    ):
        text += (
            f"\n\n† Remedies changed the settings of {', '.join(changed)}. See `dreamer status`."
        )
    return text


def _results(
    tasks: Sequence[Sequence[Curve]], windows: Sequence[tuple[float, float]], config: PlotConfig
) -> Row:
    # Within each run first, so that a seed that was evaluated more often weighs no more.
    means = [window_means(runs, *window) for runs, window in zip(tasks, windows, strict=True)]
    counted, total = (sum(map(len, groups)) for groups in (means, tasks))
    seeds = {"seeds": str(total) if counted == total else f"{counted} of {total}"}
    keys = (config.statistic, "low", "high") if config.statistic else ("mean", "std")
    if not (means and all(means)):
        return dict.fromkeys(keys) | seeds
    if config.statistic:
        return dict(zip(keys, estimate(means, config.statistic), strict=True)) | seeds
    return {"mean": statistics.fmean(means[0]), "std": statistics.pstdev(means[0])} | seeds


def _last_tenth(panel: Panel) -> tuple[float, float]:
    """That of the shortest run, so that all are compared after equal training.

    Evaluations wait for an episode's end, so a run may miss it by a few steps. It then reaches on.
    """
    groups = (panel.runs or panel.baseline_runs).values()
    steps = [run.xs for runs in groups for run in runs]
    stop = min((float(xs.max()) for xs in steps), default=0)
    tenth = abs(stop) / 10
    firsts = (float(xs[xs >= stop - tenth].min()) for xs in steps)
    return stop - tenth, max([stop, *(x for x in firsts if x <= stop + tenth)])
