"""Plays evaluation episodes, in a run or after it, and reports their scores."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from dreamer_tf.engine.driver import Work
from dreamer_tf.envs.steps import Steps, Trajectory
from dreamer_tf.runs.video import write_video

if TYPE_CHECKING:
    from dreamer_tf.engine.collector import ArenaCollector
    from dreamer_tf.envs.pool import EnvironmentPool


class Scored(NamedTuple):
    """The evaluation episodes of one stored policy.

    Attributes:
        name: The policy's behaviour or task, in a run that may have several.
        frames, rate: The first episode's video, if one was asked for, and its frames per second.
    """

    name: str
    episodes: Sequence[Trajectory]
    frames: Sequence[np.ndarray] = ()
    rate: float | None = None


class VideoRecorder:
    """A collector's `convert` that keeps the frames of copy 0's first episode that is not lost.

    Args:
        frame: Makes a frame from that copy's observation. Without it, the copy renders one.

    Attributes:
        is_recording: False once the episode has ended. Set it to record the next in its place.
    """

    def __init__(
        self,
        pool: "EnvironmentPool",
        frame: Callable[[Mapping[str, np.ndarray]], np.ndarray] | None = None,
    ) -> None:
        self._frame = frame or (lambda _: np.array(pool.render(0)))
        self.frames: list[np.ndarray] = []
        self.is_recording = True

    def __call__(self, steps: Steps) -> Steps:
        for row in np.flatnonzero(steps.id == 0) if self.is_recording else ():
            if steps.is_first[row]:
                self.frames = []
            self.frames.append(self._frame({k: x[row] for k, x in steps.observation.items()}))
            self.is_recording = not steps.is_last[row]
        return steps


def play(
    collector: "ArenaCollector",
    episodes: int,
    take: Callable[[Trajectory], None] = lambda episode: None,
) -> Work[list[Trajectory]]:
    """Plays `episodes` episodes with a collector made for that many, and returns them in order."""
    ended: list[Trajectory] = []
    while len(ended) < episodes:
        yield "evaluating"
        collector.step()
        ended += collector.ended
        for episode in collector.ended:
            take(episode)
    return ended


def report(results: Sequence[Scored], video: Path | None, say: Callable[[str], None]) -> None:
    """Prints each policy's episodes and their summary, and writes their videos."""
    for name, episodes, frames, rate in results:
        label = f"{name}: " if name else ""
        for number, episode in enumerate(episodes, start=1):
            outcome = describe_return(episode.score)
            say(f"{label}Episode {number}: {outcome} after {episode.length} actions.")
        means = (f" Mean {key} {mean:.3g}." for key, mean in mean_scalars(episodes).items())
        say(label + describe_returns([episode.score for episode in episodes]) + "".join(means))
        if video:
            path = (
                video.with_stem(f"{video.stem}_{name.replace('/', '_')}") if results[1:] else video
            )
            write_video(path, list(frames), rate)
            say(f"Saved {path}")


def describe_return(score: float) -> str:
    return f"return {score:.1f}" if math.isfinite(score) else "no score"


def describe_returns(returns: Sequence[float]) -> str:
    """Formats the mean, deviation and range of returns, and counts the episodes that have none.

    There are three decimals if all are below 10 in magnitude.
    """
    scores, sentences = list(filter(math.isfinite, returns)), []
    if scores:
        digits = 3 if 0 < max(map(abs, scores)) < 10 else 1
        mean, deviation, low, high = (
            f"{f(scores):.{digits}f}" for f in (statistics.fmean, statistics.pstdev, min, max)
        )
        count = f"{len(scores)} episode{'s' * (len(scores) > 1)}"
        sentences.append(
            f"Mean return {mean}, deviation {deviation}, from {low} to {high} in {count}."
        )
    if unscored := len(returns) - len(scores):
        sentences.append(
            f"{unscored} of {len(returns)} episodes had no score, since a reading was not finite."
        )
    return " ".join(sentences)


def mean_scalars(episodes: Sequence[Trajectory]) -> dict[str, float]:
    """Returns the mean over the episodes of each scalar in their `info`."""
    infos = [episode.info for episode in episodes]
    keys = dict.fromkeys(key for info in infos for key in info)
    return {key: statistics.fmean(info[key] for info in infos if key in info) for key in keys}
