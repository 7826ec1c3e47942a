"""Reads a trainer's YAML file into a `Document`. An error names the key's path."""

import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar

import pydantic

from dreamer_tf.errors import UsageError, suggestion
from dreamer_tf.settings.files import read_yaml
from dreamer_tf.settings.schema import reason_of
from softlearning_tf.mlagents import config, parameters
from softlearning_tf.mlagents.config import BehaviorConfig, Document

_Model = TypeVar("_Model", bound=pydantic.BaseModel)
_OPTIONAL = ("behavioral_cloning", "self_play", "memory")
_ANY = 2**62  # A batch that holds any sequence.
# In these blocks, and beside a `sampler_type`, the original passes over any key that it lacks.
_LENIENT: dict[str, type[pydantic.BaseModel]] = {
    "network_settings": config.NetworkSettings,
    "memory": config.MemorySettings,
    "self_play": config.SelfPlaySettings,
    "behavioral_cloning": config.Cloning,
    "torch_settings": config.TorchSettings,
    "completion_criteria": parameters.Criteria,
}
# A key of another block, or of an earlier release, is not misspelt, whatever it resembles.
_REAL_KEYS = {
    "play_against_current_self_ratio",
    *(key for kind in vars(config).values() for key in getattr(kind, "model_fields", ())),
}
_ALIKE = 0.65  # A key is misspelt if it is as like one of its block as hidden_size is hidden_units.


def read(path: Path, notice: Callable[[str], None]) -> dict[str, Any]:
    """Reads the file's values, with `default_settings` merged under each behaviour."""
    values = read_yaml(path)
    if not isinstance(values, dict):
        raise UsageError(f"{path} should hold a block `behaviors:`, with one for each behaviour.")
    for key in ("curriculum", "parameter_randomization"):
        if key in values:
            raise UsageError(
                f"{path}: {key} is an old top-level key. Curricula and samplers belong under "
                "environment_parameters."
            )
    if any(isinstance(block, dict) and "trainer" in block for block in values.values()):
        raise UsageError(f"{path} has the flat format of ML-Agents 0.16. It needs `behaviors:`.")
    for place in _drop_ignored(values):
        notice(f"{path}: {place} is not a known key. It is ignored, as in ML-Agents.")
    behaviors, defaults = values.get("behaviors") or {}, values.get("default_settings")
    if not (isinstance(behaviors, dict) and isinstance(defaults, dict | None)):
        return values  # Validation says what is wrong.
    for block in (defaults, *behaviors.values()):
        if isinstance(block, dict) and block.pop("framework", None):
            notice("The key framework is obsolete, and has no effect.")
    if defaults is not None:
        # Its hyperparameters are checked with each behaviour, whose trainer_type they must fit.
        sizes = {"batch_size": _ANY, "buffer_size": _ANY}
        shared = {"trainer_type": "ppo", "hyperparameters": sizes}
        _validated(BehaviorConfig, defaults | shared, path, "default_settings")
        defaults = {"reward_signals": {"extrinsic": {}}} | defaults
        behaviors = {name: merged(defaults, block) for name, block in behaviors.items()}
    return values | {"behaviors": behaviors}


def _drop_ignored(node: Any, *above: str) -> Iterator[str]:
    """Removes the keys that the original ignores, and yields their paths. Misspelt ones stay."""
    block = dict(enumerate(node)) if isinstance(node, list) else node
    if not isinstance(block, dict):
        return
    is_named_by_user = above[:-1] in (("behaviors",), ("environment_parameters",))
    kind = _LENIENT.get(above[-1]) if above and not is_named_by_user else None
    kind = parameters.Sampler if "sampler_type" in block else kind
    for key in list(block):
        if kind is None or not isinstance(key, str) or key in kind.model_fields:
            yield from _drop_ignored(block[key], *above, str(key))
        elif key in _REAL_KEYS or not get_close_matches(key.lower(), kind.model_fields, 1, _ALIKE):
            del block[key]
            yield ".".join((*above, key))


def validated(values: Mapping[str, Any], source: Path | str) -> Document:
    return _validated(Document, values, source)


def behavior_config(document: Document, name: str) -> BehaviorConfig:
    if name in document.behaviors:
        return document.behaviors[name]
    if document.default_settings is None:
        hint = suggestion(name, document.behaviors).replace("Did you mean", "Is it")
        raise UsageError(f"The game has the behaviour {name}, which the YAML does not list.{hint}")
    return _validated(BehaviorConfig, document.default_settings, name, "default_settings")


def merged(base: Any, over: Any) -> Any:
    """Merges block by block. An empty one changes nothing, unless that turns a feature off."""
    if not isinstance(base, Mapping) or not isinstance(over, Mapping | None):
        return over
    changes = {
        key: None if value is None and key in _OPTIONAL else merged(base.get(key), value)
        for key, value in (over or {}).items()
    }
    return {**base, **changes}


def _validated(kind: type[_Model], values: Any, source: Path | str, *above: str) -> _Model:
    try:
        return kind.model_validate(values)
    except pydantic.ValidationError as invalid:
        # A misspelt key is also a missing one, and the first is the news.
        error = min(invalid.errors(), key=lambda error: error["type"] == "missing")
    place = ".".join(map(str, (*above, *error["loc"])))
    if error["type"] == "extra_forbidden":
        hint = suggestion(str(error["loc"][-1]), _keys_at(kind, error["loc"][:-1]))
        raise UsageError(f"{source}: unknown key {place}.{hint}")
    if error["type"] == "missing":
        raise UsageError(f"{source}: {place} is required.")
    if error["type"] in ("model_type", "dict_type"):
        raise UsageError(f"{source}: {place} should be an indented block of keys.")
    given = f" cannot be {error['input']!r}" if isinstance(error["input"], str) else ""
    raise UsageError(f"{source}: {place and f'{place}{given}: '}{reason_of(error)}.")


def _keys_at(kind: Any, path: Sequence[Any]) -> list[str]:
    origin, options = typing.get_origin(kind), typing.get_args(kind)
    if origin in (dict, list):
        return _keys_at(options[-1], path[1:])
    if kind is config.Hyperparameters:
        options = config.PPOSettings, config.SACSettings
    if options:
        return [key for option in options for key in _keys_at(option, path)]
    fields = getattr(kind, "model_fields", {})
    if not path:
        return list(fields)
    return _keys_at(fields[path[0]].annotation, path[1:]) if path[0] in fields else []
