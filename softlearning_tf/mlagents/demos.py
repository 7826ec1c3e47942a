"""Reads and writes `.demo` files, and draws batches from them for GAIL and cloning.

A file holds a summary, the behaviour, then records of a report and an action.
"""

import dataclasses
import functools
import io
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import proto
from google.protobuf.message import DecodeError

from dreamer_tf import hardware, seeds
from dreamer_tf.engine.updates import Draw
from dreamer_tf.envs.faults.readings import flawed_rows
from dreamer_tf.envs.spec import Spec
from dreamer_tf.envs.steps import Steps
from dreamer_tf.errors import UsageError
from dreamer_tf.runs import storage
from softlearning_tf.algorithms.pool import NEXT_OBSERVATIONS, OBSERVATIONS, Arrays
from softlearning_tf.mlagents.config import BehaviorConfig, Demonstrated, ImageOrder, Pairing
from softlearning_tf.mlagents.rows import DEMO, VALID, cut, row_bytes, without_padding
from softlearning_tf.mlagents.unity import codec
from softlearning_tf.mlagents.unity.messages import Brain, Malformed, Meta, Pair

VERSION = 1  # Unity imports no other.
_BRAIN_OFFSET = 33
_NAME_LENGTH = 16


@dataclasses.dataclass(frozen=True)
class Demo:
    """A `.demo` file. `meta` is its summary, as the recorder wrote it.

    Attributes:
        steps: A row for each record, with the action that is stored beside it.
        has_action: Whether there is one.
    """

    meta: Any
    spec: Spec
    steps: Steps
    has_action: np.ndarray

    def transitions(self, pairing: Pairing) -> Arrays:
        """Returns `observations/<index>`, and the `actions`, `rewards` and `dones` that followed.

        Unity's recorder stores with each report the action that came before it. `is_first` marks
        the rows with which an episode or the file begins.
        """
        steps, shift, is_original = self.steps, int(pairing == "realigned"), pairing == "original"
        rows = np.arange(len(steps) - 1)
        rows = rows[self.has_action[rows + shift] & (is_original | ~steps.is_last[rows])]
        return {OBSERVATIONS + key: x[rows] for key, x in steps.observation.items()} | {
            "actions": steps.action[rows + shift],
            "rewards": steps.reward[rows + 1].astype(np.float32),
            "dones": (steps.is_last if is_original else steps.is_terminal)[rows + 1],
            "is_first": steps.is_last[rows - 1] | (rows == rows[:1]),
        }


def files_in(path: Path) -> list[Path]:
    if not path.exists():
        raise UsageError(f"There is no demo_path {path.absolute()}.")
    found = sorted(path.iterdir()) if path.is_dir() else [path]
    if files := [f for f in found if f.suffix.lower() == ".demo" and not f.name.startswith("._")]:
        return files
    raise UsageError(f"The demo_path {path} is neither a .demo file nor a folder with one.")


def read(path: Path, order: ImageOrder = "channels_last") -> Demo:
    """Reads a file. `order` is that of uncompressed images, which no file states."""
    if not path.is_file():  # A device has no size, and may have no end.
        raise UsageError(f"The demonstration {path} is not a file.")
    if path.stat().st_size > hardware.memory_bytes() / 4:
        raise UsageError(f"{path} is larger than a quarter of this machine's memory.")
    try:
        return _parsed(path, io.BytesIO(path.read_bytes()), order)
    except Malformed as error:
        raise UsageError(f"Cannot use the demonstration {path}: {error}.") from None


def load(
    path: Path, pairing: Pairing, spec: Spec, order: ImageOrder | None = "channels_last"
) -> Arrays:
    """Returns the `transitions` of a file or of a folder, with images of the game's types.

    With no `order`, it refuses a file whose images depend on one.
    """
    parts = []
    for file in files_in(path):
        demo = read(file, order or "channels_last")
        if not order and any(x.dtype != "uint8" and x.size > 1 for x in demo.spec.images.values()):
            raise UsageError(
                f"{file} has uncompressed images, and does not state their order. Beside "
                "demo_path, set demo_image_order: channels_first if Unity's package 4.0.1 or later "
                "recorded it, and otherwise channels_last."
            )
        spec.require_compatible(demo.spec, f"{file} has")
        parts.append(rows := demo.transitions(pairing))
        for key, image in spec.images.items():
            rows[OBSERVATIONS + key] = _converted(rows[OBSERVATIONS + key], image.dtype)
    if not any(len(rows["dones"]) for rows in parts):
        raise UsageError(f"The demonstrations in {path} hold no transition.")
    return {key: np.concatenate([rows[key] for rows in parts]) for key in parts[0]}


