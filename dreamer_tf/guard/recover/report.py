"""Puts a fault on record: a line in the log, an incident folder, and the words to print."""

import contextlib
import dataclasses
import math
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dreamer_tf.guard.diagnose import advice
from dreamer_tf.guard.diagnose.diagnosis import Diagnosis, Rerun
from dreamer_tf.guard.diagnose.incidents import Incidents
from dreamer_tf.guard.monitor.health import Health
from dreamer_tf.guard.recover.remedies import Remedies
from dreamer_tf.guard.update.learner import Learner
from dreamer_tf.guard.update.program import Program, Refused
from dreamer_tf.symptoms import Symptom


@dataclasses.dataclass(frozen=True)
class GuardContext:
    """What the guard must know of the program that it serves.

    Attributes:
        incidents, snapshots: Folders of the guard's own. Without the second, every rollback
            returns to the start.
        recipe: JSON values from which the program's `diagnose` command builds the agent again.
        diagnose: That command, as a user types it.
    """

    incidents: Path
    snapshots: Path | None
    recipe: Mapping[str, Any]
    diagnose: str
    warn: Callable[[str], None]
    flag_name: advice.FlagNamer = advice.as_flag


class Reporter:
    """Records faults, and words them. `facts` are a fault's `step`, `update` and `action`.

    Attributes:
        last_headline: A skip that repeats it gets one line, and no folder.
    """

    def __init__(self, context: GuardContext, max_incidents: int) -> None:
        self._context, self._incidents = context, Incidents(context.incidents, max_incidents)
        self.last_headline = ""

    def fault(
        self,
        refused: Refused,
        diagnosis: Diagnosis,
        state: Mapping[str, Any],
        facts: Mapping[str, Any],
        done: str,
        suggestion: str,
        metrics: Mapping[str, Any],
        health: Health,
    ) -> str:
        """Returns the message. `state` holds the `learner` and its `remedies` at the fault."""
        cause, sizes, healthy_sizes = diagnosis
        headline = advice.headline(cause)
        opening = self._opening(headline, {**facts, "kind": cause.kind, "culprit": cause.culprit})
        if facts["action"] == "skip" and headline == self.last_headline:
            return f"{opening} {done}"
        self.last_headline = headline

        evidence, to_try = advice.evidence(cause), refused.advice or suggestion
        report = {
            **dataclasses.asdict(cause),
            **facts,
            "headline": headline,
            "evidence": evidence,
            "done": done,
            "advice": to_try,
            "last_metrics": {
                k: float(v) for k, v in metrics.items() if not np.ndim(v) and math.isfinite(v)
            },
            "recipe": self._context.recipe,
            "sizes": sizes,
            "optimizers": health.optimizers,
            "history": list(health.history),
        }
        replay = {
            "recipe": self._context.recipe,
            "program": refused.program.name,
            "inputs": refused.inputs,
            **state,
            "healthy_sizes": healthy_sizes,
            "step": facts["step"],
            "headline": headline,
            "advice": refused.advice,
        }
        lines = [opening, f"Found: {evidence}", f"Done: {done}", f"Try: {to_try}"]
        with self._if_there_is_room():
            if folder := self._incidents.add(report, replay):
                lines.append(f"Replay: {self._context.diagnose} {shlex.quote(str(folder))}")
        return "\n  ".join(lines)

    def collapse(self, name: str, symptom: Symptom, facts: Mapping[str, Any], done: str) -> str:
        """Logs a collapse. It gets no folder, since it has no refused update to replay."""
        entry = {**facts, "kind": "collapse", "culprit": name}
        opening = self._opening("learning has collapsed", entry)
        return f"{opening}\n  Found: {symptom.evidence}\n  Done: {done}"

    def _opening(self, headline: str, entry: Mapping[str, Any]) -> str:
        with self._if_there_is_room():
            self._incidents.log(entry)
        return f"Fault at step {entry['step']}, update {entry['update']}: {headline}."

    @contextlib.contextmanager
    def _if_there_is_room(self) -> Iterator[None]:
        """Only warns if a record cannot be written, which must not hinder recovery."""
        try:
            yield
        except OSError as error:
            self._context.warn(f"Cannot record the incident: {error}.")


def reproduce(
    incident: Mapping[str, Any],
    learner: Learner,
    programs: Sequence[Program] = (),
    flag_name: advice.FlagNamer | None = None,
) -> str:
    """Replays what `incidents.read` returned on a rebuilt agent, and says what it finds.

    Args:
        programs: The others beside the learner in which the fault may lie, such as policies.
    """
    candidates: list[Program] = [learner, *programs]
    [program] = (each for each in candidates if each.name == incident["program"])
    learner.restore(incident["learner"])
    Remedies(learner, flag_name := flag_name or advice.as_flag).restore(incident["remedies"])
    cause = Rerun(learner, program, incident["inputs"]).cause(incident["healthy_sizes"])
    recorded = f"Recorded at step {incident['step']}: {incident['headline']}."
    if cause is None:
        return f"{recorded}\n{advice.NOT_RECURRED}"
    suggestion = advice.suggestion(cause, bool(learner.scaling_metrics()), flag_name)
    return (
        f"{recorded}\nReproduced: {advice.headline(cause)}.\n"
        f"  Found: {advice.evidence(cause)}\n  Try: {incident['advice'] or suggestion.text}"
    )
