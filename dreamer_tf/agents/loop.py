"""The loop: prefill, then rounds of evaluation and collection, with updates as they fall due."""

import dataclasses
import itertools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from dreamer_tf import seeds
from dreamer_tf.agents import feed
from dreamer_tf.agents.collector import Collector, Finished
from dreamer_tf.agents.config import LoopConfig
from dreamer_tf.agents.episodes import EpisodeStore
from dreamer_tf.agents.journal import Journal
from dreamer_tf.agents.method import Batch, Method, Moves
from dreamer_tf.envs.pool import EnvironmentPool
from dreamer_tf.envs.spaces import Spaces
from dreamer_tf.envs.tasks import DEFAULT_TIME_LIMIT
from dreamer_tf.errors import Interrupted, SimulatorError, Unrecoverable
from dreamer_tf.guard.acting import Policy, PolicyRunner
from dreamer_tf.guard.program import Refused
from dreamer_tf.guard.recovery import Guard
from dreamer_tf.runs.checkpoints import Checkpoints, Stateful
from dreamer_tf.runs.console import Console
from dreamer_tf.runs.every import Every
from dreamer_tf.runs.metrics import Means

CHECKPOINT_SECONDS = 600
_SECONDS_PER_WEEK = 7 * 24 * 3600


@dataclasses.dataclass
class Loop:
    """One process's share of a run.

    There are two counts of steps. Stored steps are those of finished episodes: they decide when to
    evaluate and stop. The live step includes open episodes, and drives updates and exploration.

    Attributes:
        step: The live step.
        is_new: Whether the weights are new, and not from a checkpoint of any run.
        has_loaded_weights: Whether the run began with the weights of another.
        check_stop: Raises `Interrupted` if a signal has asked the run to stop.
        report: Takes a line for each evaluation, to show a sweep's progress.
    """

    config: LoopConfig
    spaces: Spaces
    method: Method
    guard: Guard
    store: EpisodeStore
    training_envs: EnvironmentPool
    evaluation_envs: EnvironmentPool | None
    checkpoints: Checkpoints
    console: Console
    check_stop: Callable[[], None]
    report: Callable[[str], None]
    on_gpu: bool

    def __post_init__(self) -> None:
        self.step, self.is_new, self.has_loaded_weights = 0, True, False
        self._replay = self.method.replay(self.store)
        self.learner = self.guard.learner
        self._earlier_env_faults = 0
        self.evaluated: list[int] | None = None  # Stored steps and updates at the last evaluation.
        self._evaluations = Every(self.config.eval_every)
        self._log_lines = Every(self.config.log_every)
        self._means = Means()
        self._parts: dict[str, Stateful] = {
            "learner": self.learner,
            "guard": self.guard,
            "schedule": self.method.schedule,
            "evaluations": self._evaluations,
            "log_lines": self._log_lines,
            "means": self._means,
            "store": self.store,
        }
        self._evaluation_policy = self._runner(
            self.method.evaluation_policy, self.evaluation_envs, "evaluation policy"
        )
        self._updates_here = 0
        self._saved_at = time.monotonic()

    def restore(self, state: Mapping[str, Any]) -> None:
        self.step, self.evaluated = state["step"], state["evaluated"]
        self._earlier_env_faults = state.get("env_faults", 0)
        for name, part in self._parts.items():
            if name in state:
                part.restore(state[name])

    def run(self, journal: Journal) -> None:
        """Trains until `steps`, and ends with an evaluation and a checkpoint."""
        self._journal = journal
        self._allow_for_missing_episodes()
        self._prefill()
        if self.is_new:
            self.method.calibrate(self.store)
        self.guard.start()
        self.step = self._stored_steps  # Episodes that were open at the last stop start again.
        if not self.method.schedule.has_rounds:  # Their steps earn updates again, too.
            self._log_lines.rewind(self.step)
        self.console.say(f"Simulating agent for {max(0, self.config.steps - self.step)} steps.")
        for optimizer in self.method.agent.optimizers:
            self.console.say(f"Found {optimizer.size} {optimizer.name} parameters.")
        self.console.start_progress(self.step, self.config.steps)
        try:
            self._alternate()
        except Unrecoverable:
            self._log(batch=None)
            self._save()
            raise
        except (Interrupted, SimulatorError, BrokenPipeError):
            self._save()
            raise

    @property
    def _stored_steps(self) -> int:
        return self.store.transitions * self.config.action_repeat

    @property
    def _env_faults(self) -> int:
        pools = filter(None, (self.training_envs, self.evaluation_envs))
        return self._earlier_env_faults + sum(pool.faults for pool in pools)

    def _runner(self, policy: Policy, pool: EnvironmentPool | None, name: str) -> PolicyRunner:
        return PolicyRunner(policy, pool.size if pool else 0, name, self.config.check_numerics)

    def _allow_for_missing_episodes(self) -> None:
        """Without this, nothing would fall due until the checkpoint's step is reached again."""
        config, stored = self.config, self._stored_steps
        limit = self.training_envs.metadata["time_limit"] or DEFAULT_TIME_LIMIT
        in_open_episodes = config.envs * (limit + config.action_repeat)
        if self.step > stored + in_open_episodes:
            self.console.warn(
                f"The checkpoint is from step {self.step}, but the episodes hold {stored} steps. "
                f"Counting goes on from {stored}."
            )
            for counter in (self.method.schedule, self._evaluations, self._log_lines):
                counter.rewind(max(stored, config.prefill))

    def _prefill(self) -> None:
        pool, config = self.training_envs, self.config
        self.console.say(
            f"Prefill dataset with {max(0, config.prefill - self._stored_steps)} steps."
        )
        collector = Collector(
            pool,
            self.spaces.image_sides,
            lambda _, is_first, key: pool.actions.random(len(is_first), np.random.default_rng(key)),
            seeds.integer(config.seed, "prefill"),
        )
        self.step = self._stored_steps
        self.console.start_progress(self.step, config.prefill)
        while self._stored_steps < max(config.prefill, config.LEAST_PREFILL):
            self._collect_step(collector, None)

    def _alternate(self) -> None:
        config = self.config
        policy = self._runner(self.method.training_policy, self.training_envs, "training policy")
        collector = Collector(self.training_envs, self.spaces.image_sides, policy, config.seed)
        while self._stored_steps < config.steps:
            if self._evaluations.is_due(self._stored_steps):
                self._evaluate()
            self.console.say("Start collection.")
            while self._stored_steps < config.steps and not self._evaluations.is_due(
                self._stored_steps
            ):
                self._learn()
                self._means.add(self.method.explore(self.step))
                self._collect_step(collector, policy)
                self._save_if_due()
        if self.evaluated != [self._stored_steps, self.learner.updates]:
            self._evaluate()

    def _collect_step(self, collector: Collector, policy: PolicyRunner | None) -> None:
        """Without a `policy`, it is a step of the prefill."""
        self.check_stop()
        stored = {}
        for result in self._act(collector):
            stored[result.source] = self.store.add(result.episode)
            self._report("train", result)
        self._replay.follow(Moves(collector.moved, stored, policy.state if policy else None))
        self.step = self._stored_steps + collector.open_transitions * self.config.action_repeat
        self.console.progress(self.step, "collecting" if policy else "prefill")

    def _act(self, collector: Collector, *counters: int) -> list[Finished]:
        # A lost episode takes the step back. Its successor must not get the same random numbers.
        setbacks = self._env_faults + self.guard.faults
        try:
            return collector.step(self.step + (setbacks << 64), *counters)
        except Refused as refused:
            self.guard.recover(refused, self.step)
            collector.abandon()
            return []

    def _evaluate(self) -> None:
        """Runs the evaluation episodes, if any are wanted, then saves."""
        if self.evaluation_envs:
            self.console.say("Start evaluation.")
        self._learn()
        results = self._evaluation_episodes(self.evaluation_envs) if self.evaluation_envs else []
        for result in results:
            self._report("test", result)
        self._evaluations.take(self._stored_steps)
        self.evaluated = [self._stored_steps, self.learner.updates]
        line = f"Step {self._stored_steps} of {self.config.steps}"
        if results:
            score = statistics.fmean(result.score for result in results)
            self.checkpoints.keep_if_best(score, self._state)
            line += f": return {score:.1f}"
        self._save()
        self.report(line)

    def _evaluation_episodes(self, pool: EnvironmentPool) -> list[Finished]:
        config = self.config
        collector = Collector(
            pool,
            self.spaces.image_sides,
            self._evaluation_policy,
            config.seed,
            config.evaluation_episodes,
        )
        results: list[Finished] = []
        for t in itertools.takewhile(lambda _: not collector.is_done, itertools.count()):
            self.check_stop()
            results += self._act(collector, t)
            self.console.progress(self.step, "evaluating")
            self._save_if_due()
        return results

    def _learn(self) -> None:
        """Runs the updates that are due."""
        schedule, config = self.method.schedule, self.config
        schedule.advance(self.step)
        if not schedule.owed:
            return
        self.check_stop()
        if schedule.has_rounds:
            self.console.say(f"Training for {schedule.owed} steps.")
        batch = feed.run_updates(
            self._replay, self.store, self.learner, config.seed, schedule.owed, self._update
        )
        if self._log_lines.take(self.step):
            self._log(batch)

    def _update(self, batch: Batch) -> Mapping[str, Any]:
        schedule, started = self.method.schedule, time.monotonic()
        self.console.progress(self.step, f"{schedule.owed} updates to go")
        results = self.guard.update(batch, self.step, batch["reward"])
        schedule.owed -= 1
        if self.config.log_scalars:
            self._means.add({name: x for name, x in results.items() if not np.ndim(x)})
        self._updates_here += 1
        # The first includes compilation, and a refused one its diagnosis.
        if self._updates_here == 2 and results and not self.on_gpu:
            self._warn_if_slow(time.monotonic() - started)
        self._save_if_due()
        if schedule.owed:
            self.check_stop()
        return results

    def _log(self, batch: Batch | None) -> None:
        config = self.config
        metrics, counts = {**self.method.initial_metrics, **self._means.take()}, {}
        if config.log_scalars:
            metrics |= self.learner.scaling_metrics()
            counts = self.guard.counts() | {"env_faults": self._env_faults}
        key = seeds.key(config.seed, "video", self.learner.updates)
        videos = self.method.videos(batch, key) if batch and config.log_images else {}
        self._journal.training(self.step, metrics, counts, videos)

    def _report(self, kind: str, result: Finished) -> None:
        self._journal.episode(kind, result, self._stored_steps, self.store.count)

    def _warn_if_slow(self, update_seconds: float) -> None:
        schedule = self.method.schedule
        updates = schedule.owed + schedule.updates_in(max(0, self.config.steps - self.step))
        weeks = updates * update_seconds / _SECONDS_PER_WEEK
        if weeks >= 1:
            self.console.warn(
                f"At {update_seconds:.1f} s an update, this run will take about {weeks:.1f} weeks "
                "on this processor. Use a GPU, or --configs cpu with a new --logdir."
            )

    def _save_if_due(self) -> None:
        if time.monotonic() - self._saved_at >= CHECKPOINT_SECONDS:
            self._save()

    def _save(self) -> None:
        self.store.files.flush()
        self.checkpoints.save(self.step, self._state())
        self._saved_at = time.monotonic()

    def _state(self) -> dict[str, Any]:
        return {name: part.state() for name, part in self._parts.items()} | {
            "settings": self.config.stored(),
            "spaces": self.spaces.stored(),
            "step": self.step,
            "evaluated": self.evaluated,
            "env_faults": self._env_faults,
            "loaded": self.has_loaded_weights,
        }
