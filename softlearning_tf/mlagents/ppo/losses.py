"""PPO (Schulman et al., 2017), with a ratio for each entry of the action, as the original has."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from dreamer_tf.guard.update.learner import Tensors
from dreamer_tf.guard.update.step import Step
from dreamer_tf.guard.update.watched import Watched
from dreamer_tf.numerics.distributions import Normal
from softlearning_tf.algorithms.pool import OBSERVATIONS
from softlearning_tf.mlagents.config import BehaviorConfig, PPOSettings
from softlearning_tf.mlagents.memory import Memory
from softlearning_tf.mlagents.method import Critic
from softlearning_tf.mlagents.networks import Builder
from softlearning_tf.mlagents.policy import SPAN, Policy
from softlearning_tf.mlagents.reward_modules import new_optimizer
from softlearning_tf.mlagents.rows import (
    CRITIC_MEMORIES,
    DRAWS,
    LOG_PROBS,
    MASKS,
    MEMORIES,
    RATE,
    VALID,
)

_MOST_LOG_RATIO = 20.0  # An infinite ratio would make even a clipped term's gradient NaN.


def lambda_returns(
    rewards: np.ndarray, values: np.ndarray, gammas: np.ndarray, lambd: float
) -> np.ndarray:
    """Returns `[T, K]` for `rewards` `[T, K]` and `values` `[T + 1, K]`: GAE plus the values."""
    returns = np.vstack([rewards + gammas * (1 - lambd) * values[1:], values[-1:]], dtype=float)
    for row in reversed(range(len(rewards))):
        returns[row] += gammas * lambd * returns[row + 1]
    return returns[:-1]


def clipped_objective(
    log_ratios: tf.Tensor, advantages: tf.Tensor, epsilon: tf.Tensor
) -> tf.Tensor:
    """PPO's surrogate for each of `log_ratios`, with which `advantages` broadcast."""
    ratios = tf.exp(tf.minimum(log_ratios, _MOST_LOG_RATIO))
    clipped = tf.clip_by_value(ratios, 1 - epsilon, 1 + epsilon)
    return tf.minimum(ratios * advantages, clipped * advantages)


class OnPolicy:
    """The update that PPO and POCA share. One optimiser moves the policy and the `critic`.

    Besides its rows, a batch has `advantages` `[N]`; `returns` and `signal_rewards` `[N, signals]`;
    and the scalars `epsilon` and `beta`.
    """

    estimates: Sequence[str] = ("Value Estimate",)

    def __init__(self, config: BehaviorConfig, policy: Policy, critic: Watched) -> None:
        self.modules, self._policy, self.memory_size = [critic], policy, policy.memory_size
        rate = config.hyperparameters.learning_rate
        self.optimizers = [new_optimizer("policy", [policy.actor, critic], rate)]
        self._length = config.network_settings.sequence_length
        self._signals = len(config.reward_signals.on)
        self._gamma = max(config.reward_signals.gammas)

    def estimate(self, batch: Tensors, memory: Memory | None) -> Tensors:
        raise NotImplementedError

    def baseline_loss(self, step: Step, batch: Tensors, baselines: tf.Tensor) -> tf.Tensor | None:
        """The loss of the estimates beyond the values, if there are any."""
        return None

    def update(self, step: Step, batch: Tensors) -> Tensors:
        policy, valid, epsilon = self._policy, batch[VALID][:, None], batch["epsilon"]
        inputs = policy.seen(batch, OBSERVATIONS)
        memory = Memory.stored(batch, MEMORIES, self._length)
        choices = policy.choices(inputs, batch.get(MASKS), memory)
        chosen = batch["actions"][:, policy.spec.actions.continuous :]
        change = choices.separate_log_probs(batch.get(DRAWS), chosen) - batch[LOG_PROBS]
        objective = clipped_objective(change, batch["advantages"][:, None], epsilon)
        policy_loss = -step.mean(objective, valid)

        estimates = self.estimate(batch, Memory.stored(batch, CRITIC_MEMORIES, self._length))
        values, baselines = tf.split(estimates["values"], [self._signals, -1], axis=1)
        # Unclipped: the original's clip has no effect, and its samples were tuned that way.
        value_loss = step.mean(tf.square(values - batch["returns"]), valid)
        terms = {
            "policy_loss": policy_loss,
            "value_loss": 0.5 * value_loss,
            "entropy_bonus": -batch["beta"] * step.mean(choices.entropy(), batch[VALID]),
        }
        metrics = {
            "Losses/Policy Loss": tf.abs(policy_loss),
            "Losses/Value Loss": value_loss,
            "Policy/Learning Rate": self.optimizers[0].rate_share * batch[RATE],
            "Policy/Epsilon": epsilon,
            "Policy/Beta": batch["beta"],
        }
        if (baseline_loss := self.baseline_loss(step, batch, baselines)) is not None:
            terms["baseline_loss"] = 0.25 * baseline_loss
            metrics["Losses/Baseline Loss"] = baseline_loss
        gaussian = choices.continuous
        sent = Normal(gaussian.loc / SPAN, gaussian.scale / SPAN) if gaussian else None
        step.signs.policy(sent, choices.discrete)
        step.signs.values(values, batch["signal_rewards"], self._gamma)
        step.minimize(self.optimizers[0], terms, batch[RATE])
        return metrics


class _Heads(Watched):
    """A `shared_critic`: an output for each signal, on the policy's features."""

    def __init__(self, config: BehaviorConfig, rng: np.random.Generator) -> None:
        super().__init__("value")
        build, settings = Builder(rng), config.network_settings
        self.stack = [build.head(signal, 1) for signal in config.reward_signals.on]
        self(tf.zeros([1, settings.memory_size // 2 or settings.hidden_units]))

    def call(self, features: tf.Tensor) -> tf.Tensor:
        return tf.concat([head(features) for head in self.stack], axis=1)


class PPO(OnPolicy):
    def __init__(self, config: BehaviorConfig, policy: Policy, rng: np.random.Generator) -> None:
        assert isinstance(config.hyperparameters, PPOSettings)
        is_shared = config.hyperparameters.shared_critic
        self._critic = (
            _Heads(config, rng) if is_shared else Critic("value", config, policy.spec, rng)
        )
        super().__init__(config, policy, self._critic)

    def estimate(self, batch: Tensors, memory: Memory | None) -> Tensors:
        inputs = self._policy.seen(batch, OBSERVATIONS)
        if isinstance(self._critic, Critic):
            return self._critic.of(inputs, memory)
        outputs = self._policy.actor.outputs_for(inputs, memory)
        return outputs | {"values": self._critic(outputs["features"])}
