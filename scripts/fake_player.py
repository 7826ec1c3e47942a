"""A stand-in for a Unity player: small games behind ML-Agents' gRPC protocol.

It shares no code with the trainer, so it writes protobuf's wire format itself. It exits with a
status of 9 if the trainer breaks the protocol or a mask.
"""

import argparse
import io
import json
import os
import struct
import sys
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grpc
import numpy as np
from fake_games import GAMES, Game
from PIL import Image

METHOD = "/communicator_objects.UnityToExternalProto/Exchange"
STATISTICS = uuid.UUID("a1d8f7b7-cec8-50f9-b78b-d3e165a78520")


def varint(number: int) -> bytes:
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number: int, value: Any) -> bytes:
    """A list of integers, and an array of floats, are packed."""
    if isinstance(value, float):
        return varint(number << 3 | 5) + struct.pack("<f", value)
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    if isinstance(value, list):
        value = b"".join(varint(int(item)) for item in value)
    elif isinstance(value, np.ndarray):
        value = value.astype("<f4").tobytes()
    elif isinstance(value, str):
        value = value.encode()
    return varint(number << 3 | 2) + varint(len(value)) + value


def varints(stream: io.BytesIO) -> Iterator[int]:
    number = shift = 0
    while byte := stream.read(1):
        number, shift = number | (byte[0] & 127) << shift, shift + 7
        if byte[0] < 128:
            yield number
            number = shift = 0


def values(message: bytes, wanted: int) -> list[Any]:
    """Those of one field."""
    stream, found = io.BytesIO(message), []
    for tag in (numbers := varints(stream)):
        value = next(numbers) if tag & 7 == 0 else stream.read(next(numbers) if tag & 7 == 2 else 4)
        found += [value] * (tag >> 3 == wanted)
    return found


def at(message: bytes, *path: int, absent: Any = b"") -> Any:
    for number in path:
        message = next(iter(values(message or b"", number)), absent)
    return message


def observation(array: np.ndarray, uncompressed: str | None) -> bytes:
    if array.ndim == 1:
        return field(1, [len(array)]) + field(4, field(1, array))
    (height, width, channels), files = array.shape, b""
    if uncompressed:
        floats = np.einsum(f"hwc->{uncompressed}", array / 255).ravel()
        return (
            field(1, [channels, height, width]) + field(4, field(1, floats)) + field(6, [1, 2, 2])
        )
    for first in range(0, channels, 3):
        Image.fromarray(array[..., first : first + 3]).save(file := io.BytesIO(), "PNG")
        files += file.getvalue()
    layout = field(5, list(range(channels))) + field(6, [1, 2, 2])
    return field(1, [channels, height, width]) + field(2, 1) + field(3, files) + layout


def brain(name: str, game: Game) -> bytes:
    actions = field(1, game.continuous) + field(2, len(game.branches)) + field(3, [*game.branches])
    return field(5, field(7, name) + field(8, True) + field(9, actions))


def require(condition: Any, complaint: str) -> None:
    if not condition:
        print(f"Fake player: {complaint}", file=sys.stderr)
        sys.exit(9)


class Agent:
    """It decides on every `period`th tick, and keeps its id from one episode to the next."""

    def __init__(self, number: int, game: Game, period: int, uncompressed: str | None) -> None:
        self.uncompressed = uncompressed
        self.number, self.game, self.period = number, game, period
        self.reward, self.ending = 0.0, b""

    def info(self, done: bool = False, poisoned: bool = False) -> bytes:
        game, arrays = self.game, self.game.observations()
        if poisoned:
            arrays[-1] = arrays[-1] * np.nan
        parts = [field(7, self.reward / 2), field(15, self.reward / 2), field(10, self.number)]
        parts += [field(8, done), field(9, done and not game.is_won), field(11, game.forbidden())]
        parts += [field(13, observation(x, self.uncompressed)) for x in arrays]
        return field(1, b"".join(parts))

    def act(self, action: bytes) -> None:
        game, choices = self.game, list(varints(io.BytesIO(at(action, 7))))
        continuous = np.frombuffer(at(action, 6), "<f4")
        both = np.frombuffer(at(action, 1), "<f4")
        require((len(continuous), len(choices)) == (game.continuous, len(game.branches)), "sizes")
        require((np.abs(continuous) <= 1).all(), f"the action {continuous}")
        require(np.array_equal(both, [*continuous, *choices]), "the old action field")
        masks = np.split(np.array(game.forbidden()), np.cumsum(game.branches, dtype=int))
        require(
            not any(mask[c] for mask, c in zip(masks, choices, strict=False) if len(mask)), "a mask"
        )
        self.reward, game.time = float(game.step(continuous, choices)), game.time + 1
        if game.is_won or game.time == game.limit:
            self.ending, self.reward = self.info(done=True), 0.0
            game.reset()


