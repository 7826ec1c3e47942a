"""Checks a recorded episode against a run's spaces, and makes it the rows that a run stores."""

import dataclasses
import math

import numpy as np

from dreamer_tf.agents.data.sources import Recorded, Source
from dreamer_tf.agents.episode_files import Episode, field
from dreamer_tf.envs.actions import Actions
from dreamer_tf.envs.sensors import Sensor
from dreamer_tf.envs.spaces import Spaces
from dreamer_tf.errors import UsageError, suggestion

_SLACK = 1e-3  # Of an action's radius, or of white: room for rounding, as to float16.
_LAYOUT = "Row t holds an observation with the action and the reward that led to it"


class Rows:
    """The named arrays of one episode: finite numbers, all with as many rows.

    Args:
        keys: Observations, which a file may call by their key or their field.
    """

    def __init__(self, source: Source, name: str, keys: list[str]) -> None:
        self.name, present = name, source.keys(name)
        self._names = {field(k): field(k) if field(k) in present else k for k in keys}
        ending = [key for key in ("discount", "is_terminal") if key in present][:1]
        self._names |= {key: key for key in ("action", "reward", *ending)}
        for key in self._names.values():
            if key not in present:
                hint = suggestion(key, present) or f" It has {', '.join(present) or 'nothing'}."
                raise UsageError(f"{name} lacks the key {key}.{hint}")
        self.recorded: Recorded = source.read(name, self._names.values())
        self.arrays = {key: self.recorded.arrays[known] for key, known in self._names.items()}
        for key, array in self.arrays.items():
            if array.dtype.kind not in "biuf" or not (array.ndim and array.size):
                raise self.flaw(key, f"should be rows of numbers, but is {_described(array)}")
        self.count = len(self.arrays["reward"])
        for key, array in self.arrays.items():
            if len(array) != self.count:
                problem = f"has {len(array)} rows, but reward has {self.count}"
                raise self.flaw(key, f"{problem}. {_LAYOUT}, and row 0 zeros for both")
            if array.dtype.kind == "f":
                self.require(key, np.abs(array) <= np.finfo(np.float32).max, "is not finite")
        if self.count < 2:
            raise UsageError(f"{name} has no step, since that takes two rows.")

    def flaw(self, key: str, problem: str) -> UsageError:
        return UsageError(f"In {self.name}, {self._names[key]} {problem}.")

    def require(self, key: str, is_sound: np.ndarray, problem: str) -> None:
        """`is_sound` has a flag for each entry of the array."""
        if not is_sound.all():
            values = self.arrays[key].reshape(self.count, -1)
            row, entry = divmod(int(np.argmin(is_sound)), values.shape[1])
            place = f"row {row}" + (f", entry {entry}," if values.shape[1] > 1 else "")
            raise self.flaw(key, f"has {values[row, entry]:g} in {place} which {problem}")

    def shaped(self, key: str, shape: tuple[int, ...]) -> np.ndarray:
        """Axes of length 1 do not matter."""
        array = self.arrays[key]
        if [n for n in array.shape[1:] if n != 1] != [n for n in shape if n != 1]:
            problem = f"has rows of the shape {array.shape[1:]}, but this run needs {shape}"
            raise self.flaw(key, problem)
        return array.reshape(self.count, *shape)


def checked(source: Source, name: str, spaces: Spaces, action_repeat: int) -> Episode:
    """Raises a `UsageError` that names the file, the key and the row of the first flaw."""
    rows = Rows(source, name, list(spaces.sensors))
    if (repeat := rows.recorded.action_repeat) not in (None, action_repeat):
        raise UsageError(
            f"{name} was recorded with --action_repeat {repeat}, but this run has {action_repeat}."
        )
    episode = {field(k): _observations(rows, field(k), s) for k, s in spaces.sensors.items()}
    for key in () if rows.recorded.is_stored else ("action", "reward"):
        is_sound = np.ones(rows.arrays[key].shape, bool)
        is_sound[0] = rows.arrays[key][0] == 0
        rows.require(key, is_sound, f"should be 0. {_LAYOUT}")
    theirs = source.spaces.actions if source.spaces else spaces.actions
    return episode | {
        "action": _actions(rows, spaces.actions, theirs),
        "reward": rows.shaped("reward", ()).astype(np.float32),
        "discount": _discounts(rows),
    }


