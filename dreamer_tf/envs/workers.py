"""Runs one environment in the caller's thread, in a thread of its own, or in a process.

Gymnasium's vector environments would insert a dummy step after each episode, offer no threads,
and cannot say which worker is stuck.
"""

import contextlib
import faulthandler
import multiprocessing
import multiprocessing.resource_tracker
import os
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, Protocol

import gymnasium as gym

from dreamer_tf import signals
from dreamer_tf.errors import SimulatorError, UsageError

Opener = Callable[[], gym.Env[Any, Any]]
Reply = tuple[Any, str | UsageError | None]  # A result, or a traceback, or a refusal.

_CLOSING_SECONDS = 5


class Diverged(NamedTuple):
    """The answer of a simulator whose physics broke down. It can be reset."""

    reason: str


class Worker(Protocol):
    """Each `send` is followed by one `receive`. The first request is `open`."""

    name: str

    def send(self, request: str, *arguments: Any) -> None: ...

    def receive(self, while_waiting: Callable[[], None]) -> Any:
        """Raises a `SimulatorError` if the environment crashed or does not answer."""

    def close(self) -> None: ...


def start_worker(opener: Opener, name: str, parallel: str, timeout: float) -> Worker:
    if parallel == "none":
        return _Inline(opener, name)
    return _Remote(opener, name, timeout, in_process=parallel == "process")


class _Host:
    """Holds the environment, on the thread that owns its OpenGL context."""

    def __init__(self, opener: Opener) -> None:
        self._opener = opener
        self._env: gym.Env[Any, Any] | None = None

    def answer(self, request: str, *arguments: Any) -> Reply:
        try:
            if request == "open":
                self._env = self._opener()
                env = self._env
                return (env.observation_space, env.action_space, env.metadata), None
            assert self._env is not None
            if request == "reset":
                return self._env.reset(seed=arguments[0]), None
            if request == "render":
                return self._env.render(), None
            return self._env.step(*arguments), None
        except UsageError as error:
            return None, error
        except Exception as error:
            # By name, since importing dm_control would choose a renderer.
            if self._env and any(kind.__name__ == "PhysicsError" for kind in type(error).__mro__):
                return Diverged(str(error)), None
            return None, traceback.format_exc()

    def close(self) -> None:
        if self._env is not None:
            self._env.close()


def _unpack(name: str, reply: Reply) -> Any:
    result, failure = reply
    if isinstance(failure, UsageError):
        raise failure
    if failure:
        raise SimulatorError(f"The {name} crashed:\n{failure.rstrip()}")
    return result


class _Inline:
    def __init__(self, opener: Opener, name: str) -> None:
        self.name = name
        self._host = _Host(opener)

    def send(self, request: str, *arguments: Any) -> None:
        self._reply = self._host.answer(request, *arguments)

    def receive(self, while_waiting: Callable[[], None]) -> Any:
        return _unpack(self.name, self._reply)

    def close(self) -> None:
        self._host.close()


class _Remote:
    def __init__(self, opener: Opener, name: str, timeout: float, in_process: bool) -> None:
        self.name = name
        self._timeout = timeout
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
        with contextlib.suppress(ConnectionError):  # `receive` reports a worker that has died.
            self._connection.send((request, *arguments))

    def receive(self, while_waiting: Callable[[], None]) -> Any:
        deadline = time.monotonic() + self._timeout
        try:
            while not self._connection.poll(min(1, self._timeout)):
                while_waiting()
                if time.monotonic() >= deadline:
                    raise SimulatorError(
                        f"The {self.name} gave no answer in {self._timeout:g} s (--env_timeout)."
                    )
            return _unpack(self.name, self._connection.recv())
        except (EOFError, ConnectionError):
            self._runner.join(_CLOSING_SECONDS)
            status = getattr(self._runner, "exitcode", "unknown")
            raise SimulatorError(f"The {self.name} died, with exit status {status}.") from None

    def close(self) -> None:
        self._connection.close()
        self._runner.join(_CLOSING_SECONDS)
        if not isinstance(self._runner, threading.Thread):
            self._runner.kill()
            self._runner.join()


def _serve(opener: Opener, connection: Connection) -> None:
    """Answers requests until the other end is closed."""
    ended = contextlib.suppress(EOFError, ConnectionError)
    with connection, contextlib.closing(_Host(opener)) as host, ended:
        while True:
            connection.send(host.answer(*connection.recv()))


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
