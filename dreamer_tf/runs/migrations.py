"""Brings what earlier releases stored up to the present formats, in memory, as it is read.

Every guess about a missing key is made here, so readers index directly. The formats are listed at
the end, each with its steps. To change one, append a step, and add a stored run to the tests.
"""

from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np

State = dict[str, Any]
Migrations = Sequence[Callable[[State], State]]  # The first makes version 2 of version 1.

# Earlier releases left these settings of `--agent` out while they had these values.
_SWITCHES = {
    "keep_shorter_limit": False,
    "render_quality": "full",
    "action_bounds": None,
    "dataset": [],
    "dataset_share": 0.5,
    "dataset_keys": {},
    "dataset_layout": None,
    "dataset_done": None,
    "dataset_reward": None,
    "dataset_clip": 0,
    "offline": False,
    "updates": None,
    "cloning": None,
    "updates_when": "due",
    "lr_schedule": None,
}
_DREAMERS = {
    "reward_grad": True,
    "expl_behavior": "greedy",
    "disag_models": 10,
    **dict.fromkeys(("relabel", "reconstruction_loss", "actor_loss", "reward_bonus")),
}
_ONE_FRAME = {"frame_stack": 1}  # Also for a user's agent.
_OWN_SWITCHES: dict[str, State] = {
    "v1": _DREAMERS | {"mlp_layers": None, "image_size": 64},
    "v3": _DREAMERS | {"full_atari": False},
    "sac": _ONE_FRAME | {"normalize_observations": False},
    "sql": _ONE_FRAME | {"normalize_observations": False},
    "xqc": _ONE_FRAME | {"shared_encoder": False, "atoms": 101},
}
# Presets that have changed, by agent and name, each with a value that marks a run of version 0.1.
_CHANGED_PRESETS = {
    ("xqc", "cpu"): ("atoms", 101),
    ("v1", "cpu_quick"): ("mlp_layers", None),
    ("v1", "cpu_quick_state"): ("mlp_layers", None),
}
# What only some checkpoints of `--agent` had. The others now hold None for it.
_OPTIONAL = (
    "schedule", "evaluations", "log_lines", "store", "replay", "dataset", "dataset_replay",
    "offline_updates", "last_score",
)  # fmt: skip
_COLUMNS = {"actions": "action", "rewards": "reward", "terminals": "is_terminal"}
_SMALLEST_IMAGE = 8 * 8


def version_of(migrations: Migrations) -> int:
    """The version that is written today."""
    return len(migrations) + 1


def upgraded(state: State, version: int, migrations: Migrations) -> State:
    for migrate in migrations[max(version, 1) - 1 :]:
        state = migrate(state)
    return state


def preset_of(settings: State, preset: str, given: Container[str]) -> str:
    """Names the form of a preset that the run with these `settings` began with."""
    key, earlier = _CHANGED_PRESETS.get((settings.get("agent", ""), preset), ("", None))
    is_earlier = key and key not in given and settings.get(key) == earlier
    return f"{preset}_v0.1" if is_earlier else preset


def _checkpoint_2(state: State) -> State:
    """Outlier bounds replace the screen and the rows set aside, and pools hold discounts.

    Versions 1 and 2 do not say what kind of checkpoint a file is, so its keys must.
    """
    if "terminals" in state.get("columns", ()):  # Rows of the SAC family's pool.
        columns = {_COLUMNS.get(key, key): values for key, values in state["columns"].items()}
        columns["env_discounts"] = np.ones(len(state["is_last"]), np.float32)
        return state | {"columns": columns}
    if not _guards_in(state):
        return state
    for key in ("screen", "pool_aside"):
        state.pop(key, None)
    for name in ("replay", "dataset_replay"):
        if isinstance(part := state.get(name), dict):
            state[name] = {k: v for k, v in part.items() if k not in ("rows", "poisons")}
    for name in ("replay", "return_scale"):
        if isinstance(part := state.get(name), dict) and "sums" in part:
            state[name] = _return_window(part)
    for guard in _guards_in(state):
        guard.pop("set_aside", None)
    # With no counts, a policy acts as it always has. A resumed run counts its replay anew.
    state["bounds"] = {"factor": 0, "declared": {}, "counts": {}, "recurrences": np.zeros(2, int)}
    counted = {"episodes": 0, "dataset_rows": None, "dropped_steps": 0}
    return state | ({"counted": counted} if "step" in state else {})


