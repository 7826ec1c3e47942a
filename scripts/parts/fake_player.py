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
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import grpc
import numpy as np
from fake_games import GAMES, Game
from PIL import Image

METHOD = "/communicator_objects.UnityToExternalProto/Exchange"
STATISTICS = uuid.UUID("a1d8f7b7-cec8-50f9-b78b-d3e165a78520")
PARAMETERS = uuid.UUID("534c891e-810f-11ea-a9d0-822485860400")
CAPABILITIES = range(1, 8)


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
    if array.ndim < 3:  # With two axes, it is of variable length.
        layout = field(6, [4, 1][-array.ndim :])
        return field(1, [*array.shape]) + field(4, field(1, array.ravel())) + layout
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


def parameters_in(data: bytes, rng: np.random.Generator) -> dict[str, float]:
    """Those in a side channel's messages. A sampler stands for one draw between two numbers."""
    stream, found = io.BytesIO(data), {}
    while channel := stream.read(16):
        payload = stream.read(*struct.unpack("<i", stream.read(4)))
        if channel == PARAMETERS.bytes_le:
            end = 4 + struct.unpack_from("<i", payload)[0]
            is_sampled, constant = struct.unpack_from("<if", payload, end)
            ends = sorted(struct.unpack("<ff", payload[-8:]))
            found[payload[4:end].decode()] = rng.uniform(*ends) if is_sampled else constant
    return found


def statistic(name: str, value: float) -> bytes:
    payload = struct.pack(f"<i{len(name)}sfi", len(name), name.encode(), value, 1)
    return STATISTICS.bytes_le + struct.pack("<i", len(payload)) + payload


class Agent:
    """It keeps its id from one episode to the next."""

    def __init__(self, number: int, game: Game, group: int, uncompressed: str | None) -> None:
        self.number, self.game, self.group, self.uncompressed = number, game, group, uncompressed
        self.rewards, self.ending = (0.0, 0.0), b""

    def info(self, poisoned: bool = False) -> bytes:
        game, arrays = self.game, self.game.observations()
        if poisoned:
            arrays[-1] = arrays[-1] * np.nan
        parts = [field(7, self.rewards[0]), field(15, self.rewards[1]), field(10, self.number)]
        parts += [field(8, game.is_over), field(9, game.is_over and not game.is_won)]
        parts += [field(11, game.forbidden()), field(14, self.group)]
        for index, array in enumerate(arrays):
            is_goal = field(7, index in game.goals)
            parts.append(field(13, observation(array, self.uncompressed) + is_goal))
        return field(1, b"".join(parts))

    def act(self, action: bytes) -> float:
        game, choices = self.game, list(varints(io.BytesIO(at(action, 7))))
        continuous = np.frombuffer(at(action, 6), "<f4")
        both = np.frombuffer(at(action, 1), "<f4")
        require((len(continuous), len(choices)) == (game.continuous, len(game.branches)), "sizes")
        require((np.abs(continuous) <= 1).all(), "an action beyond ±1")
        require(np.array_equal(both, [*continuous, *choices]), "the old action field")
        if forbidden := game.forbidden():
            starts = np.cumsum([0, *game.branches[:-1]])
            require(not any(forbidden[index] for index in starts + choices), "a mask")
        earned, game.time = float(game.step(continuous, choices)), game.time + 1
        return earned


class Area:
    """The agents of one game. They decide on every `period`th tick."""

    def __init__(self, agents: list[Agent], period: int) -> None:
        self.agents, self.period = agents, period

    def deciding(self, tick: int) -> list[Agent]:
        return [a for a in self.agents if not a.game.is_over and tick % self.period == 0]

    def step(self, actions: Mapping[Agent, bytes]) -> None:
        moving = [agent for agent in self.agents if agent in actions]
        earned = {agent.game: agent.act(actions[agent]) for agent in moving}
        rewards = type(self.agents[0].game).settle(earned)
        for agent in moving:
            agent.rewards = rewards[agent.game]
            agent.ending = agent.info() if agent.game.is_over else b""
        if all(agent.game.is_over for agent in self.agents):
            self.start()

    def start(self) -> None:
        for agent in self.agents:
            agent.rewards = 0.0, 0.0
            agent.game.reset()


