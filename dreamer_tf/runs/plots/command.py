"""`dreamer plot`: reads the runs, and prints their table or saves their figure."""

import collections
import csv
import itertools
import os
import statistics
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dreamer_tf.errors import UsageError, suggestion
from dreamer_tf.runs.console import Console, markdown, rounded
from dreamer_tf.runs.plots.comparison import (
    NORMALIZED,
    TITLE,
    Chart,
    Overall,
    Window,
    charts,
    notices,
    overall,
    window_of,
)
from dreamer_tf.runs.plots.config import PlotConfig, read_config
from dreamer_tf.runs.plots.curves import Caveats, Curve, Panel, estimate, mean_within
from dreamer_tf.runs.plots.logs import FILES
from dreamer_tf.runs.plots.panels import gather, methods_of

_POINT_KEYS = ("column", "task", "method", "line", "x", "y", "low", "high")
_FORMULA_STARTS = ("=", "+", "-", "@")
_WORDS = ("column", "task", "method")


class Row(NamedTuple):
    """A row's `cells`, with None where there is no value, and the runs that it names."""

    cells: dict[str, Any]
    caveats: Caveats


def main(arguments: Sequence[str]) -> None:
    """Takes the words after `plot`. Raises `UsageError` for a flag or file that cannot work."""
    config = read_config(arguments)
    if config is None:
        return
    columns = gather(config)
    panels = [panel for column in columns for panel in column]
    _warn_of_unknown_names(panels, config)
    if config.table or config.overall or config.aggregate != "none":
        for notice in dict.fromkeys(x for panel in panels for x in notices(panel, config)):
            Console().warn(notice)
    # Baselines are scores of the first column.
    together = [
        overall(column, None if index else config.normalize) if config.overall else None
        for index, column in enumerate(columns)
    ]
    pairs = list(zip(columns, together, strict=True))
    if config.table:
        rows = [row for pair in pairs for row in _rows_of(*pair, config)]
        print(_in_markdown(rows, config))
        _write_csv(config.csv, list(rows[0].cells), rows)
    if config.outdir or not config.table:
        from dreamer_tf.runs.plots import figure  # Matplotlib takes a second to import.

        drawn = [charts(*pair, config) for pair in pairs]
        png, pdf = figure.save(
            figure.draw(drawn, methods_of(panels), config), _output_folder(config)
        )
        print(f"Wrote {png} and {pdf}.")
        _write_csv(None if config.table else config.csv, _POINT_KEYS, _points_of(drawn))


def _points_of(drawn: Sequence[Sequence[Chart]]) -> Iterator[Row]:
    """Yields a row for each point that is drawn. `line` numbers the lines of one method."""
    for chart in itertools.chain(*drawn):
        counts = collections.Counter[str]()
        blank = dict.fromkeys(_POINT_KEYS) | {"column": chart.column, "task": chart.title}
        for name, score in chart.levels.items():
            yield Row(blank | {"method": name, "y": score}, Caveats())
        for method, xs, ys, band, caveats in chart.lines:
            names = blank | {"method": method, "line": counts[method]}
            counts[method] += 1
            for point in zip(xs, ys, *band or (), strict=True):
                numbers = dict(zip(_POINT_KEYS[-4:], map(float, point), strict=False))
                yield Row(names | numbers, caveats)


def _write_csv(path: Path | None, keys: Sequence[str], rows: Iterable[Row]) -> None:
    if not path:
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, [*keys, *Caveats._fields])
            writer.writeheader()
            for cells, caveats in rows:
                writer.writerow({key: _inert(x) for key, x in (cells | caveats.cells()).items()})
    except OSError as error:
        raise UsageError(f"Cannot write to --csv {path}: {error.strerror}.") from None
    print(f"Wrote {path}.")


def _inert(cell: Any) -> Any:
    """Puts an apostrophe before text that a spreadsheet would take for a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_STARTS)
    return f"'{cell}" if is_formula else cell


def _warn_of_unknown_names(panels: Sequence[Panel], config: PlotConfig) -> None:
    """Warns, and does not refuse, so that one list of labels can serve several selections."""
    methods = methods_of(panels)
    titles = [*(panel.task for panel in panels), TITLE, NORMALIZED]
    for flag, known in (("labels", methods + titles), ("colors", methods)):
        for name, _ in getattr(config, flag):
            if name not in known:
                Console().warn(f"--{flag}: nothing here is called {name}.{suggestion(name, known)}")


def _output_folder(config: PlotConfig) -> Path:
    outdir = config.outdir or Path("plots")
    source = Path(os.path.abspath((config.indir or config.scores)[0]))
    if source.name in FILES:
        source = source.parent
    return (
        outdir / source.name.removesuffix(".gz").removesuffix(".json") if config.subdir else outdir
    )


def _rows_of(
    panels: Sequence[Panel], together: Overall | None, config: PlotConfig
) -> Iterator[Row]:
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


def _in_markdown(rows: Sequence[Row], config: PlotConfig) -> str:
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
