"""The rows of recorded files in either layout: where their episodes lie, and how each ends."""

import contextlib
import datetime
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dreamer_tf.envs.spaces import squeezed
from dreamer_tf.errors import UsageError
from dreamer_tf.replay.datasets.config import DatasetConfig
from dreamer_tf.replay.datasets.formats import D4RL, ROBOMIMIC, File, Frames, listed
from dreamer_tf.replay.datasets.keys import NEXT, Keys, Role, joined, role_of

Report = Callable[[str], None]  # Gets a problem. If it returns, reading goes on to find more.

_LARGEST = float(np.finfo(np.float32).max)
_FEW_ROWS = 20
_ENDS: tuple[Role, ...] = "terminal", "timeout", "done", "last"
_BACKWARDS = (
    "decreases twice in a row, so the rows are not in the order of time. Sort them. If it is not a "
    "time, rename it or add it to --observation_keys"
)
_OFF_BY_ONE = (
    "should be 0 in an episode's first row. Are the rows off by one? If each action is in the row "
    "of the observation that it was taken from, give --dataset_layout same_row"
)


class Contents(NamedTuple):
    """The arrays that are used of one file, all with as many rows."""

    name: str
    lines: np.ndarray | None
    keys: Keys
    arrays: dict[str, Any]


def contents_of(file: File, keys: Keys) -> Contents:
    arrays = {key: joined(file, columns) for key, columns in keys.used.items()}
    count = arrays["action"].shape[:1]
    for key, array in arrays.items():
        if key in keys.marks and role_of(key) in ("episode", "time"):
            has_rows = array.shape[:1] == count or (array.size,) == count
            arrays[key] = array.reshape(*count, -1) if has_rows else np.zeros((*count, 1))
        elif array.dtype.kind not in "biufO" or not (array.shape and all(array.shape)):
            found = f"of the type {array.dtype} and the shape {array.shape}"
            raise UsageError(f"In {file.name}, {key} should be rows of numbers, but is {found}.")
        elif count and array.shape[:1] != count:
            problem = f"{key} has {array.shape[0]} rows, but action has {count[0]}"
            raise UsageError(f"In {file.name}, {problem}. Every array needs as many.")
    return Contents(file.name, file.lines, keys, arrays)


def as_numbers(array: Any) -> Any:
    """Returns the array with NaN in place of any text."""
    if array.dtype != object:
        return array
    return np.vectorize(lambda x: x if isinstance(x, int | float) else np.nan, [float])(array)


