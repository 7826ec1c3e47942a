"""DreamerV3's replay: windows that run across the ends of episodes, each with a stored context."""

import collections
import dataclasses
import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dreamer_tf.engine.loop.method import Batch, Moves
from dreamer_tf.replay.episode_files import Episode
from dreamer_tf.replay.episodes import EpisodeCache, StoreReplay

_MOST_QUEUED = 1024  # Windows; more pile up only if less is replayed than collected.

_Place = tuple[Hashable, int]  # An episode, and a row in it.


class _Window(NamedTuple):
    places: list[_Place]
    arrays: Episode


@dataclasses.dataclass
class _Stream:
    """One environment's open episode, and its rows that no queued window holds yet."""

    key: Hashable = None
    rows: Sequence[Episode] = ()
    unqueued: list[tuple[_Place, Episode]] = dataclasses.field(default_factory=list)


class StreamReplay(StoreReplay):
    """Batches `[batch_size, length, ...]`, with the latent of the row before as `replay/context`,
    a name that no observation's field can have.

    Each environment's newest rows come first, once. The rest start at a uniformly drawn row, of a
    stored or an open episode, and where a stored one ends, another is drawn to follow it. Latents
    are kept in float16, for as many rows as the store holds. A window without one starts afresh.
    """

    def __init__(self, store: EpisodeCache, batch_size: int, length: int, latent_size: int) -> None:
        self._store, self._batch_size, self._size = store, batch_size, length + 1
        self._latent_size = latent_size
        self._streams = collections.defaultdict[int, _Stream](_Stream)
        self._queue = collections.deque[list[tuple[_Place, Episode]]](maxlen=_MOST_QUEUED)
        self._serials = itertools.count()
        self._keys: dict[str, Hashable] = {}  # By file name, those that episodes had while open.
        self._latents = collections.OrderedDict[_Place, bytes]()
        self._lent = collections.deque[list[_Place]]()  # The rows of each batch under way.

    @property
    def rows(self) -> int:
        opened = sum(len(stream.rows) for stream in self._streams.values())
        return self._store.transitions + self._store.count + opened

    @property
    def can_sample(self) -> bool:
        streams = self._streams.values()
        return self._store.count > 0 or any(len(s.rows) >= self._size for s in streams)

    def follow(self, moves: Moves) -> None:
        for index, rows in moves.episodes.items():
            stream, newest = self._streams[index], len(rows) - 1
            is_new = rows is not stream.rows
            if is_new:
                stream.key, stream.rows = next(self._serials), rows
            for t in range(newest - is_new, newest + 1):
                stream.unqueued.append(((stream.key, t), rows[t]))
                if len(stream.unqueued) == self._size:
                    self._queue.append(stream.unqueued)
                    stream.unqueued = []
        for index, (name, _) in moves.stored.items():
            self._keys[name], self._streams[index].rows = self._streams[index].key, ()
        if moves.state is not None:  # It follows the row on which each has just acted.
            places = [(self._streams[i].key, len(rows) - 2) for i, rows in moves.episodes.items()]
            self._keep(places, np.asarray(moves.state)[list(moves.episodes), : self._latent_size])

    def sample(self, rng: np.random.Generator, count: int = 0) -> Batch:
        windows = [
            self._stacked(self._queue.popleft()) if self._queue else self._drawn(rng)
            for _ in range(count or self._batch_size)
        ]
        self._lent.append([place for window in windows for place in window.places[1:]])
        batch = {key: np.stack([w.arrays[key][1:] for w in windows]) for key in self._store.keys}
        batch = self._store.bounds.apply(batch)
        is_first = np.array([[t == 0 for _, t in window.places[1:]] for window in windows])
        is_terminal = batch["discount"] == 0
        is_last = is_terminal | np.pad(is_first[:, 1:], [(0, 0), (0, 1)])
        context = np.zeros((len(windows), self._latent_size), np.float32)
        for row, window in enumerate(windows):
            if latent := self._latents.get(window.places[0]):
                context[row] = np.frombuffer(latent, np.float16)
            else:
                is_first[row, 0] = True
        return batch | {"is_first": is_first, "is_last": is_last, "replay/context": context}

    def refresh(self, results: Mapping[str, Any]) -> None:
        places = self._lent.popleft()
        if results:
            self._keep(places, results["latents"].reshape(len(places), -1))

    def _keep(self, places: Sequence[_Place], latents: np.ndarray) -> None:
        for place, latent in zip(places, latents.astype(np.float16), strict=True):
            self._latents[place] = latent.tobytes()
            self._latents.move_to_end(place)
        while len(self._latents) > self._store.capacity:
            self._latents.popitem(last=False)

    def _drawn(self, rng: np.random.Generator) -> _Window:
        streams, size = self._streams.values(), self._size
        counts = [max(0, len(stream.rows) - size + 1) for stream in streams]
        start = int(rng.integers(sum(counts) + self._store.reach))
        for stream, count in zip(streams, counts, strict=True):
            if start < count:
                times = range(start, start + size)
                return self._stacked([((stream.key, t), stream.rows[t]) for t in times])
            start -= count

        places: list[_Place] = []
        parts: list[Episode] = []
        while missing := size - len(places):
            name, episode = self._store.draw(rng, by_length=not parts)
            rows, key = len(episode["reward"]), self._keys.get(name, name)
            start = 0 if parts else int(rng.integers(rows))
            places += [(key, t) for t in range(start, min(rows, start + missing))]
            parts.append({k: array[start : start + missing] for k, array in episode.items()})
        return _Window(places, {k: np.concatenate([part[k] for part in parts]) for k in parts[0]})

    def _stacked(self, rows: Sequence[tuple[_Place, Episode]]) -> _Window:
        arrays = {key: np.array([row[key] for _, row in rows]) for key in self._store.keys}
        return _Window([place for place, _ in rows], arrays)
