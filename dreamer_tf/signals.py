"""Turns the signals that ask a run to stop into an error at a moment that is safe."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

from dreamer_tf.errors import Interrupted

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


@contextlib.contextmanager
def deferred() -> Iterator[Callable[[], None]]:
    """Holds stop signals back. Yields a function that raises `Interrupted` once one has come."""
    received: list[int] = []

    def check() -> None:
        if received:
            raise Interrupted(signal.Signals(received[0]))

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # No other may set handlers.
            for number in STOP_SIGNALS:
                previous = signal.signal(number, lambda number, _: received.append(number))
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
