"""Measures signs of how learning is going, such as a saturated policy or dead units."""

import statistics
from typing import Any

import tensorflow as tf

from dreamer_tf.guard.update.checks import Block, Checks, Site
from dreamer_tf.numerics.distributions import Normal, OneHot, TanhNormal, TruncatedNormal
from dreamer_tf.numerics.layers import noting_inputs

Choices = Normal | TanhNormal | TruncatedNormal | OneHot
DEAD_UNITS = "dead units in "  # Before a module's name.
POLICY_CHANGE = "policy change"

_QUANTILES = [statistics.NormalDist().inv_cdf((k + 0.5) / 32) for k in range(32)]
_LEAST_ROWS = 16


class Signs:
    """Lets an update say which of its tensors a checkup should measure. Training ignores it."""

    def observations(self, *vectors: tf.Tensor) -> None:
        """Notes float32 observations `[N, ...]` at the scale at which the networks take them."""

    def policy(self, *choices: Choices | None) -> None:
        """Notes the action distributions in the batch's states."""

    def policy_change(self, divergence: tf.Tensor) -> None:
        """Notes the KL divergence from the policy that collected the batch."""

    def values(self, values: tf.Tensor, rewards: tf.Tensor, discount: float) -> None:
        """Notes value estimates, and the rewards that they should sum, any bonus included."""

    def posterior(self, divergence: tf.Tensor) -> None:
        """Notes the mean KL divergence of a world model's posterior from its prior."""

    def temperature(self, values: tf.Tensor, bounds: tuple[float, float]) -> None:
        """Notes learnt temperatures, and the lowest and the highest that they can be."""


class Examination(Signs, Checks):
    """Measures the signs in one traced update, which takes no gradients.

    Attributes:
        measures: float32 scalars by name.
    """

    def __init__(self) -> None:
        super().__init__()
        self.measures: dict[str, tf.Tensor] = {}
        self._inputs: list[tf.Tensor] = []  # Of the dense layers in the module under way.

    def watching_layers(self) -> Block:
        graph = tf.compat.v1.get_default_graph()  # A tensor in a loop cannot be read outside it.
        return noting_inputs(lambda x: self._inputs.append(x) if x.graph is graph else None)

    def entering(self, module: str, inputs: Any) -> Any:
        self._inputs.clear()
        return inputs

    def leaving(self, site: Site, outputs: Any) -> Any:
        if site.tensor == "loss":
            return outputs
        if self._inputs[1:] and (self._inputs[-1].shape[0] or _LEAST_ROWS) >= _LEAST_ROWS:
            hidden = tf.cast(self._inputs[-1], tf.float32)
            is_dead = tf.reduce_max(hidden, axis=0) - tf.reduce_min(hidden, axis=0) < 1e-5
            self.measures.setdefault(DEAD_UNITS + site.culprit, _share(is_dead))
        return outputs

    def observations(self, *vectors: tf.Tensor) -> None:
        means = [tf.reduce_mean(tf.abs(rows), axis=0) for rows in vectors]
        if means:
            self.measures["observation"] = tf.reduce_max([tf.reduce_max(mean) for mean in means])

    def policy(self, *choices: Choices | None) -> None:
        for each in choices:
            if isinstance(each, OneHot):
                usage = tf.reduce_mean(each.probs(), axis=0)
                self.measures["same choice"] = tf.reduce_sum(usage**2) / tf.reduce_sum(usage)
            elif each:
                self._continuous(each)

    def policy_change(self, divergence: tf.Tensor) -> None:
        self.measures[POLICY_CHANGE] = divergence

    def values(self, values: tf.Tensor, rewards: tf.Tensor, discount: float) -> None:
        if discount < 1:
            self.measures["value"] = tf.reduce_mean(tf.abs(values))
            self.measures["reward"] = tf.reduce_max(tf.abs(rewards))
            self.measures["horizon"] = tf.constant(1 / (1 - discount))

    def posterior(self, divergence: tf.Tensor) -> None:
        self.measures["divergence"] = divergence

    def temperature(self, values: tf.Tensor, bounds: tuple[float, float]) -> None:
        self.measures["temperature over lowest"] = tf.reduce_min(values) / bounds[0]
        self.measures["temperature over highest"] = tf.reduce_max(values) / bounds[1]

    def _continuous(self, choices: Normal | TanhNormal | TruncatedNormal) -> None:
        if isinstance(choices, TanhNormal):
            actions = tf.tanh(tf.stack([choices.loc + q * choices.scale for q in _QUANTILES]))
        else:
            actions = tf.clip_by_value(choices.loc, -1, 1)[None]
        is_flat = tf.reduce_mean(1 - actions**2, axis=[0, 1]) < 0.02  # The slope of the tanh.
        # A good policy may well use only the limits, but then chooses between them by the state.
        spread = tf.math.reduce_std(tf.reduce_mean(actions, axis=0), axis=0)
        self.measures["saturated"] = _share(is_flat & (spread < 0.25))
        self.measures["spread"] = tf.reduce_max(spread)
        self.measures["deviation"] = tf.exp(tf.reduce_mean(tf.math.log(choices.scale)))


def _share(flags: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(tf.cast(flags, tf.float32))
