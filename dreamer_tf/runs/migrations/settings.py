from typing import Any

from dreamer_tf.runs.migrations import mlagents

# Earlier releases left these settings of `--agent` out while they had these values.
_SWITCHES = {
    "keep_shorter_limit": False,
    "render_quality": "full",
    "action_bounds": None,
    "dataset": [],
    "dataset_share": 0.5,
    "dataset_done": None,
    "offline": False,
    "updates": None,
    "cloning": None,
    "updates_when": "due",
}
_OWN_SWITCHES = {
    "v3": {"full_atari": False},
    "sac": {"normalize_observations": False},
    "sql": {"normalize_observations": False},
}


def unchanged(state: dict[str, Any]) -> dict[str, Any]:
    """The step to a version that only adds files, or entries that no reader needs."""
    return state


def with_switches(agent: str, settings: dict[str, Any]) -> dict[str, Any]:
    """The settings of `--agent` list every switch."""
    if agent in ("max", "mlagents", "softlearning"):
        return settings
    return _SWITCHES | _OWN_SWITCHES.get(agent, {}) | settings


def checkpoint_2(state: dict[str, Any]) -> dict[str, Any]:
    if state.get("system") == "dreamer":
        state["settings"] = with_switches(state["settings"].get("agent", "v1"), state["settings"])
    return state


def _settings_3(document: dict[str, Any]) -> dict[str, Any]:
    settings = dict(document["settings"])
    agent = document.get("agent") or settings.get("agent", "v1")
    if agent == "mlagents":
        settings = mlagents.settings_3(settings)
    return {"agent": agent, "settings": with_switches(agent, settings)}


def _search_trial_2(record: dict[str, Any]) -> dict[str, Any]:
    """A goal lists the switches too. One that is on by default may have been either."""
    goal = record["goal"]
    known = with_switches(goal.get("agent", "v1"), {}).items()
    lacking = {k: v for k, v in known if k not in (*goal, "normalize_observations")}
    return record | {"goal": goal | lacking}


SETTINGS = [unchanged, _settings_3]  # settings.json, and with it the layout and metrics.jsonl.
STATUS = [unchanged]  # status.json. Version 1 also lists the rows that were set aside.
EXPERIMENT = [unchanged]  # experiment.json and trial.json, and with them the layout and results.
SEARCH_TRIAL = [_search_trial_2]  # search/trial_000.json
TRACKER = ()  # wandb.json and mlflow.json
CONSENT = ()  # A record of code that the user has named.
