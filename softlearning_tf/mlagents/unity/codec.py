"""Between messages and behaviours, entries and actions. What cannot be used is `Malformed`."""

import math
from typing import Any

import numpy as np

from softlearning_tf.mlagents.behavior import Behavior, Entry, ObservationSpec
from softlearning_tf.mlagents.config import ImageOrder
from softlearning_tf.mlagents.unity import images
from softlearning_tf.mlagents.unity.messages import Malformed

MOST_ENTRIES = 2**24  # Of one agent's observations together.
MOST_ACTIONS = 2**16
_GOAL = 1
_ENTITIES = [4, 1]  # As dimension properties: of variable size, and of none.


def behavior_of(brain: Any, info: Any, order: ImageOrder) -> Behavior:
    """Observations are described only by an agent's report."""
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
    sensors = tuple(_sensor_of(observation, order) for observation in info.observations)
    entries = sum(math.prod(sensor.shape) for sensor in sensors)
    if not 0 < entries <= MOST_ENTRIES:
        raise Malformed(f"an agent observes {entries:,} numbers, not from 1 to {MOST_ENTRIES:,}")
    return Behavior(sensors, continuous, branches)


def entry_of(info: Any, behavior: Behavior, order: ImageOrder) -> Entry:
    if len(info.observations) != len(behavior.sensors):
        raise Malformed("the number of observations changes")
    pairs = zip(info.observations, behavior.sensors, strict=True)
    observations = [_values_of(observation, sensor, order) for observation, sensor in pairs]
    allowed = np.ones(sum(behavior.branches), bool)
    if info.forbidden and behavior.branches:
        if len(info.forbidden) != len(allowed):
            raise Malformed(f"a mask has {len(info.forbidden)} entries, for {len(allowed)} actions")
        allowed = ~np.array(info.forbidden, bool)
    reward = info.reward + info.group_reward
    ending = info.done, info.interrupted
    return Entry(
        info.id, observations, reward, *ending, allowed, info.group_reward, group=info.group
    )


def action_of(message: Any, behavior: Behavior) -> np.ndarray | None:
    """The message's action, or None if it is empty."""
    values, choices = list(message.continuous), list(message.discrete)
    if not (values or choices):
        old = list(message.old_actions)
        if not old:
            return None
        values, choices = old[: behavior.continuous], old[behavior.continuous :]
    if (len(values), len(choices)) != (behavior.continuous, len(behavior.branches)):
        raise Malformed("an action has the wrong size")
    if any(choice not in range(n) for choice, n in zip(choices, behavior.branches, strict=True)):
        raise Malformed(f"the action {choices} is not among the branches {list(behavior.branches)}")
    return behavior.flat_action(values, choices)


def write_action(action: np.ndarray, behavior: Behavior, message: Any) -> None:
    values, choices = action[: behavior.continuous].tolist(), behavior.choices(action)
    message.continuous.extend(values)
    message.discrete.extend(choices)
    message.old_actions.extend([*values, *choices])


def write_entry(entry: Entry, behavior: Behavior, info: Any) -> None:
    info.id, info.reward, info.group_reward = entry.agent, entry.own_reward, entry.group_reward
    info.done, info.interrupted = entry.done, entry.interrupted
    info.forbidden.extend((~entry.allowed).tolist())
    for values, sensor in zip(entry.observations, behavior.sensors, strict=True):
        observation = info.observations.add(type=_GOAL * sensor.is_goal)
        if sensor.is_image:
            images.encode(values, observation)
        else:
            observation.shape.extend(values.shape)
            observation.dimension_properties.extend(_ENTITIES if values.ndim == 2 else [])
            observation.floats.data.extend(values.ravel().tolist())


def _sensor_of(observation: Any, order: ImageOrder) -> ObservationSpec:
    shape, is_goal = tuple(observation.shape), observation.type == _GOAL
    if len(shape) == 2 and min(shape) > 0:
        if list(observation.dimension_properties) != _ENTITIES:
            raise Malformed(
                f"an observation {list(shape)} is not of variable length, as a buffer is"
            )
        return ObservationSpec(shape, "float32", is_goal)
    if len(shape) == 3 and min(shape) > 0:
        dtype = "uint8" if observation.compression else "float32"
        return ObservationSpec(images.shape_of(observation, order), dtype, is_goal)
    if len(shape) != 1 or shape[0] < 0:
        raise Malformed(f"an observation has the shape {list(shape[:9])}")
    return ObservationSpec(shape, "float32", is_goal)


def _values_of(observation: Any, sensor: ObservationSpec, order: ImageOrder) -> np.ndarray:
    if sensor.dtype == "uint8":
        return images.decode(observation, sensor.shape)
    values = np.array(observation.floats.data, np.float32)
    if values.size != math.prod(sensor.shape):
        raise Malformed(f"an observation {list(sensor.shape)} has {values.size} numbers")
    if sensor.is_image:
        return images.uncompressed(values, sensor.shape, order)
    return values.reshape(sensor.shape)
