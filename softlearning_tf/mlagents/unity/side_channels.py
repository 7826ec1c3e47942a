"""Side channels: the engine's settings and the parameters go out, and statistics come in."""

import io
import struct
import uuid
from collections.abc import Mapping

from softlearning_tf.mlagents.config import EngineSettings
from softlearning_tf.mlagents.games import Statistic
from softlearning_tf.mlagents.parameters import Sampler
from softlearning_tf.mlagents.unity.messages import Malformed

_ENGINE = uuid.UUID("e951342c-4f7e-11ea-b238-784f4387d1f7")
_PARAMETERS = uuid.UUID("534c891e-810f-11ea-a9d0-822485860400")
_STATISTICS = uuid.UUID("a1d8f7b7-cec8-50f9-b78b-d3e165a78520")
_KINDS = ("mean", "latest", "sum", "histogram")


def engine_messages(engine: EngineSettings) -> bytes:
    payloads = [
        struct.pack("<iii", 0, engine.width, engine.height),
        struct.pack("<ii", 1, engine.quality_level),
        struct.pack("<if", 2, engine.time_scale),
        struct.pack("<ii", 3, engine.target_frame_rate),
        struct.pack("<ii", 4, engine.capture_frame_rate),
    ]
    return b"".join(_ENGINE.bytes_le + _sized(payload) for payload in payloads)


def parameter_messages(parameters: Mapping[str, Sampler]) -> bytes:
    """Encodes samplers, each of which must have its seed."""
    payloads = (_sized(name.encode()) + _sampler(sampler) for name, sampler in parameters.items())
    return b"".join(_PARAMETERS.bytes_le + _sized(payload) for payload in payloads)


def read(data: bytes) -> tuple[list[Statistic], set[uuid.UUID]]:
    """Reads the statistics, and also returns the channels that are unknown."""
    stream, statistics, unknown = io.BytesIO(data), [], set()
    while stream.tell() < len(data):
        channel = uuid.UUID(bytes_le=_take(stream, 16))
        payload = io.BytesIO(_take_sized(stream))
        if channel != _STATISTICS:
            unknown.add(channel)
            continue
        name = _take_sized(payload).decode(errors="replace")
        value, kind = struct.unpack("<fI", _take(payload, 8))
        if kind >= len(_KINDS):
            raise Malformed(f"the statistic {name!r} has the unknown aggregation {kind}")
        statistics.append(Statistic(name, value, _KINDS[kind]))
    return statistics, unknown


def _sampler(sampler: Sampler) -> bytes:
    given, seed = sampler.sampler_parameters, sampler.sampler_parameters.seed
    match sampler.sampler_type:
        case "constant":
            return struct.pack("<if", 0, given.value)
        case "uniform":
            return struct.pack("<iiiff", 1, seed, 0, given.min_value, given.max_value)
        case "gaussian":
            return struct.pack("<iiiff", 1, seed, 1, given.mean, given.st_dev)
    ends = [end for interval in given.intervals for end in interval]
    return struct.pack(f"<iiii{len(ends)}f", 1, seed, 2, len(ends), *ends)


def _sized(data: bytes) -> bytes:
    return struct.pack("<i", len(data)) + data


def _take_sized(stream: io.BytesIO) -> bytes:
    return _take(stream, *struct.unpack("<I", _take(stream, 4)))


def _take(stream: io.BytesIO, count: int) -> bytes:
    if len(data := stream.read(count)) < count:
        raise Malformed("a side channel's message is cut short")
    return data
