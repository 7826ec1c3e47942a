"""The planner's rewards: the four utilities for exploring, and those of the tasks."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from softlearning_tf.exploration.config import CAR, CHEETAH, MaxConfig
from softlearning_tf.exploration.ensemble import HIGHEST_LOG_VARIANCE, Normalizer, Prediction

_FLAG = 0.45


class Transitions(NamedTuple):
    """Raw transitions `[N, ...]`, real or imagined. Rows that are not `valid` may hold anything."""

    states: tf.Tensor
    actions: tf.Tensor
    following: tf.Tensor
    valid: tf.Tensor
    prediction: Any = None  # A `Prediction`, which no task needs.


@dataclasses.dataclass(frozen=True)
class Objective:
    """A reward function `[N]` of transitions, with one that says which end an episode."""

    name: str
    reward: Callable[[Transitions], tf.Tensor]
    ends: Callable[[Transitions], tf.Tensor] = lambda steps: tf.zeros_like(steps.valid)

    def score(self, action: np.ndarray, following: np.ndarray) -> tuple[float, bool]:
        """Returns a task's reward for one real step, and whether that ends the episode."""
        if not np.isfinite(following).all():  # A comparison in the reward could hide it.
            return math.nan, False
        steps = Transitions(None, tf.constant(action[None]), tf.constant(following[None]), [True])
        return float(self.reward(steps)[0]), bool(self.ends(steps)[0])


def renyi_divergence(prediction: Prediction, decay: float) -> tf.Tensor:
    """Returns the members' Jensen-Rényi divergence of order 2, `[N]`. It is at most ln E.

    Args:
        decay: At 1 the variances are as predicted, and at 0 all at their upper bound.
    """
    mean, highest = prediction.mean, math.exp(HIGHEST_LOG_VARIANCE)
    variance = highest - decay * (highest - tf.exp(prediction.log_variance))
    sums = variance[:, None] + variance  # [E, E, N, d]
    overlaps = -0.5 * tf.reduce_sum(tf.square(mean[:, None] - mean) / sums + tf.math.log(sums), -1)
    of_mixture = 2 * math.log(mean.shape[0]) - tf.reduce_logsumexp(overlaps, axis=[0, 1])
    of_members = 0.5 * tf.reduce_sum(tf.math.log(2 * variance), axis=-1)
    return of_mixture - tf.reduce_mean(of_members, axis=0)


def novelty(config: MaxConfig) -> Objective:
    """Returns the Jensen-Rényi utility, which the metrics report whatever the measure in use."""
    decay = config.renyi_decay
    return Objective("novelty", lambda steps: renyi_divergence(steps.prediction, decay))


def utility(config: MaxConfig, normalizer: Normalizer) -> Objective:
    def cp_stdev(steps: Transitions) -> tf.Tensor:
        everyone = tf.ones([config.ensemble_size], tf.bool)
        deviations = _sample_deviation(steps.prediction.mean, everyone)
        return tf.reduce_sum(deviations * normalizer.deltas.deviation.value, axis=-1)

    def traj_stdev(steps: Transitions) -> tf.Tensor:
        deltas = normalizer.apply("deltas", steps.following - steps.states)
        return tf.fill(steps.valid.shape, tf.reduce_sum(_sample_deviation(deltas, steps.valid)))

    def pred_err(steps: Transitions) -> tf.Tensor:
        expected = steps.states + normalizer.raw_deltas(tf.reduce_mean(steps.prediction.mean, 0))
        errors = (expected - steps.following) / normalizer.states.deviation.value
        return tf.reduce_sum(tf.square(errors), axis=-1)

    measures = {"cp_stdev": cp_stdev, "traj_stdev": traj_stdev, "pred_err": pred_err}
    measure = measures.get(config.utility_measure, novelty(config).reward)
    penalty = config.utility_action_norm_penalty
    return Objective("exploration", lambda steps: measure(steps) - penalty * _effort(steps))


def tasks(env_name: str) -> list[Objective]:
    def at_flag(steps: Transitions) -> tf.Tensor:
        return steps.following[:, 0] > _FLAG

    return {
        CHEETAH: [
            Objective("running", lambda steps: steps.following[:, 0] - 0.1 * _effort(steps)),
            Objective("flipping", lambda steps: steps.following[:, 12] - 0.1 * _effort(steps)),
        ],
        CAR: [Objective("capture_flag", lambda m: tf.where(at_flag(m), 100.0, 0.0), at_flag)],
    }.get(env_name, [])


def _effort(steps: Transitions) -> tf.Tensor:
    return tf.reduce_sum(tf.square(steps.actions), axis=-1)


def _sample_deviation(values: tf.Tensor, valid: tf.Tensor) -> tf.Tensor:
    """Returns the sample deviation over the `valid` entries of the first axis; 0 for one entry."""
    count = tf.reduce_sum(tf.cast(valid, tf.float32))
    valid = tf.reshape(valid, [-1, *[1] * (values.shape.rank - 1)])
    mean = tf.reduce_sum(tf.where(valid, values, 0.0), axis=0) / tf.maximum(count, 1)
    squares = tf.reduce_sum(tf.where(valid, tf.square(values - mean), 0.0), axis=0)
    return tf.sqrt(squares / tf.maximum(count - 1, 1))