def write(path: Path, brain_name: str, spec: Spec, steps: Steps) -> None:
    """Writes each row with the action that led to it, as Unity's recorder does."""
    episodes, actions = 1 + np.count_nonzero(steps.is_last), spec.actions
    reward = sum(steps.reward.tolist()) / episodes
    meta = Meta(api_version=VERSION, steps=len(steps), episodes=episodes, mean_reward=reward)
    room = min(_NAME_LENGTH, _BRAIN_OFFSET - meta.ByteSize() - 3)
    meta.name = path.stem.encode("ascii", "replace").decode()[:room]
    branches = {"branch_count": len(actions.counts), "branches": actions.counts}
    brain = Brain(name=brain_name, actions={"continuous": actions.continuous, **branches})
    stream = io.BytesIO()
    proto.serialize_length_prefixed(meta, stream)
    stream.write(bytes(_BRAIN_OFFSET - stream.tell()))
    proto.serialize_length_prefixed(brain, stream)
    for row, action in enumerate(codec.action_messages(steps.action, actions)):
        pair = Pair(action=action)
        codec.write_step(steps, row, spec, pair.info)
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
    pairs = [_frame(Pair, stream, f"record 1 of {meta.steps}")]
    spec = codec.read_spec(brain, pairs[0].info, order)
    # A small file of PNGs can hold more pixels than any machine.
    size = meta.steps * (row_bytes(spec) + 5 * spec.actions.size)
    if size > hardware.memory_bytes() / 4:
        raise Malformed(
            f"its {meta.steps:,} records take {size / 1e9:.0f} GB, over a quarter of memory"
        )
    for number in range(2, meta.steps + 1):  # Other bytes may follow.
        pairs.append(_frame(Pair, stream, f"record {number} of {meta.steps}"))
    steps = codec.read_steps([pair.info for pair in pairs], spec, order)
    stored = [codec.read_action(pair.action, spec.actions) for pair in pairs]
    actions = np.array([np.zeros(spec.actions.size, "f") if x is None else x for x in stored])
    for row in flawed_rows([*steps.observation.values(), steps.reward, actions]):
        raise Malformed(f"record {row + 1} holds a number that is not finite")
    has_action = np.array([action is not None for action in stored])
    return Demo(meta, spec, steps.replace(action=actions), has_action)


def _frame(kind: Any, stream: io.BytesIO, what: str) -> Any:
    try:
        if (message := proto.parse_length_prefixed(kind, stream)) is not None:
            return message
    except (DecodeError, ValueError, OverflowError):
        pass
    raise Malformed(f"{what} is cut short or damaged")


def _converted(values: np.ndarray, dtype: str) -> np.ndarray:
    """Returns images as `dtype`: the game may compress them and the file not, or the reverse."""
    if values.dtype == dtype:
        return values
    return (values / 255 if dtype == "float32" else (255 * values.clip(0, 1)).round()).astype(dtype)


class Demonstrations:
    """The transitions of GAIL's `experts`, and those that are `cloned`. Either may be empty.

    Args:
        game_order: That of the game's images. The default for a demo only holds if it is the same.
    """

    def __init__(self, config: BehaviorConfig, spec: Spec, seed: int, game_order: ImageOrder):
        self._config, self._seed = config, seed
        loaded = functools.cache(functools.partial(load, spec=spec))  # Both may name one file.

        def transitions(block: Demonstrated) -> Arrays:
            order = block.demo_image_order
            is_known = order == game_order or "demo_image_order" in block.model_fields_set
            return loaded(block.demo_path, block.demo_pairing, order=order if is_known else None)

        blocks = config.reward_signals.gail, config.behavioral_cloning
        self.experts, self.cloned = (transitions(block) if block else {} for block in blocks)

    def for_modules(self, batch: Arrays, number: int) -> Arrays:
        """Returns a batch for the reward modules: the rows of `batch`, and as many expert rows."""
        read = OBSERVATIONS, NEXT_OBSERVATIONS, "actions", "dones", "rewards", VALID
        batch = without_padding({key: rows for key, rows in batch.items() if key.startswith(read)})
        if not self.experts:
            return batch
        draws = seeds.draws(len(batch["dones"]), self._seed, "expert", number)
        return batch | _taken(self.experts, draws % len(self.experts["dones"]))

    def cloning_pass(self, first: int, rate: Arrays) -> tuple[int, Draw]:
        """Returns how many updates a pass has, and draws their batches from number `first` on."""
        cloning, is_first = self._config.behavioral_cloning, self.cloned["is_first"]
        assert cloning
        length = self._config.network_settings.sequence_length
        rows, valid = cut(np.flatnonzero(is_first), len(is_first), length)
        wanted = cloning.batch_size or self._config.hyperparameters.batch_size
        count, size = len(rows), min(max(1, wanted // length), len(rows))
        order = seeds.generator(self._seed, "cloning", first).permutation(count)

        def draw(number: int) -> Arrays:
            chosen = order[(number - first) * size :][:size]
            padding = {VALID: valid[chosen].ravel()} if length > 1 else {}
            return _taken(self.cloned, rows[chosen].ravel()) | padding | rate

        return min(count // size, cloning.samples_per_update // (size * length) or count), draw


def _taken(transitions: Arrays, rows: np.ndarray) -> Arrays:
    unused = "rewards", "is_first"
    return {DEMO + key: values[rows] for key, values in transitions.items() if key not in unused}
