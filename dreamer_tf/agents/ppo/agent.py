"""PPO's actor and critic, their update, and how they act."""

from collections.abc import Mapping

import keras
import tensorflow as tf

from dreamer_tf import seeds
from dreamer_tf.agents.features import Fields
from dreamer_tf.agents.ppo.config import PPOConfig
from dreamer_tf.agents.ppo.losses import clipped_objective
from dreamer_tf.agents.ppo.networks import MLP, Deviation, Encoder, Normalizer
from dreamer_tf.envs.spec import MASK, Spec
from dreamer_tf.guard.update.learner import Tensors
from dreamer_tf.guard.update.step import Step
from dreamer_tf.guard.update.watched import present, weights_of
from dreamer_tf.numerics.distributions import Hybrid, Normal, OneHot
from dreamer_tf.numerics.noise import Noise
from dreamer_tf.numerics.optimizer import Optimizer

OBSERVATION = "observation/"  # Before a field, in a batch.


class PPO:
    """An actor and a critic, which share only the encoder of images.

    Attributes:
        normalizer: Standardises all observations except images. None if there are only images.
        return_scale: Holds the moments of the discounted returns, by which rewards are scaled.
    """

    def __init__(self, config: PPOConfig, spec: Spec) -> None:
        self._config, self.actions, self.frames = config, spec.actions, config.frames_of(spec)
        self.fields = Fields(self.frames.widened(spec))
        self._has_mask, shapes = spec.has_mask, self.fields.shapes
        rng = seeds.generator(config.seed, "weights")
        features, size = self.fields.features, spec.actions.continuous
        self.normalizer = Normalizer("normalizer", features) if features else None
        self.return_scale = Normalizer("return_scale", 1)
        self.encoder = Encoder(shapes["image"], config.cnn_depth, rng) if spec.images else None
        width = features + (self.encoder.stack[-1].units if self.encoder else 0)
        sizes = [width, *[config.num_units] * config.mlp_layers]
        self.actor = MLP("actor", [*sizes, spec.actions.size], 0.01, rng)
        self.critic = MLP("critic", [*sizes, 1], 1, rng)
        self.deviation = Deviation(size, config.initial_std) if size else None
        trained = present(self.encoder, self.actor, self.deviation, self.critic)
        self.modules = present(self.normalizer, self.return_scale, *trained)
        float16 = keras.config.dtype_policy().compute_dtype == "float16"
        rate, clip = config.learning_rate or 0, config.grad_clip
        self.optimizers = [
            Optimizer("policy", weights_of(trained), rate, clip=clip, float16=float16)
        ]

    def features(self, observation: Mapping[str, tf.Tensor]) -> tf.Tensor:
        parts = [self.encoder(self.fields.pixels(observation))] if self.encoder else []
        if self.normalizer:
            parts.append(self.normalizer(self.fields.state(observation)))
        return tf.concat(parts, axis=1)

    def policy(self, features: tf.Tensor, observation: Mapping[str, tf.Tensor]) -> Hybrid:
        outputs, counts, size = self.actor(features), self.actions.counts, self.actions.continuous
        means, logits = (
            tf.split(outputs, [size, sum(counts)], 1) if size and counts else [outputs] * 2
        )
        mask = observation[MASK] if self._has_mask else None
        return Hybrid(
            Normal(means, self.deviation(means)) if self.deviation else None,
            OneHot(logits, counts, mask) if counts else None,
        )

    def update(self, step: Step, batch: Tensors) -> Tensors:
        """Takes one step on a batch of `Rollout`."""
        config = self._config
        observation = {name: batch[OBSERVATION + name] for name in self.fields.names}
        features = self.features(observation)
        policy, values = self.policy(features, observation), self.critic(features)[:, 0]
        log_ratios = policy.log_prob(batch["action"]) - batch["log_prob"]
        policy_loss = -step.mean(
            clipped_objective(log_ratios, batch["advantage"], config.clip_range)
        )
        value_loss = step.mean(tf.square(values - batch["return"]))
        entropy = step.mean(policy.entropy(step.noise))
        terms = {"policy_loss": policy_loss, "value_loss": config.value_weight * value_loss}
        if config.entropy_weight:
            terms["entropy_bonus"] = -config.entropy_weight * entropy
        step.minimize(self.optimizers[0], terms)
        step.signs.policy(*policy.parts)
        step.signs.values(values, batch["reward"], config.discount)
        changes = tf.math.expm1(log_ratios)
        step.signs.policy_change(divergence := step.mean(changes - log_ratios))
        return {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "approx_kl": divergence,
            "clip_fraction": step.mean(tf.cast(tf.abs(changes) > config.clip_range, tf.float32)),
        }


class PPOPolicy:
    """PPO's `Policy`, which samples its actor and clips the continuous entries to ±1.

    Args:
        is_training: Whether to return what a `Rollout` stores: the unclipped action, followed by
            its log-probability and the observation's value.
    """

    def __init__(self, agent: PPO, is_training: bool) -> None:
        self._agent, self._is_training, self.inputs = agent, is_training, agent.fields.names

    def initial_state(self, batch_size: int) -> tf.Tensor:
        return tf.zeros([batch_size, 0])

    def __call__(
        self, observation: Mapping[str, tf.Tensor], state: tf.Tensor, noise: Noise
    ) -> tuple[tf.Tensor, tf.Tensor]:
        features = self._agent.features(observation)
        policy = self._agent.policy(features, observation)
        action = policy.sample(noise)
        if not self._is_training:
            return tf.clip_by_value(action, -1, 1), state
        estimates = policy.log_prob(action)[:, None], self._agent.critic(features)
        return tf.concat([action, *estimates], axis=1), state
