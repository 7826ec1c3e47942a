"""The base of every schedule of `--agent`. It updates, evaluates, logs and saves."""

import abc
import contextlib
import dataclasses
import gc
import math
import statistics
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from dreamer_tf import events, seeds
from dreamer_tf.engine.collector import Act, ArenaCollector, Convert
from dreamer_tf.engine.driver import Driver, Work
from dreamer_tf.engine.evaluation import describe_returns, mean_scalars, play
from dreamer_tf.engine.loop import duration
from dreamer_tf.engine.loop.config import LoopConfig
from dreamer_tf.engine.loop.experience import Budget
from dreamer_tf.engine.loop.method import Method, blank_steps
from dreamer_tf.engine.loop.old_episodes import dropped_steps
from dreamer_tf.engine.loop.report import RunLogger
from dreamer_tf.engine.session import Session
from dreamer_tf.engine.trainer import Environments, Trainer
from dreamer_tf.engine.updates import Batch, Batches, run_updates
from dreamer_tf.envs.goals import INFO, Goals, Scores, encoded_info
from dreamer_tf.envs.pool import EnvironmentPool
from dreamer_tf.envs.spec import ObservationSpec, Spec
from dreamer_tf.envs.steps import Info, Steps, Trajectory, scalars_of
from dreamer_tf.errors import Unrecoverable
from dreamer_tf.events import Callbacks
from dreamer_tf.guard.recover.recovery import Guard
from dreamer_tf.guard.update.acting import Policy, PolicyRunner
from dreamer_tf.guard.update.program import Refused
from dreamer_tf.registry import AGENT_SYSTEM
from dreamer_tf.replay.bounds import REWARD
from dreamer_tf.replay.datasets.dataset import Dataset
from dreamer_tf.replay.episode_files import field
from dreamer_tf.replay.episodes import EpisodeCache
from dreamer_tf.runs.checkpoints import Checkpoints
from dreamer_tf.runs.every import Every

# The parts that only some schedules have. A checkpoint holds None for a part that was never used.
_OPTIONAL = (
    "schedule", "evaluations", "log_lines", "store", "replay", "dataset", "dataset_replay",
    "offline_updates",
)  # fmt: skip


def stored_observations(pool: EnvironmentPool, spec: Spec) -> dict[str, ObservationSpec]:
    """Describes all observations, even unused ones, with images resized as in `spec`."""
    given = pool.observation_spaces.items()
    return {key: ObservationSpec.from_gym(key, space, spec.image_sides) for key, space in given}


def episode_collector(
    pool: EnvironmentPool,
    spec: Spec,
    act: Act,
    seed: int,
    counters: Callable[[ArenaCollector], tuple[int, ...]],
    watch: Convert = lambda steps: steps,
    **options: Any,
) -> ArenaCollector:
    """Builds a collector that converts observations to the form in which episodes store them.

    Args:
        counters: Returns the numbers that seed a step. They must differ from step to step.
        watch: Receives the steps first, with their raw observations.
        options: Further arguments of `ArenaCollector`.
    """
    stored = stored_observations(pool, spec)

    def prepared(steps: Steps) -> Steps:
        raw = (steps := watch(steps)).observation
        steps.observation = {field(key): x.prepared(raw[key]) for key, x in stored.items()}
        return steps

    collector: ArenaCollector = ArenaCollector(
        pool,
        act,
        lambda id: seeds.integer(seed, f"{pool.role} episode", id, *counters(collector)),
        lambda: seeds.key(seed, f"{pool.role} action", *counters(collector)),
        convert=prepared,
        **options,
    )
    return collector


