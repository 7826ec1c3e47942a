"""SAC's replay buffer, and its schedule of updates."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from dreamer_tf import seeds
from dreamer_tf.engine.driver import Work
from dreamer_tf.engine.updates import run_updates
from dreamer_tf.errors import UsageError
from dreamer_tf.runs import checkpoints, storage
from softlearning_tf.algorithms import pool as pools
from softlearning_tf.algorithms.pool import NEXT_OBSERVATIONS, OBSERVATIONS, Arrays
from softlearning_tf.mlagents.agent import Evaluated
from softlearning_tf.mlagents.config import BehaviorConfig, SACSettings
from softlearning_tf.mlagents.rows import MEMORIES, RATE, VALID, row_bytes, sequences
from softlearning_tf.mlagents.trainer import BehaviorTrainer


class SACTrainer(BehaviorTrainer):
    """Trains SAC. With memory, each sequence is an episode of the pool, stored with no padding."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        settings = self.config.hyperparameters
        assert isinstance(settings, SACSettings)
        self._settings, self._network = settings, self.config.network_settings
        self.pool = pools.ReplayPool(settings.buffer_size)
        self._archive = pools.PoolArchive(self.pool)

    def start(self) -> None:
        if self.is_training:
            row = row_bytes(self.spec) * (1 + 1 / self.config.time_horizon)
            row += 8 * self._network.memory_size
            self.pool.require_memory(row, self.config.max_steps, "buffer_size")
        super().start()

    def add(self, evaluated: Evaluated, extras: Arrays) -> None:
        pool, rows, count = self.pool, dict(evaluated.rows), len(evaluated.rewards)
        seen = {
            k: np.concatenate([rows.pop(OBSERVATIONS + k), rows.pop(NEXT_OBSERVATIONS + k)[-1:]])
            for k in self.spec.observations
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

    def due_updates(self) -> Work[None]:
        counters, learns = self.counters, self.is_training
        if learns and self.pool.size < self._settings.batch_size:
            return
        first, sac_period, signal_period = _periods(self.config)
        while count := _earned(self.step - first, counters.sac_updates, sac_period):
            if not learns:
                counters.sac_updates += count
                break
            yield "updating"
            count = 1 if self.is_cloning else count  # Cloning follows each update.
            yield from run_updates(self.learner, count, self._for_sac, self._counted)
            if self.is_cloning:
                self.clone()
        count = _earned(self.step - first, counters.signal_updates, signal_period)
        if count and learns and self.agent.signals.learnt:
            yield "updating"
            yield from run_updates(self.learner, count, self._for_modules, self._counted)
        else:
            counters.signal_updates += count

    def experience(self, is_needed: bool, is_complete: bool = False) -> dict[str, Any]:
        """Writes the buffer's new rows if they are needed, or if earlier ones were written."""
        if not is_complete and (is_needed or self._archive.has_chunks):
            with self._sparing_the_weights():
                chunks = self._archive.save(self.files.path)
                return {"replay": chunks, "replay_size": self.pool.size}
        return {"replay": None}

    def after_checkpoint(self, final: bool) -> None:
        if self._settings.save_replay_buffer:
            stored = {"step": self.step, "pool": self.pool.since(0)}
            with self._sparing_the_weights():
                checkpoints.write(self.files.replay, stored)
        if final:
            pools.remove_chunks(self.files.path)

    def restore_experience(self, state: Mapping[str, Any], is_usable: bool) -> None:
        if is_usable:
            self._load(state)
        first, *periods = schedule = _periods(self.config)
        if schedule != _periods(BehaviorConfig.model_validate(state["config"])):
            # The new one counts from here. It neither owes updates, nor is it ahead.
            counts = (max(1, math.ceil((self.step - first) / period)) for period in periods)
            self.counters.sac_updates, self.counters.signal_updates = counts

    def _counted(self, batches: Sequence[Arrays]) -> list[dict[str, Any]]:
        """Runs the updates, and counts them at once, so that a checkpoint has the right count."""
        results = self.update(batches)
        if RATE in batches[0]:
            self.counters.sac_updates += len(results)
        else:
            self.counters.signal_updates += len(results)
        return results

    def _for_sac(self, number: int) -> Arrays:
        return self._sample(number) | self.rate()

    def _for_modules(self, number: int) -> Arrays:
        return self.demos.for_modules(self._sample(number), number)

    def _sample(self, number: int) -> Arrays:
        length = self._network.sequence_length
        draws = seeds.draws(self._settings.batch_size // length, self.seed, "replay", number)
        if not self._network.memory:
            return self.pool.sample(draws)
        rows, valid = sequences(*self.pool.sample_episodes(draws), length)
        return self.pool.take(rows.ravel()) | {VALID: valid.ravel()}

    @contextlib.contextmanager
    def _sparing_the_weights(self) -> Iterator[None]:
        """Warns of a replay buffer that cannot be saved, which must not cost the checkpoint."""
        try:
            yield
        except (OSError, MemoryError) as error:
            self.log.warn(f"The weights are saved, but not the replay buffer ({error!r}).")

    def _load(self, state: Mapping[str, Any]) -> None:
        if state["replay"] is not None:
            for problem in self._archive.load(self.files.path, state["replay"]):
                self.log.warn(problem)
            return self.pool.keep_newest(state["replay_size"])
        if not (path := self.files.replay).exists():
            return self.log.say("There is no saved replay buffer, so it starts empty.")
        try:
            stored = checkpoints.read(path)
        except storage.DamagedFile as error:
            raise UsageError(
                f"{path} is damaged ({error}). Remove it to resume without it."
            ) from None
        self.pool.extend(stored["pool"])
        if stored["step"] != self.step:
            self.log.warn(f"The replay buffer is that of step {stored['step']}, not {self.step}.")


def _periods(config: BehaviorConfig) -> tuple[int, float, float]:
    """Returns the first step with updates, and the steps per SAC and per reward module update."""
    settings = config.hyperparameters
    assert isinstance(settings, SACSettings)
    period = settings.steps_per_update
    return settings.buffer_init_steps, period, settings.reward_signal_steps_per_update or period


def _earned(steps: int, updates: int, period: float) -> int:
    """Returns how many updates are due after `steps`, beyond the `updates` so far."""
    return next(more for more in itertools.count() if steps / (updates + more) <= period)
