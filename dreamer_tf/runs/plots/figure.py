"""Draws a panel for each task, with no display, and gives each method one colour in all."""

import itertools
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import CSS4_COLORS, is_color_like
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Annotation
from matplotlib.ticker import EngFormatter, MaxNLocator

from dreamer_tf.errors import UsageError, suggestion
from dreamer_tf.runs import storage
from dreamer_tf.runs.plots.comparison import NORMALIZED, TITLE, TRAINING_NOTE, Chart, marks
from dreamer_tf.runs.plots.config import PlotConfig

_FONT_SIZE = 8
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # Names and labels may hold dollar signs.
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "axes.formatter.useoffset": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "0.92",
    "font.size": _FONT_SIZE,
}


@matplotlib.rc_context(_STYLE)
def draw(groups: Sequence[Sequence[Chart]], methods: Sequence[str], config: PlotConfig) -> Figure:
    """Draws the charts. Each group is of one column, and begins a row unless it has only one."""
    labels, colors = dict(config.labels), _colors_of(methods, config)
    if max(map(len, groups)) == 1:
        groups = [[chart for group in groups for chart in group]]
    columns = min(config.cols, max(map(len, groups)))
    rows = [group[at : at + columns] for group in groups for at in range(0, len(group), columns)]
    figure = Figure((columns * config.size[0], len(rows) * config.size[1]), layout="constrained")
    lines: dict[str, Line2D] = {}
    for number, (row, below) in enumerate(zip(rows, [*rows[1:], ()], strict=True)):
        for place, chart in enumerate(row):
            axes = figure.add_subplot(len(rows), columns, number * columns + place + 1)
            lines |= _draw_chart(axes, chart, colors)
            is_first = chart.column == config.yaxis[0]
            _scale(axes, config, config.ylim if is_first and chart.title != NORMALIZED else None)
            axes.set_title(labels.get(chart.title, chart.title))
            if place >= len(below):
                axes.set_xlabel(config.xaxis if config.xlabel is None else config.xlabel)
            if not place or chart.column != row[place - 1].column:
                own = config.ylabel if is_first else None
                axes.set_ylabel(chart.column if own is None else own)
    charts = [chart for row in rows for chart in row]
    drawn = [line for chart in charts for line in chart.lines]
    texts = [labels.get(m, m) + marks([x.caveats for x in drawn if x.method == m]) for m in methods]
    # The panel of all tasks would repeat the others' notes, unless those show every run.
    noted = [c for c in charts if config.aggregate == "none" or c.title not in (TITLE, NORMALIZED)]
    _legend(figure, [lines[name] for name in methods], texts, list(_footnotes(noted, labels)))
    return figure


@matplotlib.rc_context(_STYLE)
def save(figure: Figure, folder: Path) -> list[Path]:
    paths = [folder / "curves.png", folder / "curves.pdf"]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path in paths:
            with storage.atomic(path) as file:  # A viewer may be showing the previous one.
                figure.savefig(file, format=path.suffix[1:], dpi=200, bbox_inches="tight")
    except OSError as error:
        raise UsageError(f"Cannot write to --outdir {folder}: {error.strerror}.") from None
    return paths


def _draw_chart(axes: Axes, chart: Chart, colors: Mapping[str, Any]) -> dict[str, Line2D]:
    """Draws one chart, and returns a line of each method for the legend."""
    lines = {
        name: axes.axhline(score, color=colors[name], label=name, linestyle="--", linewidth=1)
        for name, score in chart.levels.items()
    }
    for name, xs, ys, band, _ in chart.lines:
        if band and len(xs) > 1:
            axes.fill_between(xs, *band, color=colors[name], alpha=0.2, linewidth=0)
        elif band:
            axes.vlines(xs, *band, color=colors[name], alpha=0.4)
        marker = "o" if len(xs) == 1 else ""  # A line through one point would be invisible.
        [lines[name]] = axes.plot(
            xs, ys, color=colors[name], label=name, linewidth=1.2, marker=marker, markersize=3
        )
    return lines


def _scale(axes: Axes, config: PlotConfig, ylim: tuple[float, float] | None) -> None:
    for axis, ticks in ((axes.xaxis, config.xticks), (axes.yaxis, config.yticks)):
        axis.set_major_locator(MaxNLocator(ticks - 1, steps=[1, 2, 2.5, 5, 10]))
    # axhline widens the view only for a line outside it, which can leave one on the frame.
    axes.autoscale()
    if config.xlim:
        axes.set_xlim(config.xlim)
    if ylim:
        axes.set_ylim(ylim)
    if max(map(abs, axes.get_xlim())) >= 1e4:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))  # 250k and 1M fit; 250000 does not.


def _footnotes(charts: Sequence[Chart], labels: Mapping[str, str]) -> Iterator[str]:
    """Yields the footnotes. They show no full path, since a figure may be published."""
    for kind, words in (
        ("remedied", "† Remedies changed the settings of"),
        ("left_out", "Left out as too short:"),
    ):
        runs = dict.fromkeys(
            f"{labels.get(line.method, line.method)}/{Path(run).name} "
            f"on {labels.get(chart.title, chart.title)}"
            for chart in charts
            for line in chart.lines
            for run in getattr(line.caveats, kind)
        )
        if runs:
            yield f"{words} {', '.join(runs)}."
    if any(line.caveats.training for chart in charts for line in chart.lines):
        yield TRAINING_NOTE


def _legend(
    figure: Figure, lines: Sequence[Line2D], texts: Sequence[str], footnotes: Sequence[str]
) -> None:
    """Puts the legend below the figure, where it takes no room from the panels."""
    letters = figure.get_figwidth() * 72 / (0.55 * _FONT_SIZE)  # So many fit in a line.
    columns = max(1, int(letters / (max(map(len, texts)) + 4 / 0.55)))
    legend = figure.legend(
        lines, texts, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=columns, frameon=False
    )
    if footnotes:
        text = "\n".join(textwrap.fill(note, int(letters)) for note in footnotes)
        figure.add_artist(
            Annotation(text, (0.5, 0), xycoords=legend, ha="center", va="top", size="small")
        )


def _colors_of(methods: Sequence[str], config: PlotConfig) -> dict[str, Any]:
    chosen = dict(config.colors)
    for color in chosen.values():
        if not is_color_like(color):
            raise UsageError(f"--colors: {color} is not a colour.{suggestion(color, CSS4_COLORS)}")
    words = config.palette or ("tab10" if len(methods) <= 10 else "turbo",)
    return dict(zip(methods, itertools.cycle(_palette(words, len(methods))))) | chosen


def _palette(words: Sequence[str], count: int) -> Sequence[Any]:
    if len(words) == 1 and words[0] in matplotlib.colormaps:
        colormap = matplotlib.colormaps[words[0]]
        # A short map lists distinct colours. A long one is a gradient, whose ends may be white.
        places = np.arange(colormap.N) if colormap.N <= 20 else np.linspace(0.1, 0.9, count)
        return [tuple(color) for color in colormap(places)]
    for word in words:
        if not is_color_like(word):
            hint = suggestion(word, [*matplotlib.colormaps, *CSS4_COLORS])
            raise UsageError(
                f"--palette takes one Matplotlib colour map or several colours, not {word}.{hint}"
            )
    return words
