"""`dreamer plot`: reads the runs, and prints their table or saves their figure."""

import collections
import csv
import itertools
import os
import statistics
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from dreamer_tf.errors import UsageError, suggestion
from dreamer_tf.runs.console import Console, markdown, rounded
from dreamer_tf.runs.plots import comparison
from dreamer_tf.runs.plots.comparison import NORMALIZED, TITLE, Caveats, Chart, Panel, Window
from dreamer_tf.runs.plots.config import PlotConfig, read_config
from dreamer_tf.runs.plots.curves import estimate, mean_within
from dreamer_tf.runs.plots.logs import FILES
from dreamer_tf.runs.plots.panels import gather, methods_of

_WORDS = ("column", "task", "method")
_POINT = ("x", "y", "low", "high")
_FORMULA_STARTS = ("=", "+", "-", "@")

_Row = tuple[dict[str, Any], Caveats]  # The cells that have a value, and the runs that it names.


def main(arguments: Sequence[str]) -> None:
    """Takes the words after `plot`. Raises `UsageError` for a flag or file that cannot work."""
    config = read_config(arguments)
    if config is None:
        return
    columns = gather(config)
    panels = [panel for column in columns for panel in column]
    _warn_of_unknown_names(panels, config)
    if config.table or config.overall or config.aggregate != "none":
        for notice in dict.fromkeys(x for p in panels for x in comparison.notices(p, config)):
            Console().warn(notice)
    # Baselines are scores of the first column.
    together = [
        comparison.overall(column, None if index else config.normalize) if config.overall else []
        for index, column in enumerate(columns)
    ]
    pairs = list(zip(columns, together, strict=True))
    if config.table:
        rows = [row for pair in pairs for row in _rows_of(*pair, config)]
        keys = *_WORDS, "from", "to", *_result_keys(config), "seeds"
        print(_in_markdown(keys[len(config.yaxis) == 1 :], rows, dict(config.labels)))
        _write_csv(config.csv, keys, rows)
    if config.outdir or not config.table:
        from dreamer_tf.runs.plots import figure  # Matplotlib takes a second to import.

        drawn = [comparison.charts(*pair, config) for pair in pairs]
        picture = figure.draw(drawn, methods_of(panels), config)
        png, pdf = figure.save(picture, _output_folder(config))
        print(f"Wrote {png} and {pdf}.")
        if not config.table:
            _write_csv(config.csv, (*_WORDS, "line", *_POINT), _points_of(drawn))


def _points_of(drawn: Sequence[Sequence[Chart]]) -> Iterator[_Row]:
    """Yields a row for each point that is drawn. `line` numbers the lines of one method."""
    for chart in itertools.chain(*drawn):
        counts, where = collections.Counter[str](), {"column": chart.column, "task": chart.title}
        for name, score in chart.levels.items():
            yield {**where, "method": name, "y": score}, Caveats()
        for method, xs, ys, band, caveats in chart.lines:
            names = {**where, "method": method, "line": counts[method]}
            counts[method] += 1
            for point in zip(xs, ys, *band or (), strict=True):
                yield names | dict(zip(_POINT, map(float, point), strict=False)), caveats


def _write_csv(path: Path | None, keys: Sequence[str], rows: Iterable[_Row]) -> None:
    if not path:
        return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, [*keys, *Caveats._fields])
            writer.writeheader()
            for cells, caveats in rows:
                runs = {key: ", ".join(names) for key, names in caveats._asdict().items()}
                writer.writerow({key: _inert(x) for key, x in (cells | runs).items()})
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
    name = source.name.removesuffix(".gz").removesuffix(".json").removesuffix(".csv")
    return outdir / name if config.subdir else outdir


def _rows_of(panels: list[Panel], together: list[Panel], config: PlotConfig) -> Iterator[_Row]:
    """Yields the table's rows for one column's panels, and then those for all tasks `together`."""
    for panel in panels:
        yield from (_row([panel], method, config) for method in panel.curves)
        where = {"column": panel.column, "task": panel.task}
        for method, score in panel.baseline_scores.items():
            yield {**where, "method": method, config.statistic or "mean": score}, Caveats()
    if together:
        yield from (_row(together, method, config) for method in together[0].curves)


def _row(panels: Sequence[Panel], method: str, config: PlotConfig) -> _Row:
    tasks, caveats = comparison.counted(panels, method, Window.in_table)
    spans = [panel.window[:2] for panel in panels]
    # Within each run first, so that a seed that was evaluated more often weighs no more.
    means = [[mean_within(x, *span) for x in runs] for runs, span in zip(tasks, spans, strict=True)]
    count = sum(map(len, tasks))
    seeds = f"{count} of {count + len(caveats.left_out)}" if caveats.left_out else str(count)
    cells: dict[str, Any] = {"column": panels[0].column, "task": panels[0].task, "method": method}
    if len(set(spans)) == 1:
        cells["from"], cells["to"] = spans[0]
    if all(means) and config.statistic:
        cells.update(zip(_result_keys(config), estimate(means, config.statistic), strict=True))
        if count == len(tasks):  # One seed says nothing about the interval.
            del cells["low"], cells["high"]
    elif all(means):
        cells.update(mean=statistics.fmean(means[0]), std=statistics.pstdev(means[0]))
    return cells | {"seeds": seeds}, caveats


def _result_keys(config: PlotConfig) -> tuple[str, ...]:
    return (config.statistic, "low", "high") if config.statistic else ("mean", "std")


def _in_markdown(keys: Sequence[str], rows: Sequence[_Row], labels: dict[str, str]) -> str:
    def cell(key: str, cells: dict[str, Any], caveats: Caveats) -> str:
        value = cells.get(key)
        if value is None or key == "seeds":
            return value or "-"
        if key in _WORDS:
            return labels.get(value, value) + comparison.marks([caveats]) * (key == "method")
        return f"{value:.12g}" if key in ("from", "to") else rounded(value)

    body = ([cell(key, *row) for key in keys] for row in rows)
    text = markdown([keys, *body], words=len({*_WORDS} & {*keys}))
    if changed := ", ".join(dict.fromkeys(run for _, caveats in rows for run in caveats.remedied)):
        text += f"\n\n† Remedies changed the settings of {changed}. See `dreamer status`."
    if any(caveats.training for _, caveats in rows):
        text += f"\n\n{comparison.TRAINING_NOTE}"
    return text
