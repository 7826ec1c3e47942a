"""Checks a recorded file against a run's spec, and makes it the rows that a run stores."""

import dataclasses
import functools
import itertools
import math
import re
from collections.abc import Iterable
from typing import Literal

import numpy as np

from dreamer_tf.envs.actions import Actions
from dreamer_tf.envs.spaces import squeezed
from dreamer_tf.envs.spec import ObservationSpec, Spec
from dreamer_tf.errors import UsageError, suggestion
from dreamer_tf.replay.datasets.sources import Source
from dreamer_tf.replay.episode_files import RESERVED, Episode, field

_SLACK = 1e-3  # Of an action's radius, or of white: room for rounding, as to float16.
_LAYOUT = "Row t holds an observation with the action and the reward that led to it"

# `terminal` is a real end, `timeout` a time limit, and `done` and `last` are either.
Role = Literal["first", "last", "done", "terminal", "timeout", "episode", "next", "time"]

_NAMES: dict[Role, str] = {
    "first": r"is_first|episode_starts?",
    "last": r"is_last",
    "done": r"(is_)?dones?",
    "terminal": r"(is_)?(terminals?|terminateds?|terminations?)",
    "timeout": r"(is_|time_limit_)?(truncateds?|truncations?|time_?outs?)",
    "episode": r"episode(_ids?|_index)?",
    "next": r"next(_.+)?|.+_next",
    "time": r"(.+_)?((time_?)?stamps?|(date|wall|unix|epoch|sim)_?time)(_.+)?"
    r"|(t|ts|times?|clock|date)(_(secs?|[mun]?s))?",
}


