"""A trial's episodes: how they are seeded and played, and the original's statistics of them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from dreamer_tf.engine.collector import Act, ArenaCollector
from dreamer_tf.engine.driver import Work
from dreamer_tf.engine.evaluation import Scored, VideoRecorder, play
from dreamer_tf.envs.goals import INFO
from dreamer_tf.envs.pool import EnvironmentPool
from dreamer_tf.envs.steps import Trajectory
from dreamer_tf.guard.update.program import Refused
from softlearning_tf.experiments.results import flat

Summary = dict[str, float]
_NUMERIC = int | float | np.generic | np.ndarray


def collector_of(
    pool: EnvironmentPool, act: Act, key: Callable[[], np.ndarray], **options: Any
) -> ArenaCollector:
    """Returns a collector that seeds each episode from the `key` of its first step."""
    options.setdefault("keep_info", numbers_in)
    return ArenaCollector(pool, act, lambda _: int(key()[0] % 2**31), key, **options)


def rollout(
    pool: EnvironmentPool,
    act: Act,
    key_at: Callable[[int], np.ndarray],
    recover: Callable[[Refused], None] | None = None,
    has_video: bool = False,
) -> Work[Scored]:
    """Plays one episode. One that is lost starts again, with the keys of later steps."""
    recorder = VideoRecorder(pool) if has_video else None
    collector: ArenaCollector = collector_of(
        pool, act, lambda: key_at(collector.count), recover=recover, convert=recorder, episodes=1
    )
    played = yield from play(collector, 1)
    return Scored(
        "", played, recorder.frames[1:] if recorder else (), pool.metadata.get("render_fps")
    )


def numbers_in(info: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Returns the numbers and numeric arrays of a step's `info`, each as a flat array."""
    leaves = flat(info).items()
    arrays = {k: np.array(x).ravel() for k, x in leaves if isinstance(x, _NUMERIC)}
    return {key: x for key, x in arrays.items() if x.size and x.dtype.kind in "biuf"}


def statistics(name: str, values: Any, kinds: Sequence[str]) -> dict[str, float | None]:
    """Returns statistics under names such as `<name>-mean`; None where there are no values."""
    return {
        f"{name}-{kind}": float(getattr(np, kind)(values)) if np.size(values) else None
        for kind in kinds
    }


def summary_of(episode: Trajectory) -> Summary:
    """Summarises an episode. An `info` vector's components are pooled."""
    infos = episode.steps.info[1:]
    summary: Summary = {"length": episode.length}
    summary |= {"reward": episode.score} if episode.has_score else {}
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


def epoch_statistics(paths: Sequence[Mapping[str, float]]) -> dict[str, Any]:
    """Computes an epoch's statistics from the summaries of its episodes."""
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
