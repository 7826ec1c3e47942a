"""The policy: a squashed Gaussian, and a masked softmax for each branch."""

import math
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from dreamer_tf.guard.watched import Watched, present, watch
from dreamer_tf.numerics.distributions import OneHot, TanhNormal
from dreamer_tf.numerics.noise import Noise
from softlearning_tf.mlagents import config
from softlearning_tf.mlagents.behavior import Behavior
from softlearning_tf.mlagents.networks import Body, Builder, Inputs, Normalizer

MASKS = "action_masks"  # float32 `[N, sum(branches)]`, where 1 means allowed.
_FORBIDDEN = -1e8


class Choices:
    """Distributions over `[N]` rows. An absent kind of action has None, or no branches.

    Attributes:
        log_probs: `[N, size]` for each branch.
    """

    def __init__(
        self, outputs: Mapping[str, tf.Tensor], branches: tuple[int, ...], masks: tf.Tensor | None
    ) -> None:
        self.continuous, self.discrete, self.log_probs = None, None, []
        if "gaussian" in outputs:
            loc, log_scale = tf.split(outputs["gaussian"], 2, axis=1)
            self.continuous = TanhNormal(loc, tf.exp(tf.clip_by_value(log_scale, -20, 2)))
        if branches:
            logits = outputs["logits"]
            if masks is not None:
                logits = tf.where(masks > 0, logits, tf.fill(tf.shape(logits), _FORBIDDEN))
            self.discrete = OneHot(logits, branches)
            self.log_probs = [tf.nn.log_softmax(x) for x in tf.split(logits, branches, axis=1)]

    def sample(self, noise: Noise) -> tf.Tensor:
        """Flat actions."""
        return tf.concat([x.sample(noise) for x in (self.continuous, self.discrete) if x], axis=1)

    def branch_entropies(self) -> list[tf.Tensor]:
        return [-tf.reduce_sum(tf.exp(logs) * logs, axis=1) for logs in self.log_probs]

    def entropy(self) -> tf.Tensor:
        """The one that is reported: the Gaussian's before the tanh, by dimension, plus the rest."""
        parts = self.branch_entropies()
        if self.continuous:
            log_scale = tf.reduce_mean(tf.math.log(self.continuous.scale), axis=1)
            parts.append(log_scale + 0.5 * math.log(2 * math.pi * math.e))
        return tf.add_n(parts)


class _Actor(Watched):
    def __init__(self, settings: config.Network, behavior: Behavior, rng: np.random.Generator):
        super().__init__("policy")
        build = Builder(rng)
        body = Body(build, settings, behavior)
        sizes = {
            "gaussian": (2 * behavior.continuous, 0.2),
            "logits": (sum(behavior.branches), 0.1),
        }
        heads = {k: build.head(k, n, gain, glorot=False) for k, (n, gain) in sizes.items() if n}

        def network(inputs: Inputs) -> dict[str, tf.Tensor]:
            hidden = body(inputs)
            return {name: head(hidden) for name, head in heads.items()}

        self.stack, self._network = build.layers, network
        self.outputs_for(Inputs.blank(behavior))

    @watch
    def outputs_for(self, inputs: Inputs) -> dict[str, tf.Tensor]:
        return self._network(inputs)


class Policy:
    """The actor. It is also the guard's `Policy`, whose observations are named by their index."""

    def __init__(self, settings: config.Network, behavior: Behavior, rng: np.random.Generator):
        self.behavior, size = behavior, Inputs.blank(behavior).vector.shape[1]
        self.normalizer = Normalizer(size) if settings.normalize and size else None
        self.actor = _Actor(settings, behavior, rng)
        self.modules = present(self.normalizer, self.actor)
        self._keys = [str(index) for index in range(len(behavior.sensors))]
        self.inputs = (*self._keys, *([MASKS] if behavior.branches else []))

    def raw(self, batch: Mapping[str, tf.Tensor], prefix: str = "") -> Inputs:
        return Inputs.of([batch[prefix + key] for key in self._keys])

    def normalized(self, raw: Inputs) -> Inputs:
        return raw._replace(vector=self.normalizer(raw.vector)) if self.normalizer else raw

    def choices(self, inputs: Inputs, masks: tf.Tensor | None = None) -> Choices:
        """The action distributions, from normalised inputs."""
        return Choices(self.actor.outputs_for(inputs), self.behavior.branches, masks)

    def initial_state(self, batch_size: int) -> tf.Tensor:
        return tf.zeros([batch_size, 0])

    def __call__(
        self, observation: Mapping[str, tf.Tensor], state: tf.Tensor, noise: Noise
    ) -> tuple[tf.Tensor, tf.Tensor]:
        inputs = self.normalized(self.raw(observation))
        return self.choices(inputs, observation.get(MASKS)).sample(noise), state
