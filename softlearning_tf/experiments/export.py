"""A trial's policy outside its run: rebuilt from a checkpoint, or as an export serves it."""

import functools
import math
from typing import Any

import tensorflow as tf

from dreamer_tf import registry
from dreamer_tf.deploy.serving import Input, Serving
from dreamer_tf.engine.stored_run import Checkpoint
from dreamer_tf.envs.spec import ObservationSpec, Spec
from dreamer_tf.guard.update.watched import weights_of
from dreamer_tf.numerics import runtime
from dreamer_tf.runs.checkpoints import require_same_weights
from softlearning_tf.algorithms.actor_critic import Acting, Blueprint
from softlearning_tf.algorithms.config import is_bytes
from softlearning_tf.algorithms.method import algorithm_of
from softlearning_tf.experiments import environments, legacy
from softlearning_tf.experiments.variant import EnvironmentOptions, Variant


def policy_of(checkpoint: Checkpoint, variant: Variant, spec: Spec, deterministic: bool) -> Acting:
    """Builds the policy of a checkpoint, ours or the original's, in float32."""
    with runtime.in_float32():
        actor = algorithm_of(variant.agent).POLICY("policy", Blueprint(variant.agent, spec))
    weights = weights_of(actor.modules)
    path, shapes = checkpoint.path, {name: tuple(w.shape) for name, w in weights.items()}
    stored = checkpoint.weights if checkpoint.state else legacy.read_weights(path, weights)
    stored = {name: array for name, array in stored.items() if name.startswith("policy")}
    require_same_weights(stored, shapes, path)
    for name, weight in weights.items():
        weight.assign(stored[name])
    return Acting(actor, deterministic)


def serving(checkpoint: Checkpoint, variant: Variant, spec: Spec) -> tuple[Serving, dict[str, Any]]:
    """Returns what an export computes, and its details. `spec` is the training environment's."""
    policy = policy_of(checkpoint, variant, spec, deterministic=False)
    options = variant.environment_params.training.kwargs
    inputs = [
        Input(key, key, each.shape, each.dtype, functools.partial(_prepared, each, options))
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
