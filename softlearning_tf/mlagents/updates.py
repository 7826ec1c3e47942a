"""What the three trainers' schedules share: running updates, GAIL's experts, and cloning."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from dreamer_tf import seeds
from dreamer_tf.engine.driver import Work
from dreamer_tf.guard.recover.recovery import Guard
from dreamer_tf.replay.bounds import OutlierBounds
from dreamer_tf.runs.metrics import Means
from softlearning_tf.algorithms.parts.pool import NEXT_OBSERVATIONS, OBSERVATIONS, Arrays
from softlearning_tf.mlagents import demos
from softlearning_tf.mlagents.behavior import Behavior
from softlearning_tf.mlagents.config import BehaviorConfig
from softlearning_tf.mlagents.rows import (
    CLONING_RATE,
    DEMO,
    RATE,
    VALID,
    bounded,
    cut,
    without_filler,
)
from softlearning_tf.mlagents.values import Appraised

_LAST_RATE = 1e-10
_NO_REWARDS = np.zeros(1)


@dataclasses.dataclass
class Counters:
    """`step` counts the decisions that have reached the trainer. SAC's two counts start at 1."""

    step: int = 0
    decisions: int = 0
    sac_updates: int = 1
    signal_updates: int = 1
    summarized_at: int = 0
    saved_at: int = 0


class Schedule(Protocol):
    """Keeps a trainer's experience, and decides when to learn from it."""

    def start(self) -> None:
        """Called before training, once any stored state is loaded."""

    def add(self, appraised: Appraised, extras: Arrays) -> None:
        """`extras` are those of the trajectory's decisions."""

    def due(self, learns: bool) -> Work[None]:
        """Runs the updates that have fallen due. Unless it `learns`, they are not owed."""

    def experience(self, is_needed: bool) -> dict[str, Any]:
        """What a checkpoint holds of the experience. It `is_needed` for an exact resume."""

    def after_checkpoint(self, final: bool) -> None:
        """Follows a scheduled checkpoint, or the `final` one of a complete run."""

    def restore(self, state: Mapping[str, Any], with_experience: bool) -> None:
        """Takes a whole checkpoint, whose counters are already in place."""


class Updates:
    """Runs the gradient updates of one behaviour, and adds their metrics to `means`."""

    def __init__(
        self,
        config: BehaviorConfig,
        behavior: Behavior,
        guard: Guard,
        seed: int,
        means: Means,
        bounds: OutlierBounds,
    ) -> None:
        self._bounds = bounds
        self.config, self.behavior, self.guard, self.seed = config, behavior, guard, seed
        self.counters, self._means = Counters(), means
        self.has_modules = bool(config.reward_signals.on.keys() - {"extrinsic"})
        load = functools.cache(demos.load)  # Both may name the same files.
        self._experts, self.demos = (
            load(x.demo_path, x.demo_pairing, behavior, x.demo_image_order) if x else {}
            for x in (config.reward_signals.gail, config.behavioral_cloning)
        )

    @property
    def is_cloning(self) -> bool:
        cloning = self.config.behavioral_cloning
        return bool(cloning and not 0 < cloning.steps <= self.counters.step)

    def run(self, batches: Sequence[Arrays]) -> int:
        """Takes up to the learner's `most_together`, and returns how many it has tried."""
        batches = [bounded(batch, self._bounds) for batch in batches]
        extrinsic = self.config.reward_signals.extrinsic
        strength = extrinsic.strength if extrinsic else 0
        rewards = [batch.get("rewards", _NO_REWARDS) * strength for batch in batches]
        results = self.guard.update_all(batches, self.counters.step, rewards)
        for each in results:
            self._means.add({k if "/" in k else f"Guard/{k}": v for k, v in each.items()})
        return len(results)

    def draws(self, purpose: str, count: int, ahead: int) -> np.ndarray:
        """For the update that comes so many after the next."""
        return seeds.draws(count, self.seed, purpose, self.guard.learner.updates + ahead)

    def scheduled(self, first: float, last: float, course: str) -> np.ndarray:
        """A setting's present value. A `linear` one reaches `last` at `max_steps`."""
        return self._between(first, last, self.config.max_steps if course == "linear" else 0)

    def rate(self) -> Arrays:
        settings = self.config.hyperparameters
        first, course = settings.learning_rate, settings.learning_rate_schedule
        return {RATE: self.scheduled(first, min(first, _LAST_RATE), course)}

    def for_modules(self, batch: Arrays, ahead: int) -> Arrays:
        """What the reward modules learn from: the real rows of `batch`, and as many of experts."""
        read = OBSERVATIONS, NEXT_OBSERVATIONS, "actions", "dones", "rewards", VALID
        batch = without_filler({key: rows for key, rows in batch.items() if key.startswith(read)})
        if not self._experts:
            return batch
        rows = self.draws("expert", len(batch["dones"]), ahead) % len(self._experts["dones"])
        return batch | _demonstrated(self._experts, rows)

    def clone(self) -> None:
        """All passes over the demonstrations."""
        settings, cloning = self.config.hyperparameters, self.config.behavioral_cloning
        assert cloning
        learner, length = self.guard.learner, self.config.network_settings.sequence_length
        first = cloning.strength * settings.learning_rate
        rate = {CLONING_RATE: self._between(first, min(first, _LAST_RATE), cloning.steps)}
        rows, valid = cut(np.flatnonzero(self.demos["is_first"]), len(self.demos["dones"]), length)
        count = len(rows)
        size = min(max(1, (cloning.batch_size or settings.batch_size) // length), count)
        batches = min(count // size, cloning.samples_per_update // (size * length) or count)

        def batch(chosen: np.ndarray) -> Arrays:
            marks = {VALID: valid[chosen].ravel()} if length > 1 else {}
            return _demonstrated(self.demos, rows[chosen].ravel()) | marks | rate

        for _ in range(cloning.num_epoch or 3):
            order = seeds.generator(self.seed, "cloning", learner.updates).permutation(count)
            rest = order[: batches * size].reshape(batches, size)
            while len(some := rest[: learner.most_together]):
                rest = rest[self.run(list(map(batch, some))) :]

    def _between(self, first: float, last: float, end: int) -> np.ndarray:
        """In a line until step `end`. If that is 0, it stays at `first`."""
        share = min(self.counters.step / end, 1) if end else 0
        return np.array(first + share * (last - first), np.float32)


def _demonstrated(demonstrations: Arrays, rows: np.ndarray) -> Arrays:
    unused = "rewards", "is_first"
    return {DEMO + key: values[rows] for key, values in demonstrations.items() if key not in unused}
