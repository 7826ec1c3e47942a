"""Reports a run's episodes and metrics to the console, `metrics.jsonl` and TensorBoard."""

import time
from collections.abc import Mapping

import numpy as np

from dreamer_tf.agents.episode_files import Episode
from dreamer_tf.agents.rows import return_of
from dreamer_tf.envs.sensors import viewable
from dreamer_tf.runs.board import Board
from dreamer_tf.runs.console import Console
from dreamer_tf.runs.folder import RunFolder
from dreamer_tf.runs.metrics import MetricsFile


class Report:
    """Lines, keys and tags are the original's.

    Args:
        image: The field that evaluation videos show, if any.
    """

    def __init__(
        self, folder: RunFolder, console: Console, action_repeat: int, image: str | None
    ) -> None:
        self._image = image
        self._console, self._action_repeat = console, action_repeat
        self._file = MetricsFile(folder.metrics)
        self._board = Board(folder.path)
        self._last_line: tuple[int, float] | None = None

    def episode(
        self, kind: str, episode: Episode, info: Mapping[str, float], step: int, episodes: int
    ) -> None:
        """`kind` is `train`, `cut` or `test`, and `episodes` counts the training episodes."""
        score, length = return_of(episode), len(episode["reward"]) - 1
        metrics = {f"{kind}/return": score, f"{kind}/length": length, "episodes": episodes}
        for key, value in info.items():
            metrics[f"{kind}/info/{key}" if key in ("return", "length") else f"{kind}/{key}"] = (
                value
            )
        self._file.write(step, metrics)
        self._board.scalars(step, "sim", metrics)
        if kind == "test" and self._image:
            self._board.video(step, "sim/test/video", viewable(episode[self._image]))
        steps = length * self._action_repeat
        self._console.say(f"{kind.title()} episode of length {steps} with return {score:.1f}.")

    def training(
        self,
        step: int,
        metrics: Mapping[str, float],
        counts: Mapping[str, int],
        videos: Mapping[str, np.ndarray],
    ) -> None:
        """`counts` are those of the guard. The console shows only those above zero."""
        now = time.monotonic()
        if self._last_line:
            last_step, last_time = self._last_line
            metrics = {**metrics, "fps": (step - last_step) / (now - last_time)}
        self._last_line = step, now
        self._file.write(step, {**metrics, **counts})
        self._board.scalars(step, "agent", {**metrics, **counts})
        for name, frames in videos.items():
            self._board.video(step, f"agent/{name}", frames)
        shown = [f"{k} {v:.1f}" for k, v in metrics.items()]
        shown += [f"{k} {v}" for k, v in counts.items() if v]
        self._console.say(f"[{step}] " + " / ".join(shown))

    def close(self) -> None:
        self._board.close()
