"""Reads the original's checkpoints: TensorFlow files and JSON, and never a pickle."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from dreamer_tf.errors import NumericalFault, UsageError
from dreamer_tf.runs.checkpoints import require_same_weights

_SUFFIX = "/.ATTRIBUTES/VARIABLE_VALUE"
_DENSE = re.compile(r"layer_with_weights-0/layer_with_weights-(\d+)/(kernel|bias)")
_LOG_ALPHA = "_alpha/_pretransformed_input"


def read_weights(folder: Path, ours: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Reads the weights of the modules that both `ours` and `folder` have."""
    weights: dict[str, np.ndarray] = {}
    for module in dict.fromkeys(name.partition("/")[0] for name in ours):
        prefix = folder / module.replace("_", "-")
        if prefix.with_suffix(".index").is_file():
            found = _mlp(module, prefix)
            own = {k: tuple(w.shape) for k, w in ours.items() if k.startswith(f"{module}/")}
            require_same_weights(found, own, folder)
            weights |= found
    algorithm = folder / "algorithm/checkpoint-1"
    if "temperature/alpha/log" in ours and algorithm.with_suffix(".index").is_file():
        log_alpha = _tensors(algorithm).get(_LOG_ALPHA)
        weights |= {} if log_alpha is None else {"temperature/alpha/log": log_alpha}
    for name, array in weights.items():
        if not np.isfinite(array).all():
            raise NumericalFault(f"Refused {folder}: {name} is not finite.")
    return weights


def _mlp(module: str, prefix: Path) -> dict[str, np.ndarray]:
    layers = {}
    for key, array in _tensors(prefix).items():
        if not (match := _DENSE.fullmatch(key)):
            raise UsageError(f"Cannot read {prefix}: it holds {key}, so it is no plain MLP.")
        layers[int(match[1]), match[2]] = array
    last = max((number for number, _ in layers), default=0)
    return {f"{module}/h{'out' if n == last else n}/{kind}": a for (n, kind), a in layers.items()}


def _tensors(prefix: Path) -> dict[str, np.ndarray]:
    try:
        reader = tf.train.load_checkpoint(str(prefix))
        keys = [key for key in reader.get_variable_to_shape_map() if key.endswith(_SUFFIX)]
        return {key.removesuffix(_SUFFIX): reader.get_tensor(key) for key in keys}
    except (tf.errors.OpError, IndexError, ValueError) as error:
        raise UsageError(f"Cannot read {prefix}: {str(error).splitlines()[0]}") from None