@functools.cache
def role_of(name: str) -> Role | None:
    """The role that loggers mean by an array's name, in any case, or None for an observation."""
    words = re.sub(r"\W+|(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return next((role for role, names in _NAMES.items() if re.fullmatch(names, words)), None)


def is_boundary(name: str) -> bool:
    """Whether an array of that name says where episodes begin or end."""
    return role_of(name) not in (None, "next", "time")


class Rows:
    """The named arrays of one file: finite numbers, all with as many rows.

    Args:
        keys: Observations, which a file may call by their key or their field. Whatever its name,
            an observation marks no episode.
        reads_keys: Whether to read those, or only the rest.

    Attributes:
        boundaries: The names of the arrays that say where episodes begin or end.
        is_first: Whether each row begins an episode.
        episodes: The rows of each episode that has a step.
    """

    def __init__(
        self, source: Source, name: str, keys: Iterable[str], reads_keys: bool = True
    ) -> None:
        self.source, self.name, present = source, name, source.keys(name)
        observed = {field(k): field(k) if field(k) in present else k for k in keys}
        self._names = dict(observed) if reads_keys else {}
        self._names |= {key: key for key in ("action", "reward", *{"discount"} & {*present})}
        for key in self._names.values():
            if key not in present:
                hint = suggestion(key, present) or f" It has {', '.join(present) or 'nothing'}."
                raise UsageError(f"{name} lacks the key {key}.{hint}")
        others = (key for key in present if key in RESERVED or key not in observed.values())
        boundaries = list(filter(is_boundary, others))
        self.recorded = source.read(name, [*self._names.values(), *boundaries])
        self.boundaries = boundaries if self.recorded.is_plain else []
        self._names |= {key: key for key in self.boundaries if role_of(key) != "episode"}
        self.arrays = {key: self.recorded.arrays[known] for key, known in self._names.items()}
        for key, array in self.arrays.items():
            if array.dtype.kind not in "biuf" or not (array.ndim and array.size):
                found = f"of the type {array.dtype} and the shape {array.shape}"
                raise self.flaw(key, f"should be rows of numbers, but is {found}")
        self.count = len(self.arrays["reward"])
        for key, array in self.arrays.items():
            if len(array) != self.count:
                problem = f"has {len(array)} rows, but reward has {self.count}"
                raise self.flaw(key, f"{problem}. {_LAYOUT}, and row 0 zeros for both")
            if array.dtype.kind == "f":
                self.require(key, np.abs(array) <= np.finfo(np.float32).max, "is not finite")
        self.is_first = self._first_rows()
        edges = itertools.pairwise([*np.flatnonzero(self.is_first).tolist(), self.count])
        self.episodes = [slice(start, stop) for start, stop in edges if stop - start > 1]
        for key in () if self.recorded.is_stored else ("action", "reward"):
            is_zero = self.arrays[key].reshape(self.count, -1) == 0
            problem = "should be 0 in an episode's first row. Are the rows off by one?"
            self.require(key, is_zero | ~self.is_first[:, None], f"{problem} {_LAYOUT}")
        if not self.episodes:
            raise UsageError(f"{name} has no step, since that takes two rows of one episode.")

    def named(self, *roles: Role) -> list[str]:
        """The names of the `boundaries` that have one of these roles."""
        return [key for key in self.boundaries if role_of(key) in roles]

    def marked(self, *roles: Role) -> np.ndarray:
        """Whether each row is marked by an array that has one of these roles."""
        is_marked = np.zeros(self.count, bool)
        for key in self.named(*roles):
            values = self.shaped(key, ())
            self.require(key, (values == 0) | (values == 1), "is neither true nor false")
            is_marked |= values == 1
        return is_marked

    def _first_rows(self) -> np.ndarray:
        is_last = self.marked("last", "done", "terminal", "timeout")
        for key in self.named("episode"):
            if (ids := self.recorded.arrays[key].ravel()).size == self.count:
                is_last[:-1] |= ids[1:] != ids[:-1]
        return np.append(True, is_last[:-1]) | self.marked("first")

    def flaw(self, key: str, problem: str) -> UsageError:
        return UsageError(f"In {self.name}, {self._names[key]} {problem}.")

    def require(self, key: str, is_sound: np.ndarray, problem: str) -> None:
        """Refuses the first entry of the array `key` for which `is_sound` is false."""
        if not is_sound.all():
            values = self.arrays[key].reshape(self.count, -1)
            row, entry = divmod(int(np.argmin(is_sound)), values.shape[1])
            place = f"row {row}" + (f", entry {entry}," if values.shape[1] > 1 else "")
            raise self.flaw(key, f"has {values[row, entry]:g} in {place} which {problem}")

    def shaped(self, key: str, shape: tuple[int, ...]) -> np.ndarray:
        """The array `key` with rows of that shape, from which only axes of length 1 may differ."""
        array = self.arrays[key]
        if squeezed(array.shape[1:]) != squeezed(shape):
            problem = f"has rows of the shape {array.shape[1:]}, but this run needs {shape}"
            raise self.flaw(key, problem)
        return array.reshape(self.count, *shape)


def checked(rows: Rows, spec: Spec, action_repeat: int) -> Episode:
    """All rows of a file as a run stores them. The first flaw is raised with its key and row."""
    name, source = rows.name, rows.source
    if (repeat := rows.recorded.action_repeat) not in (None, action_repeat):
        raise UsageError(
            f"{name} was recorded with --action_repeat {repeat}, but this run has {action_repeat}."
        )
    episode = {field(k): _observations(rows, field(k), s) for k, s in spec.observations.items()}
    theirs = source.spec.actions if source.spec else spec.actions
    return episode | {
        "action": _actions(rows, spec.actions, theirs),
        "reward": rows.shaped("reward", ()).astype(np.float32),
        "discount": _discounts(rows),
    }


def _observations(rows: Rows, key: str, observed: ObservationSpec) -> np.ndarray:
    array = rows.arrays[key]
    if observed.is_image and rows.recorded.is_stored:
        observed = ObservationSpec("image", observed.prepared_shape, "uint8", sides=observed.sides)
    elif observed.is_image and array.ndim == len(observed.shape) + 1:  # Any size is resized.
        axis, shape = observed.height_axis, list(observed.shape)
        shape[axis : axis + 2] = array.shape[axis + 1 : axis + 3]
        if math.prod(shape) == math.prod(array.shape[1:]):
            observed = dataclasses.replace(observed, shape=tuple(shape))
    array = rows.shaped(key, observed.shape)
    if observed.kind == "categories":
        _require_choices(rows, key, np.array(observed.starts), np.array(observed.counts))
    if observed.is_image and not (array.dtype == np.uint8 and observed.white == 255):
        if array.dtype.kind == "f" and not observed.dtype.startswith("float"):
            raise rows.flaw(key, f"is {array.dtype}, but this run needs {observed.dtype} images")
        is_pixel = np.abs(array / observed.white - 0.5) <= 0.5 + _SLACK
        rows.require(key, is_pixel, f"is no pixel from 0 to {observed.white}")
    return observed.prepared(array.astype(observed.dtype) if observed.is_image else array)


def _actions(rows: Rows, ours: Actions, theirs: Actions) -> np.ndarray:
    """A file's actions as vectors of `ours`. `theirs` are those of the run that stored it."""
    if rows.recorded.is_stored:
        vectors = rows.shaped("action", (ours.size,)).astype(np.float32)
        if ours.counts != theirs.counts:
            raise rows.flaw("action", "is of another kind than this run's actions")
        if ours.discrete or (ours.low, ours.high) == (theirs.low, theirs.high):
            return vectors
        rows.arrays["action"] = theirs.in_units(vectors).reshape(rows.count, *ours.shape)
    values = rows.shaped("action", ours.shape)
    centre, radius, low, _ = ours.scaling()
    if ours.discrete:
        _require_choices(rows, "action", low, np.array(ours.counts), skipped=rows.is_first)
    else:
        is_within = np.abs(values.reshape(rows.count, -1) - centre) <= radius * (1 + _SLACK) + 1e-7
        is_within[rows.is_first] = True
        entry = int(np.argmin(is_within)) % ours.size
        bounds = f"{centre[entry] - radius[entry]:g} to {centre[entry] + radius[entry]:g}"
        rows.require("action", is_within, f"is outside the bounds of {bounds}")
    vectors = ours.as_vectors(values)
    vectors[rows.is_first] = 0
    return vectors


def _require_choices(
    rows: Rows, key: str, starts: np.ndarray, counts: np.ndarray, skipped: np.ndarray | bool = False
) -> None:
    offsets = rows.arrays[key].reshape(rows.count, -1) - starts
    is_choice = (offsets >= 0) & (offsets < counts) & (offsets % 1 == 0)
    is_choice[skipped] = True
    entry = int(np.argmin(is_choice)) % len(counts)
    last = starts[entry] + counts[entry] - 1
    rows.require(key, is_choice, f"is no whole number from {starts[entry]:g} to {last:g}")


def _discounts(rows: Rows) -> np.ndarray:
    """The file's discounts, or 1, but 0 at each real end and never at a time limit."""
    discounts = np.ones(rows.count, np.float32)
    if "discount" in rows.arrays:
        discounts = rows.shaped("discount", ()).astype(np.float32)
        rows.require("discount", (discounts >= 0) & (discounts <= 1), "is not from 0 to 1")
    if not rows.recorded.is_plain:
        return discounts
    is_terminal, is_timeout = rows.marked("terminal"), rows.marked("timeout")
    is_either = rows.marked("done", "last")
    if rows.named("terminal"):
        is_timeout |= is_either
    elif rows.named("timeout"):
        is_terminal = is_either & ~is_timeout
    elif (is_unclear := unclear_ends(rows)).any():
        if not rows.source.done:
            raise rows.flaw(
                rows.named("done")[0],
                f"ends an episode in row {is_unclear.argmax()}, but nothing says how. Give "
                "--dataset_done terminal if these are real ends, or timeout if they are time "
                "limits. If there are both, save them as terminated and truncated",
            )
        is_terminal = is_unclear & (rows.source.done == "terminal")
    discounts[is_timeout & (discounts == 0)] = 1
    discounts[rows.is_first] = 1
    if "discount" in rows.arrays:
        is_last = np.append(rows.is_first[1:], True)
        problem = "ends the episode before its last row. Mark each episode's start with is_first"
        rows.require("discount", (discounts > 0) | is_last, problem)
        for key in rows.named("terminal")[:1]:
            rows.require("discount", (discounts > 0) | is_terminal, f"is a real end, unlike {key}")
    discounts[is_terminal & ~rows.is_first] = 0
    return discounts


def unclear_ends(rows: Rows) -> np.ndarray:
    """Whether each row is `done` with nothing to tell a real end from a time limit."""
    is_unclear = rows.marked("done") & ~rows.is_first & (not rows.named("terminal", "timeout"))
    if "discount" in rows.arrays:  # A fraction may be the logger's own discount factor.
        is_unclear &= rows.shaped("discount", ()) % 1 != 0
    return is_unclear
