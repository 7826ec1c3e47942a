"""The original's statistics of episodes and of the policy."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dreamer_tf.envs.goals import INFO
from softlearning_tf.experiments.sampler import Episode

Summary = dict[str, float]


def statistics(name: str, values: Any, kinds: Sequence[str]) -> dict[str, float | None]:
    """Statistics under names such as `<name>-mean`; None where there are no values."""
    return {
        f"{name}-{kind}": float(getattr(np, kind)(values)) if np.size(values) else None
        for kind in kinds
    }


def of_path(episode: Episode) -> Summary:
    """All that is kept of an episode. An `info` vector's components are pooled."""
    infos = [step.info for step in episode.steps[1:]]
    summary: Summary = {"length": episode.length} | (
        {"reward": episode.score} if episode.has_score else {}
    )
    for key in dict.fromkeys(key for info in infos for key in info if key != INFO):
        steps = [info[key] for info in infos if key in info]
        values = np.concatenate(steps)
        with np.errstate(all="ignore"):  # Nothing is learnt from `info`, so it may hold anything.
            found = {
                "first": steps[0].mean(),
                "last": steps[-1].mean(),
                "mean": values.mean(),
                "median": np.median(values.astype(float)),
                **({} if values.dtype == bool else {"range": np.ptp(values)}),
            }
        summary |= {f"{key}-{kind}": float(v) for kind, v in found.items() if np.isfinite(v)}
    return summary


def of_paths(paths: Sequence[Mapping[str, float]]) -> dict[str, Any]:
    """An epoch's statistics, from the summaries of its episodes."""
    result: dict[str, Any] = {}
    infos: dict[str, Any] = {}
    for key in dict.fromkeys(("reward", "length", *(key for path in paths for key in path))):
        values = [path[key] for path in paths if key in path]
        if key in ("reward", "length"):
            result |= statistics(f"episode-{key}", values, ("mean", "min", "max", "std"))
        else:
            infos |= statistics(key, values, ("mean",))
    unscored = sum("reward" not in path for path in paths)
    return result | {"unscored-episodes": unscored, "environment_infos": infos}


def of_policy(loc: Any, scale: Any, actions: Any, log_probs: Any) -> dict[str, float | None]:
    return {
        **statistics("shifts", loc, ("mean", "std", "max", "min")),
        **statistics("scales", scale, ("mean", "std", "max", "min")),
        **statistics("entropy", -log_probs, ("mean", "std")),
        **statistics("actions", actions, ("mean", "std", "min", "max")),
    }
