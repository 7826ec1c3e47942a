"""Converts between Unity's messages and specs, steps and actions.

On the wire, an image is uncompressed, or RGB PNG files back to back.
"""

import io
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, PngImagePlugin

from dreamer_tf.envs.actions import Actions
from dreamer_tf.envs.spec import ObservationSpec, Spec
from dreamer_tf.envs.steps import Steps
from softlearning_tf.mlagents.config import ImageOrder
from softlearning_tf.mlagents.games import AGENT_ID, sensor, spec_of
from softlearning_tf.mlagents.groups import GROUP, GROUP_REWARD
from softlearning_tf.mlagents.rows import MASKS
from softlearning_tf.mlagents.unity.messages import Malformed

MOST_ENTRIES = 2**24  # Of one agent's observations together.
MOST_ACTIONS = 2**16
_GOAL = 1
_ENTITIES = [4, 1]  # As dimension properties: of variable size, and of none.
_BETWEEN_PNGS = re.compile(rb"(?<=IEND\xaeB`\x82)(?=\x89PNG)")
_CHANNELS_FIRST, _CHANNELS_LAST = [1, 2, 2], [2, 2, 1]  # As dimension properties.
_DAMAGE = (OSError, SyntaxError, ValueError, EOFError)


def read_spec(brain: Any, info: Any, order: ImageOrder) -> Spec:
    """Describes a behaviour. Only an agent's report, `info`, tells its observations."""
    continuous, branches = brain.actions.continuous, tuple(brain.actions.branches)
    if not (continuous or branches):
        old = tuple(brain.old_sizes)
        continuous, branches = (sum(old[:1]), ()) if brain.old_is_continuous else (0, old)
    sizes = [continuous + 1, *branches]
    if min(sizes) < 1 or not 1 < sum(sizes) <= MOST_ACTIONS + 1:
        raise Malformed(
            f"it has {continuous} continuous actions and the branches {list(branches[:20])}, but "
            f"there must be from 1 to {MOST_ACTIONS:,} in all"
        )
    sensors = [_sensor_of(observation, order) for observation in info.observations]
    entries = sum(math.prod(each.shape) for each in sensors)
    if not 0 < entries <= MOST_ENTRIES:
        raise Malformed(f"an agent observes {entries:,} numbers, not from 1 to {MOST_ENTRIES:,}")
    return spec_of(sensors, Actions.from_sizes(continuous, branches))


def read_steps(infos: Sequence[Any], spec: Spec, order: ImageOrder) -> Steps:
    """Returns a row for each of the agents' reports. Its reward includes the group's."""
    choices = sum(spec.actions.counts)
    mask = np.ones((len(infos), choices), bool)
    for row, info in enumerate(infos):
        if len(info.observations) != len(spec.observations):
            raise Malformed("the number of observations changes")
        if info.forbidden and choices:
            if len(info.forbidden) != choices:
                raise Malformed(f"a mask has {len(info.forbidden)} entries, for {choices} actions")
            mask[row] = np.logical_not(info.forbidden)
    observation = {
        key: np.array([_values_of(info.observations[int(key)], each, order) for info in infos])
        for key, each in spec.observations.items()
    }
    fields = ((x.id, x.group, x.reward, x.group_reward, x.done, x.interrupted) for x in infos)
    ids, groups, own, shared, done, interrupted = map(np.array, zip(*fields, strict=True))
    is_terminal = done & ~interrupted
    ending = {"is_last": done, "is_terminal": is_terminal, "discount": 1.0 - is_terminal}
    extras = {GROUP: groups, GROUP_REWARD: shared, MASKS: mask}
    with np.errstate(invalid="ignore"):  # A reward that is not finite is named later.
        return Steps.of(ids, observation, reward=own + shared, extras=extras, **ending)


def read_action(message: Any, actions: Actions) -> np.ndarray | None:
    """Returns the message's action as a vector, or None if it is empty."""
    values, choices, counts = list(message.continuous), list(message.discrete), actions.counts
    if not (values or choices):
        if not (old := list(message.old_actions)):
            return None
        values, choices = old[: actions.continuous], old[actions.continuous :]
    if (len(values), len(choices)) != (actions.continuous, len(counts)):
        raise Malformed("an action has the wrong size")
    if any(choice not in range(n) for choice, n in zip(choices, counts, strict=True)):
        raise Malformed(f"the action {choices} is not among the branches {list(counts)}")
    one_hots = (np.arange(n) == choice for choice, n in zip(choices, counts, strict=True))
    return np.concatenate([values, *one_hots]).astype(np.float32)


def action_messages(vectors: np.ndarray, actions: Actions) -> list[dict[str, Any]]:
    """Returns the fields of an `Action` message for each of `vectors` `[N, A]`."""
    values = vectors[:, : actions.continuous].tolist()
    choices = [branch.argmax(axis=1).tolist() for branch in actions.branches(vectors)]
    return [
        {"continuous": continuous, "discrete": discrete, "old_actions": continuous + discrete}
        for continuous, *discrete in zip(values, *choices, strict=True)
    ]


