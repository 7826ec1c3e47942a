"""A behaviour's TensorBoard summaries and console line, under the original's tags."""

import collections
import dataclasses
import math
import statistics
import time
from collections.abc import Mapping, Sequence

import numpy as np

from dreamer_tf.engine.collector import Trajectory
from dreamer_tf.engine.evaluation import last_scalars
from dreamer_tf.runs.board import Board
from dreamer_tf.runs.console import Console
from dreamer_tf.runs.metrics import Means, MetricsFile
from softlearning_tf.mlagents.behavior import Entry, Statistic
from softlearning_tf.mlagents.values import Appraised

ELO = "Self-play/ELO"
_REWARD, _GROUP_REWARD = "Environment/Cumulative Reward", "Environment/Group Cumulative Reward"


@dataclasses.dataclass(frozen=True)
class BehaviorLogger:
    """The console, for lines about one behaviour."""

    name: str
    console: Console

    def say(self, line: str) -> None:
        self.console.say(f"[INFO] {self.name}. {line}")

    def warn(self, line: str) -> None:
        self.console.warn(f"{self.name}: {line}")


class Summaries:
    """Gathers what happened since the last summary.

    Args:
        signals: The reward signals' names.
        has_groups: Whether to report the rewards of groups.

    Attributes:
        last_reward: The mean return in the newest summary that had one.
    """

    def __init__(self, voice: BehaviorLogger, signals: Sequence[str], has_groups: bool) -> None:
        self._voice, self._has_groups = voice, has_groups
        self._tags = [f"Policy/{signal.capitalize()}" for signal in signals]
        self.means, self.last_reward = Means(), math.nan
        self._exact: dict[str, float] = {}
        self._histograms = collections.defaultdict[str, list[float]](list)
        # For each open episode: what its group was paid, and the rewards of each signal.
        self._group_sums: dict[int, float] = {}
        self._sums: dict[int, np.ndarray] = {}
        self._start = time.monotonic()

    @property
    def reward(self) -> float | None:
        """The recent mean reward, for the list of checkpoints."""
        recent = self._histograms.get(_REWARD)
        mean = statistics.fmean(recent) if recent else self.last_reward
        return mean if math.isfinite(mean) else None

    def score(self, trajectory: Trajectory[Entry]) -> None:
        """Counts what the game has paid, whether or not the trajectory can be learnt from."""
        *_, last = reports = trajectory.steps[1:]
        shared = self._group_sums.pop(trajectory.episode, 0) + sum(x.group_reward for x in reports)
        if trajectory.is_cut:
            self.note(Statistic("Environment/Unscored Episodes", 1, "sum"))
        elif last.done:
            self.note(Statistic(_REWARD, trajectory.score - shared, "histogram"))
            if self._has_groups and last.mates_are_done:
                self.note(Statistic(_GROUP_REWARD, shared, "histogram"))
            scalars = last_scalars(report.info for report in reports)
            metrics = {f"Environment/{key}": value for key, value in scalars.items()}
            self.means.add(metrics | {"Environment/Episode Length": trajectory.length - 1})
        else:
            self._group_sums[trajectory.episode] = shared

    def add(self, trajectory: Trajectory[Entry], appraised: Appraised, entropy: float) -> None:
        sums = self._sums.pop(trajectory.episode, 0) + appraised.rewards.sum(0, dtype=float)
        metrics = {"Policy/Entropy": entropy}
        for name, values in appraised.estimates.items():
            metrics |= self._tagged(name, values[:-1].mean(axis=0))
        if trajectory.steps[-1].done:
            metrics |= self._tagged("Reward", sums)
        else:
            self._sums[trajectory.episode] = sums
        self.means.add(metrics)

    def forget(self, episode: int) -> None:
        self._sums.pop(episode, None)
        self._group_sums.pop(episode, None)

    def note(self, statistic: Statistic) -> None:
        name, value, kind = statistic
        if kind in ("latest", "sum"):
            self._exact[name] = value + (self._exact.get(name, 0) if kind == "sum" else 0)
        else:
            self.means.add({name: value})
        if kind == "histogram" and math.isfinite(value):
            self._histograms[name].append(value)

    def write(
        self,
        step: int,
        training: bool,
        more: Mapping[str, float],
        files: tuple[Board, MetricsFile] | None,
    ) -> None:
        scalars = self.means.take() | self._exact | {**more, "Is Training": float(training)}
        outcome = "No episode was completed since last summary."
        if returns := self._histograms.get(_REWARD):
            self.last_reward = statistics.fmean(returns)
            spread = f"Std of Reward: {statistics.pstdev(returns):.3f}"
            if _GROUP_REWARD in scalars:
                spread = f"Mean Group Reward: {scalars[_GROUP_REWARD]:.3f}"
            outcome = f"Mean Reward: {self.last_reward:.3f}. {spread}."
        elapsed, state = time.monotonic() - self._start, "Training" if training else "Not Training"
        rating = f" ELO: {scalars[ELO]:.3f}." if ELO in scalars else ""
        self._voice.say(f"Step: {step}. Time Elapsed: {elapsed:.3f} s. {outcome} {state}.{rating}")
        if files:
            board, metrics = files
            metrics.write(step, {key: value for key, value in scalars.items() if key != "step"})
            board.scalars(step, "", scalars)
            for name, values in self._histograms.items():
                board.histogram(step, f"{name}_hist", values)
        self._exact.clear()
        self._histograms.clear()

    def _tagged(self, what: str, values: np.ndarray) -> dict[str, float]:
        return {f"{tag} {what}": value for tag, value in zip(self._tags, values, strict=True)}
