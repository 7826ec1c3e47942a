"""What softlearning's trials and the SAC family stored in version 1."""

from typing import Any

import numpy as np

from dreamer_tf.runs.migrations import spec

State = dict[str, Any]

_SMALLEST_IMAGE = 8 * 8


def checkpoint_2(state: State) -> State:
    """A trial's checkpoint holds a `Spec`, and says whether its networks convolve images."""
    if state.get("system") != "softlearning":
        return state
    if spaces := state.get("spaces"):
        boxes = spaces["observations"].values()
        flattens = any(len(box["shape"]) > 1 and "image" not in box for box in boxes)
    else:
        flattens = len(state["learner"]["weights"]["policy/h0/kernel"]) >= _SMALLEST_IMAGE
    return (
        {"replay": None}
        | state
        | {
            "env_faults": state["counters"].pop("env_faults"),
            "means": {name.removesuffix("-mean"): x for name, x in state["means"].items()},
            "spaces": spaces and spec.of_interface(spaces),
            "finds_images": not flattens,
        }
    )


def incident_2(incident: State) -> State:
    """A trial's recipe holds a `Spec`, and every batch of transitions has the same keys."""
    recipe, batch = incident["recipe"], incident["inputs"].get("batch", {})
    if recipe["agent"] == "softlearning":
        recipe["spaces"] = _of_network_inputs(recipe["spaces"])
        names = {"actions": "action", "rewards": "reward", "terminals": "is_terminal"}
        batch |= {new: batch.pop(old) for old, new in names.items() if old in batch}
        discount = recipe["variant"]["algorithm_params"]["config"]["discount"]
    elif any(key.startswith("next_observations/") for key in batch) and "is_terminal" in batch:
        discount = recipe["settings"]["discount"]
    else:
        return incident
    if batch:
        batch.setdefault("discounts", np.full_like(batch["reward"], discount))
    return incident


def _of_network_inputs(spaces: State) -> State:
    size, images = spaces["action_size"], spaces.get("images", {})
    observations = {
        key: (images.get(key) or {"kind": "numbers", "shape": shape})
        | {"dtype": spaces["dtypes"][key], "sides": None}
        for key, shape in spaces["shapes"].items()
    }
    actions = {"shape": [size], "dtype": "float32", "low": [-1] * size, "high": [1] * size}
    return {"observations": observations, "actions": actions}
