from typing import Any


def checkpoint_2(state: dict[str, Any]) -> dict[str, Any]:
    return state
