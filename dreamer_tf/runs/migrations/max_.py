from typing import Any


def checkpoint_2(state: dict[str, Any]) -> dict[str, Any]:
    """Every guard lists its remedies."""
    for guard in filter(None, [state.get("guard"), *state.get("guards", {}).values()]):
        guard.setdefault("remedies", [])
        guard["ledger"].setdefault("last_cure", None)
    return state


def _incident_2(incident: dict[str, Any]) -> dict[str, Any]:
    """An incident lists the remedies in force, and its own `remedy` is called `advice`."""
    advice = incident.pop("remedy")
    return {"remedies": [], "advice": advice} | incident


INCIDENT = [_incident_2]  # An incident's replay.npz.
INCIDENT_REPORT = ()  # Its report.json, and each line of incidents/log.jsonl.
BUFFER = ()  # MAX's <step>.buffer.
