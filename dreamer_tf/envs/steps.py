"""Steps as arrays with one row for each agent, and the episodes that they are joined into."""

import dataclasses
import functools
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

Info = Mapping[str, Any]

_NOT_FOR_LOGS = ("discount", "TimeLimit.truncated")
_LARGEST = 3e38  # TensorBoard takes float32.
_NUMBERS = (int, float, np.bool_, np.integer, np.floating)


@dataclasses.dataclass(slots=True)
class Steps:
    """A batch of steps as arrays `[N, ...]`: one row for each agent, or one episode in order.

    As in episode files, a row holds an observation with the action and the reward that led to it.
    Unless it is the last or is lost, it awaits an action. Indexing selects rows. Nobody writes
    into the arrays, so they may be shared.

    Attributes:
        id: The agent's number, which is small, since tables are indexed by it. Another agent may
            have it once the episode has ended.
        action: As the policy gave it. A first row has zeros.
        reward: float64, as the environment gave it.
        discount: float64: the environment's own, or else 0 on termination.
        is_terminal: Whether the episode has terminated, rather than been truncated.
        is_lost: Whether the row only says that the episode cannot go on. With `is_flawed`, the
            episode is truncated at the row before. Without it, the episode is dropped.
        is_flawed: Whether a value was not finite. Only an evaluation goes on from there, with the
            last finite observation and the reward as it came.
        info: Objects `[N]`: a mapping of what is kept of each `info`.
        extras: A system's own columns.
    """

    id: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    discount: np.ndarray
    is_first: np.ndarray
    is_last: np.ndarray
    is_terminal: np.ndarray
    is_lost: np.ndarray
    is_flawed: np.ndarray
    info: np.ndarray
    observation: dict[str, np.ndarray]
    extras: dict[str, np.ndarray]

    @classmethod
    def of(cls, ids: Any, observation: dict[str, np.ndarray], **columns: Any) -> "Steps":
        """Builds steps. Unless given, no flag is set, the reward is 0 and the discount 1."""
        given: dict[str, Any] = {
            "id": np.asarray(ids, np.int64),
            "observation": observation,
            "extras": {},
        }
        return cls(**_defaults(len(ids)) | given | columns)

    @classmethod
    def concatenate(cls, parts: Sequence["Steps"]) -> "Steps":
        if len(parts) == 1:
            return parts[0]
        columns = [part.columns() for part in parts]
        return cls.from_columns({k: np.concatenate([c[k] for c in columns]) for k in columns[0]})

    @classmethod
    def from_columns(cls, columns: Mapping[Any, np.ndarray]) -> "Steps":
        fields: dict[str, Any] = {"observation": {}, "extras": {}}
        for key, column in columns.items():
            if isinstance(key, str):
                fields[key] = column
            else:
                fields[key[0]][key[1]] = column
        return cls(**fields)

    def columns(self) -> dict[Any, np.ndarray]:
        """Returns every array by its field's name, or by a pair such as `("observation", key)`."""
        columns: dict[Any, np.ndarray] = dict(zip(_PLAIN_FIELDS, _plain(self), strict=False))
        for key, column in self.observation.items():
            columns["observation", key] = column
        for key, column in self.extras.items():
            columns["extras", key] = column
        return columns

    def replace(self, **columns: Any) -> "Steps":
        return dataclasses.replace(self, **columns)

    def __len__(self) -> int:
        return len(self.id)

    def __getitem__(self, rows: slice | np.ndarray) -> "Steps":
        return Steps.from_columns({key: x[rows] for key, x in self.columns().items()})


_PLAIN_FIELDS = [field.name for field in dataclasses.fields(Steps)][:-2]
_plain = operator.attrgetter(*_PLAIN_FIELDS)


class Trajectory(NamedTuple):
    """An episode, or a part of one.

    Attributes:
        episode: Its number in the order in which episodes began. Its other parts share it.
        steps: `T + 1` rows for `T` actions. The last row of a part is the first of the next.
        score, length: The return and the actions of the whole episode so far. Every return that a
            run shows is this sum of the environment's own rewards.
        is_cut: Whether a value that was not finite ended the episode after its last row.
    """

    id: int
    episode: int
    steps: Steps
    score: float
    length: int
    is_cut: bool = False

    @property
    def has_score(self) -> bool:
        """False if the episode was cut short, or a reward was not finite."""
        return not self.is_cut and math.isfinite(self.score)

    @property
    def info(self) -> dict[str, float]:
        """The last finite value of each scalar in the `info` of its steps."""
        infos = map(scalars_of, filter(None, self.steps.info))
        return {key: value for info in infos for key, value in info.items()}


