"""One behaviour's networks, and its three kinds of update: SAC, reward modules and cloning."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from dreamer_tf import seeds
from dreamer_tf.guard.learner import Tensors
from dreamer_tf.guard.step import Step
from dreamer_tf.numerics.distributions import OneHot
from softlearning_tf.mlagents import reward_modules
from softlearning_tf.mlagents.behavior import Behavior
from softlearning_tf.mlagents.config import BehaviorConfig
from softlearning_tf.mlagents.policy import MASKS, Policy
from softlearning_tf.mlagents.reward_modules import RewardModule, Rows
from softlearning_tf.mlagents.sac import SAC
from softlearning_tf.parts.pool import NEXT_OBSERVATIONS, OBSERVATIONS

RATE, CLONING_RATE = "rate", "cloning_rate"  # A batch with neither trains the reward modules.
DEMO = "demo/"  # Before the keys of demonstrated rows.
_MODULES: dict[str, Any] = {
    "curiosity": reward_modules.Curiosity,
    "gail": reward_modules.GAIL,
    "rnd": reward_modules.RND,
}


class Agent:
    """Made in the current Keras precision."""

    def __init__(self, config: BehaviorConfig, behavior: Behavior, seed: int) -> None:
        self._signals, rng = config.reward_signals.on, seeds.generator(seed, "weights")
        self.policy = Policy(config.network_settings, behavior, rng)
        self.sac = SAC(config, self.policy, rng)
        self.reward_modules: dict[str, RewardModule] = {
            name: _MODULES[name](settings, behavior, rng)
            for name, settings in self._signals.items()
            if name in _MODULES
        }
        self.modules = [*self.policy.modules, *self.sac.modules]
        self.optimizers = [*self.sac.optimizers]
        for module in self.reward_modules.values():
            self.modules += module.modules
            self.optimizers.append(module.optimizer)
        if config.behavioral_cloning:
            self._cloning = reward_modules.new_optimizer("cloning", [self.policy.actor], 0)
            self.optimizers.append(self._cloning)

    def update(self, step: Step, batch: Tensors) -> Tensors:
        if CLONING_RATE in batch:
            return self._clone(step, self._rows(batch, DEMO), batch[CLONING_RATE])
        rows = self._rows(batch)
        if RATE in batch:
            rewards = self._rewards(rows, batch["rewards"])
            return self.sac.update(step, rows, batch.get(MASKS), rewards, batch[RATE])
        expert = self._rows(batch, DEMO) if "gail" in self._signals else None
        metrics: Tensors = {}
        for module in self.reward_modules.values():
            metrics |= module.update(step, rows, expert)
        return metrics

    def appraise(self, batch: Tensors) -> list[tf.Tensor]:
        """Rewards and values `[N, signals]`, and the entropy `[N]`, for the summaries."""
        rows = self._rows(batch)
        inputs = self.policy.normalized(rows.inputs)
        entropy = self.policy.choices(inputs, batch.get(MASKS)).entropy()
        return [self._rewards(rows, batch["rewards"]), self.sac.value.of(inputs)[..., 0], entropy]

    def _rewards(self, rows: Rows, extrinsic: tf.Tensor) -> tf.Tensor:
        learnt = self.reward_modules
        columns = [
            learnt[name].reward(rows) if name in learnt else signal.strength * extrinsic
            for name, signal in self._signals.items()
        ]
        return tf.stack(columns, axis=1)

    def _clone(self, step: Step, expert: Rows, rate: tf.Tensor) -> Tensors:
        behavior = self.policy.behavior
        choices, loss = self.policy.choices(self.policy.normalized(expert.inputs)), 0.0
        values, chosen = tf.split(expert.actions, [behavior.continuous, -1], axis=1)
        if choices.continuous:
            loss += step.mean(tf.square(choices.continuous.sample(step.noise) - values))
        if isinstance(choices.discrete, OneHot):
            loss -= step.mean(choices.discrete.log_prob(chosen)) / len(behavior.branches)
        return {"Losses/Pretraining Loss": step.minimize(self._cloning, {"cloning": loss}, rate)}

    def _rows(self, batch: Mapping[str, tf.Tensor], prefix: str = "") -> Rows:
        following = None if prefix else self.policy.raw(batch, NEXT_OBSERVATIONS)
        inputs = self.policy.raw(batch, prefix + OBSERVATIONS)
        return Rows(inputs, batch[f"{prefix}actions"], batch[f"{prefix}dones"], following)
