"""The episodes of all `--dataset` sources, which are read when they are needed."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO, Any, Self

import numpy as np

from dreamer_tf.envs.spec import Spec
from dreamer_tf.errors import UsageError
from dreamer_tf.replay.bounds import OutlierBounds
from dreamer_tf.replay.datasets.checks import Rows, checked, is_boundary, unclear_ends
from dreamer_tf.replay.datasets.sources import Source, files_of
from dreamer_tf.replay.episode_files import RESERVED, Entry, Episode

_HELD_OUT = 10  # One episode in so many.

# An episode's rows in the file of its name, or with no source in the `_Unpacked` table.
_Place = tuple[Source | None, slice]


@dataclasses.dataclass(frozen=True)
class Dataset:
    """All checked episodes of a run's sources. It implements `Episodes`."""

    entries: Sequence[Entry]
    _places: Mapping[str, _Place]
    _unpacked: np.ndarray
    spec: Spec
    _action_repeat: int
    declared: Mapping[str, Any]
    directory = "the dataset"

    @classmethod
    def of(
        cls,
        sources: Sequence[Source],
        spec: Spec,
        action_repeat: int,
        check_stop: Callable[[], None] = lambda: None,
        say: Callable[[str], None] = lambda _: None,
    ) -> Self:
        """Checks every file, one at a time, and says how the ends of episodes were read."""
        places, real_ends, needs_done = dict[str, _Place](), 0, False
        boundaries, notices = set[str](), dict[str, str]()
        with contextlib.closing(_Unpacked()) as unpacked:
            for source, name in files_of(sources):
                check_stop()
                rows = Rows(source, name, spec.observations)
                arrays = checked(rows, spec, action_repeat)
                real_ends += sum(arrays["discount"][span.stop - 1] == 0 for span in rows.episodes)
                if rows.recorded.is_plain:
                    needs_done |= bool(unclear_ends(rows).any())
                    boundaries.update(rows.boundaries)
                    for key, notice in _surprises(rows, arrays["discount"]):
                        notices.setdefault(key, notice)
                if len(rows.episodes) == 1:
                    places[name] = source, rows.episodes[0]
                    continue
                for span in rows.episodes:
                    place = unpacked.add({key: array[span] for key, array in arrays.items()})
                    places[f"{name}, from row {span.start}"] = None, place
            table = unpacked.table()
        if any(source.done for source in sources) and not needs_done:
            say("--dataset_done has no effect, since no file leaves open what its done means.")
        if boundaries:
            kinds = f"Real ends: {real_ends}. Time limits: {len(places) - real_ends}."
            say(f"Episodes are marked by {', '.join(sorted(boundaries))}. {kinds}")
        for notice in notices.values():
            say(notice)
        entries = [
            Entry(number, name, span.stop - span.start)
            for number, (name, (_, span)) in enumerate(places.items(), start=1)
        ]
        declared = {key: x for source in sources for key, x in source.declared.items()}
        return cls(entries, places, table, spec, action_repeat, declared)

    @property
    def rows(self) -> int:
        return sum(entry.rows for entry in self.entries)

    @property
    def steps(self) -> int:
        return (self.rows - len(self.entries)) * self._action_repeat

    def split(self) -> tuple[Self, Self]:
        """Returns the training and held-out episodes. Every tenth is held out, for any seed."""
        learnt = [entry for entry in self.entries if entry.number % _HELD_OUT]
        others = [entry for entry in self.entries if not entry.number % _HELD_OUT]
        return dataclasses.replace(self, entries=learnt), dataclasses.replace(self, entries=others)

    def fit(self, bounds: OutlierBounds, keys: Sequence[str]) -> None:
        """Adds the episodes to the bounds, and then names the outliers among them all."""
        extremes = []
        for entry in self.entries:
            bounds.add(episode := self.read(entry, keys))
            extremes.append({key: np.abs(rows).max(axis=0) for key, rows in episode.items()})
        for entry, largest in zip(self.entries, extremes, strict=True):
            if any(bounds.bounded(key, x) is not x for key, x in largest.items()):
                bounds.name_outliers(self.read(entry, keys), entry.name)

    def read(self, entry: Entry, keys: Sequence[str]) -> Episode:
        source, span = self._places[entry.name]
        if not source:
            return {key: np.array(self._unpacked[key][span]) for key in keys}
        rows = Rows(source, entry.name, self.spec.observations)
        arrays = checked(rows, self.spec, self._action_repeat)
        return {key: arrays[key][span] for key in keys}


class _Unpacked:
    """The checked rows of files with several episodes, in a temporary file that has no name.

    Replay reads episodes in any order, and a compressed file can only be read from its start.
    """

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._row, self._count = np.dtype([]), 0

    def add(self, episode: Episode) -> slice:
        """Returns the episode's rows in the table."""
        self._row = np.dtype([(key, x.dtype, x.shape[1:]) for key, x in episode.items()])
        records = np.rec.fromarrays(list(episode.values()), self._row)
        try:
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            self._file.write(records.tobytes())
            self._file.flush()
        except OSError as error:
            problem = f"Cannot unpack the dataset into {tempfile.gettempdir()}: {error.strerror}"
            raise UsageError(f"{problem}. Set TMPDIR to a folder with more room.") from None
        self._count += len(records)
        return slice(self._count - len(records), self._count)

    def table(self) -> np.ndarray:
        """Maps the file as one record for each row. The array outlives `close`."""
        return np.memmap(self._file, self._row, "r") if self._file else np.empty(0)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # `add` has named it.
            if self._file:
                self._file.close()


def _surprises(rows: Rows, discounts: np.ndarray) -> Iterator[tuple[str, str]]:
    """Yields each key of a plain file that is read otherwise than one may expect, with a notice."""
    for key in filter(is_boundary, rows.recorded.arrays):
        if key not in (*rows.boundaries, *RESERVED):
            yield key, f"{key} is an observation, so it splits no file and ends none."
    for value in discounts[discounts % 1 != 0][:1]:
        yield "discount", f"{rows.name} has a discount of {value:g}, which multiplies --discount."
