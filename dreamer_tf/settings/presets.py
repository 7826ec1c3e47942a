"""Named presets: YAML files of flag values, one folder for each agent."""

import operator
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from dreamer_tf.errors import UsageError, suggestion
from dreamer_tf.registry import PRESET_COMMANDS
from dreamer_tf.settings.files import read_yaml

Merge = Callable[[dict[str, Any], dict[str, Any]], dict[str, Any]]

_SUFFIXES = (".yaml", ".yml")
_PACKAGE = Path(__file__).parent.parent
# A wheel holds the presets inside the package; a checkout, beside it.
_ROOT = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def names(agent: str) -> list[str]:
    return sorted(path.stem for path in (_ROOT / agent).glob("*.yaml"))


def is_file(word: str) -> bool:
    return word.lower().endswith(_SUFFIXES) and os.path.isfile(os.path.expanduser(word))


def own_files(presets: Sequence[str]) -> list[str]:
    return [preset for preset in listed(presets) if preset.lower().endswith(_SUFFIXES)]


def load(agent: str, presets: Sequence[str], merge: Merge = operator.or_) -> dict[str, Any]:
    """Merges presets: names or paths of YAML files, separated by commas. Later ones win."""
    values: dict[str, Any] = {}
    known = names(agent)
    for preset in listed(presets):
        if own_files([preset]):
            values = merge(values, _read(Path(os.path.expanduser(preset))))
        elif preset in known:
            values = merge(values, _read(_ROOT / agent / f"{preset}.yaml"))
        elif owners := [path.parent.name for path in _ROOT.glob("*/*.yaml") if path.stem == preset]:
            owner = PRESET_COMMANDS.get(owners[0], f"--agent {owners[0]}")
            whose = "other agents" if owners[1:] else owner
            raise UsageError(
                f"The preset {preset} is for {whose}, not {agent}, which has: {', '.join(known)}."
            )
        else:
            hint = suggestion(preset, known) or f" There are: {', '.join(known)}."
            raise UsageError(f"Unknown preset {preset}.{hint}")
    return values


def listed(presets: Sequence[str]) -> list[str]:
    """Splits lists of presets at commas, but not the name of a file that exists."""
    parts = ([text] if is_file(text) else text.split(",") for text in presets)
    return [name.strip() for names in parts for name in names if name.strip()]


def _read(path: Path) -> dict[str, Any]:
    """Reads a preset's values as text. Deeper ones, as in `env_kwargs`, get YAML's types."""
    values = read_yaml(path, text_levels=1)
    if not isinstance(values, dict | None):
        raise UsageError(f"{path} should hold lines such as `batch_size: 16`.")
    return values or {}
