"""Dreamer's update: learn a world model from replay, then behaviour from its imagination."""

from collections.abc import Mapping

import tensorflow as tf
import tensorflow_probability as tfp

from dreamer_tf import seeds
from dreamer_tf.agents.dreamer.agent import Rollout, WorldModelAgent
from dreamer_tf.agents.dreamer.v1.behavior import Behavior
from dreamer_tf.agents.dreamer.v1.config import DreamerConfig
from dreamer_tf.agents.dreamer.v1.networks import (
    Decoder,
    Encoder,
    Head,
    gaussian_loss,
    optimizer_for,
)
from dreamer_tf.agents.dreamer.v1.patches import PatchDecoder, PatchEncoder
from dreamer_tf.agents.dreamer.v1.rssm import RSSM, Belief, State, divergence
from dreamer_tf.agents.features import ImageScaler, Scaler
from dreamer_tf.envs.spec import MASK, Spec
from dreamer_tf.errors import UsageError
from dreamer_tf.guard.update.learner import Tensors
from dreamer_tf.guard.update.step import Step
from dreamer_tf.guard.update.watched import present
from dreamer_tf.numerics.layers import as_rows
from dreamer_tf.numerics.noise import Noise


class Dreamer(WorldModelAgent):
    """The networks, their optimisers and the update, in the current Keras precision."""

    rssm: RSSM
    behavior: Behavior
    explorer: Behavior | None

    def __init__(self, config: DreamerConfig, spec: Spec) -> None:
        stoch_size = config.stoch_size * (config.stoch_classes or 1)
        super().__init__(config, spec, stoch_size + config.deter_size)
        self.config, fields, own = config, self.fields, self.own_encoder
        rng = seeds.generator(config.seed, "weights")
        self.scaler = Scaler(fields.others) if fields.features else None
        self.image_scaler = ImageScaler(fields.shapes["image"]) if config.has_patches else None
        encoder, decoder = (
            (PatchEncoder, PatchDecoder) if config.has_patches else (Encoder, Decoder)
        )
        self.encoder = encoder(config, rng) if fields.channels and not own else None
        self.rssm = RSSM(config, rng)
        self.decoder = decoder(config, fields.channels, rng) if fields.channels else None
        self.reward = Head("reward", 2, config, rng)
        self.pcont = Head("pcont", config.mlp_layers or 3, config, rng) if config.pcont else None
        self.mask = Head("mask", 1, config, rng, (self.mask_size,)) if spec.has_mask else None
        self.behavior = Behavior(config, self.actions, self.latent_size, rng)
        self.state_encoder = self.state_decoder = self.explorer = None
        if fields.features and not own:
            self.state_encoder = Head("state_encoder", 2, config, rng, (config.num_units,))
        if fields.features:
            self.state_decoder = Head("state_decoder", 2, config, rng, (fields.features,))
        if config.has_explorer:
            self.explorer = Behavior(config, self.actions, self.latent_size, rng, "expl_")
        self._build_shared([config.num_units] * (config.mlp_layers or 4))
        predictors = present(self.decoder, self.state_decoder, self.reward, self.pcont, self.mask)
        for module in predictors:
            module(tf.zeros([1, self.latent_size]))

        encoders = [own.module] if own else present(self.encoder, self.state_encoder)
        world_model = [*encoders, self.rssm, *predictors, *self.hooks.of_the_model]
        self.model_optimizer = optimizer_for("model", world_model, config.model_lr, config)
        self.modules = present(self.scaler, self.image_scaler, *world_model, *self.bonuses)
        self.optimizers = [self.model_optimizer, *self.bonus_optimizers]
        for behavior in filter(None, (self.behavior, self.explorer)):
            self.modules += behavior.modules
            self.optimizers += behavior.optimizers
        if config.weight_decay and not any(optimizer.decays for optimizer in self.optimizers):
            raise UsageError(
                f"--weight_decay_pattern {config.weight_decay_pattern} matches no weight. "
                "Their names look like model/encoder/h1/kernel."
            )

    def update(self, step: Step, batch: Tensors) -> Tensors:
        """Stages one update from sequences `[B, T, ...]`. All losses use the present weights."""
        states, metrics = self._learn_model(step, batch)
        metrics |= self._learn_bonuses(step, states.features, batch["action"], batch["valid"])
        return metrics | self._learn_behaviour(step, batch, State(*map(step.detach, states)))

    def _learn_model(self, step: Step, batch: Tensors) -> tuple[State, Tensors]:
        config, valid = self.config, batch["valid"]
        embeddings = self.embed(inputs := self.preprocess(batch))
        rewards = tf.tanh(batch["reward"]) if config.clip_rewards == "tanh" else batch["reward"]

        states, posterior, prior = self.observe(batch, embeddings, step.noise)
        features, losses = states.features, {}
        for name, decoder in {"image": self.decoder, "state": self.state_decoder}.items():
            if decoder:
                errors = gaussian_loss(decoder(self._for_decoders(features)), inputs[name])
                losses[f"{name}_loss"] = step.mean(errors, valid)
        errors = gaussian_loss(self.reward(self._for_rewards(features)), rewards)
        losses["reward_loss"] = config.reward_loss_scale * step.mean(errors, valid)
        if self.pcont:
            continues = tfp.distributions.Bernoulli(logits=self.pcont(features), dtype=tf.float32)
            surprise = -continues.log_prob(config.discount * batch["discount"])
            losses["pcont_loss"] = config.pcont_scale * step.mean(surprise, valid)
        losses |= self._mask_term(step, features, batch)
        losses |= self.hooks.model_terms(step, features, embeddings, batch)
        kl = step.mean(divergence(posterior, prior, config.kl_balance), valid)
        step.signs.posterior(kl)
        div = tf.where(kl < config.free_nats, config.free_nats, kl)  # tf.maximum can hide a NaN.
        scales, terms = (
            self._reconstruction_scales | {"div": config.kl_scale},
            losses | {"div": div},
        )
        weighted = {name: scales.get(name, 1) * term for name, term in terms.items()}

        return states, {
            "prior_ent": step.mean(prior.distribution.entropy(), valid),
            "post_ent": step.mean(posterior.distribution.entropy(), valid),
            **terms,
            "model_loss": step.minimize(self.model_optimizer, weighted),
        }

    def _learn_behaviour(self, step: Step, batch: Tensors, states: State) -> Tensors:
        config, noise = self.config, step.noise
        # With pcont, the original starts no rollout from a sequence's last row.
        times = start_times(batch["valid"].shape[1] - config.pcont, config.imag_starts, noise)

        def starting(sequences: tf.Tensor) -> tf.Tensor:
            return as_rows(tf.gather(sequences, times, axis=1))

        starts, mask = State(*map(starting, states)), starting(batch[MASK]) if self.mask else None
        alive = step.detach(starting(batch["valid"] & ~batch["is_terminal"]))  # [N]
        rollout = self.imagine(self.behavior.actor, starts, mask, config.horizon, noise)
        latents, actions, discounts = self._rewarded_steps(rollout)
        bonus, cloning = self._own_bonus(latents, actions), None
        if config.cloning_weight:
            cloning = self._cloning_error(step, states.features, batch["action"], batch["valid"])
        rewards, own_loss = self.predicted_reward(latents[1:]) + bonus, self.hooks.actor_loss
        values, metrics = self.behavior.learn(
            step, rollout, rewards, discounts, alive, own_loss, cloning
        )
        # A small update saves a pass of the actor, and measures it where the rollouts start.
        choices, counts = rollout.choices[0], alive
        if not config.imag_starts:
            choices = self.behavior.actor.distribution(
                as_rows(states.features), self.mask_in(batch)
            )
            counts = as_rows(batch["valid"])
        metrics["action_ent"] = step.mean(choices.entropy(noise), counts)
        step.signs.policy(choices)
        largest = tf.abs(batch["reward"]) + tf.reduce_max(tf.abs(bonus))
        step.signs.values(values, largest, config.discount)

        if explorer := self.explorer:
            rollout = self.imagine(explorer.actor, starts, mask, config.horizon, noise)
            latents, actions, discounts = self._rewarded_steps(rollout)
            rewards = self._exploration_rewards(latents, actions)
            metrics |= explorer.learn(step, rollout, rewards, discounts, alive)[1]
        return metrics

    def _rewarded_steps(self, rollout: Rollout) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """The latents, actions and discounts of all steps but the last, whose value stands in."""
        latents, actions = tf.stack(rollout.latents[:-1]), tf.stack(rollout.actions[:-1])
        if self.pcont:
            return latents, actions, tf.sigmoid(self.pcont(latents[1:]))
        return latents, actions, tf.fill(actions.shape[:2], self.config.discount)

    def predicted_reward(self, latents: tf.Tensor) -> tf.Tensor:
        return self.reward(latents)

    def preprocess(self, observation: Mapping[str, tf.Tensor]) -> Tensors:
        """Centres the `image`, and scales the `state`, and a small image, to about unit size."""
        inputs = {}
        if self.fields.images:
            pixels = self.fields.pixels(observation)
            inputs["image"] = self.image_scaler(pixels) if self.image_scaler else pixels - 0.5
        if self.scaler:
            inputs["state"] = self.scaler(self.fields.state(observation))
        return inputs

    def embed(self, inputs: Tensors) -> tf.Tensor:
        if self.own_encoder:
            pixels = {"image": self._pixels(inputs["image"])} if self.decoder else {}
            return self.own_encoder(inputs | pixels)
        encoders = {"image": self.encoder, "state": self.state_encoder}
        parts = [encoder(inputs[name]) for name, encoder in encoders.items() if encoder]
        return tf.concat([tf.cast(part, parts[-1].dtype) for part in parts], axis=-1)

    def observe(
        self, batch: Tensors, embeddings: tf.Tensor, noise: Noise
    ) -> tuple[State, Belief, Belief]:
        start = self.rssm.split(tf.zeros([batch["action"].shape[0], self.latent_size]))
        return self.rssm.observe(start, batch["action"], embeddings, noise)

    def reconstruct(self, latents: tf.Tensor) -> Tensors:
        joined = {"image": self._pixels(self.decoder(latents))} if self.decoder else {}
        if self.state_decoder and self.scaler:
            joined["state"] = self.scaler.inverse(self.state_decoder(latents))
        return joined

    def outcomes(self, latents: tf.Tensor) -> Tensors:
        reward = self.reward(latents)
        if self.config.clip_rewards == "tanh":
            reward = tf.atanh(tf.clip_by_value(reward, -1 + 1e-6, 1 - 1e-6))
        goes_on = tf.ones_like(reward)
        if self.pcont and self.config.discount:  # It has learnt their product.
            goes_on = tf.minimum(tf.sigmoid(self.pcont(latents)) / self.config.discount, 1)
        return {"reward": reward, "continue": goes_on, "value": self.behavior.value(latents)}

    def _pixels(self, image: tf.Tensor) -> tf.Tensor:
        """Takes a preprocessed image back to [0, 1]."""
        return self.image_scaler.inverse(image) if self.image_scaler else image + 0.5


def start_times(length: int, count: int | None, noise: Noise) -> tf.Tensor:
    """Picks `count` evenly spaced rows of a sequence, or all. Each row has the same chance."""
    if not count:
        return tf.range(length)
    return (tf.range(count) * length + noise.integers([], length)) // count
