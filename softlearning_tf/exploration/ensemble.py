"""The ensemble of dynamics models, the statistics that it is made with, and its update."""

import itertools
import math
from collections.abc import Mapping
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from dreamer_tf.envs.spec import Spec
from dreamer_tf.guard.update.learner import Tensors
from dreamer_tf.guard.update.step import Step
from dreamer_tf.guard.update.watched import Watched, watch, weights_of
from dreamer_tf.numerics import rules, runtime
from dreamer_tf.numerics.layers import ACTIVATIONS, EnsembleDense, Network, chained
from dreamer_tf.numerics.optimizer import Optimizer
from softlearning_tf.algorithms.networks import leaky_relu
from softlearning_tf.exploration.buffer import FIELDS, Arrays, Buffer
from softlearning_tf.exploration.config import MaxConfig

LOWEST_LOG_VARIANCE, HIGHEST_LOG_VARIANCE = -5.0, -1.0
_CONSTANT = 1e-6  # A dimension that deviates less never changed.


class Prediction(NamedTuple):
    """Each member's Gaussian over the normalised change of state, `[E, N, d]`."""

    mean: tf.Tensor
    log_variance: tf.Tensor


class _Scale(keras.Layer):
    def __init__(self, name: str, size: int) -> None:
        super().__init__(name=name, dtype="float32")
        self.mean = self.add_weight(name="mean", shape=[size], initializer="zeros")
        self.deviation = self.add_weight(name="deviation", shape=[size], initializer="ones")

    def call(self, values: tf.Tensor) -> tf.Tensor:
        return (values - self.mean.value) / self.deviation.value


class Normalizer(Watched):
    """A frozen copy of the buffer's statistics. No optimiser owns its weights."""

    def __init__(self, spec: Spec) -> None:
        super().__init__("normalizer")
        self.actions = _Scale("actions", spec.actions.size)
        self.deltas, self.states = (_Scale(name, spec.state_size) for name in ("deltas", "states"))

    @watch
    def apply(self, field: str, values: tf.Tensor) -> tf.Tensor:
        return getattr(self, field)(values)

    def raw_deltas(self, normalized: tf.Tensor) -> tf.Tensor:
        return normalized * self.deltas.deviation.value + self.deltas.mean.value


class Ensemble(Watched):
    """Maps normalised states and actions `[E, N, d + A]` to float32 Gaussians `[E, N, 2 d]`."""

    def __init__(self, config: MaxConfig, spec: Spec) -> None:
        super().__init__("ensemble")
        activations: Mapping[str, Network] = ACTIVATIONS | {"leaky_relu": leaky_relu}
        members, activation = config.ensemble_size, activations[config.non_linearity]
        sizes = [spec.state_size + spec.actions.size, *[config.n_hidden] * config.n_layers]
        hidden = [
            EnsembleDense(members, *pair, activation=activation, name=f"h{index}")
            for index, pair in enumerate(itertools.pairwise(sizes))
        ]
        last = EnsembleDense(members, sizes[-1], 2 * spec.state_size, dtype="float32", name="hout")
        self.stack = [*hidden, last]
        self.built = True

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return chained(self.stack)(inputs)


