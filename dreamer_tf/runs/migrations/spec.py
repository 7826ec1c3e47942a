"""Each system's own description of its spaces, from version 1, as the JSON of one `Spec`."""

from typing import Any

State = dict[str, Any]


def checkpoint_2(state: State) -> State:
    for holder in (state, state.get("recipe", {})):  # An incident's are in its recipe.
        if "sensors" in (holder.get("spaces") or ()):
            holder["spaces"] = _of_agent(holder["spaces"])
    return state


def _of_agent(spaces: State) -> State:
    """The spaces of `dreamer --agent`, in which every observation had `sides`."""
    observations = {
        key: sensor
        | {"sides": sensor.get("sides", [64, 64]) if sensor["kind"] == "image" else None}
        for key, sensor in spaces["sensors"].items()
    }
    return {"observations": observations, "actions": spaces["actions"]}


def of_interface(spaces: State) -> State:
    """The spaces of a softlearning trial: raw boxes, some with the layout of an image."""
    observations = {
        key: (box.get("image") or {"kind": "numbers"})
        | {"shape": box["shape"], "dtype": box["dtype"], "bounds": box["bounds"], "sides": None}
        for key, box in spaces["observations"].items()
    }
    return {"observations": observations, "actions": spaces["actions"]}


def of_behavior(behavior: State) -> State:
    """The spaces of an ML-Agents behaviour, whose observations were a list."""
    observations = {}
    for index, sensor in enumerate(behavior["sensors"]):
        image = {"kind": "image", "white": 255 if sensor["dtype"] == "uint8" else 1}
        observations[str(index)] = sensor | (
            image if len(sensor["shape"]) == 3 else {"kind": "numbers"}
        )
    continuous, counts = behavior["continuous"], behavior["branches"]
    actions = behavior["env_actions"] or {
        "shape": [continuous + len(counts)],
        "dtype": "float32" if continuous else "int32",
        "low": [-1] * continuous + [0] * len(counts),
        "high": [1] * continuous + [count - 1 for count in counts],
        "counts": counts,
    }
    return {"observations": observations, "actions": actions, "has_mask": bool(counts)}
