"""Divides replay memory and batches between a run's own episodes and a dataset."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dreamer_tf.engine.loop.config import LoopConfig
from dreamer_tf.engine.loop.method import Batch, Replay
from dreamer_tf.envs.spec import Spec
from dreamer_tf.replay.bounds import OutlierBounds
from dreamer_tf.replay.datasets.dataset import Dataset
from dreamer_tf.replay.episode_files import EpisodeFiles, field
from dreamer_tf.replay.episodes import EpisodeCache, EpisodeStore


class Budget:
    """Shares a run's replay memory among its stores, and gives them all the run's `bounds`."""

    def __init__(
        self, config: LoopConfig, spec: Spec, memory: float, bounds: OutlierBounds
    ) -> None:
        self.bounds = bounds
        self._config, self._total, self._left = config, memory, 1.0
        self._keys = list(map(field, spec.observations))
        seen = spec.observations.values()
        self._row = sum(x.prepared_bytes for x in seen) + 4 * (spec.actions.size + 2)

    def cache_of(self, dataset: Dataset, share: float) -> EpisodeCache:
        """Opens a dataset in up to `share` of the memory. It rotates through what does not fit."""
        rows, _ = self._config.replay_rows(share * self._total, self._row)
        self._left -= share * min(1, dataset.rows / max(rows, 1))
        rows = min(rows, dataset.rows)
        return EpisodeCache(dataset, self._keys, rows, self._config.seed, bounds=self.bounds)

    def store_of(self, files: EpisodeFiles) -> EpisodeStore:
        """Opens the run's own episodes in the rest of the memory."""
        rows, newest = self._config.replay_rows(self._left * self._total, self._row)
        return EpisodeStore(files, self._keys, rows, self._config.seed, newest, self.bounds)


class Mixture:
    """Draws a `share` of each batch from a dataset, or all of it until the run has episodes."""

    def __init__(self, own: Replay, recorded: Replay, batch_size: int, share: float) -> None:
        self._own, self._recorded, self._size = own, recorded, batch_size
        self._wanted = max(round(share * batch_size), share > 0)

    def sample(self, rng: np.random.Generator) -> Batch:
        parts = [replay.sample(rng, rows.stop - rows.start) for replay, rows in self._parts()]
        return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}

    def rotate(self, sampled_rows: int) -> None:
        for replay, rows in self._parts():
            replay.rotate(sampled_rows * (rows.stop - rows.start) // self._size)

    def refresh(self, results: Mapping[str, Any]) -> None:
        for replay, rows in self._parts():
            replay.refresh({name: x[rows] if np.ndim(x) else x for name, x in results.items()})

    def _parts(self) -> list[tuple[Replay, slice]]:
        """Returns each replay's rows of a batch. They only change when an episode is added."""
        edge = self._wanted if self._own.can_sample else self._size
        parts = (self._recorded, slice(0, edge)), (self._own, slice(edge, self._size))
        return [(replay, rows) for replay, rows in parts if rows.stop > rows.start]