def write_step(steps: Steps, row: int, spec: Spec, info: Any) -> None:
    """Fills in an agent's report, `info`, from one row."""
    shared = steps.extras[GROUP_REWARD][row]
    info.id, info.group_reward = steps.extras[AGENT_ID][row], shared
    info.reward, info.done = steps.reward[row] - shared, bool(steps.is_last[row])
    info.interrupted = info.done and not steps.is_terminal[row]
    info.forbidden.extend((~steps.extras[MASKS][row]).tolist())
    for key, each in spec.observations.items():
        observation = info.observations.add(type=_GOAL * each.is_goal)
        values = steps.observation[key][row]
        if each.is_image:
            _encode(values, observation)
        else:
            observation.shape.extend(values.shape)
            observation.dimension_properties.extend(_ENTITIES if values.ndim == 2 else [])
            observation.floats.data.extend(values.ravel().tolist())


def _sensor_of(observation: Any, order: ImageOrder) -> ObservationSpec:
    shape, is_goal = tuple(observation.shape), observation.type == _GOAL
    if len(shape) == 3 and min(shape) > 0:
        dtype = "uint8" if observation.compression else "float32"
        return sensor(_image_shape(observation, order), dtype, is_goal)
    if len(shape) == 2 and min(shape) > 0:
        if list(observation.dimension_properties) != _ENTITIES:
            raise Malformed(
                f"an observation {list(shape)} is not of variable length, as a buffer is"
            )
    elif len(shape) != 1 or shape[0] < 0:
        raise Malformed(f"an observation has the shape {list(shape[:9])}")
    return sensor(shape, is_goal=is_goal)


def _values_of(observation: Any, spec: ObservationSpec, order: ImageOrder) -> np.ndarray:
    if spec.dtype == "uint8":
        return _decoded(observation, spec.shape)
    values = np.array(observation.floats.data, np.float32)
    if values.size != math.prod(spec.shape):
        raise Malformed(f"an observation {list(spec.shape)} has {values.size} numbers")
    if spec.is_image and order == "channels_first":
        planes = values.reshape(spec.shape[-1], *spec.shape[:-1])
        return np.ascontiguousarray(np.moveaxis(planes, 0, -1))
    return values.reshape(spec.shape)


def _image_shape(observation: Any, order: ImageOrder) -> tuple[int, int, int]:
    """Returns `[H, W, C]`. Releases before 1.0 declare that order, and later ones `[C, H, W]`."""
    first, middle, last = observation.shape
    properties = list(observation.dimension_properties)
    if order == "channels_first" and properties != _CHANNELS_LAST:
        channels_first = True
    elif properties in (_CHANNELS_FIRST, _CHANNELS_LAST):
        channels_first = properties == _CHANNELS_FIRST
    elif observation.compression:
        channels_first = _opened(observation.png).size != (middle, first)
    else:
        channels_first = first < last
    return (middle, last, first) if channels_first else (first, middle, last)


def _decoded(observation: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Returns uint8 pixels of that `shape`. No PNG is decoded unless its header fits."""
    height, width, channels = shape
    files, mapping = _BETWEEN_PNGS.split(observation.png), np.array(observation.channel_mapping)
    if not len(mapping):
        files = files[: -(-channels // 3)]
        mapping = np.zeros(3, int) if channels == 1 else np.arange(3 * len(files))
        mapping[channels:] = -1 if channels > 1 else 0
    fits = len(mapping) == 3 * len(files) <= 3 * channels
    if not fits or set(mapping.tolist()) - {-1} != set(range(channels)):
        raise Malformed(f"an image of {channels} channels does not fit its {len(files)} PNGs")
    planes = np.concatenate([_pixels(file, (width, height)) for file in files], axis=2)
    if np.array_equal(mapping[mapping >= 0], np.arange(channels)):
        return planes[..., mapping >= 0]
    means = [planes[..., mapping == channel].mean(axis=2) for channel in range(channels)]
    return np.stack(means, axis=2).round().astype(np.uint8)


def _encode(image: np.ndarray, observation: Any) -> None:
    """Fills in `observation` as Release 21 does."""
    height, width, channels = image.shape
    observation.shape.extend([channels, height, width])
    observation.dimension_properties.extend(_CHANNELS_FIRST)
    if image.dtype != np.uint8:
        observation.floats.data.extend(image.ravel().tolist())
        return
    spare, files = -channels % 3, io.BytesIO()
    padded = np.pad(image, [(0, 0), (0, 0), (0, spare)])
    for planes in np.split(padded, padded.shape[2] // 3, axis=2):
        Image.fromarray(planes).save(files, "PNG")
    observation.compression, observation.png = 1, files.getvalue()
    observation.channel_mapping.extend([*range(channels), *[-1] * spare])


def _opened(file: bytes) -> Image.Image:
    try:
        return PngImagePlugin.PngImageFile(io.BytesIO(file))
    except _DAMAGE as error:
        raise Malformed(f"a PNG is damaged ({error})") from None


def _pixels(file: bytes, size: tuple[int, int]) -> np.ndarray:
    image = _opened(file)
    if image.size != size:
        raise Malformed("a PNG is {}×{}, in an observation of {}×{}".format(*image.size, *size))
    try:
        return np.asarray(image.convert("RGB"))
    except _DAMAGE as error:
        raise Malformed(f"a PNG is damaged ({error})") from None
