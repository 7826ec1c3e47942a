"""What may change when a stored run of ML-Agents is opened. Imports no TensorFlow."""

import json
from collections.abc import Mapping
from typing import Any

from dreamer_tf.engine.options import require_choice
from dreamer_tf.errors import UsageError
from dreamer_tf.guard.config import GuardConfig
from dreamer_tf.runs.console import Console
from dreamer_tf.settings.files import read_yaml
from softlearning_tf.mlagents.results import Results
from softlearning_tf.mlagents.run import Options

_IN_PLAYBACK = ("max_env_faults", "env_timeout")


def require_no_training_flags(flags: Mapping[str, Any]) -> None:
    """Refuses the flags that have no effect on `record`, which plays in float32."""
    for name in (*GuardConfig.model_fields, "precision", "tf32", "old_episodes", "initialize_from"):
        if name in flags and name not in _IN_PLAYBACK:
            raise UsageError(f"--{name} has no effect on record. Leave it out.")


def same_source(results: Results, source: str | None, is_a_flag: bool) -> str | None:
    """Returns `source` if the run was initialised from it, as when --resume joins its command.

    Another is refused as a flag. In a YAML file it gives way, as in the original.
    """
    path = results.path / "configuration.yaml"
    last = read_yaml(path) if source and path.is_file() else {}
    if not source or last.get("checkpoint_settings", {}).get("initialize_from") == source:
        return source
    problem = f"{source} only applies to a new run, but {results.path} is resumed."
    if is_a_flag:
        raise UsageError(f"--initialize-from {problem} Leave it out, or give another --run-id.")
    Console().warn(f"initialize_from: {problem}")
    return None


def require_same_task(
    results: Results, before: Mapping[str, Any], options: Options, old_episodes: str | None
) -> None:
    """Refuses other arguments of the task than those `before`, unless its episodes may be mixed."""
    if not before:
        return
    kwargs = before.get("env_kwargs", {})
    changes = [f"--env-kwargs '{json.dumps(kwargs)}'"] * (kwargs != options.env_kwargs)
    anew = "another --run-id with --initialize-from to take the weights alone"
    require_choice(old_episodes, results.path, changes, anew)
