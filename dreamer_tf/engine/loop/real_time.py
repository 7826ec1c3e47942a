"""The online schedule for a robot: `--updates_when between_episodes` and `concurrent`."""

import collections
import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from dreamer_tf import seeds
from dreamer_tf.engine import real_time
from dreamer_tf.engine.collector import Act, PoolCollector, Trajectory
from dreamer_tf.engine.driver import Work
from dreamer_tf.engine.loop import feed, versions
from dreamer_tf.engine.loop.method import Batch
from dreamer_tf.engine.loop.online import OnlineTrainer
from dreamer_tf.guard.update.acting import PolicyRunner
from dreamer_tf.guard.update.program import Compiled
from dreamer_tf.guard.update.watched import weights_of, widen
from dreamer_tf.replay.episode_files import Entry, Episode
from dreamer_tf.replay.episodes import EpisodeCache

_BLANK_ROWS = 4
_LONGEST_CYCLE = 1000  # Updates, within which every kind of update comes.


class _Move(NamedTuple):
    """What a step has brought: a new row, unless it was flawed, and perhaps its episode's end."""

    rows: Sequence[Episode]
    state: Any
    ended: Sequence[Trajectory[Any]]
    timings: Mapping[str, float]


class _GivenUp(Exception):
    """Ends an episode, which is then lost."""


@dataclasses.dataclass
class _Blank:
    """`Episodes` with a single one."""

    episode: Episode
    entries = (Entry(1, "blank", _BLANK_ROWS),)
    directory = "the rehearsal"

    def read(self, entry: Entry, keys: Sequence[str]) -> Episode:
        return {key: self.episode[key] for key in keys}


