"""Migrations of an export's description, `policy.json`."""

from typing import Any


def _description_2(description: dict[str, Any]) -> dict[str, Any]:
    """`chosen` and `files` are always there. An export from before its run's end was chosen."""
    is_early = description.get("step", 0) < dict(description.get("settings", {})).get("steps", 0)
    return {"chosen": is_early, "files": []} | description


EXPORT = [_description_2]
