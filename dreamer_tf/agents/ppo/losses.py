"""PPO's surrogate objective, and the returns of generalised advantage estimation."""

import numpy as np
import tensorflow as tf

_MOST_LOG_RATIO = 20.0  # An infinite ratio would make even a clipped term's gradient NaN.


def lambda_returns(
    rewards: np.ndarray, values: np.ndarray, gammas: np.ndarray, lambd: float
) -> np.ndarray:
    """Returns `[T, K]` for `rewards` `[T, K]` and `values` `[T + 1, K]`: GAE plus the values.

    Args:
        gammas: The discount after each reward. They are broadcast to the rewards.
    """
    returns = np.vstack([rewards + gammas * (1 - lambd) * values[1:], values[-1:]], dtype=float)
    carried = np.broadcast_to(gammas * lambd, rewards.shape)
    for row in reversed(range(len(rewards))):
        returns[row] += carried[row] * returns[row + 1]
    return returns[:-1]


def clipped_objective(
    log_ratios: tf.Tensor, advantages: tf.Tensor, epsilon: tf.Tensor | float
) -> tf.Tensor:
    """Returns PPO's clipped surrogate objective. `advantages` broadcast with `log_ratios`."""
    ratios = tf.exp(tf.minimum(log_ratios, _MOST_LOG_RATIO))
    clipped = tf.clip_by_value(ratios, 1 - epsilon, 1 + epsilon)
    return tf.minimum(ratios * advantages, clipped * advantages)
