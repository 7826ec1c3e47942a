"""Each method's result within a window: for each task, and for all together."""

import collections
import itertools
import statistics
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from dreamer_tf.runs.console import markdown, rounded
from dreamer_tf.runs.plots.comparison import Overall, Window, window_of
from dreamer_tf.runs.plots.config import PlotConfig
from dreamer_tf.runs.plots.curves import Caveats, Curve, Panel, estimate, mean_within

_WORDS = ("column", "task", "method")


class Row(NamedTuple):
    """A row's `cells`, with None where there is no value, and the runs that it names."""

    cells: dict[str, Any]
    caveats: Caveats


def rows_of(panels: Sequence[Panel], together: Overall | None, config: PlotConfig) -> Iterator[Row]:
    """Yields the rows of one column's panels."""
    windows = [window_of(panel, config) for panel in panels]

    def names(task: str, method: str, spans: Sequence[Window]) -> dict[str, Any]:
        shared = {span[:2] for span in spans}
        ends = shared.pop() if len(shared) == 1 else (None, None)
        words = panels[0].column, task, method
        return dict(zip((*_WORDS, "from", "to"), (*words, *ends), strict=True))

    caveats = collections.defaultdict[str, list[Caveats]](list)
    for panel, window in zip(panels, windows, strict=True):
        for method, runs in panel.curves.items():
            caveats[method].append(own := panel.caveats(method, window.in_table(runs)))
            yield Row(names(panel.task, method, [window]) | _results([runs], [window], config), own)
        for method, score in panel.baseline_scores.items():
            results = dict.fromkeys(_results([], [], config)) | {config.statistic or "mean": score}
            yield Row(names(panel.task, method, []) | results, Caveats())
    if together:
        for method, tasks in together.runs.items():
            cells = names(together.title, method, windows) | _results(tasks, windows, config)
            yield Row(cells, Caveats.joined(caveats[method]))


def in_markdown(rows: Sequence[Row], config: PlotConfig) -> str:
    labels, keys = dict(config.labels), list(rows[0].cells)[len(config.yaxis) == 1 :]

    def cell(row: Row, key: str) -> str:
        value = row.cells[key]
        if key in _WORDS:
            is_marked = key == "method" and bool(row.caveats.remedied)
            return f"{labels.get(value, value)}{' †' * is_marked}"
        if value is None or key == "seeds":
            return value or "-"
        return f"{value:.12g}" if key in ("from", "to") else rounded(value)

    text = markdown(
        [keys, *([cell(row, key) for key in keys] for row in rows)], len({*_WORDS} & {*keys})
    )
    if changed := dict.fromkeys(run for row in rows for run in row.caveats.remedied):
        text += (
            f"\n\n† Remedies changed the settings of {', '.join(changed)}. See `dreamer status`."
        )
    return text


def _results(
    tasks: Sequence[Sequence[Curve]], windows: Sequence[Window], config: PlotConfig
) -> dict[str, Any]:
    # Within each run first, so that a seed that was evaluated more often weighs no more.
    means = [
        [mean_within(run, *window[:2]) for run in itertools.compress(runs, window.in_table(runs))]
        for runs, window in zip(tasks, windows, strict=True)
    ]
    counted, total = (sum(map(len, groups)) for groups in (means, tasks))
    seeds = {"seeds": str(total) if counted == total else f"{counted} of {total}"}
    keys = (config.statistic, "low", "high") if config.statistic else ("mean", "std")
    if not (means and all(means)):
        return dict.fromkeys(keys) | seeds
    if config.statistic:
        return dict(zip(keys, estimate(means, config.statistic), strict=True)) | seeds
    return {"mean": statistics.fmean(means[0]), "std": statistics.pstdev(means[0])} | seeds
