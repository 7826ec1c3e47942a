"""The part of a `diagnose` command that is the same for every agent."""

from collections.abc import Mapping
from typing import Any

from dreamer_tf.guard import advice
from dreamer_tf.guard.diagnosis import Replay
from dreamer_tf.guard.learner import Learner
from dreamer_tf.guard.program import Program


def replay_incident(
    incident: Mapping[str, Any],
    learner: Learner,
    program: Program,
    spell: advice.Speller = advice.as_flag,
) -> str:
    """Replays what `incidents.read` returned on a newly built agent, and says what it finds."""
    learner.restore(incident["learner"])
    finding = Replay(learner, program, incident["inputs"]).finding(incident["healthy_sizes"])
    recorded = f"Recorded at step {incident['step']}: {incident['headline']}."
    if finding is None:
        return f"{recorded}\n{advice.NOT_RECURRED}"
    float16 = bool(learner.scaling_metrics())
    suggestion = incident.get("remedy") or advice.suggestion(finding, float16, spell)
    return (
        f"{recorded}\nReproduced: {advice.headline(finding)}.\n"
        f"  Found: {advice.evidence(finding)}\n  Try: {suggestion}"
    )