class OpenEpisodes:
    """The rows of the episodes under way. They share one table, which grows to their peak sum.

    Batches enter the table together when it is next read, since NumPy is slow on a single row.
    """

    def __init__(self) -> None:
        self._pending: list[tuple[np.ndarray, Mapping[Any, np.ndarray]]] = []
        self._columns: dict[Any, np.ndarray] = {}
        self._counts, self._longest = np.zeros(0, int), 0
        self._places = np.zeros((0, 1), int)  # By id and time, a row of the columns.
        self._free, self._used = np.zeros(0, int), 0  # `_free[_used:]` are the unused rows.

    @property
    def counts(self) -> np.ndarray:
        """By id, the rows that are held."""
        if self._pending:
            self._enter(*zip(*self._pending, strict=True))
            self._pending = []
        return self._counts

    @property
    def most_rows(self) -> int:
        """An upper bound on `counts`, for which no batch needs to enter the table."""
        return self._longest + len(self._pending)

    def add(self, ids: np.ndarray, columns: Mapping[Any, np.ndarray]) -> None:
        """Appends a row to the episode of each id. Every call must have the same keys."""
        self._pending.append((ids, columns))

    def read(self, id: int, start: int = 0, stop: int | None = None) -> dict[Any, np.ndarray]:
        """Returns a copy of an episode's rows."""
        count = self.counts[id]
        places = self._places[id, :count][start:stop]
        return {key: column.take(places, 0) for key, column in self._columns.items()}

    def drop(self, id: int, keeps_last: bool = False) -> None:
        """Frees an episode's rows, or all but the newest."""
        if id < len(self.counts):
            count = int(self._counts[id]) - keeps_last
            self._used -= count
            self._free[self._used : self._used + count] = self._places[id, :count]
            self._places[id, 0], self._counts[id] = self._places[id, count * keeps_last], keeps_last

    def _enter(self, batch_ids: Sequence[np.ndarray], batches: Sequence[Mapping[Any, Any]]) -> None:
        ids = np.concatenate(batch_ids)
        order, added = ids.argsort(kind="stable"), np.bincount(ids, minlength=len(self._counts))
        self._counts = grown(self._counts, len(added)) + added
        # In that order, the rows of an id lie together, and the last of them is its newest.
        ids = ids[order]
        times = np.arange(len(ids)) + (self._counts - added.cumsum())[ids]
        (size, span), longest = self._places.shape, self._counts.max()
        self._longest = int(longest)
        if len(added) > size or longest > span:
            self._places = np.pad(
                self._places, [(0, len(added) - size), (0, longest * (longest > span))]
            )
        start, self._used = self._used, self._used + len(ids)
        if self._used > len(self._free):
            self._free = np.append(self._free, np.arange(len(self._free), 2 * self._used))
            self._columns = {key: grown(x, len(self._free)) for key, x in self._columns.items()}
        places = self._free[start : self._used]
        self._places[ids, times] = places[order]
        self._write(places, {key: np.concatenate([x[key] for x in batches]) for key in batches[0]})

    def _write(self, places: np.ndarray, columns: Mapping[Any, np.ndarray]) -> None:
        for key, values in columns.items():
            if (column := self._columns.get(key)) is None:
                column = np.zeros((len(self._free), *values.shape[1:]), values.dtype)
                self._columns[key] = column
            elif column.dtype is not values.dtype:  # Some give integers first, and then floats.
                wider = np.promote_types(column.dtype, values.dtype)
                column = self._columns[key] = column.astype(wider, copy=False)
            column[places] = values


def has_any(flags: np.ndarray) -> bool:
    """Returns `flags.any()` for booleans, at a twentieth of its cost on a few."""
    return 1 in flags.tobytes()


def grown(table: np.ndarray, rows: int) -> np.ndarray:
    """Returns `table` with zeros added, if it has fewer `rows`."""
    if len(table) >= rows:
        return table
    larger = np.zeros((rows, *table.shape[1:]), table.dtype)
    larger[: len(table)] = table
    return larger


def objects(items: Iterable[Any]) -> np.ndarray:
    """Returns the items as an array `[N]` of objects, whatever they hold."""
    return np.fromiter(items, object)


def scalars_of(info: Info) -> dict[str, float]:
    """Returns the finite scalars of an `info` that are worth logging."""
    scalars: dict[str, Any] = {}
    for key, x in info.items():
        if isinstance(x, np.ndarray) and x.size == 1:
            x = x.item()
        if isinstance(x, _NUMBERS) and key not in _NOT_FOR_LOGS and abs(x := float(x)) < _LARGEST:
            scalars[str(key)] = x
    return scalars


@functools.lru_cache(256)
def _defaults(count: int) -> dict[str, Any]:
    flags = ("is_first", "is_last", "is_terminal", "is_lost", "is_flawed")
    defaults: dict[str, Any] = dict.fromkeys(flags, np.zeros(count, bool)) | {
        "action": np.zeros((count, 0), np.float32),
        "reward": np.zeros(count),
        "discount": np.ones(count),
        "info": np.full(count, {}),
    }
    for column in defaults.values():
        column.flags.writeable = False
    return defaults
