"""DreamerV3's replay: windows that run across the ends of episodes, each with a stored context."""

import collections
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from dreamer_tf.engine.loop.method import Batch
from dreamer_tf.envs.steps import OpenEpisodes, Steps, grown
from dreamer_tf.replay.episode_files import Episode, episode_of
from dreamer_tf.replay.episodes import EpisodeCache, StoreReplay

_MOST_QUEUED = 1024  # Windows; more pile up only if less is replayed than collected.
# A row's place is its episode's start, a multiple of `_SPAN`, plus its time in that episode.
_PLACE, _SPAN = "replay/place", 2**32


class StreamReplay(StoreReplay):
    """Batches `[batch_size, length, ...]`, with the latent of the row before as `replay/context`,
    a name that no observation's field can have.

    Each environment's newest rows come first, once. The rest start at a uniformly drawn row, of a
    stored or an open episode, and where a stored one ends, another is drawn to follow it. Latents
    are kept in float16, for as many rows as the store holds. A window without one starts afresh.

    Args:
        in_pairs: Whether every second batch continues the one before, and so has its latents.
    """

    def __init__(
        self,
        store: EpisodeCache,
        batch_size: int,
        length: int,
        latent_size: int,
        in_pairs: bool = False,
    ) -> None:
        self._store, self._batch_size, self._size = store, batch_size, length + 1
        self._latent_size, self._in_pairs = latent_size, in_pairs
        # By environment: its open episode, and its rows that no queued window holds yet.
        self._open, self._unqueued = OpenEpisodes(), OpenEpisodes()
        self._starts = np.zeros(0, np.int64)
        self._firsts: Steps | None = None  # They count once an action has followed them.
        self._queue = collections.deque[Episode](maxlen=None if in_pairs else _MOST_QUEUED)
        self._new_starts = itertools.count(0, _SPAN)
        self._stored_starts = collections.defaultdict[str, int](self._new_starts.__next__)
        self._latents = collections.OrderedDict[int, bytes]()  # By place.
        self._lent = collections.deque[np.ndarray]()  # The places of each batch under way.

    @property
    def rows(self) -> int:
        return self._store.transitions + self._store.count + int(self._open.counts.sum())

    @property
    def can_sample(self) -> bool:
        return self._store.count > 0 or bool((self._open.counts >= self._size).any())

    def add(self, steps: Steps, state: Any) -> None:
        if steps.is_first[0]:
            self._firsts = steps
            return
        windows = []
        if self._firsts and (firsts := self._firsts[np.isin(self._firsts.id, steps.id)]):
            self._starts = grown(self._starts, firsts.id.max() + 1)
            for id in firsts.id.tolist():
                self._starts[id] = next(self._new_starts)
                self._open.drop(id)  # The rows of a lost episode.
            windows += self._append(firsts, self._starts[firsts.id])
        self._firsts, places = None, self._starts[steps.id] + self._open.counts[steps.id]
        windows += self._append(steps, places)
        self._queue.extend(window for _, window in sorted(windows, key=lambda pair: pair[0]))
        if state is not None:  # It follows the row on which each has just acted.
            self._keep(places - 1, np.asarray(state)[steps.id, : self._latent_size])

    def add_episode(self, id: int, name: str, episode: Episode) -> None:
        self._stored_starts[name] = int(self._starts[id])
        self._open.drop(id)

    def sample(self, rng: np.random.Generator, count: int = 0) -> Batch:
        count, size = count or self._batch_size, self._size
        if self._in_pairs and not self._queue:
            self._latents.clear()  # They are of older weights.
            pairs = [self._drawn(rng, 2 * size - 1) for _ in range(count)]
            for half in (slice(size), slice(-size, None)):
                self._queue.extend({key: x[half] for key, x in pair.items()} for pair in pairs)
        windows = [
            self._queue.popleft() if self._queue else self._drawn(rng, size) for _ in range(count)
        ]
        places = np.stack([window[_PLACE] for window in windows])
        self._lent.append(places[:, 1:].ravel())
        batch = {key: np.stack([window[key][1:] for window in windows]) for key in self._store.keys}
        batch = self._store.bounds.apply(batch)
        is_first = places[:, 1:] % _SPAN == 0
        is_terminal = batch["discount"] == 0
        is_last = is_terminal | np.pad(is_first[:, 1:], [(0, 0), (0, 1)])
        context = np.zeros((len(windows), self._latent_size), np.float32)
        for row, place in enumerate(places[:, 0].tolist()):
            if latent := self._latents.get(place):
                context[row] = np.frombuffer(latent, np.float16)
            else:
                is_first[row, 0] = True
        return batch | {"is_first": is_first, "is_last": is_last, "replay/context": context}

    def refresh(self, results: Mapping[str, Any]) -> None:
        places = self._lent.popleft()
        if results:
            self._keep(places, results["latents"].reshape(len(places), -1))

    def _append(self, steps: Steps, places: np.ndarray) -> list[tuple[int, Episode]]:
        """Adds a row to each open episode, and returns the windows that it completes, by id."""
        stored = episode_of(steps)
        rows = {key: stored[key] for key in self._store.keys} | {_PLACE: places}
        self._open.add(steps.id, rows)
        self._unqueued.add(steps.id, rows)
        full = steps.id[self._unqueued.counts[steps.id] == self._size]
        windows = [(id, self._unqueued.read(id)) for id in full.tolist()]
        for id, _ in windows:
            self._unqueued.drop(id)
        return windows

    def _keep(self, places: np.ndarray, latents: np.ndarray) -> None:
        for place, latent in zip(places.tolist(), latents.astype(np.float16), strict=True):
            self._latents[place] = latent.tobytes()
            self._latents.move_to_end(place)
        while len(self._latents) > self._store.capacity:
            self._latents.popitem(last=False)

    def _drawn(self, rng: np.random.Generator, size: int) -> Episode:
        counts = np.maximum(0, self._open.counts - size + 1)  # Windows in open episodes.
        ends = counts.cumsum()
        start = int(rng.integers(counts.sum() + self._store.reach))
        if (id := int(ends.searchsorted(start, "right"))) < len(counts):
            start -= ends[id] - counts[id]
            return self._open.read(id, start, start + size)

        parts: list[Episode] = []
        while missing := size - sum(len(part[_PLACE]) for part in parts):
            name, episode = self._store.draw(rng, by_length=not parts)
            rows = len(episode["reward"])
            start = 0 if parts else int(rng.integers(rows))
            places = self._stored_starts[name] + np.arange(start, min(rows, start + missing))
            part = {key: array[start : start + missing] for key, array in episode.items()}
            parts.append(part | {_PLACE: places})
        return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
