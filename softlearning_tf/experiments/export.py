"""A Gaussian policy outside its run: rebuilt from weights, or written as a SavedModel."""

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import tensorflow as tf

from dreamer_tf.deploy.serving import Input, Serving
from dreamer_tf.errors import UsageError
from dreamer_tf.guard.update.watched import weights_of
from dreamer_tf.numerics import runtime
from dreamer_tf.replay.bounds import OutlierBounds
from dreamer_tf.runs import checkpoints
from softlearning_tf.algorithms.actor_critic import Acting, Actor, Spaces
from softlearning_tf.algorithms.agents import policy_of
from softlearning_tf.algorithms.config import AGENT, EnvironmentOptions, Variant
from softlearning_tf.experiments import environments, folders, legacy
from softlearning_tf.experiments.interface import Interface


def policy_from(
    source: Path | Mapping[str, np.ndarray], variant: Variant, interface: Interface
) -> Actor:
    """The policy in float32, from weights or a checkpoint folder, ours or the original's."""
    spaces = Spaces.of(interface)
    try:
        return _loaded(source, variant, spaces)
    except UsageError:
        if not spaces.images:
            raise
    # A checkpoint from before images were found has flattened them.
    return _loaded(source, variant, dataclasses.replace(spaces, images={}))


def _loaded(source: Path | Mapping[str, np.ndarray], variant: Variant, spaces: Spaces) -> Actor:
    with runtime.in_float32():
        policy = policy_of(variant, spaces)
    weights = weights_of(policy.modules)
    shapes = {name: tuple(weight.shape) for name, weight in weights.items()}
    stored = _read(source, shapes) if isinstance(source, Path) else source
    own = {name: stored[name] for name in shapes if name in stored}
    checkpoints.require_same_weights(own, shapes, Path("the checkpoint"))
    for name, weight in weights.items():
        weight.assign(stored[name])
    return policy


def serving(
    source: Path | Mapping[str, np.ndarray],
    variant: Variant,
    interface: Interface,
    bounds: OutlierBounds,
) -> tuple[Serving, dict[str, Any]]:
    """`interface` is that of the training environment."""
    policy = policy_from(source, variant, interface)
    options = variant.environment_params.training.kwargs
    inputs = [
        Input(key, key, box.shape, box.dtype, functools.partial(_prepared, box.space(), options))
        for key, box in interface.observations.items()
        if key in policy.features.keys
    ]
    rescaled = options.rescale_action_range is not None
    acting = Acting(policy, deterministic=False)
    served = Serving(acting, inputs, interface.actions, rescaled, limits=bounds.limits)
    details = {"action_repeat": 1, "agent": AGENT, "settings": variant.model_dump()}
    return served, details


def _prepared(space: gym.spaces.Box, options: EnvironmentOptions, raw: tf.Tensor) -> tf.Tensor:
    if environments.is_image(space):
        return raw
    vectors = tf.reshape(tf.cast(raw, tf.float32), [-1, space.low.size])
    return environments.adjusted(vectors, space, options, tf.clip_by_value)


def _read(folder: Path, shapes: dict[str, tuple[int, ...]]) -> Mapping[str, np.ndarray]:
    if legacy.is_legacy(folder):
        stored = legacy.read_weights(folder, shapes)
    else:
        stored = checkpoints.named(folder / folders.STATE)["learner"]["weights"]
    stored = {name: array for name, array in stored.items() if name.startswith("policy")}
    checkpoints.require_same_weights(stored, shapes, folder)
    return stored
