"""Checks recorded observations and actions against a run's spec, and converts them for replay."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from dreamer_tf.envs.actions import Actions
from dreamer_tf.envs.spec import MASK, ObservationSpec, Spec
from dreamer_tf.replay.datasets.formats import BLOCK_BYTES, Frames
from dreamer_tf.replay.datasets.keys import NEXT
from dreamer_tf.replay.datasets.rows import Rows

_SLACK = 1e-3  # Of an action's radius, or of white: room for rounding, as to float16.


def observations(rows: Rows, key: str, observed: ObservationSpec) -> Iterator[np.ndarray]:
    """Checks an observation at once, and returns its rows as a run stores them, in blocks."""
    array, observed = _checked(rows, key, observed)
    following = _checked(rows, NEXT + key, observed)[0] if rows.has_next else None

    def prepared(raw: np.ndarray) -> np.ndarray:
        raw = raw.reshape(-1, *observed.shape)
        return observed.prepared(raw.astype(observed.dtype) if observed.is_image else raw)

    def stored(start: int, block: np.ndarray) -> np.ndarray:
        if rows.is_same_row and (ends := np.flatnonzero(rows.is_last[start:][: len(block)])).size:
            lasts = block[ends] if following is None else prepared(following[start + ends])
            return np.insert(block, ends + 1, lasts, axis=0)
        return block

    return (stored(start, prepared(raw)) for start, raw in _blocks(array))


def _blocks(array: Any) -> Iterator[tuple[int, np.ndarray]]:
    """Yields a few rows at a time, with the number of the first."""
    if isinstance(array, Frames):
        return enumerate(array.frames)
    size = max(1, BLOCK_BYTES // array[:1].nbytes)
    return ((start, array[start : start + size]) for start in range(0, len(array), size))


def _checked(rows: Rows, key: str, observed: ObservationSpec) -> tuple[Any, ObservationSpec]:
    """Returns an observation's checked array, and its spec with the size of the file's images."""
    given = rows.arrays[key].shape[1:]
    if observed.is_image and rows.format.origin == "stored":
        observed = ObservationSpec("image", observed.prepared_shape, "uint8", sides=observed.sides)
    elif observed.is_image and len(given) == len(observed.shape):  # Any size is resized.
        axis, shape = observed.height_axis, list(observed.shape)
        shape[axis : axis + 2] = given[axis : axis + 2]
        if math.prod(shape) == math.prod(given):
            observed = dataclasses.replace(observed, shape=tuple(shape))
    array = rows.shaped(key, observed.shape)
    if observed.kind == "categories":
        rows.require(key, *_choices(array, np.array(observed.starts), np.array(observed.counts)))
    if observed.is_image and not (array.dtype == np.uint8 and observed.white == 255):
        is_float = observed.dtype.startswith("float")
        if isinstance(array, Frames) or (array.dtype.kind == "f" and not is_float):
            raise rows.unfit(key, f"is {array.dtype}, but this run needs {observed.dtype} images")
        is_pixel = np.abs(array / observed.white - 0.5) <= 0.5 + _SLACK
        rows.require(key, is_pixel, f"is not a pixel value from 0 to {observed.white}")
    return array, observed


def actions(rows: Rows, spec: Spec, theirs: Actions, clip: float) -> tuple[np.ndarray, int]:
    """Returns each row's action as a vector, and how many were clipped.

    Args:
        theirs: The action space of the run that stored the rows, if one did.
    """
    ours = spec.actions
    if rows.format.origin == "stored":
        vectors = rows.shaped("action", (ours.size,))
        if ours.counts != theirs.counts:
            raise rows.unfit("action", "is of another kind than this run's actions")
        if ours.discrete or (ours.low, ours.high) == (theirs.low, theirs.high):
            return vectors, 0
        rows.arrays["action"] = theirs.columns(vectors)
    values = rows.shaped("action", ours.shape).reshape(rows.count, -1)
    centre, radius, low, _ = ours.scaling()
    count, room, is_idle = ours.continuous, radius * (1 + _SLACK) + 1e-7, ~rows.is_taken[:, None]

    def within(room: np.ndarray) -> np.ndarray:
        return ((values >= centre - room) & (values <= centre + room))[:, :count] | is_idle

    clipped = int(np.count_nonzero(~within(room).all(axis=1))) if clip else 0
    is_choice, problems = _choices(values[:, count:], low[count:], np.array(ours.counts))
    problems[:0] = [
        f"is outside the bounds of {middle - half:g} to {middle + half:g}. --dataset_clip "
        f"{2 * clip or 0.1:g} clips actions that exceed them by up to that share of the range"
        for middle, half in zip(centre[:count], radius, strict=False)
    ]
    is_valid = np.hstack([within(room + 2 * radius * clip), is_choice | is_idle])
    rows.require("action", is_valid, problems)
    vectors = np.concatenate([ours.as_vectors(block) for _, block in _blocks(values)])
    if spec.has_mask:
        mask = rows.shaped(MASK, (sum(ours.counts),))
        rows.require(MASK, (mask == 0) | (mask == 1), "is neither 0 nor 1")
        is_forbidden = vectors[:, count:] > (mask if rows.is_same_row else np.roll(mask, 1, axis=0))
        is_valid[:] = True
        is_valid[:, count:] = ~np.stack([x.any(axis=1) for x in ours.branches(is_forbidden)], 1)
        rows.require("action", is_valid | is_idle, f"{MASK} forbids")
    return vectors, clipped


def _choices(
    values: np.ndarray, starts: np.ndarray, counts: np.ndarray
) -> tuple[np.ndarray, list[str]]:
    """Returns whether each value is a valid index, and each entry's message for one that is not."""
    offsets = values.reshape(len(values), len(counts)) - starts
    ranges = zip(starts, starts + counts - 1, strict=True)
    problems = [f"is not a whole number from {first:g} to {last:g}" for first, last in ranges]
    return (offsets >= 0) & (offsets < counts) & (offsets % 1 == 0), problems
