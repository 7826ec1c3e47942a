"""The online schedule for a robot: `--updates_when between_episodes` and `concurrent`."""

import collections
import concurrent.futures
import contextlib
import contextvars
import dataclasses
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dreamer_tf import seeds
from dreamer_tf.engine.collector import Act, ArenaCollector
from dreamer_tf.engine.driver import Work
from dreamer_tf.engine.loop import agents
from dreamer_tf.engine.loop.method import blank_steps
from dreamer_tf.engine.loop.online import Collected, OnlineTrainer
from dreamer_tf.envs.steps import Steps
from dreamer_tf.guard.update.acting import PolicyRunner
from dreamer_tf.guard.update.program import Compiled
from dreamer_tf.guard.update.watched import weights_of, widen
from dreamer_tf.replay.episode_files import Entry, Episode
from dreamer_tf.replay.episodes import EpisodeCache

_SWITCH_SECONDS = 2e-4  # With Python's default, acting would wait 5 ms each time for the GIL.
_BLANK_ROWS = 4
_LONGEST_CYCLE = 1000  # Every kind of update occurs within this many updates.


class _GivenUp(Exception):
    """Ends an episode, which is then lost."""


@dataclasses.dataclass
class _Blank:
    """An `Episodes` with one episode of zeros, whose batches are used to compile the update."""

    episode: Episode
    entries = (Entry(1, "blank", _BLANK_ROWS),)
    directory = "the warm-up"

    def read(self, entry: Entry, keys: Sequence[str]) -> Episode:
        return {key: self.episode[key] for key in keys}


class BetweenEpisodesTrainer(OnlineTrainer):
    """Plays a whole episode in `collect`. Its steps are queued, and handled once it has ended."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._queue = collections.deque[Collected]()
        self._stopwatch = _Stopwatch()
        self._acting, self._first_step = self.method, 0

    def collect(self) -> None:
        self._compile()
        collector, self._first_step = self._collector, self.step
        if self._policy:
            self.means.add(self._acting.explore(self.step))

        def queue(steps: Steps | None) -> None:
            timings = {} if collector.is_open[0] else self._stopwatch.take()
            self._queue.append(self._collected(steps)._replace(timings=timings))
            after_step()
            if collector.is_open[0]:
                self._check_stop()

        try:
            with self._during_episode() as after_step, contextlib.suppress(_GivenUp):
                self._play_in_real_time(self._pool, collector, queue)
        finally:
            collector.abandon()
            self._absorb_queue()
            self.step = self._stored_steps
        self._recover_at_rest()

    @contextlib.contextmanager
    def _during_episode(self) -> Iterator[Callable[[], None]]:
        """Yields what to call after each step."""
        yield lambda: None

    def _absorb_queue(self) -> None:
        while self._queue:
            self._absorb(self._queue.popleft())
            if self._is_prefilled:  # Step by step, to get as many updates as with `due`.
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
        config, rng = self.config, seeds.generator(0, "rehearsal")
        blank = blank_steps(self.spaces, _BLANK_ROWS) | {"discount": np.ones(_BLANK_ROWS, "f4")}
        cache = EpisodeCache(_Blank(blank), list(blank)[:-3], _BLANK_ROWS, config.seed)
        batch = self.method.recorded(cache, is_held_out=True).sample(rng)
        kinds = {config.update_flags(number): number for number in range(_LONGEST_CYCLE)}
        self.learner.warm_up(batches := [self._flagged(batch, n) for n in kinds.values()])
        if config.log_images:
            self.method.videos(batches[0], seeds.key(0, "rehearsal"))

    def _training_runner(self) -> PolicyRunner:
        return self._runner(self._acting.training_policy, self._pool)

    def _training_collector(self, act: Act, seed: int) -> ArenaCollector:
        def live_step(collector: ArenaCollector) -> tuple[int]:
            return (self._first_step + collector.open_actions * self.config.action_repeat,)

        timed, arrival = self._stopwatch.timed(act), self._stopwatch.note_arrival
        return self._collector_of(self._pool, timed, seed, live_step, watch=arrival)


class ConcurrentTrainer(BetweenEpisodesTrainer):
    """Updates, logs and saves in a second thread while an episode is played.

    The policy acts on a copy of the weights, which is refreshed after each update.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        self._acting = agents.build(self.config, self.spaces)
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
            if self._needs_rest and self._collector.is_open[0]:
                raise _GivenUp

        self._publish()
        self._is_acting, self._needs_rest = True, False
        try:
            with _beside(self._learn_beside, self._has_moved.set) as raise_its_failure:
                yield after_step
        finally:
            self._is_acting = False

    @property
    def env_faults(self) -> int:
        """The faults so far. While the robot acts, a step in progress does not count as a hang."""
        if not self._is_acting:
            return super().env_faults
        return self.earlier_env_faults + sum(pool.lost for pool in self.envs.pools)

    def _learn_beside(self, is_over: threading.Event) -> None:
        self._is_at_rest = is_over
        while not is_over.is_set():
            self._has_moved.clear()
            self._absorb_queue()
            self._driver.pause("collecting")
            if self._is_prefilled:
                with contextlib.closing(self._learn()) as work:
                    for activity in work:
                        if is_over.is_set():
                            return
                        self._driver.pause(activity)
            if not (self._queue or is_over.is_set()):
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
        """Runs the updates that lag by more than an episode, so that the train ratio holds."""
        yield from self._learn(self._deadline - self.learner.updates)
        self._deadline = self.learner.updates + self.method.schedule.owed

    def update(self, batches: Sequence[Mapping[str, np.ndarray]]) -> list[dict[str, Any]]:
        results = super().update(batches)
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


@contextlib.contextmanager
def _beside(
    work: Callable[[threading.Event], None], wake: Callable[[], None]
) -> Iterator[Callable[[], None]]:
    """Runs `work(is_over)` in a thread. The block's end sets that event, and calls `wake`.

    Yields:
        A function that raises what `work` has raised, if anything.
    """
    is_over, interval = threading.Event(), sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_SECONDS)
    with concurrent.futures.ThreadPoolExecutor(1, "learner") as thread:
        working = thread.submit(contextvars.copy_context().run, work, is_over)
        try:
            yield lambda: working.result() if working.done() else None
        finally:
            is_over.set()
            wake()
            sys.setswitchinterval(interval)
    working.result()


class _Stopwatch:
    """Times each action from the arrival of its observation.

    Attributes:
        lock: Held while acting. Whoever changes the policy's weights must hold it too.
        renewed: When the weights last changed, if they change during episodes.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.renewed: float | None = None
        self._arrived = 0.0
        self._latencies: list[float] = []
        self._ages: list[float] = []

    def note_arrival(self, steps: Steps) -> Steps:
        self._arrived = time.monotonic()
        return steps

    def timed(self, act: Act) -> Act:
        def timed_act(
            observations: Mapping[str, np.ndarray], is_first: np.ndarray, key: np.ndarray
        ) -> np.ndarray | None:
            with self.lock:
                actions = act(observations, is_first, key)
                now = time.monotonic()
                self._latencies.append(now - self._arrived)
                self._ages += [] if self.renewed is None else [now - self.renewed]
            return actions

        return timed_act

    def take(self) -> dict[str, float]:
        """Returns the metrics of the actions since the last call."""
        latencies, ages, self._latencies, self._ages = self._latencies or [0], self._ages, [], []
        metrics = {
            "latency_ms": 1000 * statistics.fmean(latencies),
            "latency_max_ms": 1000 * max(latencies),
        }
        return metrics | ({"policy_age": statistics.fmean(ages)} if ages else {})
