"""The checkpoints, incidents and settings of the ML-Agents trainer."""

from typing import Any

from dreamer_tf.runs.migrations import spec

State = dict[str, Any]


def checkpoint_2(state: State) -> State:
    """A `Spec` replaces the behaviour's own description, and parts that were left out are None."""
    if state.get("system") != "mlagents":
        return state
    if self_play := state.get("self_play"):
        self_play["counters"] = self_play.pop("marks")
    shared = {"curriculum": {}, "league": {"teams": []}, "game_steps": 0}
    experience = "replay" if state["config"]["trainer_type"] == "sac" else "rollouts"
    barracuda = state["behavior"].get("barracuda", False)
    return {"run": shared, experience: None, "barracuda": barracuda} | _with_spec(state)


def incident_2(incident: State) -> State:
    if incident["recipe"]["agent"] == "mlagents":
        _with_spec(incident["recipe"])
    return incident


def settings_3(settings: State) -> State:
    """A run that does not list `find_images` was built without."""
    return settings | {"options": {"find_images": False} | settings["options"]}


def _with_spec(holder: State) -> State:
    holder["spaces"] = spec.of_behavior(holder.pop("behavior"))
    return holder
