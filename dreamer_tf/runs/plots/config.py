"""The settings of `plot`. Those down to `colors` keep the original's names."""

import functools
import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

import pydantic

from dreamer_tf.runs.plots.curves import Statistic
from dreamer_tf.settings.flags import CommandLine
from dreamer_tf.settings.schema import Amount, Positive, Settings, Size, UserPath

_USAGE = """\
Plots learning curves: one panel for each task, with each method's mean and standard deviation over
seeds. It also reads Stable-Baselines3's logs, TensorBoard events, and CSV files of step and return.

usage: dreamer plot --indir DIR [DIR ...] [--bins 3e4] [--scores PATH] [--flag value ...]
       dreamer plot --indir DIR --table [--statistic iqm --overall] [--csv FILE]
"""


def _two(words: Any, *, what: str = "numbers") -> Any:
    if len(words) != 2:
        raise ValueError(f"it should be two {what}")
    return words


def _ascending(ends: tuple[float, float]) -> tuple[float, float]:
    if not ends[0] < ends[1]:
        raise ValueError("the first number should be below the second")
    return ends


def _paired(words: Any) -> Any:
    if len(words) % 2:
        raise ValueError("it should be pairs of a name and a value")
    return list(zip(words[::2], words[1::2], strict=True))


_TWO = pydantic.BeforeValidator(_two)
_NAMES = pydantic.BeforeValidator(functools.partial(_two, what="names"))
Inches = Annotated[float, pydantic.Field(ge=1, le=50)]
Ticks = Annotated[Size, pydantic.Field(ge=2, le=100)]
Span = Annotated[
    tuple[pydantic.FiniteFloat, pydantic.FiniteFloat], _TWO, pydantic.AfterValidator(_ascending)
]
Pairs = Annotated[tuple[tuple[str, str], ...], pydantic.BeforeValidator(_paired)]
Patterns = tuple[re.Pattern[str], ...]


class PlotConfig(Settings):
    indir: tuple[UserPath, ...] = ()
    """DIR ...: run folders, folders that hold runs at any depth, or single log files."""
    outdir: UserPath | None = None
    """Where curves.png and curves.pdf go. Unset: ./plots."""
    subdir: bool = True
    """Write into a folder within --outdir, named like the first --indir."""
    xaxis: str = "step"
    """The column on the x axis. step counts environment steps, including the prefill."""
    yaxis: tuple[str, ...] = ("test/return",)
    """COLUMN ...: the y axes. test/return and test/success also match other programs' names."""
    tasks: Patterns = ()
    """REGEX ...: show only the tasks whose name matches one."""
    methods: Patterns = ()
    """REGEX ...: show only the methods whose name matches one."""
    baselines: Patterns = ()
    """REGEX ...: show only the methods of --scores whose name matches one."""
    bins: Amount = 0
    """Average each run within bins of this width along x. 0: no bins."""
    aggregate: Literal["std", "none"] = "std"
    """std draws the mean and standard deviation over seeds; none draws every run."""
    size: Annotated[tuple[Inches, Inches], _TWO] = (2.5, 2.3)
    """WIDTH HEIGHT of a panel, in inches."""
    cols: Size = 4
    """The most panels in a row."""
    xlim: Span | None = None
    """FROM TO along x. Unset: all data."""
    ylim: Span | None = None
    """FROM TO along y. Unset: all data."""
    xlabel: str | None = None
    """The label of the x axis. Unset: --xaxis."""
    ylabel: str | None = None
    """The label of the y axis. Unset: --yaxis."""
    xticks: Ticks = 6
    """The most ticks along x."""
    yticks: Ticks = 5
    """The most ticks along y."""
    labels: Pairs = ()
    """NAME TEXT ...: the label to show for a method, baseline or task."""
    palette: tuple[str, ...] = ()
    """A Matplotlib colour map, or several colours. Unset: tab10, or turbo for over ten methods."""
    colors: Pairs = ()
    """NAME COLOUR ...: the colour of a method or baseline."""
    scores: tuple[UserPath, ...] = ()
    """PATH ...: .json or .json.gz files of baselines, or folders of them."""
    columns: Pairs = ()
    """NAME COLUMN ...: read NAME, such as step or test/return, from a log's COLUMN."""
    step_scale: Annotated[tuple[tuple[str, Positive], ...], pydantic.BeforeValidator(_paired)] = ()
    """METHOD N ...: multiply a method's steps by N, such as its action repeat."""
    same_task: Pairs = ()
    """NAME TASK ...: show the runs of the task NAME in the panel of TASK."""
    statistic: Statistic | None = None
    """The statistic over seeds, with a 95% bootstrap interval. Unset: the mean and deviation."""
    overall: bool = False
    """Add a panel and rows for all tasks together. Without --statistic, that is the mean."""
    normalize: Annotated[tuple[str, str], _NAMES] | None = None
    """ZERO ONE: two baselines of --scores, whose scores are 0 and 1 for --overall."""
    csv: UserPath | None = None
    """Also write the numbers to this file: the table's, or else the curves'."""
    table: bool = False
    """Print each method's result within --window. Draws only if --outdir is given."""
    window: Span | None = None
    """FROM TO along x for --table, both included. Unset: for each task, the last tenth of the
    steps of its full-length runs."""

    @pydantic.model_validator(mode="after")
    def _flags_fit_together(self) -> Self:
        if not (self.indir or self.scores):
            raise ValueError("plot needs --indir, a folder that holds runs")
        if self.baselines and not self.scores:
            raise ValueError("--baselines selects from --scores, so give a score file too")
        if self.window and not self.table:
            raise ValueError("--window needs --table. To crop the plot, use --xlim")
        if self.normalize and not (self.overall and self.scores):
            raise ValueError("--normalize is for --overall, and needs --scores")
        if self.step_scale and self.xaxis != "step":
            raise ValueError("--step_scale is for --xaxis step")
        for name, _ in self.columns:
            if name not in ("train/return", self.xaxis, *self.yaxis):
                raise ValueError(f"--columns names {name}, which is not an --xaxis or --yaxis")
        if self.csv and self.csv.name == "progress.csv":
            raise ValueError("--csv needs another name than progress.csv, which is a run's log")
        return self

    @pydantic.model_validator(mode="before")
    @classmethod
    def _with_intervals_over_tasks(cls, values: Any) -> Any:
        """Gives --overall a --statistic, since a deviation across tasks would mean nothing."""
        return {"statistic": "mean", **values} if values.get("overall") else values


def read_config(arguments: Sequence[str]) -> PlotConfig | None:
    """Returns the settings, or prints the help and returns None."""
    line = CommandLine([PlotConfig], spaced=True)
    given = line.parse(arguments, advice="Folders go after --indir.")
    return None if line.shows_help(given, _USAGE) else PlotConfig.from_values(given)