def play(options: argparse.Namespace, exchange: Any) -> None:
    def call(output: bytes, status: int = 200) -> bytes:
        answer = exchange(field(1, field(1, status)) + field(2, output), timeout=3600)
        if at(answer, 1, 1) != 200:
            sys.exit(0)
        return at(answer, 3)

    init = at(call(field(2, field(2, options.version) + field(7, options.package))), 2)
    require(at(init, 2) == b"1.5.0" and at(init, 4, 4), "the handshake")
    reset, seed = at(call(b""), 1), at(init, 1, absent=0)
    require(at(reset, 4) == 1, "no reset")
    if options.logFile:
        with options.logFile.open("a") as log:
            facts = {"arguments": sys.argv[1:], "seed": seed, "side_channel": at(reset, 5).hex()}
            print(json.dumps(facts), file=log)
    rng, teams = np.random.default_rng(seed), dict[str, list[Agent]]()
    for tick in range(sys.maxsize):
        brains = b""
        if tick < len(options.games):  # Behaviours appear one after the other.
            name, kind = f"{options.games[tick]}?team=0", GAMES[options.games[tick]]
            periods = [1 + n % 3 * options.stagger for n in range(options.agents)]
            teams[name] = [
                Agent(-n, kind(rng), period, options.uncompressed)
                for n, period in enumerate(periods)
            ]
            brains = field(2, brain(name, teams[name][0].game))
        if tick == options.fail_at:
            time.sleep(options.hang)
            os._exit(3)
        deciding, infos = {k: [a for a in v if tick % a.period == 0] for k, v in teams.items()}, b""
        for name, agents in teams.items():
            # Decisions come first, so that the trainer must find an id's ending behind them.
            parts = [
                a.info(poisoned=tick in options.nan_at and not a.number) for a in deciding[name]
            ]
            for agent in agents:
                parts, agent.ending = [*parts, agent.ending], b""
            infos += field(2, field(1, name) + field(2, b"".join(parts)))
        payload = struct.pack("<i9sfi", 9, b"Game/Tick", tick, 1)
        statistic = STATISTICS.bytes_le + struct.pack("<i", len(payload)) + payload
        answer = at(call(field(1, infos + field(3, statistic)) + brains), 1)
        actions = {at(x, 1).decode(): values(at(x, 2), 1) for x in values(answer, 1)}
        require(actions.keys() == {name for name, agents in deciding.items() if agents}, "names")
        for name, rows in actions.items():
            for agent, action in zip(deciding[name], rows, strict=True):
                agent.act(action)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mlagents-port", type=int, required=True)
    parser.add_argument("-logFile", type=Path)
    parser.add_argument("-nographics", action="store_true")
    parser.add_argument("-batchmode", action="store_true")
    parser.add_argument("--games", nargs="+", choices=GAMES, default=["Follow"])
    parser.add_argument("--agents", type=int, default=8)
    parser.add_argument("--stagger", action="store_true", help="Agents decide at their own pace.")
    parser.add_argument("--nan-at", type=int, nargs="+", default=[], help="Ticks, for agent 0.")
    parser.add_argument("--fail-at", type=int, help="The tick at which to exit.")
    parser.add_argument("--hang", type=float, default=0, help="Seconds to hang before that.")
    parser.add_argument("--version", default="1.5.0")
    parser.add_argument("--package", default="3.0.0", help="The version of Unity's package.")
    parser.add_argument("--uncompressed", choices=["hwc", "chw"], help="The order of an image.")
    options = parser.parse_args()
    address, direct = f"127.0.0.1:{options.mlagents_port}", [("grpc.enable_http_proxy", 0)]
    with grpc.insecure_channel(address, direct) as channel:
        try:
            play(options, channel.unary_unary(METHOD))
        except grpc.RpcError:
            sys.exit("Fake player: the trainer is gone.")


if __name__ == "__main__":
    main()