def _observations(rows: Rows, key: str, sensor: Sensor) -> np.ndarray:
    array = rows.arrays[key]
    if sensor.kind == "image" and rows.recorded.is_stored:
        sensor = Sensor("image", sensor.prepared_shape, "uint8", sides=sensor.sides)
    elif sensor.kind == "image" and array.ndim == len(sensor.shape) + 1:  # Any size is resized.
        axis, shape = sensor.height_axis, list(sensor.shape)
        shape[axis : axis + 2] = array.shape[axis + 1 : axis + 3]
        if math.prod(shape) == math.prod(array.shape[1:]):
            sensor = dataclasses.replace(sensor, shape=tuple(shape))
    array = rows.shaped(key, sensor.shape)
    if sensor.kind == "categories":
        _require_choices(rows, key, np.array(sensor.starts), np.array(sensor.counts))
    if sensor.kind == "image" and not (array.dtype == np.uint8 and sensor.white == 255):
        if array.dtype.kind == "f" and not sensor.dtype.startswith("float"):
            raise rows.flaw(key, f"is {array.dtype}, but this run needs {sensor.dtype} images")
        is_pixel = np.abs(array / sensor.white - 0.5) <= 0.5 + _SLACK
        rows.require(key, is_pixel, f"is no pixel from 0 to {sensor.white}")
    return sensor.prepared(array.astype(sensor.dtype) if sensor.kind == "image" else array)


def _actions(rows: Rows, ours: Actions, theirs: Actions) -> np.ndarray:
    """`theirs` are those of the run that stored the episode."""
    if rows.recorded.is_stored:
        vectors = rows.shaped("action", (ours.size,)).astype(np.float32)
        if ours.counts != theirs.counts:
            raise rows.flaw("action", "is of another kind than this run's actions")
        if ours.discrete or (ours.low, ours.high) == (theirs.low, theirs.high):
            return vectors
        rows.arrays["action"] = theirs.in_units(vectors).reshape(rows.count, *ours.shape)
    values = rows.shaped("action", ours.shape)
    centre, radius, low, _ = ours.scaling()
    if ours.discrete:
        _require_choices(rows, "action", low, np.array(ours.counts), first=1)
    else:
        is_within = np.abs(values.reshape(rows.count, -1) - centre) <= radius * (1 + _SLACK) + 1e-7
        is_within[0] = True
        entry = int(np.argmin(is_within)) % ours.size
        bounds = f"{centre[entry] - radius[entry]:g} to {centre[entry] + radius[entry]:g}"
        rows.require("action", is_within, f"is outside the bounds of {bounds}")
    vectors = ours.as_vectors(values)
    vectors[0] = 0
    return vectors


def _require_choices(
    rows: Rows, key: str, starts: np.ndarray, counts: np.ndarray, first: int = 0
) -> None:
    offsets = rows.arrays[key].reshape(rows.count, -1) - starts
    is_choice = (offsets >= 0) & (offsets < counts) & (offsets % 1 == 0)
    is_choice[:first] = True
    entry = int(np.argmin(is_choice)) % len(counts)
    last = starts[entry] + counts[entry] - 1
    rows.require(key, is_choice, f"is no whole number from {starts[entry]:g} to {last:g}")


def _discounts(rows: Rows) -> np.ndarray:
    """1 if the file has none. A time limit is no end, so that suits a task that never ends."""
    key = next((key for key in ("discount", "is_terminal") if key in rows.arrays), None)
    if not key:
        return np.ones(rows.count, np.float32)
    values = rows.shaped(key, ()).astype(np.float32)
    rows.require(key, (values >= 0) & (values <= 1), "is not from 0 to 1")
    discounts = values if key == "discount" else 1 - values
    if not rows.recorded.is_stored:
        discounts[0] = 1
        is_sound = np.append(discounts[:-1] > 0, True)
        rows.require(key, is_sound, "ends the episode before its last row. Give each its own file")
    return discounts


def _described(array: np.ndarray) -> str:
    return f"of the type {array.dtype} and the shape {array.shape}"
