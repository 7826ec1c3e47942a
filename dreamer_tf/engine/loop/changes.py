"""Refuses a given setting of `--agent` that would have no effect, or must not change: see `Tag`."""

import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from dreamer_tf import own_code, registry
from dreamer_tf.engine.loop import agents
from dreamer_tf.engine.loop.config import LoopConfig
from dreamer_tf.envs.config import NO_TASK
from dreamer_tf.errors import UsageError
from dreamer_tf.runs.checkpoints import Checkpoints
from dreamer_tf.runs.folder import RunFolder

_OF_THE_TASK = ("task", "camera", "render_quality")  # A run with no task may take one up.


def require_same(
    config: LoopConfig, saved: Mapping[str, Any], names: Collection[str], what: str
) -> None:
    """Refuses other values of the settings `names` than those that `what` was made with."""
    given, free = config.stored(), [*_OF_THE_TASK] if saved.get("task") == NO_TASK else []
    if registry.is_users(config.agent):  # A user's class may move. Its weights must still fit.
        free.append("agent")
    for name in names:
        if name in saved and name not in free and saved[name] != given[name]:
            raise UsageError(
                f"--{name} {given[name]} contradicts the {what}, which were made with "
                f"--{name} {saved[name]}. Give that value, or use another run. If a preset sets "
                "it, leave out --configs."
            )


def in_export(saved: Mapping[str, Any]) -> list[str]:
    """Names the settings that have an effect on an export. A run's own code may have moved."""
    own = (name for name in own_code.SETTINGS if saved.get(name))
    return ["logdir", "allow_code", "devices", "agent_kwargs", *own]


def in_evaluation(saved: Mapping[str, Any], config: LoopConfig, policy: str) -> list[str]:
    """Names the settings that have an effect on an evaluation with that `--policy`."""
    return [*in_export(saved), *config.used_in_evaluation(policy)]


def require_stored(
    config: LoopConfig, names: Collection[str], stored: Sequence[Mapping[str, Any]], verb: str
) -> None:
    """Refuses each of the settings `names`, unless one of the `stored` has the same value."""
    known = [agents.config_from(each) for each in stored if each]
    for name in names:
        if all(getattr(config, name) != getattr(each, name, None) for each in known):
            raise UsageError(
                f"--{name} has no effect on {verb}, and is not what the run was trained with. "
                "Leave it out."
            )


def require_same_start(config: LoopConfig, saved: Mapping[str, Any]) -> None:
    """Refuses settings that only apply to a new run, if they differ from those it began with."""
    folder, now = RunFolder(config.logdir), config.stored()
    if not (Checkpoints(folder.checkpoints).paths() or folder.original_weights.exists()):
        return
    for name in config.spent_at_the_start(saved):
        old, new = saved.get(name), now.get(name)
        if name == "init_from" and old and new:
            old, new = map(os.path.realpath, (old, new))
        if new is not None and old != new and (name in saved or name == "init_from"):
            raise UsageError(
                f"--{name} {now[name]} only applies to a new run, but {config.logdir} has "
                "weights of its own. Leave it out, or give another --logdir."
            )
