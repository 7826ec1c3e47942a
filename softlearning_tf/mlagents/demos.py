"""`.demo` files: a summary, the behaviour, then records of a report and an action."""

import dataclasses
import io
import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import proto
from google.protobuf.message import DecodeError

from dreamer_tf import hardware
from dreamer_tf.errors import UsageError
from dreamer_tf.runs import storage
from softlearning_tf.mlagents.behavior import Behavior, Entry
from softlearning_tf.mlagents.config import ImageOrder, Pairing
from softlearning_tf.mlagents.unity import codec
from softlearning_tf.mlagents.unity.messages import Brain, Malformed, Meta, Pair

VERSION = 1  # Unity imports no other.
_BRAIN_OFFSET = 33
_NAME_LENGTH = 16

Record = tuple[Entry, np.ndarray | None]


@dataclasses.dataclass(frozen=True)
class Demo:
    """One file. `meta` is its summary, as the recorder wrote it."""

    meta: Any
    brain_name: str
    behavior: Behavior
    records: list[Record]

    def transitions(self, pairing: Pairing) -> Iterator[tuple[Entry, np.ndarray, float, bool]]:
        """Each report with the action that was taken on it, its reward, and whether it was final.

        Unity's recorder stores with each report the action that came before it.
        """
        for (entry, own), (after, following) in zip(self.records, self.records[1:], strict=False):
            action = following if pairing == "realigned" else own
            if action is not None and pairing == "original":
                yield entry, action, after.reward, after.done
            elif action is not None and not entry.done:
                yield entry, action, after.reward, after.done and not after.interrupted


def files_in(path: Path) -> list[Path]:
    if not path.exists():
        raise UsageError(f"There is no demo_path {path.absolute()}.")
    found = sorted(path.iterdir()) if path.is_dir() else [path]
    if files := [f for f in found if f.suffix.lower() == ".demo" and not f.name.startswith("._")]:
        return files
    raise UsageError(f"The demo_path {path} is neither a .demo file nor a folder with one.")


def read(path: Path, order: ImageOrder = "channels_last") -> Demo:
    """`order` is that of uncompressed images, which no file states."""
    if not path.is_file():  # A device has no size, and may have no end.
        raise UsageError(f"The demonstration {path} is not a file.")
    if path.stat().st_size > hardware.memory_bytes() / 4:
        raise UsageError(f"{path} is larger than a quarter of this machine's memory.")
    try:
        return _parsed(path, io.BytesIO(path.read_bytes()), order)
    except Malformed as error:
        raise UsageError(f"Cannot use the demonstration {path}: {error}.") from None


def load(
    path: Path, pairing: Pairing, behavior: Behavior, order: ImageOrder = "channels_last"
) -> dict[str, np.ndarray]:
    """Loads a file or folder as `observations/<index>`, `actions`, `rewards` and `dones`.

    `is_first` marks the rows with which an episode or a file begins.
    """
    rows: list[tuple[Any, ...]] = []
    for file in files_in(path):
        demo = read(file, order)
        if demo.behavior.outline != behavior.outline:
            raise UsageError(
                f"{file} has {demo.behavior.outline}; the game has {behavior.outline}."
            )
        reports = [entry for entry, _ in demo.records]
        firsts, count = {id(b) for a, b in itertools.pairwise(reports) if a.done}, len(rows)
        for entry, *rest in demo.transitions(pairing):
            rest.append(id(entry) in firsts or len(rows) == count)
            dtypes = (sensor.dtype for sensor in behavior.sensors)
            rows.append((*map(_converted, entry.observations, dtypes), *rest))
    if not rows:
        raise UsageError(f"The demonstrations in {path} hold no transition.")
    *observations, actions, rewards, dones, is_first = map(np.array, zip(*rows, strict=True))
    arrays = {f"observations/{index}": values for index, values in enumerate(observations)}
    arrays |= {"actions": actions, "rewards": rewards.astype(np.float32)}
    return arrays | {"dones": dones, "is_first": is_first}


def write(path: Path, brain_name: str, behavior: Behavior, records: Sequence[Record]) -> None:
    """Each record's action is the one that led to its report, as in Unity's recorder."""
    episodes = 1 + sum(entry.done for entry, _ in records)
    reward = sum(entry.reward for entry, _ in records) / episodes
    meta = Meta(api_version=VERSION, steps=len(records), episodes=episodes, mean_reward=reward)
    room = min(_NAME_LENGTH, _BRAIN_OFFSET - meta.ByteSize() - 3)
    meta.name = path.stem.encode("ascii", "replace").decode()[:room]
    branches = {"branch_count": len(behavior.branches), "branches": behavior.branches}
    brain = Brain(name=brain_name, actions={"continuous": behavior.continuous, **branches})
    stream = io.BytesIO()
    proto.serialize_length_prefixed(meta, stream)
    stream.write(bytes(_BRAIN_OFFSET - stream.tell()))
    proto.serialize_length_prefixed(brain, stream)
    for entry, action in records:
        pair, idle = (
            Pair(),
            behavior.flat_action([0] * behavior.continuous, [0] * len(behavior.branches)),
        )
        codec.write_entry(entry, behavior, pair.info)
        codec.write_action(idle if action is None else action, behavior, pair.action)
        proto.serialize_length_prefixed(pair, stream)
    with storage.atomic(path) as file:
        file.write(stream.getvalue())


def _parsed(path: Path, stream: io.BytesIO, order: ImageOrder) -> Demo:
    meta = _frame(Meta, stream, "its summary")
    storage.require_version(path, meta.api_version, VERSION)
    stream.seek(_BRAIN_OFFSET)
    brain = _frame(Brain, stream, "its behaviour")
    if meta.steps < 1:
        raise Malformed("it has no records; Unity writes their number when the recording ends")
    records: list[Record] = []
    for number in range(1, meta.steps + 1):  # Other bytes may follow.
        pair = _frame(Pair, stream, f"record {number} of {meta.steps}")
        if not records:
            behavior = codec.behavior_of(brain, pair.info, order)
            _require_room(behavior, meta.steps)
        entry = codec.entry_of(pair.info, behavior, order)
        action = codec.action_of(pair.action, behavior)
        numbers = (*entry.observations, np.float32(entry.reward), 0 if action is None else action)
        if not all(np.isfinite(values).all() for values in numbers):
            raise Malformed(f"record {number} holds a number that is not finite")
        records.append((entry, action))
    return Demo(meta, brain.name, behavior, records)


def _frame(kind: Any, stream: io.BytesIO, what: str) -> Any:
    try:
        if (message := proto.parse_length_prefixed(kind, stream)) is not None:
            return message
    except (DecodeError, ValueError, OverflowError):
        pass
    raise Malformed(f"{what} is cut short or damaged")


def _require_room(behavior: Behavior, records: int) -> None:
    """A small file of PNGs can hold more pixels than any machine."""
    row = sum(math.prod(s.shape) * np.dtype(s.dtype).itemsize for s in behavior.sensors)
    if (size := records * (row + 5 * behavior.action_size)) > hardware.memory_bytes() / 4:
        raise Malformed(
            f"its {records:,} records take {size / 1e9:.0f} GB, over a quarter of memory"
        )


def _converted(values: np.ndarray, dtype: str) -> np.ndarray:
    """An image may be compressed in the game and not in the file, or the other way round."""
    if values.dtype == dtype:
        return values
    return (values / 255 if dtype == "float32" else (255 * values.clip(0, 1)).round()).astype(dtype)
