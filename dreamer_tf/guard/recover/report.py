"""Puts a fault on record: a line in the log, an incident folder, and the words to print."""

import contextlib
import dataclasses
import math
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dreamer_tf.guard.diagnose import advice
from dreamer_tf.guard.diagnose.diagnosis import Diagnosis
from dreamer_tf.guard.diagnose.incidents import Incidents
from dreamer_tf.guard.monitor.health import Health
from dreamer_tf.guard.update.program import Refused
from dreamer_tf.symptoms import Symptom


@dataclasses.dataclass(frozen=True)
class GuardContext:
    """What the guard must know of the program that it serves.

    Attributes:
        incidents, snapshots: Folders of the guard's own. Without the second, every rollback
            returns to the start.
        recipe: JSON values from which the program's `diagnose` command builds the agent again.
        diagnose: That command.
    """

    incidents: Path
    snapshots: Path | None
    recipe: Mapping[str, Any]
    diagnose: str
    warn: Callable[[str], None]
    spell: advice.Speller = advice.as_flag


class Case(NamedTuple):
    """All that replays a fault.

    Attributes:
        state, remedies: The learner's, at the fault.
    """

    refused: Refused
    diagnosis: Diagnosis
    state: Mapping[str, Any]
    remedies: Sequence[Mapping[str, Any]]


class Reporter:
    """Its methods take the `step`, `update` and `action` as `facts`, and return the message.

    Attributes:
        last_headline: A skip that repeats it gets one line, and no folder.
    """

    def __init__(self, setting: GuardContext, max_incidents: int) -> None:
        self._setting, self._incidents = setting, Incidents(setting.incidents, max_incidents)
        self.last_headline = ""

    def fault(
        self,
        case: Case,
        facts: Mapping[str, Any],
        done: str,
        suggestion: str,
        metrics: Mapping[str, Any],
        health: Health,
    ) -> str:
        finding, sizes, healthy_sizes = case.diagnosis
        headline = advice.headline(finding)
        opening = self._opening(
            headline, {**facts, "kind": finding.kind, "culprit": finding.culprit}
        )
        if facts["action"] == "skip" and headline == self.last_headline:
            return f"{opening} {done}"
        self.last_headline = headline

        evidence, to_try = advice.evidence(finding), case.refused.remedy or suggestion
        report = {
            **dataclasses.asdict(finding),
            **facts,
            "headline": headline,
            "evidence": evidence,
            "done": done,
            "advice": to_try,
            "last_metrics": {
                k: float(v) for k, v in metrics.items() if not np.ndim(v) and math.isfinite(v)
            },
            "recipe": self._setting.recipe,
            "sizes": sizes,
            "optimizers": health.optimizers,
            "history": list(health.history),
        }
        replay = {
            "recipe": self._setting.recipe,
            "program": case.refused.program.name,
            "inputs": case.refused.inputs,
            "learner": case.state,
            "healthy_sizes": healthy_sizes,
            "step": facts["step"],
            "headline": headline,
            "remedy": case.refused.remedy or "",
            "remedies": case.remedies,
        }
        lines = [opening, f"Found: {evidence}", f"Done: {done}", f"Try: {to_try}"]
        with self._if_there_is_room():
            if folder := self._incidents.add(report, replay):
                lines.append(f"Replay: {self._setting.diagnose} {shlex.quote(str(folder))}")
        return "\n  ".join(lines)

    def collapse(self, name: str, symptom: Symptom, facts: Mapping[str, Any], done: str) -> str:
        """It gets no folder, since no update was refused that could be replayed."""
        entry = {**facts, "kind": "collapse", "culprit": name}
        opening = self._opening("learning has collapsed", entry)
        return f"{opening}\n  Found: {symptom.evidence}\n  Done: {done}"

    def _opening(self, headline: str, entry: Mapping[str, Any]) -> str:
        with self._if_there_is_room():
            self._incidents.log(entry)
        return f"Fault at step {entry['step']}, update {entry['update']}: {headline}."

    @contextlib.contextmanager
    def _if_there_is_room(self) -> Iterator[None]:
        """A record that cannot be written must not hide the fault, nor hinder recovery."""
        try:
            yield
        except OSError as error:
            self._setting.warn(f"Cannot record the incident: {error}.")
