"""`status.json`: where a run stands, as its trainer last wrote it."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import pydantic

from dreamer_tf.errors import RunError, UsageError
from dreamer_tf.runs import storage
from dreamer_tf.runs.console import Console
from dreamer_tf.runs.migrations import STATUS

NAME = "status.json"


class Finding(pydantic.BaseModel):
    """A sign that the run is not learning, with the step at which it was first printed."""

    evidence: str
    advice: str
    step: int
    is_present: bool = True


class Status(pydantic.BaseModel):
    """Where a run stands. `outcome` stays `running` if the trainer is killed.

    Attributes:
        cause: Why it has stopped.
        written: In seconds since 1970.
        counts: The guard's counters, and `env_faults`.
        reward_has_varied: Whether the reward has ever changed, also before a resume.
    """

    outcome: Literal["running", "finished", "stopped"] = "running"
    cause: str | None = None
    step: int = 0
    total: int = 0
    steps_per_second: float | None = None
    written: float = 0
    counts: dict[str, int] = {}
    last_env_fault: str | None = None
    remedies: list[str] = []
    reward_has_varied: bool = False
    findings: dict[str, Finding] = {}


def read(folder: Path) -> Status | None:
    """Returns the run's status, or None. A damaged one counts as none, since it is rewritten."""
    path = folder / NAME
    if not path.is_file():
        return None
    try:
        return storage.read_json(path, STATUS, Status.model_validate)
    except storage.DamagedFile:
        Console().warn(f"{path} is damaged, and is left out.")
        return None


def write(folder: Path, status: Status) -> None:
    storage.write_json(folder / NAME, STATUS, status.model_dump(), indent=1)


@contextlib.contextmanager
def ending_with_remedies(folder: Path) -> Iterator[None]:
    """Prints any settings that the guard has changed, whether the block succeeds or fails."""

    def line() -> str:
        remedies = status.remedies if (status := read(folder)) else []
        return f"Remedies have changed this run: {'; '.join(remedies)}." if remedies else ""

    try:
        yield
    except RunError as error:
        if not isinstance(error, UsageError) and (words := line()):
            error.args = (f"{error}\n  {words}",)
        raise
    if words := line():
        Console().say(words)