def _checkpoint_3(state: State) -> State:
    """A trainer's checkpoint names its system, and holds a `Spec` and the same counts in all."""
    if not _guards_in(state):
        return state
    for guard in _guards_in(state):
        guard.setdefault("remedies", [])
        guard["ledger"].setdefault("last_cure", None)
    systems = {"behavior": _of_mlagents, "progress": _of_max, "sampler": _of_trial}
    migrate = next((step for key, step in systems.items() if key in state), _of_agent)
    return {"loaded": False, "env_faults": 0} | migrate(state)


def _guards_in(state: State) -> list[State]:
    return [state["guard"]] if "guard" in state else list(state.get("guards", {}).values())


def _of_agent(state: State) -> State:
    settings = _with_switches(state["settings"].get("agent", "v1"), state["settings"])
    defaults = dict.fromkeys(_OPTIONAL) | {"loaded": bool(settings.get("init_from"))}
    spaces = _agent_spec(state["spaces"]) if "spaces" in state else None
    return defaults | state | {"system": "dreamer", "settings": settings, "spaces": spaces}


def _of_trial(state: State) -> State:
    """A trial's checkpoint also says whether its networks convolve images."""
    if spaces := state.get("spaces"):
        boxes = spaces["observations"].values()
        flattens = any(len(box["shape"]) > 1 and "image" not in box for box in boxes)
    else:
        weights = state["learner"]["weights"]
        first = weights.get("policy/h0/kernel", weights.get("policy/hout/kernel"))
        flattens = len(first) >= _SMALLEST_IMAGE
    own = {
        "system": "softlearning",
        "env_faults": state["counters"].pop("env_faults"),
        "means": {name.removesuffix("-mean"): x for name, x in state["means"].items()},
        "spaces": spaces and _trial_spec(spaces),
        "finds_images": not flattens,
    }
    return {"replay": None} | state | own


def _of_max(state: State) -> State:
    actions, size = state.pop("actions", None), state["buffer"]["states"].shape[1]
    return state | {"system": "max", "spaces": actions and _max_spec(size, actions)}


def _of_mlagents(state: State) -> State:
    if self_play := state.get("self_play"):
        self_play["counters"] = self_play.pop("marks")
    behavior, state["counters"]["has_met_mask"] = state.pop("behavior"), False
    shared = {"curriculum": {}, "league": {"teams": []}, "game_steps": 0}
    experience = "replay" if state["config"]["trainer_type"] == "sac" else "rollouts"
    own = {"spaces": _behavior_spec(behavior), "barracuda": behavior.get("barracuda")}
    return {"system": "mlagents", "run": shared, experience: None} | state | own


def _return_window(scale: State) -> State:
    """XQC's divisor had sums over all episodes. Equal shares of them give the same divisor."""
    steps, mean, squares, peak = scale["sums"]
    shares = min(max(scale["episodes"], 1), 1000)
    sums = steps, steps * mean, squares + steps * mean**2
    window = [[*(total / shares for total in sums), peak]] * shares
    return {"episodes": scale["episodes"], "window": window}


def _incident_2(incident: State) -> State:
    """An incident holds a `Spec` and the remedies in force, and its own `remedy` is `advice`."""
    advice, recipe = incident.pop("remedy"), incident["recipe"]
    batch, discount = incident["inputs"].get("batch", {}), None
    if recipe["agent"] == "mlagents":
        recipe["spaces"] = _behavior_spec(recipe.pop("behavior"))
    elif recipe["agent"] == "max":  # Its networks read only the sizes, so any bounds will do.
        states, size = recipe.pop("sizes")
        recipe["spaces"] = _max_spec(states, _unit_actions(size))
        if "alpha" in batch:
            batch.setdefault("in_sample", np.array(False))
    elif recipe["agent"] == "softlearning":
        recipe["spaces"] = _network_spec(recipe["spaces"])
        batch |= {new: batch.pop(old) for old, new in _COLUMNS.items() if old in batch}
        discount = recipe["variant"]["algorithm_params"]["config"]["discount"]
    else:
        recipe["settings"] = _with_switches(recipe["agent"], recipe["settings"])
        recipe["spaces"] = _agent_spec(recipe["spaces"])
        if "is_terminal" in batch and any(key.startswith("next_observations/") for key in batch):
            discount = recipe["settings"]["discount"]
    if batch and discount is not None:  # Every batch of transitions has the same keys.
        batch.setdefault("discounts", np.full_like(batch["reward"], discount))
    return {"remedies": [], "advice": advice} | incident


