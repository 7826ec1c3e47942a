"""Named presets: YAML files of flag values, one folder for each agent."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from dreamer_tf.errors import UsageError, suggestion
from dreamer_tf.settings.files import read_text

_PACKAGE = Path(__file__).parent.parent
# A wheel holds the presets inside the package; a checkout, beside it.
_ROOT = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def names(agent: str) -> list[str]:
    return sorted(path.stem for path in (_ROOT / agent).glob("*.yaml"))


def load(agent: str, presets: Sequence[str]) -> dict[str, Any]:
    """Merges presets: names or paths of YAML files, separated by commas. Later ones win."""
    values: dict[str, Any] = {}
    known = names(agent)
    for preset in filter(None, map(str.strip, ",".join(presets).split(","))):
        if preset.lower().endswith((".yaml", ".yml")):
            values |= _read(Path(os.path.expanduser(preset)))
        elif preset in known:
            values |= _read(_ROOT / agent / f"{preset}.yaml")
        else:
            hint = suggestion(preset, known) or f" There are: {', '.join(known)}."
            raise UsageError(f"Unknown preset {preset}.{hint}")
    return values


def _read(path: Path) -> dict[str, str | None]:
    """Reads values as text, like flags. YAML's own types would make `010` eight."""
    try:
        document = yaml.compose(read_text(path), yaml.SafeLoader)
    except yaml.YAMLError as error:
        raise UsageError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if document is None:
        return {}
    if not isinstance(document, yaml.MappingNode):
        raise UsageError(f"{path} should hold lines such as `batch_size: 16`.")
    values = {}
    for key, value in document.value:
        place = f"{path}, line {key.start_mark.line + 1}"
        if not (isinstance(key, yaml.ScalarNode) and isinstance(value, yaml.ScalarNode)):
            raise UsageError(f"{place}: expected a flag's name and one value, as in `seed: 1`.")
        if key.value in values:
            raise UsageError(f"{place}: {key.value} is set twice.")
        values[key.value] = None if value.tag.endswith(":null") else value.value
    return values
