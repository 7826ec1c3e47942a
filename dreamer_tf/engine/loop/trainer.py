"""What every schedule of `--agent` does alike: updating, evaluating, logging and saving."""

import abc
import contextlib
import dataclasses
import math
import statistics
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from dreamer_tf import events, seeds
from dreamer_tf.engine import real_time
from dreamer_tf.engine.callbacks import Callbacks
from dreamer_tf.engine.collector import Act, PoolCollector, Trajectory
from dreamer_tf.engine.driver import Driver, Work
from dreamer_tf.engine.evaluation import last_scalars, mean_scalars, play
from dreamer_tf.engine.loop import feed
from dreamer_tf.engine.loop.config import LoopConfig
from dreamer_tf.engine.loop.experience import Budget
from dreamer_tf.engine.loop.method import Batch, Batches, Method
from dreamer_tf.engine.loop.old_episodes import dropped_steps
from dreamer_tf.engine.loop.pools import Environments
from dreamer_tf.engine.loop.report import Report
from dreamer_tf.engine.loop.rows import collector_of_rows
from dreamer_tf.engine.status import Overview
from dreamer_tf.envs.goals import Goals, Scores
from dreamer_tf.envs.pool import EnvironmentPool, Outcome
from dreamer_tf.envs.spec import Spec
from dreamer_tf.errors import Unrecoverable
from dreamer_tf.guard.recover.recovery import Guard
from dreamer_tf.guard.update.acting import Policy, PolicyRunner
from dreamer_tf.guard.update.program import Refused
from dreamer_tf.replay.bounds import REWARD
from dreamer_tf.replay.datasets.dataset import Dataset
from dreamer_tf.replay.episode_files import Episode, field
from dreamer_tf.runs import checkpoints
from dreamer_tf.runs.checkpoints import Checkpoints, Stateful
from dreamer_tf.runs.console import Console
from dreamer_tf.runs.metrics import Means

_SECONDS_PER_WEEK = 7 * 24 * 3600