def areas_of(
    kind: type[Game],
    options: argparse.Namespace,
    rng: np.random.Generator,
    parameters: Mapping[str, float],
) -> Iterator[Area]:
    for number in range(max(1, options.agents // kind.players)):
        agents = [
            Agent(
                -number * kind.players - game.seat,
                game,
                (number + 1) * kind.is_group,
                options.uncompressed,
            )
            for game in kind.new_area(rng, parameters)
        ]
        yield Area(agents, 1 + number % 3 * options.stagger)


def play(options: argparse.Namespace, exchange: Any) -> None:
    def call(output: bytes, status: int = 200) -> bytes:
        answer = exchange(field(1, field(1, status)) + field(2, output), timeout=3600)
        if at(answer, 1, 1) != 200:
            sys.exit(0)
        return at(answer, 3)

    def log(**facts: Any) -> None:
        if options.logFile:
            with options.logFile.open("a") as file:
                print(json.dumps(facts), file=file)

    capabilities = field(8, b"".join(field(number, True) for number in CAPABILITIES))
    init = at(
        call(field(2, field(2, options.version) + field(7, options.package) + capabilities)), 2
    )
    require(at(init, 2) == b"1.5.0" and all(at(init, 4, n) for n in CAPABILITIES), "the handshake")
    reset, seed = at(call(b""), 1), at(init, 1, absent=0)
    require(at(reset, 4) == 1, "no reset")
    log(arguments=sys.argv[1:], seed=seed, side_channel=at(reset, 5).hex())
    rng, areas = np.random.default_rng(seed), list[Area]()
    parameters = parameters_in(at(reset, 5), rng)
    for tick in range(sys.maxsize):
        brains = b""
        if tick < len(options.games):  # Games appear one after the other.
            areas += areas_of(GAMES[options.games[tick]], options, rng, parameters)
            named = {agent.game.behavior: agent.game for agent in areas[-1].agents}
            brains = field(2, b"".join(brain(name, game) for name, game in named.items()))
        if tick == options.fail_at:
            time.sleep(options.hang)
            os._exit(3)
        # Decisions come first, so that the trainer must find an id's ending behind them.
        deciding: dict[str, list[Agent]] = {}
        parts = {agent.game.behavior: b"" for area in areas for agent in area.agents}
        for agent in (agent for area in areas for agent in area.deciding(tick)):
            deciding.setdefault(agent.game.behavior, []).append(agent)
            parts[agent.game.behavior] += agent.info(tick in options.nan_at and not agent.number)
        for agent in (agent for area in areas for agent in area.agents):
            parts[agent.game.behavior], agent.ending = (
                parts[agent.game.behavior] + agent.ending,
                b"",
            )
        infos = b"".join(field(2, field(1, name) + field(2, part)) for name, part in parts.items())
        shown = {"Tick": tick, **parameters}
        statistics = b"".join(statistic(f"Game/{name}", value) for name, value in shown.items())
        answer = at(call(field(1, infos + field(3, statistics)) + brains), 1)
        changed, is_reset = parameters_in(at(answer, 5), rng), at(answer, 4) == 1
        if changed or is_reset:
            log(tick=tick, parameters=changed, reset=is_reset)
        parameters |= changed
        given = {at(x, 1).decode(): values(at(x, 2), 1) for x in values(answer, 1)}
        require(given.keys() == (set() if is_reset else deciding.keys()), "names")
        actions = {
            a: x for k, rows in given.items() for a, x in zip(deciding[k], rows, strict=True)
        }
        for area in areas:
            area.start() if is_reset else area.step(actions)  # A reset sends no endings.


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
