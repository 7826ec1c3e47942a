"""Rows of stored episodes that replay leaves out. Their files stay as they are."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from dreamer_tf.agents.episode_files import Entry, Episode
from dreamer_tf.numerics.outliers import Poison


class RowsAside:
    """A row that is set aside splits its episode into stretches, each replayed as an episode."""

    def __init__(self) -> None:
        self._rows: dict[str, list[int]] = {}  # By file name, ascending.

    def add(self, poison: Poison, episodes: Iterable[tuple[Entry, Episode]]) -> list[str]:
        """Sets aside and names the rows with that reading, unless none would be left."""
        names = []
        for entry, episode in episodes:
            found = poison.rows_in(episode[poison.key]).tolist() if poison.key in episode else []
            rows = sorted({*found, *self._rows.get(entry.name, ())})
            if found and len(rows) < entry.rows:
                self._rows[entry.name] = rows
                reading = f"entry {poison.entry} of {poison.key}"
                names += [f"row {row} of the episode {entry.name}, for {reading}" for row in found]
        return names

    def sound_stretch(
        self, name: str, episode: Episode, rng: np.random.Generator
    ) -> tuple[str, Episode]:
        """The episode and its name, or else one of its stretches, in proportion to their rows."""
        if name not in self._rows:
            return name, episode
        edges = itertools.pairwise([-1, *self._rows[name], len(episode["reward"])])
        stretches = [(before + 1, after) for before, after in edges]
        lengths = np.array([stop - start for start, stop in stretches])
        start, stop = stretches[rng.choice(len(lengths), p=lengths / lengths.sum())]
        return f"{name}:{start}", {key: rows[start:stop] for key, rows in episode.items()}

    def state(self) -> dict[str, Any]:
        return {"rows": dict(self._rows)}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._rows = dict(state["rows"])
