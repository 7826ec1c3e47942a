"""`dreamer imagine`: how far a world model's predictions drift from the truth, by horizon."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.spaces import Box

from dreamer_tf.engine.loop import system
from dreamer_tf.engine.options import EvaluationOptions, Video
from dreamer_tf.envs.spec import Actions
from dreamer_tf.errors import NumericalFault, UsageError
from dreamer_tf.replay.episode_files import Episode, field
from dreamer_tf.runs.console import Console
from dreamer_tf.settings.schema import Settings, Size

if TYPE_CHECKING:
    from dreamer_tf.engine.loop.playback import Player

_MOST_WINDOWS = 64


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
    """Sequences `[N, horizon, ...]` by field, with `reward`.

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
    saved, config = system.opened(flags, options.checkpoint)
    if not config.HAS_WORLD_MODEL:  # Before any episode.
        raise UsageError("This agent has no world model. Only v1 and v3 have one.")
    player, scored = system.played(flags, EvaluationOptions(episodes=options.episodes), saved)
    from dreamer_tf.engine.loop.rows import episode_of

    episodes = [episode_of(trajectory) for trajectory in scored.episodes]
    forecast, say = _forecast(player, _windows(episodes, options), options.context), Console().say
    for line in _table(forecast, player):
        say(line)
    if options.video:
        from dreamer_tf.agents.dreamer import forecast_film

        forecast_film.write(options.video, forecast, player.spaces)
        say(f"Saved {options.video}")


def _windows(episodes: Sequence[Episode], options: ImagineOptions) -> Episode:
    """Sequences `[N, context + horizon, ...]`, spread evenly over the episodes."""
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

    from dreamer_tf.deploy.world_model import WorldModelServing

    serving, _ = player.serving()
    # Episodes hold observations and actions as the networks take them.
    inputs = [dataclasses.replace(i, prepare=tf.identity, categories=()) for i in serving.inputs]
    vectors = Actions.from_gym(Box(-1, 1, (serving.actions.size,)))
    foresight = WorldModelServing(dataclasses.replace(serving, inputs=inputs, actions=vectors))
    actions = tf.constant(windows["action"])
    seen = [tf.constant(windows[i.field][:, :context]) for i in inputs]
    start = tf.zeros([len(actions), foresight.latents.shape[1]])
    observed = foresight.observe(seen, actions[:, :context], start)
    horizon = tf.constant(actions.shape[1] - context)
    results = foresight.imagine(observed["latent"], actions[:, context:], horizon, decode=True)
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
