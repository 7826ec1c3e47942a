"""The methods of a sweep: each agent with each point of the grid, and a name for it."""

import itertools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dreamer_tf.agents import command, versions
from dreamer_tf.errors import UsageError, suggestion
from dreamer_tf.sweep.config import SweepConfig, assignments, listed

_FOR_ALL = {"configs", "allow_code"}


def methods(given: Mapping[str, Any], options: SweepConfig) -> dict[str, dict[str, Any]]:
    """By the name of its folder, each method's flags, with its presets applied."""
    words = assignments("grid", options.grid, "'KEY=[A,B]'")
    grid = {key: listed("grid", key, text) for key, text in words}
    agents = options.agents or [versions.named_in(command.with_presets(given))]
    require_free("grid", grid.keys() - _FOR_ALL, given, agents)
    unused = {key for key in given if not any(_has(agent, key) for agent in agents)}
    found: dict[str, dict[str, Any]] = {}
    for agent in agents:
        own = {key: values for key, values in grid.items() if _has(agent, key)}
        shared = {key: value for key, value in given.items() if _has(agent, key) or key in unused}
        for values in itertools.product(*own.values()):
            point = dict(zip(own, values, strict=True))
            parts = (f"{key}={_text_of(value)}" for key, value in point.items())
            name = " ".join([_stem(agent, options), *parts])
            flags = shared | point | ({"agent": agent} if options.agents else {})
            if "configs" in point:
                flags["configs"] = [*given.get("configs", []), str(point["configs"])]
            if found.setdefault(name, chosen := command.with_presets(flags)) != chosen:
                raise UsageError(f"Two methods would both be called {name}. Sweep them apart.")
    return found


def require_free(
    flag: str, keys: Iterable[str], given: Mapping[str, Any], agents: Sequence[str]
) -> None:
    """Refuses a key to vary that no agent has, or that is given as a flag too."""
    known = {name for agent in agents for name in versions.CONFIGS[agent].model_fields}
    for key in sorted(keys):
        if key not in known:
            owners = " or ".join(agents)
            raise UsageError(f"--{flag}: {owners} has no flag {key}.{suggestion(key, known)}")
        if key in given:
            raise UsageError(f"Give --{key} or --{flag} {key}, not both.")


def _has(agent: str, key: str) -> bool:
    return (
        key in _FOR_ALL or key in versions.CONFIGS[versions.named_in({"agent": agent})].model_fields
    )


def _stem(agent: str, options: SweepConfig) -> str:
    """Among --agents, each Dreamer needs its version."""
    name = agent.rpartition(":")[2]
    if re.fullmatch(r"v\d+", agent):
        name = f"dreamer_{agent}" if options.agents else "dreamer"
    if options.method:
        return f"{options.method} {name}" if options.agents else options.method
    return name


def _text_of(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value)
    return re.sub(r"[^\w.+-]+", "_", text).strip("_")
