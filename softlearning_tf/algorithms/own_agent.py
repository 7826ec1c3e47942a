"""Trains a user's `Algorithm` on transitions, as `--agent <module>:<class>`."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf
from gymnasium import spaces as gym_spaces

from dreamer_tf import own_code, seeds
from dreamer_tf.agents.features import Fields
from dreamer_tf.agents.stacked_policy import StackedPolicy
from dreamer_tf.deploy.serving import Deterministic, one_hots
from dreamer_tf.envs.actions import Actions
from dreamer_tf.envs.spec import MASK, Spec
from dreamer_tf.errors import UsageError
from dreamer_tf.guard.algorithm import Algorithm, Parts
from dreamer_tf.guard.update.learner import Tensors
from dreamer_tf.guard.update.own import as_given, seeding
from dreamer_tf.guard.update.step import Step
from dreamer_tf.numerics.distributions import OneHot
from dreamer_tf.numerics.noise import Noise
from softlearning_tf.algorithms.flags import OwnFlags
from softlearning_tf.algorithms.method import TransitionMethod
from softlearning_tf.algorithms.networks import Observations, StatelessPolicy
from softlearning_tf.algorithms.pool import DISCOUNTS, NEXT_OBSERVATIONS, OBSERVATIONS, part_of

_CERTAIN = 1e4  # A logit that no noise outweighs.


class OwnMethod(TransitionMethod):
    """The `Method` of `--agent <module>:<class>`."""

    def __init__(self, config: OwnFlags, spec: Spec) -> None:
        super().__init__(config, spec)
        kind = _loaded(config, spec)
        view = _View(self._frames.widened(spec), takes_mask=_takes_mask(kind.act))
        with seeding(seeds.generator(config.seed, "weights")):
            algorithm = kind(view.observation_space, view.action_space, **config.agent_kwargs)
        self.agent = _Agent(Parts.of(algorithm), view)
        self._steps = tf.Variable(0.0, trainable=False)

        def explore(observation: Any, noise: Noise, **mask: tf.Tensor) -> tf.Tensor:
            return algorithm.explore(observation, noise, self._steps.read_value(), **mask)

        self.training_policy, self.sampling_policy = (
            StackedPolicy(StatelessPolicy(view.inputs, partial(view.act, method)), self._frames)
            for method in (explore, algorithm.act)
        )
        self.evaluation_policy = Deterministic(self.sampling_policy)

    def explore(self, step: int) -> Mapping[str, float]:
        self._steps.assign(step, read_value=False)
        return {}


class _View:
    """Converts spaces, observations, masks and actions to and from an algorithm's own form."""

    def __init__(self, spec: Spec, takes_mask: bool) -> None:
        self.inputs, self.actions = Fields(spec).names, spec.actions
        seen = {k: x for k, x in spec.observations.items() if not (spec.has_mask and k == MASK)}
        self._fields = Fields(dataclasses.replace(spec, observations=seen))
        self._has_mask, self._takes_mask = spec.has_mask, takes_mask and spec.actions.discrete
        self.observation_space = _observation_space(self._fields)
        self.action_space = _action_space(spec.actions)

    def observation(self, prepared: Mapping[str, tf.Tensor]) -> Any:
        return as_given(self._fields.joined(prepared))

    def mask(self, prepared: Mapping[str, tf.Tensor], name: str = "mask") -> Tensors:
        """Returns `{name: bool [N, sum(counts)]}` for an algorithm that takes masks, or else `{}`.

        An empty branch, as at an episode's end, allows all, so that a maximum over it is finite.
        """
        if not self._takes_mask:
            return {}
        if not self._has_mask:
            return {name: tf.fill([tf.shape(prepared[self.inputs[0]])[0], self.actions.size], True)}
        branches = tf.split(prepared[MASK], self.actions.counts, axis=1)
        return {name: tf.concat([x >= tf.reduce_max(x, 1, keepdims=True) for x in branches], 1)}

    def act(self, method: Callable[..., Any], prepared: Observations, noise: Noise) -> tf.Tensor:
        """Calls the algorithm's `act` or `explore`, and returns clipped or one-hot actions."""
        mask, space, counts = self.mask(prepared), self.action_space, self.actions.counts
        action = method(self.observation(prepared), noise, **mask)
        shape = [prepared[self.inputs[0]].shape[0], *(space.shape or ())]
        if not (tf.is_tensor(action) and action.shape.is_compatible_with(shape)):
            raise UsageError(
                f"The agent's actions should be a tensor of the shape {shape} for {space}, but "
                f"are {getattr(action, 'shape', action)}."
            )
        if not counts:
            action = tf.cast(action, tf.float32)
            clipped = tf.clip_by_value(action, -1, 1)  # Alone, it would hide an infinity.
            return tf.where(tf.math.is_finite(action), clipped, action)
        chosen = one_hots(tf.reshape(action, [-1, len(counts)]), counts)
        if mask:  # An allowed choice takes the place of a forbidden one. A NaN stays for the guard.
            choices = OneHot(_CERTAIN * chosen, counts, tf.cast(mask["mask"], tf.float32))
            chosen = tf.where(chosen >= 0, choices.sample(noise), chosen)
        return chosen


