"""Trains a user's `Algorithm` as an agent of `dreamer --agent`."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from gymnasium import spaces as gym_spaces

from dreamer_tf import own_code, seeds
from dreamer_tf.agents.features import Fields
from dreamer_tf.deploy.serving import Deterministic, one_hots
from dreamer_tf.envs.spec import Actions, Spec
from dreamer_tf.errors import UsageError
from dreamer_tf.guard.algorithm import Algorithm, Parts
from dreamer_tf.guard.update.learner import Tensors
from dreamer_tf.guard.update.own import as_given, seeding
from dreamer_tf.guard.update.step import Step
from dreamer_tf.numerics.noise import Noise
from softlearning_tf.algorithms.flags import OwnFlags
from softlearning_tf.algorithms.method import TransitionMethod
from softlearning_tf.algorithms.pool import DISCOUNTS, NEXT_OBSERVATIONS, OBSERVATIONS, part_of


class OwnMethod(TransitionMethod):
    """The `Method` of `--agent <module>:<class>`."""

    def __init__(self, config: OwnFlags, spec: Spec) -> None:
        super().__init__(config)
        fields, actions = Fields(spec), spec.actions
        with seeding(seeds.generator(config.seed, "weights")):
            algorithm = _made(config, _observation_space(fields), _action_space(actions))
        self.agent = _Agent(Parts.of(algorithm), fields, actions)
        self._steps = steps = tf.Variable(0.0, trainable=False)
        self.training_policy = _Policy(
            lambda seen, noise: algorithm.explore(seen, noise, steps.read_value()), fields, actions
        )
        self.sampling_policy = _Policy(algorithm.act, fields, actions)
        self.evaluation_policy = Deterministic(self.sampling_policy)

    def explore(self, step: int) -> Mapping[str, float]:
        self._steps.assign(step, read_value=False)
        return {}


class _Agent:
    """Gives the algorithm the batches of `TransitionReplay`, under the documented keys."""

    def __init__(self, parts: Parts, fields: Fields, actions: Actions) -> None:
        self.modules, self.optimizers = parts.modules, parts.optimizers
        self._parts, self._fields, self._actions = parts, fields, actions

    def update(self, step: Step, batch: Tensors) -> Tensors:
        action, counts = batch["action"], self._actions.counts
        if counts:
            chosen = [tf.argmax(x, 1, tf.int32) for x in tf.split(action, counts, axis=1)]
            action = tf.stack(chosen, axis=1) if self._actions.shape else chosen[0]
        given = {
            "observation": as_given(self._fields.joined(part_of(batch, OBSERVATIONS))),
            "action": action,
            "reward": batch["reward"],
            "discount": tf.where(batch["is_terminal"], 0.0, batch[DISCOUNTS]),
            "next_observation": as_given(self._fields.joined(part_of(batch, NEXT_OBSERVATIONS))),
        }
        return self._parts.update(step, given)


class _Policy:
    """The algorithm's `act` or `explore` as the guard's `Policy`, which needs no state."""

    def __init__(
        self, act: Callable[[Any, Noise], tf.Tensor], fields: Fields, actions: Actions
    ) -> None:
        self.inputs, self._act, self._fields, self._actions = fields.names, act, fields, actions

    def initial_state(self, batch_size: int) -> tf.Tensor:
        return tf.zeros([batch_size, 0])

    def __call__(
        self, observation: Mapping[str, tf.Tensor], state: tf.Tensor, noise: Noise
    ) -> tuple[tf.Tensor, tf.Tensor]:
        action = self._act(as_given(self._fields.joined(observation)), noise)
        space, counts = _action_space(self._actions), self._actions.counts
        shape = [state.shape[0], *(space.shape or ())]
        if not (tf.is_tensor(action) and action.shape.is_compatible_with(shape)):
            raise UsageError(
                f"The agent's actions should be a tensor of the shape {shape} for {space}, but "
                f"are {getattr(action, 'shape', action)}."
            )
        if counts:
            return one_hots(tf.reshape(action, [-1, len(counts)]), counts), state
        action = tf.cast(action, tf.float32)  # A clip alone would hide an infinity.
        return tf.where(tf.math.is_finite(action), tf.clip_by_value(action, -1, 1), action), state


def _made(config: OwnFlags, *spaces: gym_spaces.Space[Any]) -> Algorithm:
    kind = own_code.load("agent", config.agent)
    if not (isinstance(kind, type) and issubclass(kind, Algorithm)):
        raise UsageError(f"--agent {config.agent} should be a subclass of dreamer_tf.Algorithm.")
    for method in ("act", "update"):
        if getattr(kind, method) is getattr(Algorithm, method):
            raise UsageError(f"--agent {config.agent} needs a method `{method}`.")
    described = "observation_space", "action_space"
    own_code.require_callable("agent", config.agent, kind, described, **config.agent_kwargs)
    return kind(*spaces, **config.agent_kwargs)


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
