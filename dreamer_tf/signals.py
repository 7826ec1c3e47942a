"""Turns the signals that ask a run to stop into an error at a moment that is safe."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator

from dreamer_tf.errors import Interrupted

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_PATIENCE = 3  # Seconds. Wrappers may pass one Ctrl-C on twice.


@contextlib.contextmanager
def deferred() -> Iterator[Callable[[], None]]:
    """Holds stop signals back. Yields a function that raises `Interrupted` once one has come.

    A second Ctrl-C, some seconds after the first signal, is not held back: it is the way out of a
    simulator that hangs in the trainer's own thread.
    """
    received: dict[int, float] = {}

    def note(number: int, _: object) -> None:
        now = time.monotonic()
        if number == signal.SIGINT and now - min(received.values(), default=now) > _PATIENCE:
            raise KeyboardInterrupt
        received.setdefault(number, now)

    def check() -> None:
        if received:
            raise Interrupted(signal.Signals(next(iter(received))))

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # No other may set handlers.
            for number in STOP_SIGNALS:
                previous = signal.signal(number, note)
                stack.callback(signal.signal, number, previous)
        yield check


@contextlib.contextmanager
def hidden_from_children() -> Iterator[None]:
    """Processes started in this block never see a stop signal, from their first instruction on.

    Clusters and terminals signal the whole process group, and workers must outlast the trainer's
    last checkpoint.
    """
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)
