"""The methods of a sweep: each agent with each point of the grid, and a name for it."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from dreamer_tf.engine.loop import command, versions
from dreamer_tf.errors import UsageError, suggestion
from dreamer_tf.sweep.config import SweepConfig, assignments, listed

_FOR_ALL = {"configs", "allow_code"}


def methods(given: Mapping[str, Any], options: SweepConfig) -> dict[str, dict[str, Any]]:
    """By the name of its folder, each method's flags, with its presets applied."""
    words = assignments("grid", options.grid, "'KEY=[A,B]'")
    grid = {key: listed("grid", key, text) for key, text in words}
    bases = list(_bases(given, grid, options))
    agents = list(dict.fromkeys(agent for agent, _, _ in bases))
    require_free("grid", grid.keys() - _FOR_ALL, given, agents)
    unused = {key for key in given if not any(_has(agent, key) for agent in agents)}
    found: dict[str, dict[str, Any]] = {}
    for agent, base, part in bases:
        own = {key: values for key, values in part.items() if _has(agent, key)}
        shared = {key: value for key, value in given.items() if _has(agent, key) or key in unused}
        for values in itertools.product(*own.values()):
            point = dict(zip(own, values, strict=True))
            parts = (f"{key}={_text_of(value)}" for key, value in point.items())
            name = " ".join([_stem(agent, options), *parts])
            chosen = command.with_presets(shared | point | base)
            if found.setdefault(name, chosen) != chosen:
                raise UsageError(f"Two methods would both be called {name}. Sweep them apart.")
    return found


def _bases(
    given: Mapping[str, Any], grid: dict[str, list[Any]], options: SweepConfig
) -> Iterator[tuple[str, dict[str, Any], dict[str, list[Any]]]]:
    """Each agent, with the flags that choose it and its part of the grid. A preset can name one."""
    for agent, preset in itertools.product(options.agents or [None], grid.get("configs", [None])):
        base: dict[str, Any] = {}
        part = grid
        if agent is not None:
            base["agent"] = versions.named_in({"agent": agent}, "--agents")
        if "configs" in grid:
            base["configs"] = [*given.get("configs", []), str(preset)]
            part = grid | {"configs": [preset]}
        yield agent or versions.named_in(command.with_presets({**given, **base})), base, part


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
    return key in _FOR_ALL or key in versions.CONFIGS[agent].model_fields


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
