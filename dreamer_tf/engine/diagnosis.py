"""Runs any system's agent with no simulator: to replay a recorded fault, or for the doctor."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from dreamer_tf.guard.update.learner import Agent, Learner
    from dreamer_tf.guard.update.program import Program


class Rebuilt(NamedTuple):
    """An incident's agent, built anew.

    Attributes:
        programs: The other compiled functions in which the fault may lie, such as policies.
        flag_name: How the system's users write a setting. Unset: as a flag.
    """

    learner: "Learner"
    programs: Sequence["Program"]
    flag_name: Callable[[str], str] | None = None


class SmokeTest(NamedTuple):
    """An agent in the current Keras precision, and a random batch on which it can be updated."""

    agent: "Agent"
    batch: Mapping[str, np.ndarray]


SmokeTests = Mapping[str, Callable[[], SmokeTest]]  # Small ones, by name.


def diagnose(incident: Mapping[str, Any], rebuilt: Rebuilt) -> str:
    """Replays what `incidents.read` returned, and says what it finds."""
    from dreamer_tf.guard.diagnose import advice
    from dreamer_tf.guard.diagnose.diagnosis import Replay
    from dreamer_tf.guard.recover.remedies import Remedies

    learner = rebuilt.learner
    programs: list[Program] = [learner, *rebuilt.programs]
    [program] = (program for program in programs if program.name == incident["program"])
    learner.restore(incident["learner"])
    Remedies(learner, advice.as_flag).restore(incident["remedies"])
    finding = Replay(learner, program, incident["inputs"]).finding(incident["healthy_sizes"])
    recorded = f"Recorded at step {incident['step']}: {incident['headline']}."
    if finding is None:
        return f"{recorded}\n{advice.NOT_RECURRED}"
    float16, flag_name = bool(learner.scaling_metrics()), rebuilt.flag_name or advice.as_flag
    suggestion = incident["remedy"] or advice.suggestion(finding, float16, flag_name).words
    return (
        f"{recorded}\nReproduced: {advice.headline(finding)}.\n"
        f"  Found: {advice.evidence(finding)}\n  Try: {suggestion}"
    )
