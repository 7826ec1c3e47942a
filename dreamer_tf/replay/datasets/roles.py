"""Tells what the arrays of a user's log are for, by the names that loggers usually give them."""

import functools
import re
from typing import Literal

import numpy as np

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
_EPOCH_SECONDS = 1e9  # The clock passed it in 2001.


@functools.cache
def role_of(name: str) -> Role | None:
    """The role of an array, or None for an observation. Case and separators do not matter."""
    words = re.sub(r"\W+|(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return next((role for role, names in _NAMES.items() if re.fullmatch(names, words)), None)


def is_boundary(name: str) -> bool:
    """Whether an array of that name says where episodes begin or end."""
    return role_of(name) not in (None, "next", "time")


def is_clock(rows: np.ndarray) -> bool:
    """Whether an array counts up from the Unix epoch, as a timestamp of any name does."""
    times = rows.ravel()
    is_late = times.size == len(rows) and _EPOCH_SECONDS < times[0] < times[-1]
    return bool(is_late and (times[1:] >= times[:-1]).all())
