"""λ-returns, which both versions of Dreamer train their critics on."""

import tensorflow as tf


def lambda_returns(
    rewards: tf.Tensor, values: tf.Tensor, discounts: tf.Tensor, mixing: tf.Tensor | float
) -> tf.Tensor:
    """R_t = r_t + c_t ((1 - λ_t) v_t+1 + λ_t R_t+1), from R_H-1 = v_H-1.

    `values` are `[H, N]`. The result and the others, which describe the step from t to t + 1, are
    `[H - 1, N]`.
    """
    one_step = rewards + discounts * (1 - mixing) * values[1:]
    returns = [values[-1]]
    for known, carried in zip(
        tf.unstack(one_step)[::-1], tf.unstack(mixing * discounts)[::-1], strict=True
    ):
        returns.append(known + carried * returns[-1])
    return tf.stack(returns[:0:-1])
