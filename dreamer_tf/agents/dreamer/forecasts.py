"""`dreamer imagine`: how far a world model's predictions drift from the truth, by horizon."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from dreamer_tf.engine.loop.stored_run import AgentRun
from dreamer_tf.engine.options import EvaluationOptions, Video
from dreamer_tf.envs.actions import Actions
from dreamer_tf.envs.images import viewable
from dreamer_tf.envs.spec import ObservationSpec, Spec
from dreamer_tf.errors import NumericalFault, UsageError
from dreamer_tf.replay.episode_files import Episode, episode_of, field
from dreamer_tf.runs import video
from dreamer_tf.runs.console import Console
from dreamer_tf.settings.schema import Settings, Size

if TYPE_CHECKING:
    from matplotlib.figure import SubFigure

    from dreamer_tf.engine.loop.playback import Player

_MOST_WINDOWS = 64
_SHOWN = 6  # In the video: sequences of images, or entries of a state.
_MOST_KEYS = 3
_RATE = 5

_Drawer = Callable[[int], None]  # Shows so many predicted steps.


class ImagineOptions(Settings):
    checkpoint: str = "latest"
    """latest, best (the one with the highest evaluation), or a path."""
    episodes: Size = 3
    """Episodes to play, from which the sequences are cut."""
    context: Size = 5
    """Observations that the model sees first."""
    horizon: Size = 30
    """Steps that it then predicts from the actions alone, or as many as an episode allows."""
    video: Video | None = None
    """An .mp4 file for the predictions beside the truth."""


@dataclasses.dataclass(frozen=True)
class Forecast:
    """True and predicted sequences `[N, horizon, ...]`, by field and for the `reward`.

    Attributes:
        last_seen: `[N, 1, ...]`: the rows after which the predictions begin.
    """

    truth: Episode
    predicted: Episode
    last_seen: Episode

    def errors(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """By horizon, the mean absolute error of the model, and of repeating the last seen."""
        truth = self.truth[name].astype(np.float32)
        model, still = (np.abs(rows[name] - truth) for rows in (self.predicted, self.last_seen))
        others = (0, *range(2, truth.ndim))
        return model.mean(others), still.mean(others)


def show(flags: Mapping[str, Any], options: ImagineOptions) -> None:
    """Plays a run's episodes, and prints its world model's errors on them."""
    run = AgentRun(flags, options.checkpoint)
    if not run.config.HAS_WORLD_MODEL:  # Before any episode.
        raise UsageError("This agent has no world model. Only v1 and v3 have one.")
    player, scored = run.played(EvaluationOptions(episodes=options.episodes))
    episodes = [episode_of(trajectory.steps) for trajectory in scored.episodes]
    forecast, say = _forecast(player, _windows(episodes, options), options.context), Console().say
    for line in _table(forecast, player):
        say(line)
    if options.video:
        _write_video(options.video, forecast, player.spaces)
        say(f"Saved {options.video}")


def _windows(episodes: Sequence[Episode], options: ImagineOptions) -> Episode:
    """Cuts sequences `[N, context + horizon, ...]`, spread evenly over the episodes."""
    lengths = [len(episode["reward"]) for episode in episodes]
    if max(lengths) <= options.context:
        raise UsageError(f"No episode had more than {max(lengths)} observations. Lower --context.")
    size = min(options.context + options.horizon, max(lengths))
    places = [(e, t) for e, n in zip(episodes, lengths, strict=True) for t in range(n - size + 1)]
    chosen = np.linspace(0, len(places) - 1, min(len(places), _MOST_WINDOWS)).astype(int)
    cuts = [places[index] for index in chosen]
    return {key: np.stack([e[key][t : t + size] for e, t in cuts]) for key in episodes[0]}


def _forecast(player: "Player", windows: Episode, context: int) -> Forecast:
    import tensorflow as tf

    from dreamer_tf.deploy.serving import WorldModelServing

    serving, _ = player.serving()
    # Episodes hold observations and actions as the networks take them.
    plain = ((i, ObservationSpec("numbers", i.spec.prepared_shape)) for i in serving.inputs)
    inputs = [dataclasses.replace(i, spec=spec, prepare=tf.identity) for i, spec in plain]
    vectors = Actions.from_sizes(serving.actions.size)
    model = WorldModelServing(dataclasses.replace(serving, inputs=inputs, actions=vectors))
    actions = tf.constant(windows["action"])
    seen = [tf.constant(windows[i.field][:, :context]) for i in inputs]
    start = tf.zeros([len(actions), model.latents.shape[1]])
    observed = model.observe(seen, actions[:, :context], start)
    horizon = tf.constant(actions.shape[1] - context)
    results = model.imagine(observed["latent"], actions[:, context:], horizon, decode=True)
    if not np.all(observed["valid"] & results["valid"]):
        raise NumericalFault("The world model's predictions are not finite.")
    names = [*(i.field for i in inputs), "reward"]
    predicted = {name: results.get(f"decoded/{name}", results["reward"]).numpy() for name in names}
    return Forecast(
        {name: windows[name][:, context:] for name in names},
        predicted,
        {name: windows[name][:, context - 1 : context] for name in names},
    )


def _table(forecast: Forecast, player: "Player") -> list[str]:
    count, horizon = forecast.truth["reward"].shape
    names = {key: field(key) for key in player.spaces.observations} | {"reward": "reward"}
    errors = [forecast.errors(name) for name in names.values()]
    rows = [["Horizon", *names]] + [
        [str(h), *(f"{model[h - 1]:.3g} ({still[h - 1]:.3g})" for model, still in errors)]
        for h in sorted({*(n for n in (1, 2, 5, 10, 20, 50, 100) if n < horizon), horizon})
    ]
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
    return [
        f"Mean absolute error over {count} sequences; in brackets, that of the last seen.",
        *("".join(map(str.ljust, row, widths)).rstrip() for row in rows),
    ]


def _write_video(path: Path, forecast: Forecast, spec: Spec) -> None:
    """Draws the predictions beside the truth, above their error by horizon."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 6), dpi=100, layout="constrained")
    canvas: Any = FigureCanvasAgg(figure)
    above, below = figure.subfigures(2, height_ratios=[3, 2], squeeze=False).flat
    keys = [*spec.images, *(key for key in spec.observations if key not in spec.images)]
    names = {key: field(key) for key in keys[:_MOST_KEYS]} | {"reward": "reward"}
    scene = (
        _images(above, forecast, field(keys[0])) if spec.images else _states(above, forecast, keys)
    )
    drawers, frames = [scene, _errors(below, forecast, names)], []
    for steps in range(1, forecast.truth["reward"].shape[1] + 1):
        for draw in drawers:
            draw(steps)
        above.suptitle(f"{steps} step{'s' * (steps > 1)} after the last observation", size=11)
        canvas.draw()
        figure.set_layout_engine("none")
        frames.append(np.array(canvas.buffer_rgba())[..., :3])
    video.write_video(path, frames, _RATE)


def _images(panel: "SubFigure", forecast: Forecast, name: str) -> _Drawer:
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


def _states(panel: "SubFigure", forecast: Forecast, keys: list[str]) -> _Drawer:
    """Plots the first entries of the middle sequence."""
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


def _errors(panel: "SubFigure", forecast: Forecast, names: dict[str, str]) -> _Drawer:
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
