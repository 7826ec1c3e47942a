"""Builds and exports the policy of a trial's checkpoint, and reads the original's weights.

The original's checkpoints are read from TensorFlow files and JSON, and never from a pickle.
"""

import functools
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from dreamer_tf import registry
from dreamer_tf.deploy.serving import Input, Serving
from dreamer_tf.engine.stored_run import Checkpoint
from dreamer_tf.envs.spec import ObservationSpec, Spec
from dreamer_tf.errors import NumericalFault, UsageError
from dreamer_tf.guard.update.watched import weights_of
from dreamer_tf.numerics import runtime
from dreamer_tf.runs.checkpoints import require_same_weights
from softlearning_tf.algorithms.actor_critic import Blueprint
from softlearning_tf.algorithms.config import is_bytes
from softlearning_tf.algorithms.method import algorithm_of
from softlearning_tf.algorithms.networks import StatelessPolicy
from softlearning_tf.experiments import environments
from softlearning_tf.experiments.variant import EnvironmentOptions, Variant

_SUFFIX = "/.ATTRIBUTES/VARIABLE_VALUE"
_DENSE = re.compile(r"layer_with_weights-0/layer_with_weights-(\d+)/(kernel|bias)")
_LOG_ALPHA = "_alpha/_pretransformed_input"


def policy_of(
    checkpoint: Checkpoint, variant: Variant, spec: Spec, deterministic: bool
) -> StatelessPolicy:
    """Builds the policy of a checkpoint, ours or the original's, in float32."""
    with runtime.in_float32():
        actor = algorithm_of(variant.agent, spec).POLICY("policy", Blueprint(variant.agent, spec))
    weights = weights_of(actor.modules)
    path, shapes = checkpoint.path, {name: tuple(w.shape) for name, w in weights.items()}
    stored = checkpoint.weights if checkpoint.state else original_weights(path, weights)
    stored = {name: array for name, array in stored.items() if name.startswith("policy")}
    require_same_weights(stored, shapes, path)
    for name, weight in weights.items():
        weight.assign(stored[name])
    return actor.as_policy(deterministic)


def serving(checkpoint: Checkpoint, variant: Variant, spec: Spec) -> tuple[Serving, dict[str, Any]]:
    """Returns what an export computes, and its details. `spec` is the training environment's."""
    policy = policy_of(checkpoint, variant, spec, deterministic=False)
    options = variant.environment_params.training.kwargs
    inputs = [
        Input(key, key, each, functools.partial(_prepared, each, options))
        for key, each in spec.observations.items()
        if key in policy.inputs
    ]
    rescaled = options.rescale_action_range is not None
    served = Serving(policy, inputs, spec.actions, rescaled, limits=checkpoint.bounds().limits)
    return served, {"action_repeat": 1, "agent": registry.TRIALS, "settings": variant.model_dump()}


def _prepared(spec: ObservationSpec, options: EnvironmentOptions, raw: tf.Tensor) -> tf.Tensor:
    if is_bytes(spec):
        return raw
    vectors = tf.reshape(tf.cast(raw, tf.float32), [-1, math.prod(spec.shape)])
    return environments.adjusted(vectors, spec, options, tf.clip_by_value)


def original_weights(folder: Path, ours: Mapping[str, Any]) -> dict[str, np.ndarray]:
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
            raise UsageError(f"Cannot read {prefix}: it holds {key}, so it is not a plain MLP.")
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
