"""Says what each column of a recorded file is, from its format, its name and `--dataset_keys`."""

import fnmatch
import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from dreamer_tf.errors import UsageError, suggestion
from dreamer_tf.replay.datasets.config import DatasetConfig
from dreamer_tf.replay.datasets.formats import CSV, PARQUET, File, listed, numbers_in
from dreamer_tf.replay.episode_files import RESERVED, field, key_of

Columns = dict[str, list[str]]  # By the name of the array that they make up.

# `terminal` is termination, `timeout` is truncation, and `done` and `last` are either.
Role = Literal["first", "last", "done", "terminal", "timeout", "episode", "next", "time"]

NEXT = "next "  # Before the name of the array that holds what followed an observation.
_NAMES: dict[Role, str] = {
    "first": r"is_first|episode_starts?",
    "last": r"is_last",
    "done": r"(is_)?dones?",
    "terminal": r"(is_)?(terminals?|terminateds?|terminations?)",
    "timeout": r"(is_|time_limit_)?(truncateds?|truncations?|time_?outs?)",
    "episode": r"episode(_(ids?|index|idx|num|number))?",
    "next": r"next(_.+)?|.+_next",
    "time": r"(.+_)?((time_?)?stamps?|(date|wall|unix|epoch|sim)_?time)(_.+)?"
    r"|(t|ts|times?|clock|date)(_(secs?|[mun]?s))?|(time_?)?step|(frame_|task_)?index"
    r"|unnamed|index_level",  # What pandas calls its index.
}
_SYNONYMS = {"observations": "state", "actions": "action", "rewards": "reward"}
_SYNONYMS |= {f"next.{name}": name for name in ("reward", "done", "truncated")}  # LeRobot's.
_OBSERVATION = re.compile(r"(?:obs|observations?)(?:[./](?:images[./])?(.+))?")


@functools.cache
def _words(name: str) -> str:
    """Returns a name in lower case, with underscores between its words."""
    return re.sub(r"[^\w*?]+|(?<=[a-z])(?=[A-Z])", "_", name).strip("_").lower()


@functools.cache
def role_of(name: str) -> Role | None:
    """Returns the role that an array's name implies, in any case, or None for an observation."""
    return next((role for role, names in _NAMES.items() if re.fullmatch(names, _words(name))), None)


def is_mark(name: str) -> bool:
    """Whether an array of that name says where episodes begin or end."""
    return role_of(name) not in (None, "next", "time")


