"""Turns the signals that ask a run to stop into an error at a moment that is safe."""

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

from dreamer_tf.errors import Interrupted, RunError

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
_PATIENCE = 3  # Seconds. Wrappers may pass one Ctrl-C on twice.

_checks: list[Callable[[], None]] = []  # One for each open `deferred` block, innermost last.
_saves: list[Callable[[], None]] = []  # One for each open `last_resort` block.


@contextlib.contextmanager
def deferred() -> Iterator[Callable[[], None]]:
    """Holds stop signals back. Yields a function that raises `Interrupted` once one has come.

    A second Ctrl-C, some seconds after the first signal, is not held back.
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

    def check_from_any_thread() -> None:
        check()
        with contextlib.suppress(OSError):  # The pipe is empty, or has just been closed.
            for number in os.read(reader, 4096):
                if number in STOP_SIGNALS:
                    received.setdefault(number, time.monotonic())
        check()

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # No other may set handlers.
            # `note` cannot run while the main thread is in native code, but this pipe is written.
            reader, writer = os.pipe()
            for end in (reader, writer):
                os.set_blocking(end, False)
                stack.callback(os.close, end)
            earlier = signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
            stack.callback(signal.set_wakeup_fd, earlier)
            for number in STOP_SIGNALS:
                if (number, signal.getsignal(number)) == (signal.SIGHUP, signal.SIG_IGN):
                    continue  # As under nohup.
                previous = signal.signal(number, note)
                stack.callback(signal.signal, number, previous)
            _checks.append(check_from_any_thread)
            stack.callback(_checks.remove, check_from_any_thread)
        yield check


def check_pending() -> None:
    """Raises `Interrupted` if a `deferred` block holds a stop signal back. For any thread."""
    for check in _checks.copy():
        check()


@contextlib.contextmanager
def last_resort(save: Callable[[], None]) -> Iterator[None]:
    """Registers what to save if a simulator hangs in native code, which nothing can interrupt.

    The innermost `save` then runs on another thread, while the caller's is still stuck in the
    simulator. The process ends after it, with no clean-up.
    """
    _saves.append(save)
    try:
        yield
    finally:
        _saves.remove(save)


def give_up(error: RunError) -> NoReturn:
    """Runs the innermost `last_resort`, prints `error`, and ends the process with its status."""
    try:
        try:
            for save in _saves[-1:]:
                save()
        except Exception as failure:
            print(f"The last save failed: {failure}", file=sys.stderr)
        print(error, file=sys.stderr, flush=True)
        sys.stdout.flush()
    finally:
        os._exit(error.exit_code)


@contextlib.contextmanager
def hidden_from_children() -> Iterator[None]:
    """Blocks stop signals in the processes that are started within this block.

    Clusters and terminals signal the whole process group, and workers must outlast the trainer's
    last checkpoint.
    """
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)
