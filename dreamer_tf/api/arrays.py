"""Checks the observations and actions that a user passes, and converts them to arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dreamer_tf.deploy.serving import Input, Serving
from dreamer_tf.envs.actions import Actions
from dreamer_tf.envs.faults.readings import flaw_in
from dreamer_tf.envs.spaces import at
from dreamer_tf.envs.spec import MASK
from dreamer_tf.errors import NumericalFault, UsageError


def observed(
    observation: Any, action_masks: Any, serving: Serving, ranks: Sequence[int]
) -> tuple[list[np.ndarray], tuple[int, ...]]:
    """Returns an array for each input, and their leading axes, whose number must be in `ranks`."""
    arrays: dict[str, np.ndarray] = {}
    leading: tuple[int, ...] | None = None
    mask, needed = serving.mask, [i for i in serving.inputs if i is not serving.mask]
    if action_masks is not None and not mask:
        raise UsageError(
            "This agent has learnt without an action mask, so it takes no action_masks."
        )
    for i in [*needed, mask] if mask else needed:
        value = _entry(observation, i.key)
        if i is mask:
            sources = (action_masks, value, _mask_in(observation))
            value = next((source for source in sources if source is not None), None)
            value = value if leading is None else _flat_mask(value, serving, leading)
        elif value is None and needed == [i] and not isinstance(observation, Mapping):
            value = observation
        if value is None:
            keys = ", ".join(i.key for i in needed or [i])
            raise UsageError(f"The observation lacks {i.key}. Give a dictionary with {keys}.")
        array, own = checked(f"The observation {i.key}", value, i.spec.shape, i.spec.dtype, ranks)
        if leading not in (None, own):
            raise UsageError(
                f"The observation {i.key} has the leading axes {own}, but {needed[0].key} has "
                f"{leading}."
            )
        arrays[i.key], leading = array, own
    return [arrays[i.key] for i in serving.inputs], leading or ()


def columns_of(given: Any, actions: Actions) -> np.ndarray:
    """Returns actions `[B, T, ...]` as one array, with the parts of a Dict or Tuple joined."""
    if not actions.parts:
        return checked("actions", given, actions.shape, actions.dtype, ranks=(2,))[0]
    columns = []
    try:
        for part in sorted(actions.parts, key=lambda part: part.column):
            what = f"actions{''.join(f'[{key!r}]' for key in part.path)}"
            array, leading = checked(what, at(given, part.path), part.shape, part.dtype, (2,))
            columns.append(array.reshape(*leading, part.size))
        return np.concatenate(columns, axis=2, dtype=actions.dtype)
    except (LookupError, TypeError, ValueError):
        raise UsageError(
            "actions should be nested as the environment's, with the same [batch, time] in each."
        ) from None


def checked(
    what: str, value: Any, shape: Sequence[int], dtype: str, ranks: Sequence[int]
) -> tuple[np.ndarray, tuple[int, ...]]:
    """Returns `value` as an array that ends in `shape`, and its leading axes."""
    try:
        array = np.asarray(value)
    except ValueError:
        raise UsageError(f"{what} has parts of unequal shapes.") from None
    rank = array.ndim - len(shape)
    if rank not in ranks or array.shape[rank:] != tuple(shape):
        forms = (", ".join([*("batch", "time")[:n], *map(str, shape)]) for n in ranks)
        wanted = " or ".join(f"[{form}]" for form in forms)
        raise UsageError(f"{what} has the shape {list(array.shape)}, but should have {wanted}.")
    if rank and not len(array):
        raise UsageError(f"{what} has no rows.")
    if array.dtype.kind in "biuf":
        with np.errstate(all="ignore"):  # What overflows is refused as not finite.
            converted = array.astype(dtype, copy=False)
        if converted.dtype.kind == "f" or np.array_equal(converted, array):
            return converted, array.shape[:rank]
    raise UsageError(f"{what} is {array.dtype}, with values that {dtype} cannot hold.")


def require_valid(valid: np.ndarray, task: str, given: Mapping[str, np.ndarray]) -> None:
    """Raises a `NumericalFault` for the first row that a graph has flagged, with its cause."""
    if not valid.all():
        row = int(np.argmin(valid))
        cause = flaw_in({what: rows[row] for what, rows in given.items()}) or (
            "a category does not exist, a mask allows nothing, or a network's output is not finite"
        )
        raise NumericalFault(f"Refused to {task}: in row {row}, {cause}.")


def by_label(inputs: Sequence[Input], arrays: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    return {f"the observation {i.key}": array for i, array in zip(inputs, arrays, strict=True)}


def _mask_in(observation: Any) -> Any:
    """Returns the mask at any depth of an observation, or None."""
    if isinstance(observation, Mapping):
        return observation.get(MASK, _mask_in(tuple(observation.values())))
    inner = map(_mask_in, observation) if isinstance(observation, tuple) else ()
    return next((mask for mask in inner if mask is not None), None)


def _flat_mask(given: Any, serving: Serving, leading: tuple[int, ...]) -> Any:
    """Converts masks to `[*leading, choices]`, from any form that an environment can give."""
    if given is None and not serving.needs_mask:
        return serving.actions.flat_mask(None, leading)
    if given is None:
        raise UsageError(
            "This agent obeys an action mask, but got none. Pass the environment's, as in "
            'action_masks=info["action_mask"] or action_masks=env.action_masks().'
        )
    is_by_branch = any(np.ndim(part) > len(leading) for part in tf.nest.flatten(given))
    if leading and (isinstance(given, list) or (isinstance(given, tuple) and not is_by_branch)):
        return [_flat_mask(row, serving, leading[1:]) for row in given]
    if isinstance(given, np.ndarray) and given.shape[: len(leading)] != leading:
        return given  # To be refused for its shape.
    return serving.actions.flat_mask(given, leading)


def _entry(observation: Any, key: str) -> Any:
    """Returns the entry of a flat key in dictionaries and tuples that may be nested, or None."""
    if isinstance(observation, tuple):
        observation = dict(enumerate(observation))
    for name, value in observation.items() if isinstance(observation, Mapping) else ():
        if str(name) == key:
            return value
        inner = key.removeprefix(f"{name}/")
        if inner != key and (found := _entry(value, inner)) is not None:
            return found
    return None
