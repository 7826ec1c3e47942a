"""A behaviour's TensorBoard summaries and console line, under the original's tags."""

import collections
import math
import statistics
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import yaml

from dreamer_tf.envs.steps import Trajectory
from dreamer_tf.runs.board import Board
from dreamer_tf.runs.console import Console
from dreamer_tf.runs.metrics import Means, MetricsFile
from softlearning_tf.mlagents.agent import Evaluated
from softlearning_tf.mlagents.config import BehaviorConfig
from softlearning_tf.mlagents.games import Statistic
from softlearning_tf.mlagents.groups import GROUP_REWARD, mates_are_done

ELO = "Self-play/ELO"
_REWARD, _GROUP_REWARD = "Environment/Cumulative Reward", "Environment/Group Cumulative Reward"


class BehaviorLogger:
    """Prints one behaviour's lines, and gathers what has happened since its last summary.

    Attributes:
        last_reward: The mean return in the newest summary that had one.
    """

    def __init__(self, name: str, config: BehaviorConfig, console: Console) -> None:
        self._name, self._config, self.console = name, config, console
        self._tags = [f"Policy/{signal.capitalize()}" for signal in config.reward_signals.on]
        self._files: tuple[Board, MetricsFile] | None = None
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

    def say(self, line: str) -> None:
        self.console.say(f"[INFO] {self._name}. {line}")

    def warn(self, line: str) -> None:
        self.console.warn(f"{self._name}: {line}")

    def open(self, folder: Path) -> None:
        """Opens the log files for later summaries, and writes the hyperparameters."""
        self._files = Board(folder), MetricsFile(folder / "metrics.jsonl")
        text = yaml.safe_dump(self._config.model_dump(mode="json"), sort_keys=False)
        self._files[0].text(0, "Hyperparameters", f"```\n{text}```")

    def close(self) -> None:
        if self._files:
            self._files[0].close()

    def score(self, trajectory: Trajectory) -> None:
        """Records the game's rewards, whether or not the trajectory can be learnt from."""
        steps = trajectory.steps[1:]
        paid = sum(steps.extras[GROUP_REWARD].tolist())
        shared = self._group_sums.pop(trajectory.episode, 0) + paid
        if trajectory.is_cut:
            self.note(Statistic("Environment/Unscored Episodes", 1, "sum"))
        elif steps.is_last[-1]:
            self.note(Statistic(_REWARD, trajectory.score - shared, "histogram"))
            if self._config.trainer_type == "poca" and mates_are_done(steps):
                self.note(Statistic(_GROUP_REWARD, shared, "histogram"))
            scalars = trajectory._replace(steps=steps).info
            metrics = {f"Environment/{key}": value for key, value in scalars.items()}
            self.means.add(metrics | {"Environment/Episode Length": trajectory.length - 1})
        else:
            self._group_sums[trajectory.episode] = shared

    def add(self, trajectory: Trajectory, evaluated: Evaluated, entropy: float) -> None:
        sums = self._sums.pop(trajectory.episode, 0) + evaluated.rewards.sum(0, dtype=float)
        metrics = {"Policy/Entropy": entropy}
        for name, values in evaluated.estimates.items():
            metrics |= self._tagged(name, values[:-1].mean(axis=0))
        if trajectory.steps.is_last[-1]:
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

    def write(self, step: int, training: bool, more: Mapping[str, float]) -> None:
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
        self.say(f"Step: {step}. Time Elapsed: {elapsed:.3f} s. {outcome} {state}.{rating}")
        if self._files:
            board, metrics = self._files
            metrics.write(step, {key: value for key, value in scalars.items() if key != "step"})
            board.scalars(step, "", scalars)
            for name, values in self._histograms.items():
                board.histogram(step, f"{name}_hist", values)
        self._exact.clear()
        self._histograms.clear()

    def _tagged(self, what: str, values: np.ndarray) -> dict[str, float]:
        return {f"{tag} {what}": value for tag, value in zip(self._tags, values, strict=True)}
