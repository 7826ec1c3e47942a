"""The planner's agent: SAC with a state-value network and a fixed temperature."""

import keras
import numpy as np
import tensorflow as tf

from dreamer_tf.envs.spec import Spec
from dreamer_tf.guard.update.learner import Tensors
from dreamer_tf.guard.update.step import Step
from dreamer_tf.guard.update.watched import weights_of
from dreamer_tf.numerics import rules, runtime
from dreamer_tf.numerics.distributions import TanhNormal
from dreamer_tf.numerics.noise import Noise
from dreamer_tf.numerics.optimizer import Optimizer
from softlearning_tf.algorithms.networks import MLP, Observations, StatelessPolicy, leaky_relu
from softlearning_tf.exploration.buffer import STATE, Arrays
from softlearning_tf.exploration.config import MaxConfig
from softlearning_tf.exploration.ensemble import Normalizer

_SLACK = 2  # Since the entropy's share of a value is bounded only on average.


class SAC:
    """The planner's Soft Actor-Critic. Its networks read normalised states, and raw actions."""

    def __init__(self, config: MaxConfig, normalizer: Normalizer, spec: Spec) -> None:
        self.config, self.normalizer = config, normalizer
        states, actions = spec.state_size, spec.actions.size
        rng = np.random.default_rng(0)  # Each plan starts from `new_weights`.

        def network(name: str, inputs: int, outputs: int = 1) -> MLP:
            return MLP(name, [inputs, *[config.policy_n_hidden] * 2, outputs], rng, leaky_relu)

        def optimizer(name: str, *modules: MLP) -> Optimizer:
            options = {"rule": rules.TorchAdam(limit=5), "float16": runtime.is_float16()}
            return Optimizer(name, weights_of(modules), config.policy_lr, **options)  # type: ignore[arg-type]

        self.actor = network("policy", states, 2 * actions)
        self.critics = [network(f"Q_{index}", states + actions) for index in range(2)]
        self.value, self.target = network("value", states), network("value_target", states)
        self.modules = [normalizer, self.actor, *self.critics, self.value, self.target]
        self.optimizers = [
            optimizer("critic", *self.critics, self.value),
            optimizer("policy", self.actor),
        ]

    def policy(self, states: tf.Tensor) -> TanhNormal:
        loc, raw = tf.split(self.actor(states), 2, axis=1)
        return TanhNormal(loc, tf.exp(-20 + 11 * (tf.tanh(raw) + 1)))

    def as_policy(self, squashed: bool = False) -> StatelessPolicy:
        """Returns a `Policy` on raw states, with the environment's extra tanh if `squashed`."""

        def act(observation: Observations, noise: Noise) -> tf.Tensor:
            actions = self.policy(self.normalizer.apply("states", observation[STATE])).sample(noise)
            return tf.tanh(actions) if squashed else actions

        return StatelessPolicy((STATE,), act)

    def update(self, step: Step, batch: Tensors) -> Tensors:
        """Trains on transitions `[N, ...]` at `alpha`, with values bounded by any `largest_reward`.

        With `in_sample`, a state is worth no more than its stored action. A real state has only
        that one, so nothing corrects the critics elsewhere, and the policy would climb their errors
        for as long as it is trained on those states alone: on 128 steps, values grew tenfold in 500
        updates.
        """
        config, states = self.config, batch["states"]
        future = tf.where(batch["ends"], 0.0, self.target(batch["following"])[:, 0])
        if "largest_reward" in batch and config.policy_gamma < 1:
            # Where a rollout was cut, nothing else keeps a value within what the rewards allow.
            entropy = batch["alpha"] * batch["actions"].shape[1]
            most = tf.maximum(batch["largest_reward"], 1) + entropy
            bound = _SLACK * most / (1 - config.policy_gamma)
            future = tf.clip_by_value(future, -bound, bound)
        returns = batch["rewards"] + config.policy_gamma * future
        choices = self.policy(states)
        actions, log_probs = choices.sample_with_log_prob(step.noise)
        soft_value = tf.minimum(*self._values(states, actions)) - batch["alpha"] * log_probs

        def error(values: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
            return 0.5 * step.mean(tf.square(values - tf.stop_gradient(targets)))

        stored = self._values(states, batch["actions"])
        critic_losses = {f"Q_{index}_loss": error(q, returns) for index, q in enumerate(stored)}
        capped = tf.minimum(soft_value, tf.minimum(*stored))
        worth = tf.where(batch["in_sample"], capped, soft_value)
        critic_losses["value_loss"] = error(self.value(states)[:, 0], worth)
        # On the mean before the tanh, so that it can pull a saturated one back.
        penalty = step.mean(tf.square(choices.loc) + tf.square(tf.math.log(choices.scale)))
        policy_losses = {"policy_loss": 0.001 * penalty - step.mean(soft_value)}
        for optimizer, terms in zip(self.optimizers, (critic_losses, policy_losses), strict=True):
            step.minimize(optimizer, terms)
        step.follow(zip(self.target.weights, self.value.weights, strict=True), config.policy_tau)
        return critic_losses | policy_losses

    def new_weights(self, rng: np.random.Generator) -> Arrays:
        def new(shape: tuple[int, ...]) -> np.ndarray:
            if len(shape) == 1:
                return np.zeros(shape, np.float32)
            return keras.initializers.Orthogonal(seed=int(rng.integers(2**31)))(shape).numpy()

        trained = weights_of([self.actor, *self.critics, self.value])
        weights = {name: new(tuple(weight.shape)) for name, weight in trained.items()}
        copies = weights_of([self.target])
        return weights | {name: weights[name.replace("value_target", "value")] for name in copies}

    def _values(self, states: tf.Tensor, actions: tf.Tensor) -> list[tf.Tensor]:
        both = tf.concat([states, actions], axis=1)
        return [critic(both)[:, 0] for critic in self.critics]
