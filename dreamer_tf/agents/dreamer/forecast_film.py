"""Films a forecast: predictions beside the truth, above their error by horizon."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure, SubFigure

from dreamer_tf.envs.images import viewable
from dreamer_tf.envs.spec import Spec
from dreamer_tf.replay.episode_files import field
from dreamer_tf.runs.video import write_video

if TYPE_CHECKING:
    from dreamer_tf.agents.dreamer.forecasts import Forecast

_SHOWN = 6  # Sequences of images, or entries of a state.
_MOST_KEYS = 3
_RATE = 5

_Drawer = Callable[[int], None]  # Shows so many predicted steps.


def write(path: Path, forecast: "Forecast", spaces: Spec) -> None:
    figure = Figure(figsize=(8, 6), dpi=100, layout="constrained")
    canvas: Any = FigureCanvasAgg(figure)
    above, below = figure.subfigures(2, height_ratios=[3, 2], squeeze=False).flat
    keys = [*spaces.images, *(key for key in spaces.observations if key not in spaces.images)]
    names = {key: field(key) for key in keys[:_MOST_KEYS]} | {"reward": "reward"}
    scene = (
        _images(above, forecast, field(keys[0]))
        if spaces.images
        else _states(above, forecast, keys)
    )
    drawers, frames = [scene, _errors(below, forecast, names)], []
    for steps in range(1, forecast.truth["reward"].shape[1] + 1):
        for draw in drawers:
            draw(steps)
        above.suptitle(f"{steps} step{'s' * (steps > 1)} after the last observation", size=11)
        canvas.draw()
        figure.set_layout_engine("none")
        frames.append(np.array(canvas.buffer_rgba())[..., :3])
    write_video(path, frames, _RATE)


def _images(panel: SubFigure, forecast: "Forecast", name: str) -> _Drawer:
    count = len(forecast.truth[name])
    shown = np.linspace(0, count - 1, min(count, _SHOWN)).astype(int)
    rows = [
        np.concatenate(viewable(x[name][shown]), 2) for x in (forecast.truth, forecast.predicted)
    ]
    strips, axes = np.concatenate(rows, axis=1), panel.subplots()  # [T, 2 H, N W, 3]
    picture = axes.imshow(strips[0])
    axes.set_xticks([])
    axes.set_yticks([strips.shape[1] / 4, 3 * strips.shape[1] / 4], ["Truth", "Model"])
    return lambda steps: picture.set_data(strips[steps - 1])


def _states(panel: SubFigure, forecast: "Forecast", keys: list[str]) -> _Drawer:
    """The first entries of the middle sequence."""
    middle, horizon = len(forecast.truth["reward"]) // 2, forecast.truth["reward"].shape[1]
    times, curves = np.arange(1, horizon + 1), []
    for key in keys:
        truth, model = (
            rows[field(key)][middle].reshape(horizon, -1).T
            for rows in (forecast.truth, forecast.predicted)
        )
        curves += [(f"{key}[{n}]", *pair) for n, pair in enumerate(zip(truth, model, strict=True))]
    lines: list[tuple[Any, np.ndarray]] = []
    for number, (title, truth, model) in enumerate(curves[:_SHOWN], start=1):
        axes = panel.add_subplot(1 + (len(curves) > 3), min(len(curves), 3), number)
        axes.plot(times, truth, color="black", linewidth=1, label="Truth")
        lines.append((axes.plot(times, model, ".-", markersize=3, label="Model")[0], model))
        axes.set_title(title, size=9)
    panel.axes[0].legend(fontsize=8)

    def draw(steps: int) -> None:
        for line, values in lines:
            line.set_data(times[:steps], values[:steps])

    return draw


def _errors(panel: SubFigure, forecast: "Forecast", names: dict[str, str]) -> _Drawer:
    cursors = []
    for axes, (title, name) in zip(panel.subplots(1, len(names)), names.items(), strict=True):
        model, still = forecast.errors(name)
        times = np.arange(1, len(model) + 1)
        axes.plot(times, model, label="Model")
        axes.plot(times, still, "--", color="grey", label="Last seen")
        axes.set(xlabel="Horizon", ylim=0)
        axes.set_title(f"Error of {title}", size=9)
        cursors.append(axes.axvline(1, color="black", linewidth=0.8))
    panel.axes[0].legend(fontsize=8)

    def draw(steps: int) -> None:
        for cursor in cursors:
            cursor.set_xdata([steps, steps])

    return draw