@dataclasses.dataclass
class AgentTrainer(abc.ABC):
    """Trains a `Method`. With a schedule's `collect` and `due`, it is the driver's `Trainer`.

    Attributes:
        step: The run's progress.
        is_new: Whether the weights are new, and not from a checkpoint of any run.
        has_loaded_weights: Whether the run began with the weights of another.
        evaluated: Stored steps and updates at the last evaluation.
        tell: Takes a line for each evaluation, to show a sweep's progress.
    """

    config: LoopConfig
    spaces: Spec
    method: Method
    guard: Guard
    budget: Budget
    dataset: Dataset | None
    envs: Environments
    checkpoints: Checkpoints
    console: Console
    tell: Callable[[str], None]
    on_gpu: bool

    def __post_init__(self) -> None:
        self.step, self.is_new, self.has_loaded_weights = 0, True, False
        self.learner = self.guard.learner
        self.evaluated: list[int] | None = None
        self._earlier_env_faults = 0
        self._last_score: float | None = None
        self._means, self.bounds = Means(), self.budget.bounds
        # What the bounds have seen: so many of the run's episodes since a drop, and its dataset.
        self._counted = {
            "episodes": 0,
            "dataset_rows": 0,
            "dropped_steps": dropped_steps(self.config.logdir),
        }
        numbers = (key for key, sensor in self.spaces.sensors.items() if sensor.kind == "numbers")
        self._bounded_keys = [*map(field, numbers), REWARD]
        self._parts: dict[str, Stateful] = {
            "learner": self.learner,
            "guard": self.guard,
            "means": self._means,
            "bounds": self.bounds,
        }
        self._carried: dict[str, Any] = {}  # What another schedule has left in the checkpoint.
        self._runners: dict[str, PolicyRunner] = {}  # Those that have acted, by name.
        self._refusals: list[Refused] = []  # Actions that wait for the robot to be at rest.
        self._updating = threading.RLock()  # So that no other thread saves half an update.
        self._is_timed = self.on_gpu  # Only a CPU is likely to need the warning.
        self._is_introduced = False
        self._batches = self._open_replay()

    @property
    @abc.abstractmethod
    def is_done(self) -> bool: ...

    @property
    @abc.abstractmethod
    def end(self) -> int:
        """The `step` at which the run is done."""

    @abc.abstractmethod
    def collect(self) -> None: ...

    @abc.abstractmethod
    def due(self) -> Work[None]: ...

    @abc.abstractmethod
    def _open_replay(self) -> Batches:
        """Also adds the schedule's own `_parts`."""

    @abc.abstractmethod
    def _begin(self) -> None: ...

    @abc.abstractmethod
    def _count_updates(self, count: int) -> None: ...

    @abc.abstractmethod
    def _updates_left(self) -> int: ...

    def reopen(self, config: LoopConfig, envs: Environments, console: Console) -> None:
        """Readies a trainer that has stopped to `run` to the end of `config`, as if resumed."""
        self._earlier_env_faults, before = self._env_faults, self.envs.training
        if before and envs.training:
            envs.training.monotony = envs.training.constant_check = before.constant_check
        self.config = self.config.model_copy(update=config.model_dump(include={"steps", "updates"}))
        self.envs, self.console = envs, console

    def run(self, report: Report, callbacks: Callbacks, check_stop: Callable[[], None]) -> None:
        """Call it once any stored state is loaded."""
        self._report, self._check_stop = report, check_stop
        self._callbacks, self.guard.listener = callbacks, callbacks.tell
        for pool in self.envs.pools:
            pool.streaks.listener = lambda line: callbacks.tell(
                events.Fault(self.step, "end episode", line)
            )
        self._driver = Driver(self, self.console, check_stop, self.config.logdir)
        self._begin()
        self._driver.run()

    def save(self, cause: Exception | None = None) -> None:
        if isinstance(cause, Unrecoverable):
            self._log(batch=None)
        with self._updating:
            state = self.state()
        path = self.checkpoints.save(self.step, state)
        self.checkpoints.prefill.unlink(missing_ok=True)
        try:
            self._callbacks.tell(events.Save(self.step, path))
        except Exception as error:
            if not cause:
                raise
            self.console.warn(f"The last checkpoint is saved, but a callback failed: {error!r}")

    def overview(self, is_final: bool) -> Overview:
        pools = self.envs.training, self.envs.evaluation
        return Overview.of_pools(self.end, {"": self.guard}, pools, self._env_faults, is_final)

    def state(self) -> dict[str, Any]:
        parts = {name: part.state() for name, part in self._parts.items()}
        return (
            self._carried
            | parts
            | {
                "settings": self.config.stored(),
                "spaces": self.spaces.stored(),
                "step": self.step,
                "evaluated": self.evaluated,
                "last_score": self._last_score,
                "env_faults": self._env_faults,
                "loaded": self.has_loaded_weights,
                "counted": dict(self._counted),
            }
        )

    def restore(self, state: Mapping[str, Any]) -> None:
        self.step, self.evaluated = state["step"], state["evaluated"]
        self._earlier_env_faults, self._last_score = state["env_faults"], state.get("last_score")
        # Statistics of other data stay as they were fitted to the present ones.
        before, stale = state["counted"], set()
        if before["dropped_steps"] != self._counted["dropped_steps"]:
            stale = {"bounds", "replay"}
        elif before["dataset_rows"] != self._counted["dataset_rows"]:
            stale = {"bounds"}
        else:
            self._counted = dict(before)
        checkpoints.restore_parts({k: v for k, v in self._parts.items() if k not in stale}, state)
        self._carried = {k: v for k, v in state.items() if k not in (*self._parts, "score")}

    @property
    def _env_faults(self) -> int:
        return self._earlier_env_faults + sum(pool.faults for pool in self.envs.pools)

    def _score_goals(self, goals: Goals) -> Scores:
        assert self.envs.goals
        return self.envs.goals.score_goals(goals)

    def _fit_bounds_to(self, dataset: Dataset) -> None:
        """Counts its episodes, and then names the outliers among them all."""
        extremes, self._counted["dataset_rows"] = [], dataset.rows
        for entry in dataset.entries:
            self.bounds.add(episode := dataset.read(entry, self._bounded_keys))
            extremes.append({key: np.abs(rows).max(axis=0) for key, rows in episode.items()})
        for entry, largest in zip(dataset.entries, extremes, strict=True):
            if any(self.bounds.bounded(key, x) is not x for key, x in largest.items()):
                self.bounds.name_outliers(dataset.read(entry, self._bounded_keys), entry.name)

    def _introduce(self) -> None:
        for optimizer in () if self._is_introduced else self.method.agent.optimizers:
            self.console.say(f"Found {optimizer.size} {optimizer.name} parameters.")
        self._is_introduced = True

    def _runner(self, policy: Policy, pool: EnvironmentPool) -> PolicyRunner:
        config, name = self.config, f"{pool.role} policy"
        if name not in self._runners:
            xla = config.workload(self.spaces).compiles_policy(config.precision)
            self._runners[name] = PolicyRunner(
                policy, pool.size, name, config.check_numerics, xla=xla
            )
        return self._runners[name]

    def _blank_observations(self, rows: int) -> Episode:
        return {
            field(key): np.zeros((rows, *s.prepared_shape), "uint8" if s.kind == "image" else "f4")
            for key, s in self.spaces.sensors.items()
        }

    def _rehearse(self, policy: PolicyRunner) -> None:
        """Compiles it, unless it is. The state that this leaves is dropped as an episode begins."""
        if not policy.compiled.traces:
            with contextlib.suppress(Refused):
                policy(self._blank_observations(1), np.ones(1, bool), seeds.key(0, "rehearsal"))

    def _collector_of(
        self,
        pool: EnvironmentPool,
        act: Act,
        seed: int,
        counters: Callable[[PoolCollector], tuple[int, ...]],
        episodes: float = math.inf,
        watch: Callable[[int, Outcome], None] = lambda index, outcome: None,
    ) -> PoolCollector:
        def with_faults() -> tuple[int, ...]:
            # A lost episode takes the step back. Its successor must get other random numbers.
            step, *others = counters(collector)
            return step + ((self._env_faults + self.guard.faults) << 64), *others

        def recover(refused: Refused) -> None:
            self._refusals.append(refused)
            if not self.config.is_real_time:
                self._recover()

        collector = collector_of_rows(
            pool,
            self.spaces.image_sides,
            self.bounds.before(act),
            seed,
            with_faults,
            recover,
            episodes,
            watch,
            keeps_info=self.config.replay_asks_environment,
        )
        return collector

    def _recover(self) -> None:
        while self._refusals:
            self.guard.recover(self._refusals.pop(), self.step)

    def _play_in_real_time(self, collector: PoolCollector, after_step: Callable[[], None]) -> None:
        real_time.play_episode(collector, seeds.integer(self.config.seed, "halt"), after_step)

    def _evaluate(self, step: int, episodes: int) -> Work[None]:
        """Runs the evaluation episodes, if any are wanted, then saves.

        Args:
            step, episodes: What the run has stored, for its logs.
        """
        played = yield from self._played()
        for trajectory in played:
            self._report.episode("test", trajectory, info_of(trajectory), step, episodes)
        scores = [trajectory.score for trajectory in played if trajectory.has_score]
        self._note_evaluation()
        self.evaluated = [step, self.learner.updates]
        line = f"{'Update' if self.config.offline else 'Step'} {step} of {self.end}"
        if scores:
            self._last_score = score = statistics.fmean(scores)
            self.checkpoints.keep_if_best(score, self.state)
            line += f": return {score:.1f}"
        self.save()
        self.tell(line)
        if scores:
            self._callbacks.tell(events.Evaluation(step, scores, mean_scalars(played)))

    def _note_evaluation(self) -> None:  # noqa: B027
        """Called when its episodes are played, before the checkpoint."""

    def _played(self) -> Work[list[Trajectory[Any]]]:
        config, count = self.config, self.config.evaluation_episodes
        if not (count and (pool := self.envs.evaluation)):
            return []
        with pool.evaluating():
            policy = self._runner(self.method.evaluation_policy, pool)
            collector = self._collector_of(
                pool, policy, config.seed, lambda its: (self.step, its.count), count
            )
            if not config.is_real_time:
                return (yield from play(collector, count))
        played: list[Trajectory[Any]] = []
        while len(played) < count:
            yield "evaluating"
            self._rehearse(policy)
            with pool.evaluating():
                self._play_in_real_time(collector, self._check_stop)
            played += collector.ended
            self._recover()
        return played

    def _run_updates(self, count: int) -> Work[Batch]:
        """Returns the last batch."""
        config = self.config
        return feed.run_updates(
            self._batches,
            self.learner,
            config.seed,
            count,
            self._update,
            config.marks_of,
            ahead=not config.replay_asks_environment,
        )

    def _update(self, batches: Sequence[Batch]) -> Sequence[Mapping[str, Any]]:
        started, rewards = time.monotonic(), [batch["reward"] for batch in batches]
        traces = self.learner.compiled.traces
        with self._updating:
            results = self.guard.update_all(batches, self.step, rewards)
            self._count_updates(len(results))
        # The first of each kind includes compilation, and a refused one its diagnosis.
        if not self._is_timed and results[0] and traces == self.learner.compiled.traces:
            self._is_timed = True
            self._warn_if_slow(time.monotonic() - started)
        for metrics in filter(None, results):
            scalars = {name: float(x) for name, x in metrics.items() if not np.ndim(x)}
            self._means.add(scalars if self.config.log_scalars else {})
            if self._callbacks:
                self._callbacks.tell(events.Update(self.step, scalars))
        return results

    def _log(self, batch: Batch | None) -> None:
        config = self.config
        initial = {} if config.offline else self.method.initial_metrics
        metrics, counts = {**initial, **self._means.take()}, {}
        if config.log_scalars:
            metrics |= self.learner.scaling_metrics()
            counts = self.guard.counts() | {"env_faults": self._env_faults}
        key = seeds.key(config.seed, "video", self.learner.updates)
        videos = self.method.videos(batch, key) if batch and config.log_images else {}
        self._report.training(self.step, metrics, counts, videos)

    def _warn_if_slow(self, update_seconds: float) -> None:
        weeks = self._updates_left() * update_seconds / _SECONDS_PER_WEEK
        if weeks >= 1:
            self.console.warn(
                f"At {update_seconds:.1f} s an update, this run will take about {weeks:.1f} weeks "
                "on this processor. Use a GPU, or --configs cpu with a new --logdir."
            )


def info_of(trajectory: Trajectory[Any]) -> dict[str, float]:
    return last_scalars(row.info for row in trajectory.steps)
