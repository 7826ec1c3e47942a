"""The settings that choose an environment and its observations."""

import contextlib
import json
from collections.abc import Mapping, Set
from typing import Annotated, Any, Literal

import numpy as np
import pydantic

from dreamer_tf.envs.images import DEFAULT_SIDES, Sides
from dreamer_tf.settings.files import parse_json
from dreamer_tf.settings.schema import Settings, Size, Tag

ObservationKind = Literal["image", "state", "both"]
NO_TASK = "none"  # Of a run that learns from recorded data, and opens no simulator.
_MOST_LEVELS = 10  # So that the files which hold them stay within their own limit.


def _json_object(value: Any) -> Any:
    advice = """it should be a JSON object, in shell quotes, as in '{"g": 9.8}'"""
    try:
        options = parse_json(value) if isinstance(value, str) else value
        parse_json(json.dumps(options, allow_nan=False), _MOST_LEVELS)  # As it will be stored.
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"{advice} ({error})") from None
    if not isinstance(options, dict):
        raise ValueError(advice)
    return options


def _names(value: Any) -> Any:
    """Parses names that are separated by commas, or a JSON list, which can hold any name."""
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith("["):
        return parse_json(value)
    return [name.strip() for name in value.split(",") if name.strip()]


def _bounds(value: Any) -> Any:
    if value is None:
        return None
    try:
        pair = parse_json(value) if isinstance(value, str) else value
        low, high = np.broadcast_arrays(*(np.ravel(np.array(side, float)) for side in pair))
    except (ValueError, TypeError):
        raise ValueError("it should be [lowest, highest], as in '[[-1, 0], [1, 5]]'") from None
    if not (low.size and np.isfinite([low, high]).all() and (low <= high).all()):
        raise ValueError("its bounds should be finite, with the lower ones first")
    return low.tolist(), high.tolist()


Bounds = tuple[tuple[float, ...], tuple[float, ...]]
Keywords = Annotated[dict[str, Any], pydantic.BeforeValidator(_json_object)]
Keys = Annotated[tuple[str, ...], pydantic.BeforeValidator(_names)]
_GivenBounds = Annotated[Bounds | None, pydantic.BeforeValidator(_bounds)]
_Quality = Literal["full", "draft", "plain"]
_Camera = Annotated[str, pydantic.Field(coerce_numbers_to_str=True)]


def overlaid(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """Merges the values of a later preset, or of the flags, over those of a preset.

    The environment's keyword arguments merge key by key. A new `time_limit` turns off an earlier
    `keep_shorter_limit`.
    """
    values = {**base, **({"keep_shorter_limit": False} if "time_limit" in over else {}), **over}
    for name in ("env_kwargs", "eval_env_kwargs"):
        with contextlib.suppress(KeyError, ValueError):  # Validation names a bad value.
            values[name] = _json_object(base[name]) | _json_object(over[name])
    return values


def is_users(task: str) -> bool:
    """Whether the original Dreamer lacks this kind of task, so that its defaults do not apply."""
    return task == NO_TASK or task.startswith(("gym_", "py_"))


class TaskConfig(Settings):
    task: Annotated[str, Tag.PLAYBACK, Tag.EPISODES, Tag.SCORE] = "dmc_walker_walk"
    """dmc_<domain>_<task>, atari_<game>, gym_<id>, gym_<module>:<id> or py_<module>:<function>."""
    env_kwargs: Annotated[Keywords, Tag.PLAYBACK, Tag.SCORE, Tag.ENVIRONMENT] = pydantic.Field(
        default_factory=dict
    )
    """The environment's keyword arguments, as JSON. They merge into a preset's, key by key."""
    eval_env_kwargs: Annotated[Keywords, Tag.PLAYBACK, Tag.SCORE] = pydantic.Field(
        default_factory=dict
    )
    """The keyword arguments that differ in evaluation."""
    observation: Annotated[ObservationKind | None, Tag.PLAYBACK] = None
    """What to learn from. Unset: image for dmc_ and atari_ tasks, and otherwise everything."""
    observation_keys: Annotated[Keys | None, Tag.PLAYBACK] = None
    """The observation keys to learn from, separated by commas. Write nested ones outer/inner."""
    camera: Annotated[_Camera | None, Tag.PLAYBACK, Tag.EPISODES, Tag.SCORE] = None
    """The number or name of a MuJoCo camera. Unset: the task's own."""
    render_quality: Annotated[_Quality, Tag.PLAYBACK, Tag.EPISODES] = "full"
    """The quality of MuJoCo's frames. draft looks nearly the same, and is several times as fast
    without a GPU. plain also drops shadows and reflections, and is faster still."""
    action_repeat: Annotated[Size, Tag.PLAYBACK, Tag.EPISODES, Tag.SCORE] = 2
    """How often each action is repeated. For gym_ and py_ tasks the default is 1."""
    action_bounds: Annotated[_GivenBounds, Tag.PLAYBACK, Tag.EPISODES] = None
    """Keeps continuous actions within [lowest, highest], each a number or a list. Unset: the
    environment's bounds, or with no task the dataset's. It makes a dataset's actions continuous."""
    time_limit: Annotated[Size | None, Tag.PLAYBACK, Tag.SCORE] = 1000
    """Steps after which an episode is truncated. gym_ and py_ tasks default to their own."""
    keep_shorter_limit: Annotated[bool, Tag.PLAYBACK, Tag.SCORE] = False
    """Let time_limit shorten the environment's own limit, but not lengthen it. Built-in presets set
    this, and giving time_limit clears it."""

    @classmethod
    def defaults_for(cls, task: str) -> dict[str, Any]:
        """Returns the defaults that differ for this kind of task."""
        return {"action_repeat": 1, "time_limit": None} if is_users(task) else {}

    @pydantic.model_validator(mode="before")
    @classmethod
    def _with_defaults_of_the_task(cls, values: Mapping[str, Any]) -> Mapping[str, Any]:
        task = values.get("task", cls.model_fields["task"].default)
        return {**cls.defaults_for(str(task)), **values}

    @property
    def environment_options(self) -> dict[str, Any]:
        """The keywords with which the environment is opened."""
        return self.env_kwargs

    @property
    def wanted_observation(self) -> ObservationKind | None:
        """The kind to observe. None leaves it to the environment and `observation_keys`."""
        free = self.observation_keys or is_users(self.task)
        return self.observation or (None if free else "image")

    def image_sides(self, given: Set[Sides]) -> tuple[Sides, str | None]:
        """Returns the size to which such images are resized, and any notice to print about it."""
        return DEFAULT_SIDES, None
