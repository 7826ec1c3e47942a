"""Interrupts a call to a simulator that hangs in the caller's own thread.

Each call registers in a table. One thread checks that table a few times a second, and
interrupts an overdue call with a signal, which also ends a sleep or a blocking read.
"""

import dataclasses
import signal
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from dreamer_tf import signals
from dreamer_tf.errors import RunError

_Result = TypeVar("_Result")

_INTERRUPT = signal.SIGURG  # Ignored by default, and used by no scheduler.
_TICK = 0.25  # Seconds.
_SLOW_SECONDS = 1  # A shorter call is never interrupted, even after a stop signal.
_GRACE_SECONDS = 3  # For an interrupted call to end, before the process does.


class _BrokenOff(BaseException):
    """Passes through a simulator's `except Exception`."""


@dataclasses.dataclass(slots=True)
class _Call:
    judge: Callable[[float], None]
    seconds: float = 0
    verdict: RunError | None = None
    seconds_overdue: float = 0


_calls: dict[int, _Call] = {}  # By thread.
_lock = threading.Lock()
_watcher: threading.Thread | None = None


def start() -> None:
    """Starts the watchdog, unless it is running. Only the main thread can be interrupted."""
    global _watcher
    if threading.current_thread() is threading.main_thread():
        signal.signal(_INTERRUPT, _break_off)
    with _lock:
        if not (_watcher and _watcher.is_alive()):
            _watcher = threading.Thread(target=_watch, name="simulator watchdog", daemon=True)
            _watcher.start()


def watched(
    judge: Callable[[float], None], function: Callable[..., _Result], *arguments: Any
) -> _Result:
    """Calls `function`, and interrupts it with any `RunError` that `judge` raises.

    If the call cannot be interrupted, the process ends through `signals.give_up`.

    Args:
        judge: Gets the seconds that a slow call has taken so far, on the watchdog's thread.
    """
    thread, call = threading.get_ident(), _Call(judge)
    try:
        try:
            _calls[thread] = call
            result = function(*arguments)
        finally:
            _calls.pop(thread, None)
    except _BrokenOff:
        _calls.pop(thread, None)  # The signal may have come within the `finally`.
    if call.verdict:
        with _lock:  # If the watchdog has begun its last save, nothing may change under it.
            raise call.verdict
    return result


def _break_off(*_: object) -> None:
    if (call := _calls.get(threading.get_ident())) and call.verdict:
        raise _BrokenOff


def _watch() -> None:
    while True:
        before = time.monotonic()
        time.sleep(_TICK)
        elapsed = min(time.monotonic() - before, 4 * _TICK)  # A suspended job has not hung.
        for thread, call in _calls.copy().items():
            _examine(thread, call, elapsed)


def _examine(thread: int, call: _Call, elapsed: float) -> None:
    call.seconds += elapsed
    if call.verdict:
        call.seconds_overdue += elapsed
    elif call.seconds > _SLOW_SECONDS:
        try:
            call.judge(call.seconds)
        except RunError as error:
            call.verdict = error
    with _lock:
        if call.verdict and _calls.get(thread) is call:
            if call.seconds_overdue > _GRACE_SECONDS:
                signals.give_up(call.verdict)
            if thread == threading.main_thread().ident:
                signal.pthread_kill(thread, _INTERRUPT)
