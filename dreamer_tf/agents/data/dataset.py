"""The episodes of all `--dataset` sources, which are read when they are needed."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Self

from dreamer_tf.agents.data.checks import checked
from dreamer_tf.agents.data.sources import Source
from dreamer_tf.agents.episode_files import Entry, Episode
from dreamer_tf.envs.spaces import Spaces

_HELD_OUT = 10  # One episode in so many.


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Implements `Episodes`."""

    entries: Sequence[Entry]
    _sources: Mapping[str, Source]
    _spaces: Spaces
    _action_repeat: int
    directory = "the dataset"

    @classmethod
    def of(
        cls,
        sources: Sequence[Source],
        spaces: Spaces,
        action_repeat: int,
        check_stop: Callable[[], None] = lambda: None,
        say: Callable[[str], None] = lambda _: None,
    ) -> Self:
        """Checks every episode, one at a time. One that two sources share counts once."""
        owners, entries = {name: source for source in sources for name in source.names}, []
        for number, (name, source) in enumerate(owners.items(), start=1):
            check_stop()
            rows = len(checked(source, name, spaces, action_repeat)["reward"])
            entries.append(Entry(number, name, rows))
        return cls(entries, owners, spaces, action_repeat)

    @property
    def rows(self) -> int:
        return sum(entry.rows for entry in self.entries)

    @property
    def steps(self) -> int:
        return (self.rows - len(self.entries)) * self._action_repeat

    def split(self) -> tuple[Self, Self]:
        """Those to learn from, and every tenth. No seed decides it, so that runs compare."""
        parts: tuple[list[Entry], list[Entry]] = [], []
        for entry in self.entries:
            parts[entry.number % _HELD_OUT == 0].append(entry)
        learnt, held_out = (dataclasses.replace(self, entries=part) for part in parts)
        return learnt, held_out

    def read(self, entry: Entry, keys: Sequence[str]) -> Episode:
        episode = checked(self._sources[entry.name], entry.name, self._spaces, self._action_repeat)
        return {key: episode[key] for key in keys}
