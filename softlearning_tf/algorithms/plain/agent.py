"""softlearning's networks and losses, on the shared trainer's observations and batches."""

import dataclasses
import functools
from collections.abc import Mapping

import tensorflow as tf

from dreamer_tf import seeds
from dreamer_tf.agents.features import Fields, flat
from dreamer_tf.agents.scaler import Scaler
from dreamer_tf.envs.spec import Spec
from dreamer_tf.guard.update.learner import Tensors
from dreamer_tf.guard.update.own import OwnEncoder
from dreamer_tf.guard.update.step import Step
from dreamer_tf.guard.update.watched import present
from dreamer_tf.numerics.noise import Noise
from softlearning_tf.algorithms import actor_critic
from softlearning_tf.algorithms.agents import algorithm_of
from softlearning_tf.algorithms.config import TRAINS_ACTOR
from softlearning_tf.algorithms.plain.config import PlainConfig
from softlearning_tf.algorithms.pool import DISCOUNTS, NEXT_OBSERVATIONS, OBSERVATIONS

_LARGEST_INPUT = 20.0  # After the scaler's logarithm, so 5e8 deviations from the mean.


class PlainAgent:
    """SAC, SQL or XQC, trained on the batches of `TransitionReplay`.

    Attributes:
        scaler: None if observations are not normalised, or all are images.
    """

    def __init__(self, config: PlainConfig, spaces: Spec) -> None:
        self.fields, self._tau = Fields(spaces), config.tau
        self._cloning = config.cloning_weight
        inputs = self._input_spaces(spaces)
        if source := config.feature_extractor:
            rng = seeds.generator(config.seed, "own encoder")
            made = functools.partial(
                OwnEncoder,
                setting="feature_extractor",
                source=source,
                shapes=self.fields.shapes,
                rng=rng,
            )
            inputs = dataclasses.replace(inputs, extractor=made)
        self._algorithm = algorithm_of(config.variant(spaces), inputs)
        self.networks = self._algorithm.networks
        self.scaler = Scaler(self.fields) if config.has_scaler and self.fields.others else None
        self.modules = present(self.scaler, *self._algorithm.modules)
        self.optimizers = self._algorithm.optimizers

    def inputs(self, observation: Mapping[str, tf.Tensor]) -> Tensors:
        """What the networks read: uint8 images, and vectors in which categories are one-hot."""
        images = {name: observation[name] for name in self.fields.images}
        others = self.fields.others
        if not self.scaler:
            return images | {name: flat(observation[name], s) for name, s in others.items()}
        state = self.scaler(self.fields.state(observation))
        state = tf.clip_by_value(state, -_LARGEST_INPUT, _LARGEST_INPUT)
        parts = tf.split(state, [sensor.size for sensor in others.values()], axis=1)
        return images | dict(zip(others, parts, strict=True))

    def update(self, step: Step, batch: Tensors) -> Tensors:
        transitions = {
            "actions": batch["action"],
            "rewards": batch["reward"],
            "terminals": batch["is_terminal"],
            "tau": tf.constant(self._tau),
        } | {key: batch[key] for key in (DISCOUNTS, TRAINS_ACTOR) if key in batch}
        if self._cloning:
            transitions[actor_critic.CLONING] = tf.constant(self._cloning)
        for prefix in (OBSERVATIONS, NEXT_OBSERVATIONS):
            inputs = self.inputs(actor_critic.part_of(batch, prefix))
            transitions |= {prefix + name: values for name, values in inputs.items()}
        metrics = self._algorithm.update(step, transitions)
        return {name.removesuffix("-mean"): value for name, value in metrics.items()}

    def _input_spaces(self, spaces: Spec) -> actor_critic.Spaces:
        """The shapes and dtypes that `inputs` returns."""
        images = zip(self.fields.images, spaces.images.values(), strict=True)
        shapes = {name: sensor.prepared_shape for name, sensor in images}
        shapes |= {name: (sensor.size,) for name, sensor in self.fields.others.items()}
        dtypes = {name: "float32" if name in self.fields.others else "uint8" for name in shapes}
        return actor_critic.Spaces(shapes, dtypes, spaces.actions.size)


class PlainPolicy(actor_critic.Acting):
    """The agent's Gaussian policy, on observations as episodes store them."""

    def __init__(self, agent: PlainAgent, deterministic: bool) -> None:
        super().__init__(agent.networks.policy, deterministic)
        self._agent = agent

    def __call__(
        self, observation: Mapping[str, tf.Tensor], state: tf.Tensor, noise: Noise
    ) -> tuple[tf.Tensor, tf.Tensor]:
        return super().__call__(self._agent.inputs(observation), state, noise)