@dataclasses.dataclass
class AgentTrainer(Trainer):
    """Trains a `Method`. Each schedule adds its replay, `collect` and `due`.

    Attributes:
        is_new: Whether the weights are new, and not from a checkpoint of any run.
        evaluated: The numbers of stored steps and of updates at the last evaluation.
    """

    config: LoopConfig
    spaces: Spec
    method: Method
    guard: Guard
    budget: Budget
    dataset: Dataset | None
    envs: Environments
    session: Session
    on_gpu: bool

    step = 0

    def __post_init__(self) -> None:
        self.learner, self.bounds, self.is_new = self.guard.learner, self.budget.bounds, True
        Trainer.__init__(self, AGENT_SYSTEM, {"": self.guard}, self.envs, bounds=self.bounds)
        self.console = self.session.console
        self.checkpoints = Checkpoints(self.session.folder.checkpoints)
        self.parts["means"] = self.means
        self.evaluated: list[int] | None = None
        self._last_score: float | None = None
        self._evaluations = Every(self.config.eval_every)
        self._log_lines = Every(self.config.log_every)
        # The episodes and dataset rows that the bounds have seen, and the steps that were dropped.
        self._counted = {
            "episodes": 0,
            "dataset_rows": 0,
            "dropped_steps": dropped_steps(self.config.logdir),
        }
        seen = self.spaces.observations
        self._bounded_keys = [*(field(k) for k in seen if seen[k].kind == "numbers"), REWARD]
        # What another schedule has left in the checkpoint.
        self._carried: dict[str, Any] = dict.fromkeys(_OPTIONAL) | {"step": 0}
        self._runners: dict[str, PolicyRunner] = {}  # By name.
        self._refusals: list[Refused] = []  # Refused actions, kept until the robot is at rest.
        self._updating = threading.RLock()  # So that no other thread saves half an update.
        self._is_timed = self.on_gpu  # Only a CPU is likely to need the warning.
        self._is_introduced = self._has_updated = False
        self._batches = self._open_replay()

    @abc.abstractmethod
    def _open_replay(self) -> Batches:
        """Opens what updates draw from, and adds the schedule's own `parts`."""

    @abc.abstractmethod
    def _begin(self) -> None: ...

    @abc.abstractmethod
    def _updates_left(self) -> int: ...

    def _count_updates(self, count: int) -> None:
        """Tells the schedule that `count` updates were tried."""

    @property
    def end(self) -> int:
        return self.config.steps

    @property
    def _is_over(self) -> bool:
        return self.step >= self.end or self.config.is_reached_by(self._last_score)

    @property
    def _pool(self) -> EnvironmentPool:
        assert self.envs.training
        return self.envs.training

    def reopen(self, config: LoopConfig, envs: Environments, session: Session) -> None:
        """Prepares a stopped trainer to `run` to the end of `config`, as a resumed one would."""
        self.earlier_env_faults, before = self.env_faults, self.envs.training
        if before and envs.training:
            envs.training.constant_check = before.constant_check
        self.config = self.config.model_copy(update=config.model_dump(include={"steps", "updates"}))
        self.envs = self.simulators = envs
        self.session, self.console = session, session.console

    def run(self, callbacks: Callbacks, history: list[dict[str, float]] | None) -> None:
        """Trains to the end, and appends each logged line to `history`. Load any state first."""
        self._callbacks, self.guard.listener = callbacks, callbacks.tell
        for pool in self.envs.pools:
            pool.streaks.listener = lambda line: callbacks.tell(
                events.Fault(self.step, "end episode", line)
            )
        self._driver = Driver(self, self.console, self._check_stop, self.config.logdir)
        self._logger = RunLogger(self.config, self.spaces, self.console, history)
        with self._logger:
            self._begin()
            left = self._updates_left()
            if not self._is_timed and duration.is_worth_counting(self.config, self.spaces, left):
                least = duration.least_seconds(self.method, self.learner, self.spaces)
                self._warn_if_slow("at least", least)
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

    def state(self) -> dict[str, Any]:
        own = {
            "settings": self.config.stored(),
            "spaces": self.spaces.to_json(),
            "step": self.step,
            "evaluated": self.evaluated,
            "last_score": self._last_score,
            "counted": dict(self._counted),
        }
        return self._carried | super().state() | own

    def restore(self, state: Mapping[str, Any], fresh: Collection[str] = ()) -> None:
        self.step, self.evaluated = state["step"], state["evaluated"]
        self._last_score = state["last_score"]
        # If the data have changed, keep the statistics that were just fitted to the new data.
        before, stale = state["counted"], set()
        if before["dropped_steps"] < self._counted["dropped_steps"]:
            stale = {"bounds", "replay"}
        elif before["dataset_rows"] != self._counted["dataset_rows"]:
            stale, self._counted["dropped_steps"] = {"bounds"}, before["dropped_steps"]
        else:
            self._counted = dict(before)
        unused = (name for name in _OPTIONAL if state[name] is None)
        super().restore(state, {*fresh, *stale, *unused})
        self._carried = {k: state[k] for k in (*_OPTIONAL, "step") if k not in self.parts}

    def update(self, batches: Sequence[Mapping[str, np.ndarray]]) -> list[dict[str, Any]]:
        started, traces = time.monotonic(), self.learner.compiled.traces
        with self._updating:
            results = super().update(batches)
            self._count_updates(len(results))
        # The first of each kind includes compilation, and a refused one its diagnosis.
        is_usual = len(batches) == 1 and results[0] and traces == self.learner.compiled.traces
        if is_usual and self._has_updated and not self._is_timed:
            self._is_timed = True
            self._warn_if_slow("about", time.monotonic() - started)
        self._has_updated = True  # The first is slow even if `least_seconds` has traced it.
        for metrics in filter(None, results) if self._callbacks else ():
            self._callbacks.tell(events.Update(self.step, _scalars(metrics)))
        return results

    def note_metrics(self, metrics: Mapping[str, Any]) -> None:
        if self.config.log_scalars:
            self.means.add(_scalars(metrics))

    def _check_stop(self) -> None:
        self.session.check_stop()
        self._callbacks.check_stop()

    def _score_goals(self, goals: Goals) -> Scores:
        assert self.envs.goals
        return self.envs.goals.score_goals(goals)

    def _fit_bounds_to(self, dataset: Dataset) -> None:
        self._counted["dataset_rows"] = dataset.rows
        dataset.fit(self.bounds, self._bounded_keys)

    def _start_learning(self, episodes: EpisodeCache | None, notice: str = "") -> None:
        """Calibrates new weights on `episodes`, takes the first snapshot, and prints `notice`."""
        if self.is_new and episodes:
            self.method.calibrate(episodes)
        self.is_new = False
        self.guard.start()
        self.console.say(notice or f"Simulating agent for {max(0, self.end - self.step)} steps.")
        for optimizer in () if self._is_introduced else self.method.agent.optimizers:
            self.console.say(f"Found {optimizer.size} {optimizer.name} parameters.")
        self._is_introduced = True
        self.console.start_progress(self.step, self.end)

    def _runner(self, policy: Policy, pool: EnvironmentPool) -> PolicyRunner:
        config, name = self.config, f"{pool.role} policy"
        if name not in self._runners:
            xla = config.workload(self.spaces).compiles_policy(config.precision)
            self._runners[name] = PolicyRunner(
                policy, pool.size, name, config.check_numerics, xla=xla
            )
        return self._runners[name]

    def _rehearse(self, policy: PolicyRunner) -> None:
        """Compiles the policy if it is not yet compiled. The next episode resets its state."""
        if not policy.compiled.traces:
            with contextlib.suppress(Refused):
                policy(blank_steps(self.spaces, 1), np.ones(1, bool), seeds.key(0, "rehearsal"))

    def _collector_of(
        self,
        pool: EnvironmentPool,
        act: Act,
        seed: int,
        counters: Callable[[ArenaCollector], tuple[int, ...]],
        is_bounded: bool = True,
        **options: Any,
    ) -> ArenaCollector:
        """Builds a collector for the run. With `is_bounded`, outliers are clipped before `act`."""

        def with_faults(collector: ArenaCollector) -> tuple[int, ...]:
            # A lost episode sets the step back, and the next one must get other random numbers.
            step, *others = counters(collector)
            return step + ((self.env_faults + self.guard.faults) << 64), *others

        def whole(info: Info) -> Info:
            return {**scalars_of(info), INFO: encoded_info(info)}

        options["recover"] = self._refusals.append if self.config.is_real_time else self.recover
        options["keep_info"] = whole if self.config.replay_asks_environment else scalars_of
        act = self.bounds.before(act) if is_bounded else act
        return episode_collector(pool, self.spaces, act, seed, with_faults, **options)

    def _play_in_real_time(
        self, pool: EnvironmentPool, collector: ArenaCollector, after_step: Callable[[Any], None]
    ) -> None:
        """Plays one episode in a pool of one, and brings it to rest however the episode ends.

        Args:
            after_step: Receives the result of each `collector.step`. It must be quick.
        """
        with contextlib.ExitStack() as stack:
            if gc.isenabled():  # A pass over TensorFlow's graphs can take a good part of a second.
                gc.disable()
                stack.callback(gc.enable)
            stack.callback(pool.halt, seeds.integer(self.config.seed, "halt"))
            after_step(collector.step())
            while collector.is_open[0]:
                after_step(collector.step())

    def _recover_at_rest(self) -> None:
        while self._refusals:
            self.recover(self._refusals.pop())

    def _evaluate(self, step: int, episodes: int) -> Work[None]:
        """Runs the evaluation episodes, if any are wanted, then saves.

        Args:
            step, episodes: The numbers of stored steps and episodes, for the logs.
        """
        played = yield from self._played()
        for trajectory in played:
            self._logger.episode("test", trajectory, trajectory.info, step, episodes)
        returns = [episode.score if episode.has_score else math.nan for episode in played]
        if len(returns) > 1:
            self.console.say(f"Test episodes: {describe_returns(returns)}")
        self._evaluations.take(step)
        self.evaluated = [step, self.learner.updates]
        line = f"{'Update' if self.config.offline else 'Step'} {step} of {self.end}"
        if any(map(math.isnan, returns)):  # The others' mean would flatter a policy that fails.
            self._last_score, returns = None, []
        if returns:
            self._last_score = score = statistics.fmean(returns)
            self.checkpoints.keep_if_best(score, self.state)
            line += f": return {score:.1f}"
        self.save()
        self.session.link.report(line)  # It shows a sweep's progress.
        if returns:
            self._callbacks.tell(events.Evaluation(step, returns, mean_scalars(played)))

    def _played(self) -> Work[list[Trajectory]]:
        config, count = self.config, self.config.evaluation_episodes
        if not (count and (pool := self.envs.evaluation)):
            return []
        with pool.evaluating():
            policy = self._runner(self.method.evaluation_policy, pool)
            collector = self._collector_of(
                pool, policy, config.seed, lambda its: (self.step, its.count), episodes=count
            )
            if not config.is_real_time:
                return (yield from play(collector, count))
        played: list[Trajectory] = []
        while len(played) < count:
            yield "evaluating"
            self._rehearse(policy)
            with pool.evaluating():
                self._play_in_real_time(pool, collector, lambda _: self._check_stop())
            played += collector.ended
            self._recover_at_rest()
        return played

    def _run_updates(self, count: int) -> Work[Batch]:
        """Runs `count` updates, and returns the last batch."""

        def draw(number: int) -> Batch:
            batch = self._batches.sample(seeds.generator(self.config.seed, "replay", number))
            return self._flagged(batch, number)

        prefetches = not self.config.replay_asks_environment
        return run_updates(self.learner, count, draw, self.update, self._batches, prefetches)

    def _flagged(self, batch: Batch, number: int) -> Batch:
        """Adds the keys that tell the agent which kind of update `number` is."""
        flags = self.config.update_flags(number)
        return batch | {flag: np.ones(len(batch["reward"]), bool) for flag in flags}

    def _log(self, batch: Batch | None) -> None:
        config = self.config
        initial = {} if config.offline else self.method.initial_metrics
        metrics, counts = {**initial, **self.means.take()}, {}
        if config.log_scalars:
            metrics |= self.learner.scaling_metrics()
            counts = self.fault_counts()
        key = seeds.key(config.seed, "video", self.learner.updates)
        videos = self.method.videos(batch, key) if batch and config.log_images else {}
        self._logger.training(self.step, metrics, counts, videos)

    def _warn_if_slow(self, bound: str, update_seconds: float) -> None:
        if (seconds := self._updates_left() * update_seconds) >= duration.LONG:
            given = self.envs.pools[0].observation_spaces if self.envs.pools else {}
            self._is_timed, time_taken = True, f"{bound} {duration.in_words(seconds)}"
            self.console.warn(duration.warning(self.config, self.spaces, given, time_taken))


def _scalars(metrics: Mapping[str, Any]) -> dict[str, float]:
    return {name: float(x) for name, x in metrics.items() if not np.ndim(x)}
