"""Turns what a program passes as observations and actions into the arrays of a graph."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dreamer_tf.deploy.serving import Input
from dreamer_tf.envs.faults.readings import flaw_in
from dreamer_tf.errors import NumericalFault, UsageError


def observed(
    observation: Any, inputs: Sequence[Input], ranks: Sequence[int]
) -> tuple[list[np.ndarray], tuple[int, ...]]:
    """Returns an array for each input, and their shared leading axes, `ranks` in number."""
    arrays: list[np.ndarray] = []
    leading: tuple[int, ...] | None = None
    needed = [i for i in inputs if i.default is None]
    for i in inputs:
        value = _entry(observation, i.key)
        if value is None and needed == [i] and not isinstance(observation, Mapping):
            value = observation
        if value is None and i.default is not None and leading is not None:
            value = np.full((*leading, *i.spec.shape), i.default)
        if value is None:
            keys = ", ".join(i.key for i in needed)
            raise UsageError(f"The observation lacks {i.key}. Give a dictionary with {keys}.")
        array, own = checked(f"The observation {i.key}", value, i.spec.shape, i.spec.dtype, ranks)
        if leading not in (None, own):
            raise UsageError(
                f"The observation {i.key} has the leading axes {own}, but {inputs[0].key} has "
                f"{leading}."
            )
        arrays.append(array)
        leading = own
    return arrays, leading or ()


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
