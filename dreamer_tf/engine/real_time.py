"""Episodes in which nothing holds up a step, and after which nothing is left moving."""

import concurrent.futures
import contextlib
import contextvars
import gc
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from dreamer_tf.engine.collector import Act, PoolCollector

_SWITCH_SECONDS = 2e-4  # Python's 5 ms would be paid each time that acting takes its lock back.


def play_episode(collector: PoolCollector, seed: int, after_step: Callable[[], None]) -> None:
    """Plays one episode in a pool of one, and halts that however the episode ends.

    Args:
        seed: For the reset that halts.
        after_step: Must be quick. It may raise to end the episode.
    """
    collects_garbage = gc.isenabled()
    gc.disable()  # A pass over TensorFlow's graphs can take a good part of a second.
    try:
        while True:
            collector.step()
            after_step()
            if not collector.open:
                return
    finally:
        try:
            collector.pool.halt(seed)
        finally:
            if collects_garbage:
                gc.enable()


@contextlib.contextmanager
def beside(
    work: Callable[[threading.Event], None], wake: Callable[[], None]
) -> Iterator[Callable[[], None]]:
    """Runs `work` in a thread, until the block's end sets the event that it gets, and `wake`s it.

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


class Stopwatch:
    """Times each action from the arrival of its observation.

    Attributes:
        lock: Held while acting. Whoever changes the policy's weights must hold it too.
        renewed: When they last changed, if they do so during an episode.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.renewed: float | None = None
        self._arrived = 0.0
        self._latencies: list[float] = []
        self._ages: list[float] = []

    def note_arrival(self, *_: object) -> None:
        self._arrived = time.monotonic()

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
        """The metrics of the actions since the last call."""
        latencies, ages, self._latencies, self._ages = self._latencies or [0], self._ages, [], []
        metrics = {
            "latency_ms": 1000 * statistics.fmean(latencies),
            "latency_max_ms": 1000 * max(latencies),
        }
        return metrics | ({"policy_age": statistics.fmean(ages)} if ages else {})