class Keys:
    """Groups a file's columns into arrays. Files with the same columns share one.

    Attributes:
        format: The file's, with the layout that the settings declare.
        present: All arrays.
        inputs: The keys that are observations unless others are asked for.
        used: The arrays that are read, once `choose` has been called. Observations go by field.
        marks: The arrays that say where episodes begin or end. An observation is never one.
    """

    def __init__(self, file: File, config: DatasetConfig) -> None:
        self.format = form = file.format
        if form.origin == "plain":
            self.format = form._replace(layout=config.dataset_layout or form.layout)
        self._name, self._by_words = file.name, {_words(x): x for x in file.columns}
        given = {} if form.has_our_names else _given(file, config.dataset_keys)
        taken, found = {x for columns in given.values() for x in columns}, Columns()
        declared = []
        for column in (column for column in file.columns if column not in taken):
            name = _words(column) if form in (CSV, PARQUET) else column
            if form.origin == "published" and (match := _OBSERVATION.fullmatch(column)):
                declared.append(name := field(match[1] or "state"))
            elif not form.has_our_names:
                stem = re.sub(r"(?<=\D)_?\d+$", "", name) if form in (CSV, PARQUET) else name
                name = name if stem in self._by_words else stem
                name = name if _SYNONYMS.get(name) in file.columns else _SYNONYMS.get(name, name)
            found.setdefault(name, []).append(column)
        self.present = {name: _ordered(columns) for name, columns in found.items()} | given
        names = [name for name in self.present if name not in RESERVED]
        usual = [name for name in names if form.has_our_names or not role_of(name)]
        self.inputs = list(map(key_of, [x for x in usual if x in given] or declared or usual))
        self.used, self.marks = Columns(), list[str]()

    def find(self, key: str) -> list[str]:
        """Returns the columns of an observation or of another array."""
        for name in (field(key), key, f"obs_{key}", _words(key), _SYNONYMS.get(key)):
            if name in self.present:
                return self.present[name]
        raise self._lack(key)

    def choose(self, observations: Iterable[str], config: DatasetConfig) -> None:
        """Decides what is read, given the keys of the observations."""
        self.used = seen = {field(key): self.find(key) for key in observations}
        following = {NEXT + name: self._following(name, seen[name]) for name in seen}
        is_same_row = self.format.layout == "same_row"
        others = [k for k, x in self.present.items() if k in RESERVED or x not in seen.values()]
        if not self.format.has_our_names:
            self.marks = list(filter(is_mark, others))
        if is_same_row and not self.format.is_episode:
            self.marks += [k for k in others if role_of(k) == "time" and not self.present[k][1:]]
        names = ["action", *["reward"] * (not config.dataset_reward)]
        for name in (*names, *{"discount"} & {*others}, *self.marks):
            if name not in self.present:
                raise self._lack(name)
            self.used = self.used | {name: self.present[name]}
        self.used |= following if is_same_row and all(following.values()) else {}

    @property
    def unused(self) -> Columns:
        """The arrays of which no column is read, by key."""
        read = {column for columns in self.used.values() for column in columns}
        return {key_of(name): x for name, x in self.present.items() if read.isdisjoint(x)}

    def _following(self, name: str, columns: Sequence[str]) -> list[str]:
        """Returns the columns that hold the next observation, if there are any."""
        twins = [
            self._by_words.get(f"next_{x}") or self._by_words.get(f"{x}_next", "")
            for x in map(_words, columns)
        ]
        return twins if all(twins) else self.present.get(f"next_{name}", [])

    def _lack(self, key: str) -> UsageError:
        names = list(self.present)
        hint = suggestion(key, names) or f" It has the {listed('key', names)}."
        hint += " --dataset_keys can name its columns." * (not self.format.has_our_names)
        if key == "reward":
            hint += " If it has none, give --dataset_reward, or imitate with --offline --cloning 1."
        return UsageError(f"{self._name} lacks the key {key}.{hint}")


def joined(file: File, columns: Sequence[str]) -> Any:
    """Reads one column as it is, or several side by side."""
    if len(columns) == 1:
        return file.read(columns[0])
    return np.hstack([np.reshape(array, (len(array), -1)) for array in map(file.read, columns)])


def _given(file: File, patterns: Mapping[str, Sequence[str]]) -> Columns:
    """Returns the columns that `--dataset_keys` names. Case and punctuation do not matter."""
    given, owners = Columns(), dict[str, str]()
    for key, pattern in ((name, x) for name, each in patterns.items() for x in each):
        matches = [x for x in file.columns if fnmatch.fnmatchcase(_words(x), _words(pattern))]
        # A next observation, such as joint_1_next, is not part of joint_*.
        matches = [x for x in matches if role_of(x) != "next"] or matches
        if not (columns := [pattern] if pattern in file.columns else matches):
            hint = suggestion(pattern, file.columns) or f" It has {listed('column', file.columns)}."
            raise UsageError(f"{file.name} has no column {pattern} for --dataset_keys.{hint}")
        for column in columns:
            if owners.setdefault(column, key) != key:
                raise UsageError(f"--dataset_keys gives {column} to {owners[column]} and {key}.")
        given.setdefault(key, []).extend(_ordered(columns))
    return given


def _ordered(columns: list[str]) -> list[str]:
    """Sorts columns by number if they differ in nothing else. Others keep the file's order."""
    stems = {re.sub(r"\d", "", _words(column)) for column in columns}
    return sorted(columns, key=numbers_in) if len(stems) == 1 else columns
