"""Reports episodes and metrics to the console, `metrics.jsonl`, TensorBoard and trackers."""

import contextlib
import math
import time
from collections.abc import Mapping

import numpy as np

from dreamer_tf.engine.evaluation import describe_return
from dreamer_tf.engine.loop.config import LoopConfig
from dreamer_tf.envs.images import viewable
from dreamer_tf.envs.spec import Spec
from dreamer_tf.envs.steps import Trajectory
from dreamer_tf.errors import Interrupted
from dreamer_tf.events import Halted
from dreamer_tf.replay.episode_files import field
from dreamer_tf.runs.board import Board
from dreamer_tf.runs.console import Console
from dreamer_tf.runs.folder import RunFolder
from dreamer_tf.runs.metrics import MetricsFile
from dreamer_tf.runs.trackers import Mirror


def episode_metrics(kind: str, episode: Trajectory, info: Mapping[str, float]) -> dict[str, float]:
    """Returns an episode's return, length and `info`, under the keys of `metrics.jsonl`."""
    metrics = {f"{kind}/return": episode.score} if episode.has_score else {f"{kind}/unscored": 1.0}
    metrics[f"{kind}/length"] = episode.length
    for key, value in info.items():
        is_ours = key in ("return", "length", "unscored", "episodes")
        metrics[f"{kind}/{'info/' * is_ours}{key}"] = value
    return metrics


class RunLogger(contextlib.AbstractContextManager["RunLogger"]):
    """Writes a run's episodes and metrics, with the original's lines, keys and tags.

    Args:
        history: A list to which each line of `metrics.jsonl` is appended.
    """

    def __init__(
        self,
        config: LoopConfig,
        spaces: Spec,
        console: Console,
        history: list[dict[str, float]] | None,
    ) -> None:
        folder, self._history = RunFolder(config.logdir), history
        self._image = next(map(field, spaces.images), None)  # For evaluation videos.
        self._console, self._action_repeat = console, config.action_repeat
        self._is_offline, self._format = config.offline, config.METRIC_FORMAT
        self._scope = "offline/" * config.offline  # Its x axis counts updates.
        self._file = MetricsFile(folder.metrics)
        self._board = Board(folder.path)
        self._last_line: tuple[int, float] | None = None
        names, settings = dict.fromkeys(config.track), config.stored()
        self._mirrors = [Mirror(name, folder.path, settings, console.warn) for name in names]

    def episode(
        self,
        kind: str,
        trajectory: Trajectory,
        info: Mapping[str, float],
        step: int,
        episodes: int,
    ) -> None:
        """Reports a `train`, `cut` or `test` episode, after `episodes` training episodes."""
        score, length = trajectory.score if trajectory.has_score else math.nan, trajectory.length
        self._line(step, "sim", episode_metrics(kind, trajectory, info) | {"episodes": episodes})
        if kind == "test" and self._image:
            frames = trajectory.steps.observation[self._image]
            self._video(step, "sim/test/video", viewable(frames))
        steps = length * self._action_repeat
        self._console.say(
            f"{kind.title()} episode of length {steps} with {describe_return(score)}."
        )

    def mean_of_episodes(
        self, means: Mapping[str, float], count: int, step: int, episodes: int
    ) -> None:
        """Reports the means of `episode_metrics` over `count` training episodes, in one line."""
        self._line(step, "sim", {**means, "train/episodes": count, "episodes": episodes})
        steps, score = means["train/length"] * self._action_repeat, means["train/return"]
        self._console.say(
            f"{count} train episode{'s' * (count > 1)} of mean length {steps:.0f} with mean "
            f"{describe_return(score)}."
        )

    def training(
        self,
        step: int,
        metrics: Mapping[str, float],
        counts: Mapping[str, int],
        videos: Mapping[str, np.ndarray],
    ) -> None:
        """Reports a log line. Of the guard's `counts`, the console shows those above zero."""
        now = time.monotonic()
        if self._last_line:
            last_step, last_time = self._last_line
            metrics = {**metrics, "fps": (step - last_step) / (now - last_time)}
        self._last_line = step, now
        self._line(step, "agent", {**metrics, **counts})
        for name, frames in videos.items():
            self._video(step, f"agent/{name}", frames)
        shown = [f"{k} {v:{self._format}}" for k, v in metrics.items()]
        shown += [f"{k} {v}" for k, v in counts.items() if v]
        self._console.say(f"[{step}] " + " / ".join(shown))

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._board.close()
        for mirror in self._mirrors:
            mirror.close(has_failed=not isinstance(error, Halted | Interrupted | None))

    def _line(self, step: int, prefix: str, metrics: Mapping[str, float]) -> None:
        line = {"offline": 1, **metrics} if self._is_offline else metrics
        self._file.write(step, line)
        self._board.scalars(step, self._scope + prefix, metrics)
        if self._history is not None:
            self._history.append({"step": step, **line})
        for mirror in self._mirrors:
            mirror.metrics(step, {self._scope + name: value for name, value in metrics.items()})

    def _video(self, step: int, name: str, frames: np.ndarray) -> None:
        gif = self._board.video(step, name := self._scope + name, frames)
        for mirror in self._mirrors:
            mirror.video(step, name, gif)
