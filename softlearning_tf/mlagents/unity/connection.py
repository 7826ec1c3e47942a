"""A player's process, and the gRPC server on loopback that it calls."""

import contextlib
import os
import queue
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from dreamer_tf.errors import UsageError
from softlearning_tf.mlagents.unity.messages import Envelope, Malformed

MOST_BYTES = 2**28  # Of one message.
_LOOPBACK = "127.0.0.1"
_OK, _CLOSING = 200, 400
_FAREWELL = Envelope(header={"status": _CLOSING}).SerializeToString()
_POLL_SECONDS = 0.2


class Lost(Exception):
    """The player is gone. The text says how, as in `exited with status 1`."""


def find_executable(path: Path) -> Path:
    """Finds a player. `path` may lack its suffix, or be a `.app` bundle or a build's folder."""
    names = [Path(f"{path}{suffix}") for suffix in (".x86_64", ".x86", "", ".exe", ".app")]
    inside = ("Contents/MacOS/*", "*.x86_64", "*.exe")
    candidates = [
        found
        for name in names
        for found in (name, *(file for pattern in inside for file in sorted(name.glob(pattern))))
        if found.is_file() and not found.name.startswith("UnityCrashHandler")
    ]
    if not candidates:
        raise UsageError(f"There is no player at {path}, with or without .x86_64, .exe or .app.")
    if not os.access(candidates[0], os.X_OK):
        raise UsageError(f"{candidates[0]} is not executable. Run chmod +x on it.")
    return candidates[0].absolute()


def free_port() -> int:
    with socket.create_server((_LOOPBACK, 0)) as server:
        return int(server.getsockname()[1])


class Connection:
    """Listens, then runs `command`. Without one, the Editor is expected to call."""

    def __init__(self, port: int, command: Sequence[str] | None, timeout: float) -> None:
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")
        import grpc

        self._timeout, self._process = timeout, None
        self._calls, self._answers = queue.SimpleQueue[bytes](), queue.SimpleQueue[bytes]()
        self._is_closed = False
        method = {"Exchange": grpc.unary_unary_rpc_method_handler(self._exchange)}
        service = "communicator_objects.UnityToExternalProto"
        # Its own limit is higher than ours, since it would tell only the player.
        options = [("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", 4 * MOST_BYTES)]
        handlers = [grpc.method_handlers_generic_handler(service, method)]
        self._server = grpc.server(ThreadPoolExecutor(1), handlers, options=options)
        try:
            socket.create_server((_LOOPBACK, port)).close()  # For an error that names the cause.
            self._server.add_insecure_port(f"{_LOOPBACK}:{port}")
        except (OSError, OverflowError, RuntimeError) as error:
            raise UsageError(
                f"Cannot listen on port {port} ({str(error).partition(' (')[0]}). If another "
                f"trainer has it, {'give another --base-port' if command else 'stop that first'}."
            ) from None
        self._server.start()
        if command:
            try:
                # In a session of its own, so that Ctrl-C leaves it to us.
                quiet: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
                self._process = subprocess.Popen(command, start_new_session=True, **quiet)
            except OSError as error:
                self.close()
                raise UsageError(f"Cannot run {command[0]} here: {error.strerror}.") from None

    def receive(self, while_waiting: Callable[[], None]) -> Any:
        """Returns the `output` of the player's next call, which then waits for `answer`."""
        deadline, data = time.monotonic() + self._timeout, None
        while data is None:
            with contextlib.suppress(queue.Empty):
                data = self._calls.get(timeout=_POLL_SECONDS)
                break
            while_waiting()
            if self._process and (status := self._process.poll()) is not None:
                raise Lost(f"exited with status {status}")
            if time.monotonic() > deadline:
                raise Lost(f"did not call within {self._timeout:g} s (--timeout-wait)")
        if len(data) > MOST_BYTES:
            raise Malformed(f"a message has {len(data):,} bytes, and the limit is {MOST_BYTES:,}")
        try:
            envelope = Envelope.FromString(data)
        except DecodeError:
            raise Malformed("a message is not of ML-Agents' protocol") from None
        if envelope.header.status != _OK:
            raise Lost("closed the connection")
        return envelope.output

    def answer(self, envelope: Any) -> None:
        envelope.header.status = _OK
        self._answers.put(envelope.SerializeToString())

    def close(self, patient: bool = True) -> None:
        """Asks the player to quit, and kills it after the time-out, or soon if not `patient`."""
        if self._is_closed:
            return
        self._is_closed = True
        self._answers.put(_FAREWELL)
        try:
            if self._process:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(self._timeout if patient else _POLL_SECONDS)
        finally:
            if self._process and self._process.poll() is None:
                os.killpg(self._process.pid, signal.SIGKILL)
                self._process.wait()
            self._server.stop(grace=1).wait()

    def _exchange(self, data: bytes, _: Any) -> bytes:
        if self._is_closed:
            return _FAREWELL
        self._calls.put(data)
        return self._answers.get()