def _agent_spec(spaces: State) -> State:
    """Converts the spaces of `--agent`, in which every observation had `sides`."""
    observations = {
        key: each | {"sides": each.get("sides", [64, 64]) if each["kind"] == "image" else None}
        for key, each in spaces["sensors"].items()
    }
    return {"observations": observations, "actions": spaces["actions"]}


def _trial_spec(spaces: State) -> State:
    """Converts the spaces of a trial: raw boxes, some with the layout of an image."""
    observations = {
        key: (box.get("image") or {"kind": "numbers"})
        | {"shape": box["shape"], "dtype": box["dtype"], "bounds": box["bounds"], "sides": None}
        for key, box in spaces["observations"].items()
    }
    return {"observations": observations, "actions": spaces["actions"]}


def _network_spec(spaces: State) -> State:
    """Converts the inputs of a trial's networks, as its incidents described them."""
    observations = {
        key: (spaces.get("images", {}).get(key) or {"kind": "numbers", "shape": shape})
        | {"dtype": spaces["dtypes"][key], "sides": None}
        for key, shape in spaces["shapes"].items()
    }
    return {"observations": observations, "actions": _unit_actions(spaces["action_size"])}


def _max_spec(size: int, actions: State) -> State:
    return {"observations": {"state": {"kind": "numbers", "shape": [size]}}, "actions": actions}


def _behavior_spec(behavior: State) -> State:
    """Converts the spaces of an ML-Agents behaviour, whose observations were a list."""
    observations = {}
    for index, each in enumerate(behavior["sensors"]):
        image = {"kind": "image", "white": 255 if each["dtype"] == "uint8" else 1}
        observations[str(index)] = each | (
            image if len(each["shape"]) == 3 else {"kind": "numbers"}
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


def _unit_actions(size: int) -> State:
    return {"shape": [size], "dtype": "float32", "low": [-1] * size, "high": [1] * size}


def _with_switches(agent: str, settings: State) -> State:
    return _SWITCHES | _OWN_SWITCHES.get(agent, _ONE_FRAME) | settings


def _settings_3(document: State) -> State:
    """Every setting is listed. An ML-Agents run that lacks `find_images` was built without."""
    settings = dict(document["settings"])
    agent = document.get("agent") or settings.get("agent", "v1")
    if agent == "mlagents":
        settings["options"] = {"find_images": False} | settings["options"]
    elif agent != "max":
        settings = _with_switches(agent, settings)
    return {"agent": agent, "settings": settings}


def _search_trial_2(record: State) -> State:
    """A goal lists the switches too. One that is on by default may have been either."""
    goal = record["goal"]
    known = _with_switches(goal.get("agent", "v1"), {}).items()
    either = "normalize_observations", "frame_stack", "shared_encoder"
    lacking = {k: v for k, v in known if k not in (*goal, *either)}
    return record | {"goal": goal | lacking}


def _export_2(description: State) -> State:
    """`chosen` and `files` are always there. An export from before its run's end was chosen."""
    is_early = description.get("step", 0) < dict(description.get("settings", {})).get("steps", 0)
    return {"chosen": is_early, "files": []} | description


def _unchanged(state: State) -> State:
    """The step to a version that only adds files, or entries that no reader needs."""
    return state


CHECKPOINT = [_checkpoint_2, _checkpoint_3]  # Also snapshots, and the files of a replay pool.
SETTINGS = [_unchanged, _settings_3]  # settings.json, and with it the layout and metrics.jsonl.
EPISODE = [_unchanged]  # Episode files and their index. Version 1 never holds `info`.
STATUS = [_unchanged]  # status.json. Version 1 also lists the rows that were set aside.
EXPERIMENT = [_unchanged]  # experiment.json and trial.json, and with them the layout and results.
SEARCH_TRIAL = [_search_trial_2]  # search/trial_000.json
EXPORT = [_export_2]  # policy.json
INCIDENT = [_incident_2]  # An incident's replay.npz. Its report.json, which nothing reads, too.
INCIDENT_LOG = ()  # Each line of incidents/log.jsonl.
ENVIRONMENT = ()  # environment.json
BUFFER = ()  # MAX's <step>.buffer.
TRACKER = ()  # wandb.json and mlflow.json
CONSENT = ()  # A record of code that the user has named.
