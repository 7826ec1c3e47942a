"""Infers the spec of a run that has no task from its data."""

import dataclasses
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from dreamer_tf.envs.actions import Actions
from dreamer_tf.envs.spec import MASK, ObservationSpec, Spec
from dreamer_tf.errors import UsageError, suggestion
from dreamer_tf.replay.datasets.config import DatasetConfig
from dreamer_tf.replay.datasets.formats import File, Frames, listed
from dreamer_tf.replay.datasets.keys import Keys, joined
from dreamer_tf.replay.datasets.rows import Report, Rows, as_numbers

_MOST_CHOICES = 256
_EPOCH_SECONDS = 1e9  # The clock passed it in 2001.
_RISING = 0.8  # The share of its rows in which a clock does not fall back.
_FAR = 10  # Times as far from the median as all other actions.
_LONE = 3  # Outliers are isolated up to this count, or up to one in `_LONE_AMONG`.
_LONE_AMONG = 10_000
_LEAST_SPREAD = 20  # Rows that differ from the median. Fewer do not show an action's range.
_FAR_WITHOUT_SPREAD = 500  # Above a byte or an angle in degrees, and below an error code of 999.


def observations_in(
    file: File, keys: Keys, declared: Spec | None, config: DatasetConfig, say: Callable[[str], None]
) -> dict[str, ObservationSpec]:
    """Returns the observations that a source has `declared`, or else those of the first file."""
    asked, usual = config.observation_keys, declared.observations if declared else keys.inputs
    mask = [MASK] * (MASK in (usual if declared else keys.present))
    found = {}
    for key in sorted({*(asked or usual), *mask}):
        if declared and key not in usual:
            hint = suggestion(key, usual) or f" There are: {', '.join(usual)}."
            raise UsageError(f"{file.name} has no observation {key}.{hint}")
        if declared:
            found[key] = declared.observations[key]
            continue
        array = joined(file, keys.find(key))
        if isinstance(array, Frames) and config.wanted_observation == "state":
            continue  # Its video need not even be there.
        is_named = asked or key in config.dataset_keys or keys.format.has_our_names
        if is_named or _is_input(array, file.lines is not None):
            found[key] = ObservationSpec.from_gym(key, _space_of(array))
    return _wanted(found, config, file.name, say)


def _is_input(array: Any, is_text: bool) -> bool:
    """Whether an array can be an observation: it is neither text nor a timestamp."""
    if isinstance(array, Frames):
        return True
    if array.dtype.kind not in "biufO" or not (values := as_numbers(array).ravel()).size:
        return False
    if is_text or array.dtype == object:  # A few words among numbers are errors.
        words = sum(isinstance(x, str) and not re.search(r"\d", x) for x in array.flat)
        if np.count_nonzero(values == values) <= words:
            return False
    is_late = array.shape[:1] == values.shape and _EPOCH_SECONDS < values[0] < values[-1]
    return not (is_late and np.mean(values[1:] >= values[:-1]) > _RISING)


def _space_of(rows: Any) -> Box:
    """Infers an array's space. Floats are an image if they have a colour axis and lie in [0, 1]."""
    if rows.dtype == np.uint8:
        return Box(0, 255, rows.shape[1:], np.uint8)
    if rows.ndim > 3 and rows.dtype.kind == "f" and 0 <= rows.min() <= rows.max() <= 1:
        return Box(0, 1, rows.shape[1:])
    return Box(-np.inf, np.inf, rows.shape[1:])


def _wanted(
    found: Mapping[str, ObservationSpec],
    config: DatasetConfig,
    name: str,
    say: Callable[[str], None],
) -> dict[str, ObservationSpec]:
    """Returns the observations that `--observation` asks for, with images at the agent's size."""
    wanted = config.wanted_observation
    kinds = {key: "image" if s.is_image else "state" for key, s in found.items()}
    for kind in ("image", "state") if wanted == "both" else filter(None, [wanted]):
        if kind not in kinds.values():
            raise UsageError(f"--observation {wanted} needs the {kind}, but {name} has none.")
    if not kinds:
        raise UsageError(f"{name} has no observation.")
    kept = {key: found[key] for key in kinds if wanted in (None, "both", kinds[key]) or key == MASK}
    if images := {key: each for key, each in kept.items() if each.is_image}:
        sides, notice = config.image_sides({image.raw_sides for image in images.values()})
        kept |= {key: dataclasses.replace(image, sides=sides) for key, image in images.items()}
        if notice:
            say(notice)
    return kept


