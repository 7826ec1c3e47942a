"""`dreamer plot`: reads the runs, and prints the table or saves the figure."""

import collections
import csv
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from dreamer_tf.errors import UsageError, suggestion
from dreamer_tf.runs.console import Console
from dreamer_tf.runs.plots import table
from dreamer_tf.runs.plots.comparison import NORMALIZED, TITLE, notices, overall
from dreamer_tf.runs.plots.config import PlotConfig, read_config
from dreamer_tf.runs.plots.curves import Caveats, Panel
from dreamer_tf.runs.plots.lines import Chart, charts
from dreamer_tf.runs.plots.logs import FILES
from dreamer_tf.runs.plots.panels import gather, methods_of

_POINT_KEYS = ("column", "task", "method", "line", "x", "y", "low", "high")
_FORMULA_STARTS = ("=", "+", "-", "@")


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
        rows = [row for pair in pairs for row in table.rows_of(*pair, config)]
        print(table.in_markdown(rows, config))
        _write_csv(config.csv, list(rows[0].cells), rows)
    if config.outdir or not config.table:
        from dreamer_tf.runs.plots import figure  # Matplotlib takes a second to import.

        drawn = [charts(*pair, config) for pair in pairs]
        png, pdf = figure.save(
            figure.draw(drawn, methods_of(panels), config), _output_folder(config)
        )
        print(f"Wrote {png} and {pdf}.")
        _write_csv(None if config.table else config.csv, _POINT_KEYS, _points_of(drawn))


def _points_of(drawn: Sequence[Sequence[Chart]]) -> Iterator[table.Row]:
    """Yields a row for each point that is drawn. `line` numbers the lines of one method."""
    for chart in itertools.chain(*drawn):
        counts = collections.Counter[str]()
        blank = dict.fromkeys(_POINT_KEYS) | {"column": chart.column, "task": chart.title}
        for name, score in chart.levels.items():
            yield table.Row(blank | {"method": name, "y": score}, Caveats())
        for method, xs, ys, band, caveats in chart.lines:
            names = blank | {"method": method, "line": counts[method]}
            counts[method] += 1
            for point in zip(xs, ys, *band or (), strict=True):
                numbers = dict(zip(_POINT_KEYS[-4:], map(float, point), strict=False))
                yield table.Row(names | numbers, caveats)


def _write_csv(path: Path | None, keys: Sequence[str], rows: Iterable[table.Row]) -> None:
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
