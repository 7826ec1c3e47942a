"""A Unity player or the Editor as a `Game`: the handshake, steps and bounded restarts."""

import math
import re
import time
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dreamer_tf.envs.spec import Spec
from dreamer_tf.envs.steps import Steps
from dreamer_tf.errors import SimulatorError, UsageError
from softlearning_tf.mlagents.config import Document, ImageOrder
from softlearning_tf.mlagents.games import GameStep, has_entities, split_name
from softlearning_tf.mlagents.parameters import Sampler
from softlearning_tf.mlagents.unity import codec, side_channels
from softlearning_tf.mlagents.unity.connection import Connection, Lost, find_executable
from softlearning_tf.mlagents.unity.messages import Capabilities, Envelope, Malformed

EDITOR_PORT = 5004
_COMMUNICATION_VERSION, _PACKAGE_VERSION = "1.5.0", "1.1.0"
_STEP, _RESET = 0, 1
_REMEDY = "--resume with the new player to write the file again."


class Player:
    """Player number `index`. It starts at once; the handshake is at the first `receive`.

    Args:
        logs: The folder for its log. None if it only plays, so that no file is written.
    """

    def __init__(
        self, document: Document, index: int, logs: Path | None, warn: Callable[[str], None]
    ) -> None:
        self._settings = settings = document.env_settings
        self.name = f"player {index}" if settings.env_path else "the Editor"
        self.specs: dict[str, Spec] = {}
        self.boxes: Mapping[str, object] = {}
        self._index, self._warn = index, warn
        self._speaks_of_onnx = logs is not None and not index
        self._port = settings.base_port + index if settings.env_path else EDITOR_PORT
        self._log = logs and logs.absolute() / f"Player-{index}.log"
        self._command = self._command_line(document)
        self._engine = document.engine_settings
        self._parameters: dict[str, Sampler] = {}  # For a player that starts again.
        self._unsent: dict[str, Sampler] = {}
        self._needs_reset = self.barracuda = False
        self._brains: dict[str, Any] = {}
        self._unknown_channels: set[uuid.UUID] = set()
        self._restarts: list[float] = []
        self.faults = 0
        self._has_reported = self._is_greeted = False
        self._connection = Connection(self._port, self._command, settings.timeout_wait)

    def receive(self, while_waiting: Callable[[], None]) -> GameStep:
        while True:
            try:
                if is_fresh := not self._is_greeted:
                    self._greet(while_waiting)
                report = self._read(self._connection.receive(while_waiting))
                if self._needs_reset:
                    self._connection.answer(self._envelope(_RESET))
                    after = self._read(self._connection.receive(while_waiting))
                    report = GameStep(after.steps, [*report.statistics, *after.statistics])
                    is_fresh, self._needs_reset = True, False
                self._has_reported = True
                return report._replace(is_fresh=is_fresh)
            except Malformed as error:
                raise UsageError(f"Cannot use {self.name}: {error}.") from None
            except Lost as loss:
                self._restart(loss)

    def send(self, actions: Mapping[str, np.ndarray]) -> None:
        envelope = self._envelope(_STEP)
        for name, rows in actions.items():
            items = codec.action_messages(rows, self.specs[name].actions)
            envelope.input.step.actions.add(key=name, value={"items": items})
        self._connection.answer(envelope)

    def change(self, parameters: Mapping[str, Sampler], reset: bool) -> None:
        self._parameters |= parameters
        self._unsent |= parameters
        self._needs_reset |= reset

    def close(self) -> None:
        self._connection.close(patient=self._is_greeted)

    def _envelope(self, command: int, opening: bytes = b"") -> Any:
        """Builds an answer with only the changed parameters, since sending one resets it."""
        messages, self._unsent = opening + side_channels.parameter_messages(self._unsent), {}
        return Envelope(input={"step": {"command": command, "side_channel": messages}})

    def _command_line(self, document: Document) -> list[str] | None:
        engine, own = document.engine_settings, self._settings.env_args or []
        if not self._settings.env_path:
            return None
        command = [str(find_executable(self._settings.env_path))]
        if engine.no_graphics or (engine.no_graphics_monitor and self._index):
            command += ["-nographics", "-batchmode"]
        command += ["--mlagents-port", str(self._port)]
        if "-logfile" in map(str.lower, own):
            self._log = None
        return [*command, *(["-logFile", str(self._log)] if self._log else []), *own]

    def _greet(self, while_waiting: Callable[[], None]) -> None:
        hello = self._connection.receive(while_waiting).init
        init = {
            "seed": self._settings.seed + self._index,
            "communication_version": _COMMUNICATION_VERSION,
            "package_version": _PACKAGE_VERSION,
            "capabilities": dict.fromkeys(Capabilities.DESCRIPTOR.fields_by_name, True),
            "num_areas": self._settings.num_areas,
        }
        if hello.communication_version.split(".")[0] != _COMMUNICATION_VERSION.split(".")[0]:
            raise Malformed(
                f"it speaks version {hello.communication_version!r} of the protocol, and this "
                f"trainer {_COMMUNICATION_VERSION}"
            )
        self._brains |= {brain.name: brain for brain in hello.brains}
        self._package, self.image_order = hello.package_version, image_order(hello.package_version)
        self.barracuda = uses_barracuda(self._package)
        self._connection.answer(Envelope(input={"init": init}))
        self._connection.receive(while_waiting)
        self._unsent, self._needs_reset = dict(self._parameters), False
        self._connection.answer(self._envelope(_RESET, side_channels.engine_messages(self._engine)))
        self._is_greeted = True

    def _read(self, output: Any) -> GameStep:
        self._brains |= {brain.name: brain for brain in output.init.brains}
        infos = {item.key: item.value.items for item in output.step.infos if item.value.items}
        steps = {name: self._steps_of(name, items) for name, items in infos.items()}
        statistics, unknown = side_channels.read(output.step.side_channel)
        for channel in sorted(unknown - self._unknown_channels):
            self._warn(f"Messages on the unknown side channel {channel} are skipped.")
        self._unknown_channels |= unknown
        return GameStep(steps, statistics)

    def _steps_of(self, full_name: str, infos: Any) -> Steps:
        if full_name not in self.specs:
            if full_name not in self._brains:
                raise Malformed(f"it has not described the behaviour {full_name}")
            spec = codec.read_spec(self._brains[full_name], infos[0], self.image_order)
            warning = onnx_warning(self._package, name := split_name(full_name)[0], spec)
            if warning and self._speaks_of_onnx and name not in dict(map(split_name, self.specs)):
                self._warn(warning)
            self.specs[full_name] = spec
        ends_first = sorted(infos, key=lambda info: not info.done)
        steps = codec.read_steps(ends_first, self.specs[full_name], self.image_order)
        if len(asking := steps.id[~steps.is_last].tolist()) > len(set(asking)):
            raise Malformed(f"an agent of {full_name} asks for two actions at once")
        return steps

    def _restart(self, loss: Lost) -> None:
        settings, now = self._settings, time.monotonic()
        self._connection.close(patient=False)
        self._is_greeted, self.faults = False, self.faults + 1
        news = f"{self.name[0].upper()}{self.name[1:]} {loss}."
        log = f" Its log is {self._log}." if self._command and self._log else ""
        if not self._has_reported:
            hint = " On a server, try --no-graphics." if self._command else " Press Play in time."
            raise SimulatorError(f"{news}{hint}{log}")
        recent = sum(now - then < settings.restarts_rate_limit_period_s for then in self._restarts)
        counts = {"max_lifetime_restarts": len(self._restarts), "restarts_rate_limit_n": recent}
        for key, count in counts.items():
            limit = getattr(settings, key)
            if count >= (math.inf if limit < 0 else limit):
                flag = f"--{key.replace('_', '-')} {limit}"
                raise SimulatorError(f"{news} It has no restarts left ({flag}).{log}")
        self._restarts.append(now)
        self._warn(f"{news} Its open episodes are dropped, and it may start again.")
        self._connection = Connection(self._port, self._command, settings.timeout_wait)


def release_of(package_version: str) -> tuple[int, ...]:
    """Returns `(3, 0, 0)` for `3.0.0-exp.1`. A text with no number counts as the oldest."""
    return tuple(map(int, re.findall(r"\d{1,9}", package_version.partition("-")[0])))


def uses_barracuda(package_version: str) -> bool:
    return release_of(package_version) < (3,)


def onnx_warning(package_version: str, name: str, spec: Spec) -> str | None:
    """Says where the ONNX file of the behaviour `name` would fail, given its player's package."""
    opening = f"{name} runs on Unity's package {package_version!r}"
    if release_of(package_version) < (2,):
        return (
            f"{opening}. It can be trained, but only package 2 or later can use its ONNX file. "
            f"Upgrade the package, then {_REMEDY}"
        )
    if uses_barracuda(package_version) and has_entities(spec):
        return (
            f"{opening}, so its ONNX file reads a buffer sensor in that package's order. Package 3 "
            f"or later would give that file scrambled entities: after such an upgrade, {_REMEDY}"
        )
    return None


def image_order(package_version: str) -> ImageOrder:
    """Returns the order of a player's uncompressed images. Before 4.0.1 it declared another."""
    return "channels_first" if release_of(package_version) >= (4, 0, 1) else "channels_last"