class EnsembleDynamics:
    """The ensemble between raw states and actions, as an agent that a `Learner` can fit."""

    def __init__(self, config: MaxConfig, spec: Spec) -> None:
        self.config, self.normalizer = config, Normalizer(spec)
        self.ensemble = Ensemble(config, spec)
        self.modules = [self.normalizer, self.ensemble]
        rule = rules.TorchAdam(config.grad_clip, config.weight_decay)
        self.optimizer = Optimizer(
            "model",
            weights_of([self.ensemble]),
            config.learning_rate,
            rule=rule,
            float16=runtime.is_float16(),
            fused=not config.has_small_layers,
        )
        self.optimizers = [self.optimizer]

    def predict(self, states: tf.Tensor, actions: tf.Tensor) -> Prediction:
        """Returns every member's prediction, from raw states and actions `[N, ...]`."""
        inputs = self._inputs(states, actions)[None]
        return self._predict(tf.tile(inputs, [self.config.ensemble_size, 1, 1]))

    def update(self, step: Step, batch: Tensors) -> Tensors:
        """Trains each member on its own raw transitions, `[E, B, ...]`."""
        inputs = self._inputs(batch["states"], batch["actions"])
        targets = self.normalizer.apply("deltas", batch["deltas"])
        if deviation := self.config.training_noise_stdev:
            inputs += deviation * step.noise.normal(inputs.shape)
            targets += deviation * step.noise.normal(targets.shape)
        mean, log_variance = self._predict(inputs)
        errors = tf.square(mean - targets) * tf.exp(-log_variance) + log_variance
        loss = step.mean(errors, batch["valid"][:, None])
        return {"loss": step.minimize(self.optimizer, {"model_loss": loss})}

    def new_weights(self, buffer: Buffer, rng: np.random.Generator) -> Arrays:
        """Draws an untrained ensemble's weights, and adds the present statistics of `buffer`."""
        weights = self._statistics(buffer)
        for name, weight in self.optimizer.weights.items():
            activation = "linear" if "/hout/" in name else self.config.non_linearity
            is_bias = name.endswith("bias")
            weights[name] = np.zeros(weight.shape) if is_bias else _kernel(weight, activation, rng)
        return {name: values.astype(np.float32, copy=False) for name, values in weights.items()}

    def _statistics(self, buffer: Buffer) -> Arrays:
        weights, (means, deviations) = {}, buffer.moments()
        if not self.config.normalize_data:
            deviations = {field: np.ones_like(mean) for field, mean in means.items()}
            means = {field: np.zeros_like(mean) for field, mean in means.items()}
        elif self.config.squash_actions:
            squashed = np.tanh(buffer.transitions()["actions"])
            means["actions"], deviations["actions"] = squashed.mean(axis=0), squashed.std(axis=0)
        for field in FIELDS:
            # An input that never changed still may, and must not explode then. Its imagined
            # change, though, should stay as small as it was.
            fallback = _CONSTANT if field == "deltas" else 1
            deviation = np.where(deviations[field] < _CONSTANT, fallback, deviations[field])
            weights[f"normalizer/{field}/mean"] = means[field]
            weights[f"normalizer/{field}/deviation"] = deviation
        return weights

    def _inputs(self, states: tf.Tensor, actions: tf.Tensor) -> tf.Tensor:
        actions = tf.tanh(actions) if self.config.squash_actions else actions
        apply = self.normalizer.apply
        return tf.concat([apply("states", states), apply("actions", actions)], axis=-1)

    def _predict(self, inputs: tf.Tensor) -> Prediction:
        mean, raw = tf.split(self.ensemble(inputs), 2, axis=-1)
        span = HIGHEST_LOG_VARIANCE - LOWEST_LOG_VARIANCE
        return Prediction(mean, LOWEST_LOG_VARIANCE + span * tf.sigmoid(raw))


def data_range(buffer: Buffer) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns each state dimension's lowest and highest value, and its deviation or else 1."""
    transitions, deviation = buffer.transitions(), buffer.moments()[1]["states"]
    states = np.concatenate([transitions["states"], transitions["states"] + transitions["deltas"]])
    return states.min(axis=0), states.max(axis=0), np.where(deviation < _CONSTANT, 1, deviation)


def _kernel(weight: keras.Variable, activation: str, rng: np.random.Generator) -> np.ndarray:
    _, fan_in, fan_out = shape = tuple(weight.shape)
    if activation == "swish":
        return (2 * rng.random(shape, np.float32) - 1) * math.sqrt(6 / (fan_in + fan_out))
    fans = fan_in + fan_out if activation == "linear" else fan_out
    return rng.standard_normal(shape, np.float32) * math.sqrt(2 / fans)
