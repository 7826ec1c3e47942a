"""Brings what earlier releases stored up to the present formats, in memory, as it is read."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dreamer_tf.runs.migrations import max_, mlagents, sac, settings, spec, steps

State = dict[str, Any]
Migrations = Sequence[Callable[[State], State]]  # The first makes version 2 of version 1.


def version_of(migrations: Migrations) -> int:
    """The version that is written today."""
    return len(migrations) + 1


def upgraded(state: State, version: int, migrations: Migrations) -> State:
    for migrate in migrations[max(version, 1) - 1 :]:
        state = migrate(state)
    return state


def _checkpoint_2(state: State) -> State:
    """Outlier bounds replace the screen and the rows set aside, and pools hold discounts.

    Version 1 does not say what kind of checkpoint a file is, so its keys must.
    """
    if "terminals" in state.get("columns", ()):  # Rows of the SAC family's pool.
        names = {"actions": "action", "rewards": "reward", "terminals": "is_terminal"}
        columns = {names.get(key, key): values for key, values in state["columns"].items()}
        columns["env_discounts"] = np.ones(len(state["is_last"]), np.float32)
        return state | {"columns": columns}
    if "guard" not in state and "guards" not in state:
        return state
    for key in ("screen", "pool_aside"):
        state.pop(key, None)
    for name in ("replay", "dataset_replay"):
        if isinstance(part := state.get(name), dict):
            state[name] = {k: v for k, v in part.items() if k not in ("rows", "poisons")}
    for name in ("replay", "return_scale"):
        if isinstance(part := state.get(name), dict) and "sums" in part:
            state[name] = _return_window(part)
    for guard in state["guards"].values() if "guards" in state else [state["guard"]]:
        guard.pop("set_aside", None)
    # With no counts, a policy acts as it always has. A resumed run counts its replay anew.
    bounds = {"factor": 0, "declared": {}, "counts": {}, "recurrences": np.zeros(2, int)}
    counted = {"episodes": 0, "dataset_rows": None, "dropped_steps": 0}
    return state | {"bounds": bounds} | ({"counted": counted} if "step" in state else {})


def _return_window(scale: State) -> State:
    """XQC's divisor had sums over all episodes. Equal shares of them give the same divisor."""
    steps, mean, squares, peak = scale["sums"]
    shares, sums = (
        min(max(scale["episodes"], 1), 1000),
        (steps, steps * mean, squares + steps * mean**2),
    )
    window = [[*(total / shares for total in sums), peak]] * shares
    return {"episodes": scale["episodes"], "window": window}


def _with_system(state: State) -> State:
    """A trainer's checkpoint names its system, and holds what all of them count."""
    keys = {"behavior": "mlagents", "progress": "max", "sampler": "softlearning", "step": "dreamer"}
    if "bounds" not in state or not (key := next((key for key in keys if key in state), None)):
        return state
    counts = {"loaded": key == "step" and bool(state["settings"].get("init_from")), "env_faults": 0}
    unknown = {"spaces": None, "last_score": None} if key == "step" else {}
    return {"system": keys[key]} | counts | unknown | state


def _all_2(state: State) -> State:
    state = _with_system(_checkpoint_2(state))
    for part in (max_, mlagents, sac, settings, spec, steps):
        state = part.checkpoint_2(state)
    return state


CHECKPOINT: Migrations = [_all_2]
ENVIRONMENT: Migrations = []  # environment.json
