from typing import Any

import numpy as np

from dreamer_tf.runs.migrations import mlagents, sac, spec
from dreamer_tf.runs.migrations.settings import with_switches


def checkpoint_2(state: dict[str, Any]) -> dict[str, Any]:
    """Every guard lists its remedies, and MAX describes its spaces as the other systems do."""
    for guard in filter(None, [state.get("guard"), *state.get("guards", {}).values()]):
        guard.setdefault("remedies", [])
        guard["ledger"].setdefault("last_cure", None)
    if state.get("system") == "max":
        actions = state.pop("actions", None)
        state["spaces"] = actions and _max_spaces(state["buffer"]["states"].shape[1], actions)
    return state


def _max_spaces(state_size: int, actions: dict[str, Any]) -> dict[str, Any]:
    observations = {"state": {"kind": "numbers", "shape": [state_size]}}
    return {"observations": observations, "actions": actions}


def _incident_2(incident: dict[str, Any]) -> dict[str, Any]:
    """An incident lists the remedies in force, and its own `remedy` is called `advice`."""
    advice, recipe = incident.pop("remedy"), incident["recipe"]
    if recipe["agent"] == "max":  # Its networks read only the sizes, so any bounds will do.
        states, size = recipe.pop("sizes")
        actions = {"shape": [size], "dtype": "float32", "low": [-1] * size, "high": [1] * size}
        recipe["spaces"] = _max_spaces(states, actions)
        if "alpha" in (batch := incident["inputs"].get("batch", {})):
            batch.setdefault("in_sample", np.array(False))
    if "settings" in recipe:
        recipe["settings"] = with_switches(recipe["agent"], recipe["settings"])
    incident = {"remedies": [], "advice": advice} | incident
    return spec.checkpoint_2(mlagents.incident_2(sac.incident_2(incident)))


INCIDENT = [_incident_2]  # An incident's replay.npz. Its report.json, which nothing reads, too.
INCIDENT_LOG = ()  # Each line of incidents/log.jsonl.
BUFFER = ()  # MAX's <step>.buffer.
