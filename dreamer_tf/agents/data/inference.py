"""The spaces of a run that has no task, and so only its data to go by."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiDiscrete

from dreamer_tf.agents.config import LoopConfig
from dreamer_tf.agents.data.checks import Rows
from dreamer_tf.agents.data.sources import Source
from dreamer_tf.agents.episode_files import RESERVED, field, key_of
from dreamer_tf.envs.actions import Actions
from dreamer_tf.envs.sensors import Sensor
from dreamer_tf.envs.spaces import Spaces
from dreamer_tf.errors import UsageError, suggestion

_MOST_CHOICES = 256


def inferred(
    config: LoopConfig, sources: Sequence[Source], say: Callable[[str], None]
) -> tuple[LoopConfig, Spaces]:
    """The spaces, and the settings with which any later task is seen and driven alike."""
    source = next((source for source in sources if source.spaces), sources[0])
    name = source.names[0]
    present = source.spaces.sensors if source.spaces else _keys_in(source, name)
    for key in config.observation_keys or ():
        if key not in present:
            hint = suggestion(key, present) or f" There are: {', '.join(present)}."
            raise UsageError(f"{name} has no observation {key}.{hint}")
    keys = sorted(config.observation_keys or present)
    rows = Rows(source, name, keys)
    if source.spaces:
        sensors, actions = {k: source.spaces.sensors[k] for k in keys}, source.spaces.actions
    else:
        sensors = {key: Sensor.of(key, _space_of(rows.arrays[field(key)])) for key in keys}
        actions = _actions_in(rows, sources, is_bounded=bool(config.action_bounds))
    sensors = _wanted(sensors, config, name, say)
    actions = actions.within(config.action_bounds) if config.action_bounds else actions

    changes: dict[str, object] = {"observation_keys": tuple(sensors)}
    if rows.recorded.action_repeat and config.action_repeat == 1:
        changes["action_repeat"] = rows.recorded.action_repeat
    changes["action_bounds"] = config.action_bounds or actions.bounds
    kind = "discrete actions" if actions.discrete else "actions"
    low, high = (_listed(side) for side in (actions.low, actions.high))
    say(f"The {kind} go from {low} to {high}.")
    return config.model_copy(update=changes), Spaces(sensors, actions)


def _keys_in(source: Source, name: str) -> list[str]:
    return [key_of(key) for key in source.keys(name) if key not in RESERVED]


def _space_of(rows: np.ndarray) -> Box:
    """Floats count as an image if they have a colour axis and lie within [0, 1]."""
    if rows.dtype == np.uint8:
        return Box(0, 255, rows.shape[1:], np.uint8)
    if rows.ndim > 3 and rows.dtype.kind == "f" and 0 <= rows.min() <= rows.max() <= 1:
        return Box(0, 1, rows.shape[1:])
    return Box(-np.inf, np.inf, rows.shape[1:])


def _wanted(
    sensors: Mapping[str, Sensor], config: LoopConfig, name: str, say: Callable[[str], None]
) -> dict[str, Sensor]:
    """Those that `--observation` asks for, with images at the size that the agent sees."""
    wanted = config.wanted_observation
    kinds = {key: "image" if s.kind == "image" else "state" for key, s in sensors.items()}
    for kind in ("image", "state") if wanted == "both" else filter(None, [wanted]):
        if kind not in kinds.values():
            raise UsageError(f"--observation {wanted} needs the {kind}, but {name} has none.")
    if not kinds:
        raise UsageError(f"{name} has no observation.")
    kept = {key: sensors[key] for key in kinds if wanted in (None, "both", kinds[key])}
    if images := {key: sensor for key, sensor in kept.items() if sensor.kind == "image"}:
        sides, notice = config.image_sides({image.raw_sides for image in images.values()})
        kept |= {key: dataclasses.replace(image, sides=sides) for key, image in images.items()}
        if notice:
            say(notice)
    return kept


def _actions_in(first: Rows, sources: Sequence[Source], is_bounded: bool) -> Actions:
    """The range of all recorded actions. Whole numbers are choices, unless the user gave bounds."""
    shape, is_whole = first.arrays["action"].shape[1:], True
    if is_bounded:
        return Actions.of(Box(-np.inf, np.inf, shape))
    ranges = []
    for source in sources:
        for name in source.names:
            if (rows := Rows(source, name, [])).recorded.is_stored:
                raise UsageError(
                    f"{name} is a run's episode, and without that run's checkpoint the units of "
                    "its actions are unknown. Give its --task, or its --action_bounds."
                )
            actions = rows.shaped("action", shape)[1:]
            is_whole &= actions.dtype.kind != "f"
            ranges += [actions.min(axis=0), actions.max(axis=0)]
    low, high = np.min(ranges, axis=0), np.max(ranges, axis=0)
    if not is_whole:
        return Actions.of(Box(np.asarray(low, np.float32), np.asarray(high, np.float32), shape))
    start = np.minimum(low.astype(int), 0)
    if (counts := high.astype(int) - start + 1).max() > _MOST_CHOICES:
        raise UsageError(
            f"The actions of {first.name} are whole numbers, but too many to be choices. If they "
            "are amounts, give --action_bounds."
        )
    return Actions.of(
        MultiDiscrete(counts, start=start) if shape else Discrete(counts, start=start)
    )


def _listed(bounds: Sequence[float | None]) -> str:
    return f"[{', '.join('no bound' if bound is None else f'{bound:.6g}' for bound in bounds)}]"
