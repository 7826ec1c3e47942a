"""SAC's replay buffer, and its updates for every so many steps."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from dreamer_tf.engine.driver import Work
from dreamer_tf.errors import UsageError
from dreamer_tf.runs import checkpoints, storage
from softlearning_tf.algorithms.parts import archive
from softlearning_tf.algorithms.parts.pool import (
    NEXT_OBSERVATIONS,
    OBSERVATIONS,
    Arrays,
    ReplayPool,
)
from softlearning_tf.mlagents.config import BehaviorConfig, Hyperparameters, SACSettings
from softlearning_tf.mlagents.results import BehaviorFiles
from softlearning_tf.mlagents.rows import MEMORIES, VALID, sequences
from softlearning_tf.mlagents.summaries import BehaviorLogger
from softlearning_tf.mlagents.updates import Updates
from softlearning_tf.mlagents.values import Appraised


class Replay:
    """A `Schedule`. With memory, each sequence is an episode of the pool, stored with no filler."""

    def __init__(self, updates: Updates, files: BehaviorFiles, voice: BehaviorLogger) -> None:
        settings = updates.config.hyperparameters
        assert isinstance(settings, SACSettings)
        self._updates, self._settings, self._files, self._voice = updates, settings, files, voice
        self._network = updates.config.network_settings
        self.pool = ReplayPool(settings.buffer_size)
        self._archive = archive.PoolArchive(self.pool)

    def start(self) -> None:
        sensors, horizon = self._updates.behavior.sensors, self._updates.config.time_horizon
        row = sum(math.prod(sensor.shape) * np.dtype(sensor.dtype).itemsize for sensor in sensors)
        row_bytes = row * (1 + 1 / horizon) + 8 * self._network.memory_size
        self.pool.warn_of_memory(row_bytes, "buffer_size", self._voice.warn)

    def add(self, appraised: Appraised, extras: Arrays) -> None:
        pool, rows, count = self.pool, dict(appraised.rows), len(appraised.rewards)
        seen = {
            key: np.concatenate(
                [rows.pop(OBSERVATIONS + key), rows.pop(NEXT_OBSERVATIONS + key)[-1:]]
            )
            for key in map(str, range(len(self._updates.behavior.sensors)))
        }
        rows |= {MEMORIES: extras[MEMORIES]} if self._network.memory else {}
        overflows = pool.size + count > pool.max_size
        length = self._network.sequence_length if self._network.memory else count
        for at in range(0, count, length):
            pool.add_episode(
                {key: values[at : at + length + 1] for key, values in seen.items()},
                {key: values[at : at + length] for key, values in rows.items()},
            )
        if overflows:
            pool.keep_newest(max(self._settings.batch_size, int(0.8 * pool.max_size)))

    def due(self, learns: bool) -> Work[None]:
        updates, counters = self._updates, self._updates.counters
        if learns and self.pool.size < self._settings.batch_size:
            return
        first, sac_period, signal_period = _periods(self._settings)
        steps, most = counters.step - first, updates.guard.learner.most_together
        while count := _due(steps, counters.sac_updates, sac_period, most):
            if learns:
                yield "updating"
                count = self._update(count)
            counters.sac_updates += count
        while count := _due(steps, counters.signal_updates, signal_period, most):
            if learns and updates.has_modules:
                yield "updating"
                batches = [updates.for_modules(self._sample(n), n) for n in range(count)]
                count = updates.run(batches)
            counters.signal_updates += count

    def experience(self, is_needed: bool) -> dict[str, Any]:
        """Writes the new rows. Once it has written some, that is cheap enough to go on with."""
        if is_needed or self._archive.has_chunks:
            with self._sparing_the_weights():
                return {
                    "replay": self._archive.save(self._files.path),
                    "replay_size": self.pool.size,
                }
        return {}

    def after_checkpoint(self, final: bool) -> None:
        if self._settings.save_replay_buffer:
            stored = {"step": self._updates.counters.step, "pool": self.pool.since(0)}
            with self._sparing_the_weights():
                checkpoints.write(self._files.replay, stored)
        if final:
            archive.remove_chunks(self._files.path)

    def restore(self, state: Mapping[str, Any], with_experience: bool) -> None:
        if with_experience:
            self._load(state)
        before = BehaviorConfig.model_validate(state["config"]).hyperparameters
        if _periods(before) != (schedule := _periods(self._settings)):
            # The new one counts from here. It neither owes updates, nor is it ahead.
            (first, *periods), counters = schedule, self._updates.counters
            counts = (max(1, math.ceil((counters.step - first) / period)) for period in periods)
            counters.sac_updates, counters.signal_updates = counts

    def _update(self, count: int) -> int:
        """Returns how many of `count` it has tried. While it clones, that follows each one."""
        updates, rate = self._updates, self._updates.rate()
        batches = [self._sample(n) | rate for n in range(1 if updates.is_cloning else count)]
        tried = updates.run(batches)
        if updates.is_cloning:
            updates.clone()
        return tried

    def _sample(self, ahead: int) -> Arrays:
        length = self._network.sequence_length
        draws = self._updates.draws("replay", self._settings.batch_size // length, ahead)
        if not self._network.memory:
            return self.pool.sample(draws)
        rows, valid = sequences(*self.pool.sample_episodes(draws), length)
        return self.pool.take(rows.ravel()) | {VALID: valid.ravel()}

    @contextlib.contextmanager
    def _sparing_the_weights(self) -> Iterator[None]:
        """A replay buffer that cannot be saved must not cost the checkpoint."""
        try:
            yield
        except (OSError, MemoryError) as error:
            self._voice.warn(f"The weights are saved, but not the replay buffer ({error!r}).")

    def _load(self, state: Mapping[str, Any]) -> None:
        path, step = self._files.replay, state["counters"]["step"]
        if "replay" in state:
            for problem in self._archive.load(self._files.path, state["replay"]):
                self._voice.warn(problem)
            self.pool.keep_newest(state["replay_size"])
            return
        if not path.exists():
            self._voice.say("There is no saved replay buffer, so it fills anew.")
            return
        try:
            stored = checkpoints.read(path)
        except storage.DamagedFile as error:
            raise UsageError(f"{path} is damaged ({error}). Remove it to go on without.") from None
        self.pool.extend(stored["pool"])
        if stored["step"] != step:
            self._voice.warn(f"The replay buffer is that of step {stored['step']}, not {step}.")


def _periods(settings: Hyperparameters) -> tuple[int, float, float]:
    """The step at which updates begin, and the steps for each of SAC and of the reward modules."""
    assert isinstance(settings, SACSettings)
    period = settings.steps_per_update
    return settings.buffer_init_steps, period, settings.reward_signal_steps_per_update or period


def _due(steps: int, updates: int, period: float, most: int) -> int:
    """How many more updates so many steps have earned, up to `most`."""
    return sum(steps / (updates + more) > period for more in range(most))