def actions_in(
    batches: Sequence[Rows], choices: int, say: Callable[[str], None], report: Report
) -> Actions:
    """Infers the action space. Whole numbers are discrete, and `choices` is the mask's length."""
    shape, name = batches[0].arrays["action"].shape[1:], batches[0].names[0]
    for rows in batches:
        if rows.format.origin == "stored":
            raise UsageError(
                f"{rows.names[0]} is a run's episode, and without that run's checkpoint the units "
                "of its actions are unknown. Give its --task, or its --action_bounds."
            )
    parts = [(rows, rows.shaped("action", shape).reshape(rows.count, -1)) for rows in batches]
    ranges, whole = [], []
    for entry in range(math.prod(shape)):
        values = np.concatenate([x[rows.is_taken, entry] for rows, x in parts])
        values = np.delete(values, _lone_far_actions(values, entry, batches, say, report))
        ranges.append((values.min(), values.max()) if values.size else (0, 0))
        whole += [entry] * (not (values % 1).any())
    low, high = np.transpose(ranges).reshape(2, *shape)
    if len(whole) < low.size or any(x.dtype.kind == "f" and not rows.is_text for rows, x in parts):
        if whole:
            say(
                f"The actions have only whole numbers in {listed('column', whole)}, but are read "
                "as continuous. If they are discrete, give the --task."
            )
        return Actions.from_gym(Box(np.asarray(low, "f4"), np.asarray(high, "f4"), shape))
    start = np.minimum(low.astype(int), 0)
    if (counts := high.astype(int) - start + 1).max() > _MOST_CHOICES:
        raise UsageError(
            f"The actions of {name} are whole numbers, but too many to be discrete. If they are "
            "continuous, give --action_bounds."
        )
    counts = np.maximum(counts, choices) if counts.size == 1 else counts
    return Actions.from_gym((MultiDiscrete if shape else Discrete)(counts, start=start))


def _lone_far_actions(
    values: np.ndarray,
    entry: int,
    batches: Sequence[Rows],
    say: Callable[[str], None],
    report: Report,
) -> list[int]:
    """Reports and returns the isolated outliers in `values`, one entry of every step's action."""
    if not (far := _far_from_the_rest(values.astype(np.float32, copy=False))).size:
        return []
    rest, is_lone = np.delete(values, far), len(far) <= max(_LONE, len(values) // _LONE_AMONG)
    taken = [np.flatnonzero(rows.is_taken) for rows in batches]
    edges = np.cumsum([0, *map(len, taken)])
    for step in far:
        batch = int(np.searchsorted(edges, step, "right")) - 1
        rows, row = batches[batch], taken[batch][step - edges[batch]]
        usual = f"far from the usual {rest.min():g} to {rest.max():g}"
        problem = f"{rows.cell('action', row, entry).rstrip(',')}, {usual}."
        if not is_lone:
            say(f"{problem} Since {len(far)} rows are that far, they are kept.")
            return []
        report(f"{problem} Correct it, or if it is real, give --action_bounds or a --task.")
        rows.is_taken[row] = False
    return far.tolist()


def _far_from_the_rest(values: np.ndarray) -> np.ndarray:
    """Returns the sorted indices of the few `values` that lie beyond a wide gap, if any.

    A value that is not much larger than the others in magnitude never counts: that is how a
    saturated action backs off.
    """
    distances = np.abs(values - np.median(values))
    order = np.argsort(-distances)
    ranked, most = distances[order], min(max(_LONE, len(values) // 100), len(values) // 10)
    least = 0
    if np.count_nonzero(distances) < most + _LEAST_SPREAD:  # Sparse, or a very short log.
        most, least = min(most, 1), _FAR_WITHOUT_SPREAD
    gaps = np.flatnonzero(ranked[:most] > np.maximum(_FAR * ranked[1 : most + 1], least))
    far, rest = np.split(order, [gaps[0] + 1 if gaps.size else 0])
    return np.sort(far[np.abs(values[far]) > 2 * np.abs(values[rest]).max()])
