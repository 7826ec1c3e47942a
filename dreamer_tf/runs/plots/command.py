"""`dreamer plot`."""

import collections
import csv
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from dreamer_tf.errors import UsageError, suggestion
from dreamer_tf.runs.console import Console
from dreamer_tf.runs.plots import overall, table, windows
from dreamer_tf.runs.plots.config import PlotConfig, read_config
from dreamer_tf.runs.plots.curves import Marks, Panel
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
        for notice in dict.fromkeys(x for panel in panels for x in windows.notices(panel, config)):
            Console().warn(notice)
    # Baselines are scores of the first column.
    together = [
        overall.overall(column, None if index else config.normalize) if config.overall else None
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
    """`line` counts a method's lines; --aggregate none draws one for each run."""
    for chart in itertools.chain(*drawn):
        counts = collections.Counter[str]()
        blank = dict.fromkeys(_POINT_KEYS) | {"column": chart.column, "task": chart.title}
        for name, score in chart.levels.items():
            yield table.Row(blank | {"method": name, "y": score}, Marks())
        for method, xs, ys, band, marks in chart.lines:
            names = blank | {"method": method, "line": counts[method]}
            counts[method] += 1
            for point in zip(xs, ys, *band or (), strict=True):
                numbers = dict(zip(_POINT_KEYS[-4:], map(float, point), strict=False))
                yield table.Row(names | numbers, marks)


def _write_csv(path: Path | None, keys: Sequence[str], rows: Iterable[table.Row]) -> None:
    if not path:
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, [*keys, *Marks._fields])
            writer.writeheader()
            for cells, marks in rows:
                writer.writerow({key: _inert(x) for key, x in (cells | marks.cells()).items()})
    except OSError as error:
        raise UsageError(f"Cannot write to --csv {path}: {error.strerror}.") from None
    print(f"Wrote {path}.")


def _inert(cell: Any) -> Any:
    """Puts an apostrophe before text that a spreadsheet would take for a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_STARTS)
    return f"'{cell}" if is_formula else cell


def _warn_of_unknown_names(panels: Sequence[Panel], config: PlotConfig) -> None:
    """Only warns, so that one list of labels and colours can serve several selections."""
    methods = methods_of(panels)
    for flag, known in (
        (
            "labels",
            [*methods, *(panel.task for panel in panels), overall.TITLE, overall.NORMALIZED],
        ),
        ("colors", methods),
    ):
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
