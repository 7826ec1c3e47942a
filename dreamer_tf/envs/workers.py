"""Runs one environment in the caller's thread, in a thread of its own, or in a process.

Gymnasium's own vector environments offer no threads, take no seed for each episode, and cannot say
which worker is stuck.
"""

import contextlib
import faulthandler
import functools
import itertools
import multiprocessing
import multiprocessing.resource_tracker
import os
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import gymnasium as gym

from dreamer_tf import signals
from dreamer_tf.envs import goals, rendering, wrappers
from dreamer_tf.envs.faults import watchdog
from dreamer_tf.errors import RunError, SimulatorError, UsageError

Opener = Callable[[], gym.Env[Any, Any]]

_CLOSING_SECONDS = 5
_STUCK_CLOSING_SECONDS = 1  # For a simulator that has hung, and will likely hang again.


class Diverged(NamedTuple):
    """The answer of a simulator whose physics broke down. It can be reset."""

    reason: str


class Crashed(NamedTuple):
    """The answer of a simulator that raised an exception, or whose process died.

    Attributes:
        event: What follows the simulator's name in a sentence, such as `raised KeyError: 1`.
    """

    event: str
    traceback: str = ""

    def error(self, name: str) -> SimulatorError:
        what = f"crashed:\n{self.traceback}" if self.traceback else f"{self.event}."
        return SimulatorError(f"The {name} {what}")


class Timeout(NamedTuple):
    """When to stop waiting for a simulator.

    Attributes:
        seconds: 0 for no limit.
        check_stop: May end the wait by raising a `RunError`. With None, no stop signal does either.
    """

    seconds: float
    check_stop: Callable[[], None] | None

    def judge(self, name: str, silent: float) -> None:
        """Raises if the wait should end, after `silent` seconds without an answer."""
        if self.check_stop:
            self.check_stop()
            signals.check_pending()
        if 0 < self.seconds <= silent:
            raise SimulatorError(f"The {name} gave no answer in {self.seconds:g} s (env_timeout).")


def start_worker(opener: Opener, name: str, parallel: str, timeout: Timeout) -> "Worker":
    """Starts a worker for one environment. Send `open` first, and `receive` after each `send`."""
    if parallel == "none":
        return _Inline(opener, name, timeout)
    return _Remote(opener, name, timeout, in_process=parallel == "process")


class _Host:
    """Holds the environment, on the thread that owns its OpenGL context."""

    def __init__(self, opener: Opener) -> None:
        self._opener = opener
        self._env: gym.Env[Any, Any] | None = None

    def answer(self, request: str, *arguments: Any) -> Any:
        """Returns the result, a `Diverged`, a `Crashed`, or a `RunError` to raise as it is."""
        try:
            if request == "open":
                wrappers.COPY.set(arguments[0])
                try:
                    self._env = self._opener()
                finally:
                    wrappers.COPY.set(0)
                env = self._env
                return env.observation_space, env.action_space, env.metadata
            assert self._env is not None
            if request == "step":
                return self._env.step(*arguments)
            if request == "reset":
                return self._env.reset(seed=arguments[0])
            if request == "render":
                return self._env.render()
            if request == "goals":
                return goals.scores_of(self._env, arguments[0])
            return getattr(self._env, request)(*arguments[0])  # A method of `Batch`.
        except (Exception, SystemExit) as error:  # Or `sys.exit()` would pass for success.
            if isinstance(error, UsageError) or type(error) is RunError:
                return error
            # By name, since importing dm_control would choose a renderer.
            if self._env and any(kind.__name__ == "PhysicsError" for kind in type(error).__mro__):
                return Diverged(str(error))
            summary = " ".join(f"{type(error).__name__}: {error}".split()).rstrip(".:")
            details = traceback.format_exc().rstrip() + rendering.missing_backend()
            return Crashed(f"raised {summary:.200}", details)

    def close(self) -> None:
        if self._env is not None:
            with contextlib.suppress(SystemExit):
                self._env.close()


def _unpack(reply: Any) -> Any:
    if isinstance(reply, RunError):
        raise reply
    return reply


class _Inline:
    def __init__(self, opener: Opener, name: str, timeout: Timeout) -> None:
        self._host = _Host(opener)
        self._judge = functools.partial(timeout.judge, name)
        self._hang: RunError | None = None
        watchdog.start()

    def send(self, request: str, *arguments: Any) -> None:
        try:
            self._reply = watchdog.watched(self._judge, self._host.answer, request, *arguments)
        except RunError as error:
            self._hang = error
            raise

    def receive(self) -> Any:
        return _unpack(self._reply)

    def close(self) -> None:
        if self._hang is None:
            watchdog.watched(self._judge, self._host.close)
            return
        with contextlib.suppress(Exception):  # The hang has been reported.
            watchdog.watched(self._judge_after_hang, self._host.close)

    def _judge_after_hang(self, seconds: float) -> None:
        if self._hang and seconds > _STUCK_CLOSING_SECONDS:
            raise self._hang


class _Remote:
    def __init__(self, opener: Opener, name: str, timeout: Timeout, in_process: bool) -> None:
        self._name = name
        self._timeout, self._is_asked = timeout, False
        context = multiprocessing.get_context("spawn")  # A fork would inherit CUDA and GL state.
        self._connection, theirs = context.Pipe()
        self._runner: threading.Thread | multiprocessing.process.BaseProcess
        if in_process:
            self._runner = context.Process(
                target=_serve_in_process, args=(opener, theirs), name=name
            )
            with signals.hidden_from_children():  # Apart, because this call unblocks signals.
                multiprocessing.resource_tracker.ensure_running()
            with signals.hidden_from_children():
                self._runner.start()
            theirs.close()
        else:
            self._runner = threading.Thread(target=_serve, args=(opener, theirs), daemon=True)
            self._runner.start()

    def send(self, request: str, *arguments: Any) -> None:
        self._is_asked = True
        with contextlib.suppress(ConnectionError):  # `receive` reports a worker that has died.
            self._connection.send((request, *arguments))

    def receive(self) -> Any:
        """Waits for the answer. Raises `SimulatorError` at the time-out, or `Interrupted`."""
        tick = min(1, self._timeout.seconds or 1)
        try:
            for ticks in itertools.count(1):  # Not the clock, since a suspended job has not hung.
                if self._connection.poll(tick):
                    break
                self._timeout.judge(self._name, ticks * tick)
            self._is_asked = False
            return _unpack(self._connection.recv())
        except (EOFError, ConnectionError):
            self._runner.join(_CLOSING_SECONDS)
            return Crashed(f"died, with exit status {getattr(self._runner, 'exitcode', 'unknown')}")

    def close(self) -> None:
        is_stuck = self._is_asked and not self._connection.poll()
        self._connection.close()
        self._runner.join(_STUCK_CLOSING_SECONDS if is_stuck else _CLOSING_SECONDS)
        if not isinstance(self._runner, threading.Thread):
            self._runner.kill()
            self._runner.join()


Worker = _Inline | _Remote


def _serve(opener: Opener, connection: Connection) -> None:
    """Answers requests until the other end is closed."""
    host = _Host(opener)
    with connection:
        try:
            with contextlib.suppress(EOFError, ConnectionError):
                while True:
                    connection.send(host.answer(*connection.recv()))
        finally:
            with contextlib.suppress(Exception):  # A simulator that has crashed may not close.
                host.close()


def _serve_in_process(opener: Opener, connection: Connection) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    faulthandler.enable()  # A crash in native code prints its Python traceback.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    _serve(opener, connection)


def _exit_with_parent() -> None:
    """Ends even a stuck worker once the trainer has been killed."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
