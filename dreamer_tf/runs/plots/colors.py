"""Gives each method one colour for all panels."""

import itertools
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.colors import CSS4_COLORS, is_color_like

from dreamer_tf.errors import UsageError, suggestion
from dreamer_tf.runs.plots.config import PlotConfig


def colors_of(methods: Sequence[str], config: PlotConfig) -> dict[str, Any]:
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
