"""Keeps a saved run from running code that the user has not named or allowed.

A run folder or checkpoint can name a module to import or a player to start, with arguments. Code
that the user names is recorded in their state folder, where a downloaded run cannot write.
"""

import contextlib
import dataclasses
import hashlib
import json
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any

from dreamer_tf.envs import simulators
from dreamer_tf.errors import UsageError
from dreamer_tf.runs import storage
from dreamer_tf.runs.migrations import CONSENT
from dreamer_tf.settings.schema import Settings, Tag


class Consent(Settings):
    """The flag that allows code. It is never saved, or a run could allow its own code."""

    allow_code: Annotated[bool, Tag.COMMAND] = False
    """Run the module or player that a saved run names, and remember that you trust it."""

    @classmethod
    def taken_from(cls, values: dict[str, Any]) -> bool:
        """Removes the flag from `values`, and returns it."""
        return cls.from_values(cls.pop_fields(values)).allow_code


@dataclasses.dataclass(frozen=True)
class Code:
    """The code that opening an environment would run.

    Attributes:
        settings: The code's name and arguments, each under the name of its setting.
        module: The module that would be imported, if any.
        is_built_in: Whether it comes with this package or a dependency, and so needs no consent.
    """

    settings: Mapping[str, Any]
    module: str = ""
    is_built_in: bool = False

    @classmethod
    def of_task(cls, task: str, settings: Mapping[str, Any]) -> "Code":
        """Describes the code of a task such as `dmc_walker_walk` or `py_module:function`."""
        kind, _, name = task.partition("_")
        module, _, identifier = name.rpartition(":")
        if kind == "gym":
            return cls(settings, module, not module and simulators.is_built_in(identifier))
        if kind == "py":
            return cls(settings, module)
        return cls(settings, is_built_in=True)

    @property
    def given(self) -> dict[str, Any]:
        """The settings that are not empty."""
        return {name: value for name, value in self.settings.items() if value}

    def file(self) -> str | None:
        """Finds the module's top-level package, unless pip installed it. Imports nothing.

        The path matters because someone else's file in the current folder may have the same name
        as the user's own module.
        """
        place = simulators.find_module(self.module)
        if not place or {"site-packages", "dist-packages"} & set(Path(place).parts):
            return None
        return os.path.realpath(place)


def require(
    code: Code,
    source: Path,
    allowed: bool,
    named: Collection[str] = (),
    stored: Code | None = None,
) -> None:
    """Raises a `UsageError` unless this user has named `code`, now or earlier.

    Args:
        source: The run that the other settings come from.
        allowed: Whether `--allow_code` was given.
        named: The settings that the user gives now.
        stored: The code as `source` has it. If that is on record, the user may change parts of it.
    """
    unnamed = {name: value for name, value in code.given.items() if name not in named}
    sources = (each for each in (code, stored) if each and unnamed.items() <= each.given.items())
    if allowed or not unnamed or any(_has_record(_record_of(x, x.file())) for x in sources):
        remember(code)
    elif not code.is_built_in:
        shown = ", ".join(f"{name}={_text(value)}" for name, value in code.given.items())
        place = f", from {_text(file)}" if (file := code.file()) else ""
        raise UsageError(
            f"{source} would run code that you have not named: {shown}{place}. If you trust it, "
            "add --allow_code, or in Python allow_code=True."
        )


def remember(code: Code) -> None:
    """Records code that the user has named. With a read-only home, they must name it each time."""
    if code.is_built_in and len(code.given) <= 1:
        return
    # The record without a file lets a module that cannot be found be reported as that.
    for file in {None, code.file()}:
        with contextlib.suppress(OSError):
            if not _has_record(path := _record_of(code, file)):
                path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                facts = {"settings": json.loads(_text(code.given)), "file": file}
                storage.write_json(path, CONSENT, facts, indent=None)


def _has_record(path: Path) -> bool:
    try:
        return storage.read_json(path, CONSENT, lambda _: True)
    except storage.UnknownVersion:
        raise
    except (storage.DamagedFile, UsageError):
        return False


def _record_of(code: Code, file: str | None) -> Path:
    """Returns the path of a record. Each has its own file, so parallel jobs need no lock."""
    state = os.environ.get("XDG_STATE_HOME", "")
    if not os.path.isabs(state):  # A relative one could lie within a run.
        state = os.path.expanduser("~/.local/state")
    digest = hashlib.sha256(_text([code.given, file]).encode()).hexdigest()
    return Path(state, "dreamer-tf", "allowed", f"{digest}.json")


def _text(value: Any) -> str:
    """Formats as JSON, in which no control character can hide code from the terminal."""
    return json.dumps(value, sort_keys=True, default=repr)
