"""When a stored run's settings may change: one that is given and would have no effect is refused.

A setting that is not listed here, or among an agent's fixed ones, only matters for training.
"""

import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from dreamer_tf import own_code
from dreamer_tf.engine.loop import versions
from dreamer_tf.engine.loop.config import LoopConfig
from dreamer_tf.envs.config import NO_TASK, TaskConfig
from dreamer_tf.errors import UsageError
from dreamer_tf.runs.checkpoints import Checkpoints
from dreamer_tf.runs.folder import RunFolder

_AT_THE_START = ("init_from", "initial_alpha")
_IN_EPISODES = (
    *TaskConfig.model_fields, "seed", "envs", "parallel", "updates_when", "env_timeout",
    "max_env_faults", "check_numerics", "outlier_factor", "gpu_growth", "deterministic", "tf32",
)  # fmt: skip
# Returns compare only under the same values of these.
_IN_SCORES = (
    "task", "action_repeat", "camera", "time_limit", "keep_shorter_limit", "env_kwargs",
    "eval_env_kwargs",
)  # fmt: skip


def of_scores(config: LoopConfig, before: Mapping[str, Any]) -> list[str]:
    """The flags that have changed what a return means, since the settings were as `before`."""
    now = config.stored()
    return [f"--{name}" for name in _IN_SCORES if before.get(name) != now.get(name)]


def require_same(
    config: LoopConfig, saved: Mapping[str, Any], names: Collection[str], what: str
) -> None:
    """Refuses other values of the settings `names` than those that `what` was made with."""
    given = config.stored()
    of_the_task = ("task", "camera", "render_quality") if saved.get("task") == NO_TASK else ()
    for name in (name for name in names if name not in of_the_task):
        if name in saved and saved[name] != given[name]:
            raise UsageError(
                f"--{name} {given[name]} contradicts the {what}, which were made with "
                f"--{name} {saved[name]}. Give that value, or use another run. If a preset sets "
                "it, leave out --configs."
            )


def in_export(saved: Mapping[str, Any]) -> list[str]:
    """The settings that have an effect on an export. A run's own code may have moved."""
    own = (name for name in own_code.SETTINGS if saved.get(name))
    return ["logdir", "allow_code", "devices", "agent_kwargs", *own]


def in_evaluation(saved: Mapping[str, Any], config: LoopConfig, policy: str) -> list[str]:
    """The settings that have an effect on an evaluation with that `--policy`."""
    noise = ["eval_noise", "expl"] if getattr(config, "eval_noise", 0) else ["eval_noise"]
    return [*in_export(saved), *_IN_EPISODES, *noise * (policy == "mode")]


def require_stored(
    config: LoopConfig, names: Collection[str], stored: Sequence[Mapping[str, Any]], verb: str
) -> None:
    """Refuses each of the settings `names`, unless one of the `stored` has the same value."""
    known = [versions.config_from(each) for each in stored if each]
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
    # The first round of updates is still to come in a run that has only learnt offline.
    for name in (*_AT_THE_START, *["pretrain"] * (not saved.get("offline"))):
        old, new = saved.get(name), now.get(name)
        if name == "init_from" and old and new:
            old, new = map(os.path.realpath, (old, new))
        if new is not None and old != new and (name in saved or name == "init_from"):
            raise UsageError(
                f"--{name} {now[name]} only applies to a new run, but {config.logdir} has "
                "weights of its own. Leave it out, or give another --logdir."
            )