class BetweenEpisodesTrainer(OnlineTrainer):
    """`collect` plays a whole episode, and only queues its steps. All else waits for its end."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._moves = collections.deque[_Move]()
        self._rows: list[Episode] = []  # Those of the open episode that replay has seen.
        self._stopwatch = real_time.Stopwatch()
        self._acting, self._first_step = self.method, 0

    def collect(self) -> None:
        self._compile()
        collector, policy, self._first_step = self._collector, self._policy, self.step
        if policy:
            self._means.add(self._acting.explore(self.step))
        queued = 0

        def queue() -> None:
            nonlocal queued
            rows = collector.moved[0].steps[queued:] if collector.moved else []
            queued += len(rows)
            timings = {} if collector.open else self._stopwatch.take()
            self._moves.append(_Move(rows, policy and policy.state, list(collector.ended), timings))
            after_step()
            if collector.open:
                self._check_stop()

        try:
            with self._during_episode() as after_step, contextlib.suppress(_GivenUp):
                self._play_in_real_time(collector, queue)
        finally:
            collector.abandon(list(collector.open))
            self._absorb_moves()
            self._rows, self.step = [], self._stored_steps
        self._recover()

    @contextlib.contextmanager
    def _during_episode(self) -> Iterator[Callable[[], None]]:
        """Yields what to call after each step."""
        yield lambda: None

    def _absorb_moves(self) -> None:
        while self._moves:
            move = self._moves.popleft()
            self._rows += move.rows
            moved = {0: self._rows} if move.rows else {}
            opened = len(self._rows) - 1 if move.rows and not move.ended else 0
            self._absorb(move.ended, moved, move.state, opened, move.timings)
            if self._is_prefilled:  # Step by step, so that they earn what they would with `due`.
                self.method.schedule.advance(self.step)

    def _begin(self) -> None:
        self._compile()
        super()._begin()

    def _compile(self) -> None:
        """Compiles all that the run needs: at its start, and again after a remedy."""
        if (policy := self._training_runner()).compiled.traces:
            return
        self.console.say("Compiling all that the run needs, before the robot moves.")
        self._rehearse(policy)
        if evaluation := self.envs.evaluation:
            with evaluation.evaluating():
                self._rehearse(self._runner(self.method.evaluation_policy, evaluation))
        self._rehearse_updates()

    def _rehearse_updates(self) -> None:
        config, shape = self.config, (_BLANK_ROWS, self.spaces.actions.size)
        blank = self._blank_observations(_BLANK_ROWS) | {
            "action": np.zeros(shape, np.float32),
            "reward": np.zeros(_BLANK_ROWS, np.float32),
            "discount": np.ones(_BLANK_ROWS, np.float32),
        }
        cache = EpisodeCache(_Blank(blank), list(blank)[:-3], _BLANK_ROWS, config.seed)
        batch = self.method.recorded(cache, is_held_out=True).sample(
            seeds.generator(0, "rehearsal")
        )
        kinds = dict.fromkeys(map(config.marks_of, range(_LONGEST_CYCLE)))
        self.learner.rehearse(batches := [feed.marked(batch, marks) for marks in kinds])
        if config.log_images:
            self.method.videos(batches[0], seeds.key(0, "rehearsal"))

    def _training_runner(self) -> PolicyRunner:
        return self._runner(self._acting.training_policy, self._pool)

    def _training_collector(self, act: Act, seed: int) -> PoolCollector:
        def live_step(collector: PoolCollector) -> tuple[int]:
            actions = collector.first.length if collector.first else 0
            return (self._first_step + actions * self.config.action_repeat,)

        timed, arrival = self._stopwatch.timed(act), self._stopwatch.note_arrival
        return self._collector_of(self._pool, timed, seed, live_step, watch=arrival)


class ConcurrentTrainer(BetweenEpisodesTrainer):
    """During an episode, a thread takes the queued steps, and updates, logs and saves.

    The policy acts on a copy of the weights, which is renewed whole after each update.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        self._acting = versions.build(self.config, self.spaces)
        self._copy = Compiled(self._trace_copy)
        self._has_moved, self._is_acting = threading.Event(), False
        self._deadline = 0  # The count of updates that the next episode's end must have reached.
        self._is_at_rest, self._needs_rest = threading.Event(), False
        self.guard.before_remedy = self._await_rest

    @contextlib.contextmanager
    def _during_episode(self) -> Iterator[Callable[[], None]]:
        def after_step() -> None:
            self._has_moved.set()
            raise_its_failure()
            if self._needs_rest and self._collector.open:
                raise _GivenUp

        self._publish()
        self._is_acting, self._needs_rest = True, False
        try:
            with real_time.beside(self._learn_beside, self._has_moved.set) as raise_its_failure:
                yield after_step
        finally:
            self._is_acting = False

    @property
    def _env_faults(self) -> int:
        """The learner must not take a step that is under way for a hang."""
        if not self._is_acting:
            return super()._env_faults
        return self._earlier_env_faults + sum(pool.lost for pool in self.envs.pools)

    def _learn_beside(self, is_over: threading.Event) -> None:
        self._is_at_rest = is_over
        while not is_over.is_set():
            self._has_moved.clear()
            self._absorb_moves()
            self._driver.pause("collecting")
            if self._is_prefilled:
                with contextlib.closing(self._learn()) as work:
                    for activity in work:
                        if is_over.is_set():
                            return
                        self._driver.pause(activity)
            if not (self._moves or is_over.is_set()):
                self._has_moved.wait()

    def _await_rest(self) -> None:
        if self._is_acting:
            self._needs_rest = True
            self._is_at_rest.wait()

    def _compile(self) -> None:
        if not self._copy.traces and any(not r.rates for r in self.guard.remedies.in_force):
            widen(self._acting.agent.modules)
        super()._compile()

    def _catch_up(self) -> Work[None]:
        """Updates may lag by an episode. Beyond that the robot waits, so the train ratio holds."""
        yield from self._learn(self._deadline - self.learner.updates)
        self._deadline = self.learner.updates + self.method.schedule.owed

    def _update(self, batches: Sequence[Batch]) -> Sequence[Mapping[str, Any]]:
        results = super()._update(batches)
        if self._is_acting and not self._needs_rest:
            self._publish()
        return results

    def _publish(self) -> None:
        with self._stopwatch.lock:
            self._copy()
            self._stopwatch.renewed = time.monotonic()

    def _trace_copy(self) -> tf.Tensor:
        policy = self._training_runner().compiled
        for name, weight in weights_of(self._acting.agent.modules).items():
            if policy.reads(weight.value):
                weight.assign(self.learner.weights[name].value)
        return tf.zeros([])
