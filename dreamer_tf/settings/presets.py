"""Named presets: YAML files of flag values, one folder for each agent."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from dreamer_tf.errors import UsageError, suggestion
from dreamer_tf.settings.files import read_yaml

_PACKAGE = Path(__file__).parent.parent
# A wheel holds the presets inside the package; a checkout, beside it.
_ROOT = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def names(agent: str) -> list[str]:
    return sorted(path.stem for path in (_ROOT / agent).glob("*.yaml"))


def own_files(presets: Sequence[str]) -> list[str]:
    return [preset for preset in _listed(presets) if preset.lower().endswith((".yaml", ".yml"))]


def load(agent: str, presets: Sequence[str]) -> dict[str, Any]:
    """Merges presets: names or paths of YAML files, separated by commas. Later ones win."""
    values: dict[str, Any] = {}
    known = names(agent)
    for preset in _listed(presets):
        if own_files([preset]):
            values |= _read(Path(os.path.expanduser(preset)))
        elif preset in known:
            values |= _read(_ROOT / agent / f"{preset}.yaml")
        elif owners := [path.parent.name for path in _ROOT.glob("*/*.yaml") if path.stem == preset]:
            owner = "softlearning max" if owners[0] == "max" else f"--agent {owners[0]}"
            raise UsageError(f"The preset {preset} is for {owner}, not {agent}.")
        else:
            hint = suggestion(preset, known) or f" There are: {', '.join(known)}."
            raise UsageError(f"Unknown preset {preset}.{hint}")
    return values


def _listed(presets: Sequence[str]) -> list[str]:
    return list(filter(None, map(str.strip, ",".join(presets).split(","))))


def _read(path: Path) -> dict[str, Any]:
    """Reads values as text, like flags. YAML's own types would make `010` eight."""
    document = read_yaml(path)
    if document is None:
        return {}
    if not isinstance(document, yaml.MappingNode):
        raise UsageError(f"{path} should hold lines such as `batch_size: 16`.")
    values: dict[str, Any] = {}
    for key, value in document.value:
        place = f"{path}, line {key.start_mark.line + 1}"
        if isinstance(value, yaml.ScalarNode):
            values[key.value] = None if value.tag.endswith(":null") else value.value
            continue
        try:  # Such as env_kwargs, whose entries no flag's type explains.
            values[key.value] = yaml.constructor.SafeConstructor().construct_document(value)
        except yaml.YAMLError as error:
            raise UsageError(f"{place}: {' '.join(str(error).split())}") from None
    return values
