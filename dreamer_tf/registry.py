"""The one table of agents and systems. It holds names only, so reading it imports none of them."""

import importlib.metadata
from typing import NamedTuple

from dreamer_tf.errors import UsageError


class AgentEntry(NamedTuple):
    """An agent of `dreamer --agent`: its settings and its `Method`, each as `module:class`."""

    config: str
    method: str


PACKAGES = "dreamer_tf", "softlearning_tf"
_V1, _V3 = "dreamer_tf.agents.dreamer.v1", "dreamer_tf.agents.dreamer.v3"
_PPO, _SOFT = "dreamer_tf.agents.ppo", "softlearning_tf.algorithms"
AGENTS = {
    "v1": AgentEntry(f"{_V1}.config:DreamerConfig", f"{_V1}.method:DreamerMethod"),
    "v3": AgentEntry(f"{_V3}.config:DreamerV3Config", f"{_V3}.method:DreamerV3Method"),
    "ppo": AgentEntry(f"{_PPO}.config:PPOConfig", f"{_PPO}.method:PPOMethod"),
    "sac": AgentEntry(f"{_SOFT}.flags:SACFlags", f"{_SOFT}.method:FlagMethod"),
    "sql": AgentEntry(f"{_SOFT}.flags:SQLFlags", f"{_SOFT}.method:FlagMethod"),
    "xqc": AgentEntry(f"{_SOFT}.flags:XQCFlags", f"{_SOFT}.method:FlagMethod"),
}
DEFAULT_AGENT = "v1"
USERS_AGENT = AgentEntry(f"{_SOFT}.flags:OwnFlags", f"{_SOFT}.own_agent:OwnMethod")
ENTRY_POINTS = "dreamer_tf.agents"  # The group in which installed packages list their agents.

AGENT_SYSTEM = "dreamer"  # The system that trains all of the above.
TRIALS = "softlearning"  # The system whose folders have Ray Tune's layout, and no settings.json.
# Each system's `StoredRun`. The others' run folders and incidents give that name as their agent.
SYSTEMS = {
    AGENT_SYSTEM: "dreamer_tf.engine.loop.stored_run:AgentRun",
    TRIALS: "softlearning_tf.experiments.system:TrialRun",
    "max": "softlearning_tf.exploration.system:MaxRun",
    "mlagents": "softlearning_tf.mlagents.system:UnityRun",
}
LOAD_EXAMPLE = "softlearning_tf.experiments.examples:load"  # Imports what `--example` names.

# What `plot`, `sweep` and messages must know of the agents and systems.
FAMILIES = {"v1": "dreamer", "v3": "dreamer"}  # Maps each version of a method to the method's name.
TASK_SETTINGS = {"max": "env_name", "mlagents": "options.task"}  # The key, if it is not `task`.
OTHER_CONFIGS = {"max": "softlearning_tf.exploration.config:MaxConfig"}  # `plot` reads the tags.
PRESET_COMMANDS = {"max": "softlearning max"}  # The command, if it is not `dreamer --agent`.
PER_BEHAVIOR = "mlagents"  # The system whose logs lie one folder below its settings.json.
TRIAL_AGENTS = "SAC or SQL"  # What a message calls the agent of a folder of `TRIALS`.
OFFICIAL = "DreamerV3"  # The method whose official program's logs `plot` reads too.
# The flags that learn soonest on a CPU: by the kind of action from state, and from pixels.
QUICKEST = {
    "discrete": "--agent ppo",
    "continuous": "--agent xqc --configs cpu",
    "pixels": "--agent xqc --configs cpu_pixels",
}
SCALING = "ML-Agents with normalize: true, a softlearning variant with rescale_observation_range"


def entry_point(agent: str) -> importlib.metadata.EntryPoint | None:
    """Returns the entry point by which an installed package offers the agent, if any."""
    return next(iter(importlib.metadata.entry_points(group=ENTRY_POINTS, name=agent)), None)


def is_users(agent: object) -> bool:
    """Whether the agent is a `module:class`, or the entry point of an installed package."""
    if not isinstance(agent, str) or agent in AGENTS:
        return False
    return all(agent.rpartition(":")) or entry_point(agent) is not None


def system_of(agent: str) -> str:
    """Returns the system of the agent that a run folder or an incident names."""
    if agent in SYSTEMS:
        return agent
    if agent in AGENTS or is_users(agent):
        return AGENT_SYSTEM
    raise UsageError(f"This version knows no agent {agent}. Upgrade dreamer-tf to open it.")
