"""The episodes that replay draws from: all of them, or as many at a time as fit in memory."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from dreamer_tf import seeds
from dreamer_tf.envs.steps import Steps
from dreamer_tf.errors import RunError
from dreamer_tf.replay.bounds import OutlierBounds
from dreamer_tf.replay.episode_files import TRANSITION_KEYS, Episode, EpisodeFiles, Episodes
from dreamer_tf.replay.windows import NewestWindow, RotatingWindow

_DRAWS_PER_LOAD = 16  # Rows that are sampled for each one that is loaded.


class EpisodeCache:
    """Draws episodes, and loads each when it is first drawn.

    If not all fit, those in a `RotatingWindow` are drawn from, which moves on at a steady pace.

    Args:
        observation_keys: The fields to load. The files hold all.
        capacity: Rows to keep in memory. One episode always is, however long.
        newest: Whether to draw only from the newest that fit, instead.
        bounds: Clips the outliers in what is sampled.

    Attributes:
        count: The number of episodes.
        transitions: The number of actions in them.
        keys: The fields that `sample` returns.
        turn: The share of a whole rotation that has passed.
    """

    def __init__(
        self,
        files: Episodes,
        observation_keys: Sequence[str],
        capacity: float,
        seed: int,
        newest: bool = False,
        bounds: OutlierBounds | None = None,
    ) -> None:
        self.files, self.capacity, self._newest = files, capacity, newest
        self.keys = (*observation_keys, *TRANSITION_KEYS)
        self._usable = list(files.entries)
        self._rows = sum(entry.rows for entry in self._usable)
        self.count, self.transitions = len(self._usable), self._rows - len(self._usable)
        self._longest = max((entry.rows for entry in self._usable), default=0)
        self._loaded: dict[int, Episode] = {}  # By place in `_usable`.
        self._loaded_rows = 0
        self.bounds = bounds or OutlierBounds(0)
        self.turn = seeds.generator(seed, "rotation").uniform()
        self._window: NewestWindow | RotatingWindow | None = None

    @property
    def reach(self) -> int:
        """The number of rows that can be drawn, now or later in the rotation."""
        return int(min(self._rows, self.capacity)) if self._newest else self._rows

    def sample(self, rng: np.random.Generator) -> Episode:
        """Draws an episode, with its outliers clipped."""
        return self.bounds.apply(self.draw(rng)[1])

    def draw(self, rng: np.random.Generator, by_length: bool = False) -> tuple[str, Episode]:
        """Draws a raw episode, uniformly or by its length, and returns it after its file's name."""
        while self._usable:
            choices = self._choices()
            place = choices[int(rng.integers(len(choices)))]
            if by_length and rng.integers(self._longest) >= self._usable[place].rows:
                continue
            episode = self._loaded.get(place) or self.files.read(self._usable[place], self.keys)
            if episode:
                self._keep(place, episode)
                return self._usable[place].name, episode
            self._rows, self._window = self._rows - self._usable.pop(place).rows, None
            self._loaded = {i - (i > place): kept for i, kept in self._loaded.items()}
        raise RunError(
            f"No episode in {self.files.directory} can be read. Move them away to start afresh."
        )

    def rotate(self, sampled_rows: int) -> None:
        """Moves the window on by a batch's share, if the episodes do not all fit."""
        if self._rows > self.capacity and not self._newest:
            self.turn = (self.turn + sampled_rows / _DRAWS_PER_LOAD / self._rows) % 1
            if self._window is not None:
                self._unload(self._window.move_to(self.turn))

    def state(self) -> dict[str, Any]:
        return {"turn": self.turn}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.turn, self._window = state["turn"], None

    def _choices(self) -> range | NewestWindow | RotatingWindow:
        if self._rows <= self.capacity:
            return range(len(self._usable))
        if self._window is None:
            lengths = (entry.rows for entry in self._usable)
            if self._newest:
                self._window = NewestWindow(lengths, self.capacity)
            else:
                self._window = RotatingWindow(lengths, self.capacity, self.turn)
            self._unload(self._loaded.keys() - self._window.places())
        return self._window

    def _keep(self, place: int, episode: Episode) -> None:
        """Holds the episode in memory if it fits. If not, it is read again when it is drawn."""
        rows = self._loaded_rows + self._usable[place].rows
        if place not in self._loaded and (rows <= self.capacity or not self._loaded):
            self._loaded[place], self._loaded_rows = episode, rows

    def _unload(self, places: Iterable[int]) -> None:
        for place in places:
            if self._loaded.pop(place, None):
                self._loaded_rows -= self._usable[place].rows


class StoreReplay:
    """The part of a `Replay` that draws straight from the store."""

    _store: EpisodeCache

    def add(self, steps: Steps, state: Any) -> None:
        """Does nothing, since only finished episodes are replayed."""

    def add_episode(self, id: int, name: str, episode: Episode) -> None:
        """Does nothing, since the store has it."""

    def refresh(self, results: Mapping[str, Any]) -> None:
        """Does nothing, since an update changes no episode."""

    def rotate(self, sampled_rows: int) -> None:
        self._store.rotate(sampled_rows)

    def state(self) -> dict[str, Any]:
        return {}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Does nothing, since the store has all the state."""


class EpisodeStore(EpisodeCache):
    """A run's own episodes, to which it adds."""

    files: EpisodeFiles

    def add(self, episode: Episode) -> str:
        """Stores an episode, and returns its file's name."""
        entry = self.files.add(episode)
        self._usable.append(entry)
        self.count, self.transitions = self.count + 1, self.transitions + entry.rows - 1
        self._rows += entry.rows
        self._longest = max(self._longest, entry.rows)
        if self._rows <= self.capacity:
            self._keep(len(self._usable) - 1, {key: episode[key] for key in self.keys})
        elif self._window is not None:
            self._unload(self._window.add(entry.rows))
        return entry.name