class _Agent:
    """Gives the algorithm the batches of `TransitionReplay`, under the documented keys."""

    def __init__(self, parts: Parts, view: _View) -> None:
        self.modules, self.optimizers = parts.modules, parts.optimizers
        self._parts, self._view = parts, view

    def update(self, step: Step, batch: Tensors) -> Tensors:
        action, view = batch["action"], self._view
        if counts := view.actions.counts:
            chosen = [tf.argmax(x, 1, tf.int32) for x in tf.split(action, counts, axis=1)]
            action = tf.stack(chosen, axis=1) if view.actions.shape else chosen[0]
        now, following = part_of(batch, OBSERVATIONS), part_of(batch, NEXT_OBSERVATIONS)
        given = {
            "observation": view.observation(now),
            "action": action,
            "reward": batch["reward"],
            "discount": tf.where(batch["is_terminal"], 0.0, batch[DISCOUNTS]),
            "next_observation": view.observation(following),
        }
        return self._parts.update(step, given | view.mask(now) | view.mask(following, "next_mask"))


def _loaded(config: OwnFlags, spec: Spec) -> Any:
    """Imports the algorithm's class, and refuses one that cannot be built or act on this task."""
    kind = own_code.load("agent", config.agent)
    if not (isinstance(kind, type) and issubclass(kind, Algorithm)):
        raise UsageError(f"--agent {config.agent} should be a subclass of dreamer_tf.Algorithm.")
    for method in ("act", "update"):
        if getattr(kind, method) is getattr(Algorithm, method):
            raise UsageError(f"--agent {config.agent} needs a method `{method}`.")
    for method in ("act", "explore") if spec.has_mask or _takes_mask(kind.act) else ():
        if not _takes_mask(getattr(kind, method)):
            raise UsageError(
                f"--agent {config.agent} cannot obey an action mask, since its `{method}` has no "
                "parameter `mask`. Add one, or use --agent ppo."
            )
    described = "observation_space", "action_space"
    own_code.require_callable("agent", config.agent, kind, described, **config.agent_kwargs)
    return kind


def _takes_mask(method: Callable[..., Any]) -> bool:
    return "mask" in inspect.signature(method).parameters


def _observation_space(fields: Fields) -> gym_spaces.Space[Any]:
    bounds = {"image": (0, 1), "state": (-np.inf, np.inf)}
    parts = as_given({k: gym_spaces.Box(*bounds[k], shape) for k, shape in fields.shapes.items()})
    return gym_spaces.Dict(parts) if isinstance(parts, dict) else parts


def _action_space(actions: Actions) -> gym_spaces.Space[Any]:
    if not actions.discrete:
        return gym_spaces.Box(-1, 1, (actions.size,))
    if actions.shape:
        return gym_spaces.MultiDiscrete(list(actions.counts))
    return gym_spaces.Discrete(actions.counts[0])
