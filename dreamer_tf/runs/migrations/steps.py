from typing import Any

# What only some schedules of `--agent` have. A checkpoint holds None for the others.
_OPTIONAL = (
    "schedule", "evaluations", "log_lines", "store", "replay", "dataset", "dataset_replay",
    "offline_updates",
)  # fmt: skip


def checkpoint_2(state: dict[str, Any]) -> dict[str, Any]:
    if state.get("system") != "dreamer":
        return state
    return dict.fromkeys((*_OPTIONAL, "last_score")) | state
