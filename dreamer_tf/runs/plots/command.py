"""`dreamer plot`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from dreamer_tf.errors import suggestion
from dreamer_tf.runs.console import Console
from dreamer_tf.runs.plots.config import PlotConfig
from dreamer_tf.runs.plots.curves import Panel
from dreamer_tf.runs.plots.flags import read_config
from dreamer_tf.runs.plots.logs import FILES
from dreamer_tf.runs.plots.panels import gather, methods_of
from dreamer_tf.runs.plots.table import table


def main(arguments: Sequence[str]) -> None:
    """Takes the words after `plot`. Raises `UsageError` for a flag or file that cannot work."""
    config = read_config(arguments)
    if config is None:
        return
    panels = gather(config)
    _warn_of_unknown_names(panels, config)
    if config.table:
        print(table(panels, config))
    if config.outdir or not config.table:
        from dreamer_tf.runs.plots import figure  # Matplotlib takes a second to import.

        if config.aggregate == "std":
            _warn_of_short_seeds(panels, config.xaxis)
        png, pdf = figure.save(figure.draw(panels, config), _output_folder(config))
        print(f"Wrote {png} and {pdf}.")


def _warn_of_unknown_names(panels: Mapping[str, Panel], config: PlotConfig) -> None:
    """Only warns, so that one list of labels and colours can serve several selections."""
    methods = methods_of(panels.values())
    for flag, known in (("labels", [*methods, *panels]), ("colors", methods)):
        for name, _ in getattr(config, flag):
            if name not in known:
                Console().warn(f"--{flag}: nothing here is called {name}.{suggestion(name, known)}")


def _warn_of_short_seeds(panels: Mapping[str, Panel], xaxis: str) -> None:
    """Warns of each mean that loses a seed before its last tenth, since the curve hides that."""
    for task, panel in panels.items():
        for method, runs in panel.runs.items():
            ends = [run.xs.max() for run in runs]
            if min(ends) < max(ends) - abs(max(ends)) / 10:
                Console().warn(
                    f"Beyond {xaxis} {min(ends):.12g}, the mean of {method} on {task} is over "
                    f"fewer than its {len(runs)} seeds. --aggregate none shows each."
                )


def _output_folder(config: PlotConfig) -> Path:
    outdir = config.outdir or Path("plots")
    source = Path(os.path.abspath((config.indir or config.scores)[0]))
    if source.name in FILES:
        source = source.parent
    return outdir / source.name.removesuffix(".json") if config.subdir else outdir
