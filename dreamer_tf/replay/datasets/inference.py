"""Infers the spec of a run that has no task from its data."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from dreamer_tf.envs.actions import Actions
from dreamer_tf.envs.config import TaskConfig
from dreamer_tf.envs.spec import ObservationSpec, Spec
from dreamer_tf.errors import UsageError, suggestion
from dreamer_tf.replay.datasets.checks import Rows, role_of
from dreamer_tf.replay.datasets.sources import Source, files_of
from dreamer_tf.replay.episode_files import RESERVED, field, key_of

Config = TypeVar("Config", bound=TaskConfig)

_MOST_CHOICES = 256
_EPOCH_SECONDS = 1e9  # The clock passed it in 2001.
_FAR = 10  # Times as far from the median as all other actions.
_LONE = 3  # So many rows are still alone, and so is one in `_LONE_AMONG`.
_LONE_AMONG = 10_000
_LEAST_SPREAD = 20  # Rows that differ from the median. Fewer do not show an action's range.
_FAR_WITHOUT_SPREAD = 500  # Above a byte or an angle in degrees, and below an error code of 999.


def inferred(
    config: Config, sources: Sequence[Source], say: Callable[[str], None]
) -> tuple[Config, Spec]:
    """Returns the settings under which a later task would match the data, and the data's spec."""
    source = next((source for source in sources if source.spec), sources[0])
    name = source.names[0]
    in_file = (key_of(key) for key in source.keys(name) if key not in RESERVED)
    present = list(source.spec.observations if source.spec else in_file)
    for key in config.observation_keys or ():
        if key not in present:
            hint = suggestion(key, present) or f" There are: {', '.join(present)}."
            raise UsageError(f"{name} has no observation {key}.{hint}")
    keys = sorted(config.observation_keys or present)
    if not config.observation_keys and source.read(name, ()).is_plain:
        keys = _unasked_inputs(source, name, keys, say)
    rows = Rows(source, name, keys)
    if source.spec:
        found, actions = {k: source.spec.observations[k] for k in keys}, source.spec.actions
    else:
        found = {
            key: ObservationSpec.from_gym(key, _space_of(rows.arrays[field(key)])) for key in keys
        }
        unbounded = Actions.from_gym(Box(-np.inf, np.inf, rows.arrays["action"].shape[1:]))
        actions = unbounded if config.action_bounds else _actions_in(sources, rows, keys, say)
    found = _wanted(found, config, name, say)
    actions = actions.within(config.action_bounds) if config.action_bounds else actions

    changes: dict[str, object] = {"observation_keys": tuple(found)}
    if rows.recorded.action_repeat and config.action_repeat == 1:
        changes["action_repeat"] = rows.recorded.action_repeat
    changes["action_bounds"] = config.action_bounds or actions.bounds
    kind = "discrete actions" if actions.discrete else "actions"
    low, high = (_listed(side) for side in (actions.low, actions.high))
    say(f"The {kind} go from {low} to {high}.")
    return config.model_copy(update=changes), Spec(found, actions)


def _unasked_inputs(
    source: Source, name: str, keys: Sequence[str], say: Callable[[str], None]
) -> list[str]:
    """The keys of a plain file, without those that no robot could supply when it acts."""
    rows = Rows(source, name, ordinary := [key for key in keys if not role_of(key)])
    inputs = [key for key in ordinary if not _is_clock(rows.arrays[field(key)][rows.episodes[0]])]
    if others := [key for key in keys if key not in (*inputs, *rows.boundaries)]:
        say(f"Not taken as observations: {', '.join(others)}. --observation_keys can name them.")
    return inputs


def _is_clock(rows: np.ndarray) -> bool:
    """Whether an array counts up from the Unix epoch, as a timestamp of any name does."""
    times = rows.ravel()
    is_late = times.size == len(rows) and _EPOCH_SECONDS < times[0] < times[-1]
    return bool(is_late and (times[1:] >= times[:-1]).all())