class Rows:
    """Splits the rows of a file, or of several similar ones, into episodes, and checks them.

    Attributes:
        is_step: Whether each row holds an action of which the outcome is known.
        is_taken: Whether it is a step, and its action has passed every check so far.
        discounts: Each row's discount: 0 on termination, and never 0 on truncation.
        marked_by: The columns that have said where episodes begin or end.
        needs_done: Whether `--dataset_done` decides how an episode ends.
        notices: Lines to print about anything that may be read unexpectedly, by topic.
    """

    def __init__(self, files: Sequence[Contents], config: DatasetConfig, report: Report) -> None:
        _, _, self.keys, self.arrays = files[0]
        if files[1:]:
            self.arrays = {k: np.concatenate([x.arrays[k] for x in files]) for k in self.arrays}
        self.format, self._report = self.keys.format, report
        self.names, self._lines = [x.name for x in files], [x.lines for x in files]
        self._edges = np.cumsum([0, *(len(file.arrays["action"]) for file in files)])
        self.count, self.is_same_row = int(self._edges[-1]), self.format.layout == "same_row"
        self.has_next = any(key.startswith(NEXT) for key in self.arrays)
        self.needs_done, self.marked_by, self.notices = False, set[str](), dict[str, str]()
        self._texts = {key: x for key, x in self.arrays.items() if x.dtype == object}
        self.arrays |= {key: as_numbers(x) for key, x in self._texts.items()}

        self._is_bare = np.isnan(self.arrays["action"]).reshape(self.count, -1).all(axis=1)
        marks = self._marks()
        if self.is_same_row:
            self._defer_ends(marks)
        self.is_last = self._last_rows(marks, config)
        self.is_first = np.append(True, self.is_last[:-1])
        self.discounts = self._discounts(marks, config.dataset_done, config.imitates)
        if self.is_same_row and self.format.origin == "plain" and not self.has_next:
            self._part_resets()
        self.is_step = self._steps() if self.is_same_row else ~self.is_first
        self.is_taken = self.is_step.copy()
        for key in [key for key in self.arrays if key not in (*self.keys.marks, "discount")]:
            self._require_finite(key)
        has_steps = np.logical_or.reduceat(self.is_step, self._edges[:-1])
        for file in () if self.format.is_episode else np.flatnonzero(~has_steps):
            report(f"{self.names[file]} has no step. A step needs two rows of one episode.")
        if has_steps.all() and "reset" not in self.notices:
            self._name_lone_rows()

    def episodes(self) -> list[tuple[str, int, int, bool]]:
        """Lists each episode that has a step.

        Returns:
            Its name, its first row and length once `stored`, and whether its last observation is
            unknown, so that the one before is repeated.
        """
        starts, ends = np.flatnonzero(self.is_first), np.flatnonzero(self.is_last)
        lengths = ends - starts + 1 + self.is_same_row * self.is_step[ends]
        places = starts + self.is_same_row * np.arange(len(starts))
        lacks_last = self.is_step[ends] & (self.is_same_row and not self.has_next)
        starts, *columns = (x[lengths > 1] for x in (starts, places, lengths, lacks_last))
        files = np.searchsorted(self._edges, starts, "right") - 1
        is_alone = np.bincount(files) == 1
        names = (
            self.names[file] + ("" if is_alone[file] else f", from {self._place(file, [start])}")
            for file, start in zip(files.tolist(), starts.tolist(), strict=True)
        )
        return list(zip(names, *(x.tolist() for x in columns), strict=True))

    def returns(self, rewards: np.ndarray) -> list[float]:
        """Sums the rewards of each of the `episodes`, including a last step that is left out."""
        starts, paid = np.flatnonzero(self.is_first), self.is_step | self.is_same_row
        returns = np.add.reduceat(rewards * paid, starts, dtype=float)
        return returns[np.logical_or.reduceat(self.is_step, starts)].tolist()

    def stored(self, values: np.ndarray, first: float = 0) -> np.ndarray:
        """Moves each step's `values` to the row of the observation that it led to, in float32."""
        values = values.astype(np.float32, copy=False)
        if self.is_same_row:
            return np.insert(values, np.flatnonzero(self.is_first), first, axis=0)
        return np.where(self.is_first, np.float32(first), values.T).T

    def shaped(self, key: str, shape: tuple[int, ...]) -> Any:
        """Returns the array `key` with rows of that shape. Only axes of length 1 may differ."""
        array = self.arrays[key]
        if squeezed(array.shape[1:]) != squeezed(shape):
            problem = f"has rows of the shape {array.shape[1:]}, but this run needs {shape}"
            raise self.unfit(key, problem)
        return array if isinstance(array, Frames) else array.reshape(self.count, *shape)

    def unfit(self, key: str, problem: str) -> UsageError:
        """Returns the error for an array that cannot be checked further."""
        others = f" and {len(self.names) - 1} more like it" * (len(self.names) > 1)
        return UsageError(f"In {self.names[0]}{others}, {key} {problem}.")

    def require(self, key: str, is_valid: np.ndarray, problems: str | Sequence[str]) -> None:
        """Reports each file in which `is_valid` is false, with one problem or that of the entry."""
        if is_valid.all():
            return
        is_valid = is_valid.reshape(self.count, -1)
        rows = np.flatnonzero(~is_valid.all(axis=1)).tolist()
        for file, group in itertools.groupby(rows, self._file_of):
            row, *others = group
            entry = int(is_valid[row].argmin())
            problem = problems if isinstance(problems, str) else problems[entry]
            more = f" See also {self._place(file, others)}." if others else ""
            self._report(f"{self.cell(key, row, entry)} which {problem}.{more}")

    def cell(self, key: str, row: int, entry: int) -> str:
        """Names a value with its place, as in `In a.npz, state has 3 in row 7, entry 1,`."""
        values, file = self._texts.get(key, self.arrays[key])[row].ravel(), self._file_of(row)
        columns, value, place = self.keys.used[key], values[entry], self._place(file, [row])
        if len(columns) < len(values):
            place += f", entry {entry},"
        name = columns[entry] if len(columns) == len(values) else ", ".join(columns)
        shown = f"{value:g}" if isinstance(value, int | float | np.number) else f"{value!r:.40}"
        shown = "nan or nothing" if shown == "nan" and self.is_text else shown
        return f"In {self.names[file]}, {name} has {shown} in {place}"

    @property
    def is_text(self) -> bool:
        return self._lines[0] is not None

    def _file_of(self, row: int) -> int:
        return int(np.searchsorted(self._edges, row, "right")) - 1

    def _place(self, file: int, rows: Sequence[int]) -> str:
        lines, own = self._lines[file], np.subtract(rows, self._edges[file])
        return listed("row", own.tolist()) if lines is None else listed("line", lines[own].tolist())

    def _require_finite(self, key: str) -> None:
        """Checks an observation, or the steps of an action or reward, whose other rows become 0."""
        array, of_steps = self.arrays[key], key in ("action", "reward")
        if of_steps and not self.is_same_row and self.format.origin != "stored":
            self.require(key, ~(self.is_first & (np.abs(array.T) > 0)).T, _OFF_BY_ONE)
        # The range comes first, since it takes no memory.
        if array.dtype.kind == "f" and not -_LARGEST <= array.min() <= array.max() <= _LARGEST:
            is_finite = np.abs(array, dtype=float) <= _LARGEST
            is_unused = of_steps & ~self.is_step
            self.require(key, (is_finite.T | is_unused).T, "is not a finite number")
            if key == "action":
                self.is_taken &= is_finite.reshape(self.count, -1).all(axis=1)
            if of_steps:
                self.arrays[key] = np.where(is_finite, array, 0)

    def _marks(self) -> dict[Role | None, np.ndarray]:
        """Returns, for each role that some array has, which rows it marks."""
        marks: dict[Role | None, np.ndarray] = {}
        for key in self.keys.marks:
            if (role := role_of(key)) == "episode":
                ids = self._texts.get(key, self.arrays[key])
                self.require(key, ids == ids, "names no episode")
                is_marked = np.append((ids[1:] != ids[:-1]).any(axis=1), False)
            elif role == "time":
                is_marked = self._falls(key) & ("episode" not in map(role_of, self.keys.marks))
            else:
                values = self.shaped(key, ())
                is_marked, cells = values == 1, self._texts.get(key, values).ravel()
                is_empty = self.is_text & (cells != cells)
                self.require(key, is_marked | (values == 0) | is_empty, "is neither true nor false")
            if self.format.is_episode and np.delete(is_marked, self._edges[1:] - 1).any():
                if role != "episode":
                    self.notices[key] = f"{key} is also true within episodes, which is ignored."
                is_marked &= np.isin(np.arange(self.count), self._edges - 1)
            if role != "time" or is_marked.any():
                marks[role] = marks.get(role, False) | is_marked
                self.marked_by.update(self.keys.used[key])
        return marks

    def _falls(self, key: str) -> np.ndarray:
        """Returns whether a time column restarts after each row, within its file."""
        times = self.arrays[key][:, 0]
        with contextlib.suppress(KeyError, ValueError):  # It has no text, or no dates.
            dates = map(datetime.datetime.fromisoformat, map(str, self._texts[key].flat))
            times = np.array([date.timestamp() for date in dates])
        falls = np.append(times[1:] < times[:-1], False)
        falls[self._edges[1:] - 1] = False
        self.require(key, ~(falls & np.roll(falls, 1)) | self.has_next, _BACKWARDS)
        return falls

    def _defer_ends(self, marks: dict[Role | None, np.ndarray]) -> None:
        """Moves a step's end to the next row, if that holds just the episode's last observation."""
        is_before = np.roll(self._is_bare, -1) & ~marks.get("episode", self._is_bare)
        is_before[self._edges[1:] - 1] = False
        for role in (role for role in _ENDS if role in marks):
            marks[role] = (marks[role] & ~is_before) | np.roll(marks[role] & is_before, 1)

    def _last_rows(self, marks: dict[Role | None, np.ndarray], config: DatasetConfig) -> np.ndarray:
        is_last = np.zeros(self.count, bool)
        for role, is_marked in marks.items():
            is_last |= np.roll(is_marked, -1) if role == "first" else is_marked
        for key in (key for key in self.arrays if NEXT + key in self.arrays):
            following = self.shaped(NEXT + key, (array := self.arrays[key]).shape[1:])
            differs = np.not_equal(following[:-1], array[1:], signature="ff->?", casting="unsafe")
            is_last[:-1] |= differs.any(axis=tuple(range(1, differs.ndim)))
        lacks_limits = self.format == D4RL and {*marks} == {"terminal"} and not self.has_next
        if lacks_limits and not (config.time_limit or is_last[self._edges[1:] - 1].all()):
            raise self.unfit("timeouts", "is missing. Give the --time_limit of its episodes")
        is_last[self._edges[1:] - 1] = True
        if lacks_limits and config.time_limit:
            rows = np.arange(self.count)
            starts = np.maximum.accumulate(rows * np.roll(is_last, 1))
            is_last |= (rows - starts + 1) % -(-config.time_limit // config.action_repeat) == 0
        return is_last

    def _discounts(
        self, marks: dict[Role | None, np.ndarray], done: str | None, imitates: bool
    ) -> np.ndarray:
        """Returns the file's discounts, or 1, but 0 on termination and never 0 on truncation."""
        discounts, is_idle = np.ones(self.count, np.float32), self.is_first & (not self.is_same_row)
        if has_discount := "discount" in self.arrays:
            discounts = self.shaped("discount", ()).astype(np.float32)
            self.require("discount", (discounts >= 0) & (discounts <= 1), "is not from 0 to 1")
        if self.format.has_our_names:
            return discounts
        is_terminal, is_timeout, is_done, is_last = (marks.get(x, is_idle & False) for x in _ENDS)
        if "terminal" in marks:
            is_timeout = is_timeout | is_done | is_last
        elif "timeout" in marks:
            is_terminal = (is_done | is_last) & ~is_timeout
        else:  # A fraction may be the logger's own discount factor.
            is_unclear = is_done & ~is_idle & ((discounts % 1 != 0) | (not has_discount))
            self.needs_done = bool(is_unclear.any())
            done = done or ("terminal" if self.format == ROBOMIMIC else None)
            if self.needs_done and not (done or imitates):
                key = next(self.keys.used[x][0] for x in self.keys.marks if role_of(x) == "done")
                file = self._file_of(row := int(is_unclear.argmax()))
                self._report(
                    f"In {self.names[file]}, {key} ends an episode in {self._place(file, [row])}, "
                    "but does not say how. Give --dataset_done terminal if the episodes terminate, "
                    "or timeout if a time limit truncates them. If both happen, save the columns "
                    "terminated and truncated."
                )
            is_terminal = is_unclear & (done == "terminal")
        discounts[(is_timeout & (discounts == 0)) | is_idle] = 1
        if has_discount:
            problem = (
                "ends the episode before its last row. Mark each episode's start with is_first"
            )
            self.require("discount", (discounts != 0) | self.is_last, problem)
            for key in [key for key in self.keys.marks if role_of(key) == "terminal"][:1]:
                is_valid = (discounts != 0) | is_terminal
                self.require("discount", is_valid, f"terminates the episode, but {key} is false")
            for value in discounts[discounts % 1 > 0][:1]:
                notice = (
                    f"{self.names[0]} has a discount of {value:g}, which multiplies --discount."
                )
                self.notices["discount"] = notice
        discounts[is_terminal & ~is_idle] = 0
        return discounts

    def _part_resets(self) -> None:
        """Splits the first rows off their episodes, if they all only record the reset."""
        starts = np.flatnonzero(self.is_first & ~self.is_last)
        arrays = {k: x for k, x in self.arrays.items() if k not in (*self.keys.marks, "discount")}
        steps = [arrays.pop(key) for key in ("action", "reward") if key in arrays]
        if not starts.size or any(array[starts].any() for array in steps):
            return
        if any((array[starts] != array[starts + 1]).any() for array in arrays.values()):
            self.notices["layout"] = (
                "Each episode's first row has no action or reward. If a row holds the action that "
                "led to its observation, give --dataset_layout next_row."
            )
            return
        self.is_last[starts] = self.is_first[starts + 1] = True
        self.notices["reset"] = (
            "Each episode's first row only records the reset, and is skipped: it has no action "
            "or reward, and the second row repeats its observation."
        )

    def _name_lone_rows(self) -> None:
        """Notes any episodes of one row and no step. It is an error if they are most rows."""
        rows = np.flatnonzero(self.is_first & self.is_last & ~self.is_step).tolist()
        for file, own in itertools.islice(itertools.groupby(rows, self._file_of), 1):
            self.notices["lone"] = notice = (
                f"In {self.names[file]}, an episode of one row has no step and is left out: "
                f"{self._place(file, list(own))}."
            )
            if len(rows) > max(self.count / 2, _FEW_ROWS):
                self._report(f"{notice} If episodes are interleaved, sort the rows by episode.")

    def _steps(self) -> np.ndarray:
        """Finds the steps of the layout `same_row`, in which a last action may have no outcome."""
        ends = np.flatnonzero(self.is_last)
        # A last row with no action holds just the last observation, and how the episode ended.
        is_bare = self._is_bare[ends]
        before = ends[is_bare & ~self.is_first[ends] & (self.discounts[ends] == 0)] - 1
        self.discounts[before] = 0
        is_step = ~self.is_last
        is_step[ends] = ~is_bare & (self.has_next | (self.discounts[ends] == 0))
        if not (self.has_next or is_bare.all()):
            self.notices["last"] = (
                "The data lacks each episode's last observation. So a truncated episode loses its "
                "last step, and a terminated one repeats the observation before."
            )
        return is_step
