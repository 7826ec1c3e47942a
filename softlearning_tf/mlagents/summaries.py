"""A behaviour's TensorBoard summaries and console line, under the original's tags."""

import collections
import itertools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from dreamer_tf.engine.collector import Trajectory
from dreamer_tf.guard.program import Compiled
from dreamer_tf.runs.board import Board
from dreamer_tf.runs.metrics import Means, MetricsFile
from softlearning_tf.mlagents.behavior import Entry, Statistic

_REWARD = "Environment/Cumulative Reward"
_CHUNK = 128  # Rows that are appraised together.


class Summaries:
    """Gathers what happened since the last summary.

    Args:
        appraise: The agent's. Short trajectories wait for it until they fill a chunk.
        signals: The reward signals' names.

    Attributes:
        last_reward: The mean return in the newest summary that had one.
    """

    def __init__(
        self,
        name: str,
        appraise: Callable[..., Any],
        signals: Sequence[str],
        say: Callable[[str], None],
    ) -> None:
        self._name, self._appraise, self._say = name, Compiled(appraise), say
        self._tags = [f"Policy/{signal.capitalize()}" for signal in signals]
        self.means, self.last_reward = Means(), math.nan
        self._exact: dict[str, float] = {}
        self._histograms = collections.defaultdict[str, list[float]](list)
        self._waiting: list[tuple[Trajectory[Entry], Mapping[str, np.ndarray]]] = []
        self._sums: dict[int, np.ndarray] = {}  # Each signal's rewards in an open episode.
        self._own_returns: dict[int, float] = {}  # An open episode's, without the group's rewards.
        self._start = time.monotonic()

    @property
    def reward(self) -> float | None:
        """The recent mean reward, for the list of checkpoints."""
        recent = self._histograms.get(_REWARD)
        mean = statistics.fmean(recent) if recent else self.last_reward
        return mean if math.isfinite(mean) else None

    def add(self, trajectory: Trajectory[Entry], rows: Mapping[str, np.ndarray]) -> None:
        own = self._own_returns.pop(trajectory.episode, 0.0)
        own = sum((entry.own_reward for entry in trajectory.steps[1:]), own)
        if trajectory.is_cut:
            self.means.add({"Environment/Reward Before a Cut": own})
        elif trajectory.steps[-1].done:
            self.note(Statistic(_REWARD, own, "histogram"))
            self.means.add({"Environment/Episode Length": trajectory.length - 1})
        else:
            self._own_returns[trajectory.episode] = own
        self._waiting.append((trajectory, rows))
        if sum(len(waiting.actions) for waiting, _ in self._waiting) >= _CHUNK:
            self._appraise_waiting()

    def forget(self, episode: int) -> None:
        self._sums.pop(episode, None)
        self._own_returns.pop(episode, None)
        self._waiting = [pair for pair in self._waiting if pair[0].episode != episode]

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
        self._appraise_waiting()
        outcome = "No episode was completed since last summary."
        if returns := self._histograms.get(_REWARD):
            self.last_reward = statistics.fmean(returns)
            deviation = statistics.pstdev(returns)
            outcome = f"Mean Reward: {self.last_reward:.3f}. Std of Reward: {deviation:.3f}."
        elapsed, state = time.monotonic() - self._start, "Training" if training else "Not Training"
        self._say(
            f"[INFO] {self._name}. Step: {step}. Time Elapsed: {elapsed:.3f} s. {outcome} {state}."
        )
        scalars = self.means.take() | self._exact | {**more, "Is Training": float(training)}
        if files:
            board, metrics = files
            metrics.write(step, {key: value for key, value in scalars.items() if key != "step"})
            board.scalars(step, "", scalars)
            for name, values in self._histograms.items():
                board.histogram(step, f"{name}_hist", values)
        self._exact.clear()
        self._histograms.clear()

    def _appraise_waiting(self) -> None:
        if not self._waiting:
            return
        (trajectories, parts), self._waiting = zip(*self._waiting, strict=True), []
        rows = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
        edges = np.cumsum([0, *(len(trajectory.actions) for trajectory in trajectories)])
        chunks = (
            self._appraise(
                {k: x.take(range(at, at + _CHUNK), 0, mode="clip") for k, x in rows.items()}
            )
            for at in range(0, edges[-1], _CHUNK)
        )
        rewards, values, entropy = map(np.concatenate, zip(*chunks, strict=True))
        for trajectory, (start, end) in zip(trajectories, itertools.pairwise(edges), strict=True):
            sums = self._sums.pop(trajectory.episode, 0) + rewards[start:end].sum(axis=0)
            metrics = self._tagged("Value", values[start:end].mean(axis=0))
            if trajectory.steps[-1].done:
                metrics |= self._tagged("Reward", sums)
            elif not trajectory.is_cut:
                self._sums[trajectory.episode] = sums
            self.means.add(metrics | {"Policy/Entropy": entropy[start:end].mean()})

    def _tagged(self, what: str, values: np.ndarray) -> dict[str, float]:
        return {f"{tag} {what}": value for tag, value in zip(self._tags, values, strict=True)}