def _space_of(rows: np.ndarray) -> Box:
    """An array's space. Floats are an image if they have a colour axis and lie in [0, 1]."""
    if rows.dtype == np.uint8:
        return Box(0, 255, rows.shape[1:], np.uint8)
    if rows.ndim > 3 and rows.dtype.kind == "f" and 0 <= rows.min() <= rows.max() <= 1:
        return Box(0, 1, rows.shape[1:])
    return Box(-np.inf, np.inf, rows.shape[1:])


def _wanted(
    found: Mapping[str, ObservationSpec], config: TaskConfig, name: str, say: Callable[[str], None]
) -> dict[str, ObservationSpec]:
    """The observations that `--observation` asks for, with images at the agent's size."""
    wanted = config.wanted_observation
    kinds = {key: "image" if s.is_image else "state" for key, s in found.items()}
    for kind in ("image", "state") if wanted == "both" else filter(None, [wanted]):
        if kind not in kinds.values():
            raise UsageError(f"--observation {wanted} needs the {kind}, but {name} has none.")
    if not kinds:
        raise UsageError(f"{name} has no observation.")
    kept = {key: found[key] for key in kinds if wanted in (None, "both", kinds[key])}
    if images := {key: each for key, each in kept.items() if each.is_image}:
        sides, notice = config.image_sides({image.raw_sides for image in images.values()})
        kept |= {key: dataclasses.replace(image, sides=sides) for key, image in images.items()}
        if notice:
            say(notice)
    return kept


def _actions_in(
    sources: Sequence[Source], first: Rows, keys: Sequence[str], say: Callable[[str], None]
) -> Actions:
    """The range of all recorded actions, in the shape of the `first`. Whole numbers are choices."""
    shape = first.arrays["action"].shape[1:]
    taken, row_numbers = [], {}
    for source, name in files_of(sources):
        if (rows := Rows(source, name, keys, reads_keys=False)).recorded.is_stored:
            raise UsageError(
                f"{name} is a run's episode, and without that run's checkpoint the units of "
                "its actions are unknown. Give its --task, or its --action_bounds."
            )
        taken.append(rows.shaped("action", shape)[~rows.is_first])
        row_numbers[name] = np.flatnonzero(~rows.is_first)
    actions = np.concatenate(taken)
    _check_far_actions(actions.reshape(len(actions), -1), row_numbers, say)
    low, high = actions.min(axis=0), actions.max(axis=0)
    if any(part.dtype.kind == "f" for part in taken):
        low, high = np.asarray(low, np.float32), np.asarray(high, np.float32)
        return Actions.from_gym(Box(low, high, shape))
    start = np.minimum(low.astype(int), 0)
    if (counts := high.astype(int) - start + 1).max() > _MOST_CHOICES:
        raise UsageError(
            f"The actions of {first.name} are whole numbers, but too many to be choices. If they "
            "are amounts, give --action_bounds."
        )
    return Actions.from_gym((MultiDiscrete if shape else Discrete)(counts, start=start))


def _check_far_actions(
    actions: np.ndarray, row_numbers: Mapping[str, np.ndarray], say: Callable[[str], None]
) -> None:
    """Refuses a lone far value in `actions` `[N, entries]`, which are those rows of those files."""
    for entry, values in enumerate(actions.T):
        if not (far := _far_from_the_rest(values.astype(float))).size:
            continue
        places = ((name, row) for name, rows in row_numbers.items() for row in rows)
        (name, row), rest = next(itertools.islice(places, far[0], None)), np.delete(values, far)
        place = f"row {row}" + f", entry {entry}" * (actions.shape[1] > 1)
        problem = (
            f"In {name}, action has {values[far[0]]:g} in {place}, far from the usual "
            f"{rest.min():g} to {rest.max():g}."
        )
        if len(far) <= max(_LONE, len(values) // _LONE_AMONG):
            raise UsageError(
                f"{problem} Correct it, or if it is real, give --action_bounds or a --task."
            )
        say(f"{problem} Since {len(far)} rows are that far, they count as real.")


def _far_from_the_rest(values: np.ndarray) -> np.ndarray:
    """The indices, in order, of the few `values` that a wide gap parts from all others, if any.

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


def _listed(bounds: Sequence[float | None]) -> str:
    return f"[{', '.join('no bound' if bound is None else f'{bound:.6g}' for bound in bounds)}]"
