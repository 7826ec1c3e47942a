"""One behaviour's networks, and its three kinds of update: its trainer's, signals' and cloning."""

import tensorflow as tf

from dreamer_tf import seeds
from dreamer_tf.envs.spec import Spec
from dreamer_tf.guard.update.learner import Tensors
from dreamer_tf.guard.update.step import Step
from dreamer_tf.guard.update.watched import Watched
from softlearning_tf.mlagents.config import BehaviorConfig
from softlearning_tf.mlagents.networks import Memory
from softlearning_tf.mlagents.poca import POCA
from softlearning_tf.mlagents.policy import Policy
from softlearning_tf.mlagents.ppo.losses import PPO, OnPolicy
from softlearning_tf.mlagents.reward_modules import RewardSignals, Rows, new_optimizer
from softlearning_tf.mlagents.rows import CLONING_RATE, DEMO, RATE, VALID
from softlearning_tf.mlagents.sac.losses import SAC


class Agent:
    """A behaviour's networks and optimisers, in the current Keras precision."""

    def __init__(self, config: BehaviorConfig, spec: Spec, seed: int) -> None:
        rng, self.config = seeds.generator(seed, "weights"), config
        self.policy = Policy(config, spec, rng)
        self.signals = RewardSignals(config.reward_signals, self.policy, rng)
        self.method: SAC | OnPolicy = (
            SAC(config, self.policy, self.signals, rng)
            if config.trainer_type == "sac"
            else {"ppo": PPO, "poca": POCA}[config.trainer_type](config, self.policy, rng)
        )
        self.modules: list[Watched] = [*self.policy.modules, *self.method.modules]
        self.optimizers = [*self.method.optimizers]
        for module in self.signals.learnt.values():
            self.modules += module.modules
            self.optimizers.append(module.optimizer)
        if config.behavioral_cloning:
            self._cloning = new_optimizer("cloning", [self.policy.actor], 0)
            self.optimizers.append(self._cloning)

    def update(self, step: Step, batch: Tensors) -> Tensors:
        if CLONING_RATE in batch:
            return self._clone(step, batch)
        return (self.method if RATE in batch else self.signals).update(step, batch)

    def _clone(self, step: Step, batch: Tensors) -> Tensors:
        """Fits the action that would be sent. Each sequence starts with a blank memory."""
        policy, actions = self.policy, self.policy.spec.actions
        expert, length = Rows.of(batch, policy, DEMO), self.config.network_settings.sequence_length
        memory = Memory(policy.initial_state(expert.actions.shape[0] // length), length)
        choices, loss = policy.choices(policy.normalized(expert.inputs), None, memory), 0.0
        values, chosen = tf.split(expert.actions, [actions.continuous, -1], axis=1)
        valid = batch[VALID][:, None] if VALID in batch else True
        if choices.continuous:
            sent = choices.in_bounds(choices.continuous.sample(step.noise))
            loss += step.mean(tf.square(sent - values), valid)
        if choices.discrete:
            log_probs = choices.discrete.log_prob(chosen)[:, None]
            loss -= step.mean(log_probs, valid) / len(actions.counts)
        loss = step.minimize(self._cloning, {"cloning": loss}, batch[CLONING_RATE])
        return {"Losses/Pretraining Loss": loss}
