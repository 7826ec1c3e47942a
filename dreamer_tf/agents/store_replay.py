"""What the replays that draw straight from the episode store share."""

from collections.abc import Mapping
from typing import Any

from dreamer_tf.agents.episodes import EpisodeCache
from dreamer_tf.numerics.outliers import Poison


class StoreReplay:
    """Sets rows aside in the store. They are its whole state."""

    _store: EpisodeCache

    def rotate(self, sampled_rows: int) -> None:
        self._store.rotate(sampled_rows)

    def set_aside(self, poison: Poison) -> list[str]:
        return self._store.aside.add(poison, self._store.loaded())

    def state(self) -> dict[str, Any]:
        return self._store.aside.state()

    def restore(self, state: Mapping[str, Any]) -> None:
        self._store.aside.restore(state)
