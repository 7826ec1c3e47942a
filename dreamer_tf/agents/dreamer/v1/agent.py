"""Dreamer's update: learn a world model from replay, then behaviour from its imagination."""

import math
from collections.abc import Mapping

import keras
import tensorflow as tf
import tensorflow_probability as tfp

from dreamer_tf import seeds
from dreamer_tf.agents.dreamer.agent import WorldModelAgent, lambda_returns
from dreamer_tf.agents.dreamer.v1.config import DreamerConfig
from dreamer_tf.agents.dreamer.v1.networks import Actor, Decoder, Encoder, Head
from dreamer_tf.agents.dreamer.v1.rssm import RSSM, Belief, State, divergence
from dreamer_tf.agents.features import Scaler
from dreamer_tf.envs.spec import MASK, Spec
from dreamer_tf.errors import UsageError
from dreamer_tf.guard.update.learner import Tensors
from dreamer_tf.guard.update.step import Step
from dreamer_tf.guard.update.watched import Watched, present, weights_of
from dreamer_tf.numerics import runtime
from dreamer_tf.numerics.kernels import half_sum_of_squares
from dreamer_tf.numerics.layers import as_rows
from dreamer_tf.numerics.noise import Noise
from dreamer_tf.numerics.optimizer import Optimizer

_SLOW_VALUE_UPDATES = 100


class Dreamer(WorldModelAgent):
    """The networks, their three optimisers and the update, in the current Keras precision."""

    rssm: RSSM
    actor: Actor

    def __init__(self, config: DreamerConfig, spec: Spec) -> None:
        stoch_size = config.stoch_size * (config.stoch_classes or 1)
        super().__init__(config, spec, stoch_size + config.deter_size)
        self.config, fields, own = config, self.fields, self.own_encoder
        rng = seeds.generator(config.seed, "weights")
        self.scaler = Scaler(fields.others) if fields.features else None
        self.encoder = Encoder(config, rng) if fields.channels and not own else None
        self.rssm = RSSM(config, rng)
        self.decoder = Decoder(config, fields.channels, rng) if fields.channels else None
        self.reward = Head("reward", 2, config, rng)
        self.pcont = Head("pcont", 3, config, rng) if config.pcont else None
        self.mask = Head("mask", 1, config, rng, (self.mask_size,)) if spec.has_mask else None
        self.actor = Actor(config, self.actions, rng)
        self.value = Head("value", 3, config, rng)
        self.slow_value = Head("slow_value", 3, config, rng) if config.slow_value else None
        self.state_encoder = self.state_decoder = None
        if fields.features and not own:
            self.state_encoder = Head("state_encoder", 2, config, rng, (config.num_units,))
        if fields.features:
            self.state_decoder = Head("state_decoder", 2, config, rng, (fields.features,))
        predictors = present(self.decoder, self.state_decoder, self.reward, self.pcont, self.mask)
        encoders = [own.module] if own else present(self.encoder, self.state_encoder)
        world_model = present(*encoders, self.rssm, *predictors, self.extra_loss)
        self.modules = present(self.scaler, *world_model, self.actor, self.value, self.slow_value)

        self._build_rssm()
        for module in present(*predictors, self.actor, self.value, self.slow_value):
            module(tf.zeros([1, self.latent_size]))
        for slow, weight in self._slow_pairs():
            slow.assign(weight)

        self.model_optimizer = self._optimizer("model", world_model, config.model_lr)
        self.actor_optimizer = self._optimizer("actor", [self.actor], config.actor_lr)
        self.value_optimizer = self._optimizer("value", [self.value], config.value_lr)
        self.optimizers = [self.model_optimizer, self.actor_optimizer, self.value_optimizer]
        if config.weight_decay and not any(optimizer.decays for optimizer in self.optimizers):
            raise UsageError(
                f"--weight_decay_pattern {config.weight_decay_pattern} matches no weight. "
                "Their names look like model/encoder/h1/kernel."
            )

    def update(self, step: Step, batch: Tensors) -> Tensors:
        """Stages one update from sequences `[B, T, ...]`. All losses use the present weights."""
        states, model_metrics = self._learn_model(step, batch)
        behaviour_metrics = self._learn_behaviour(step, batch, State(*map(step.detach, states)))
        return model_metrics | behaviour_metrics

    def _learn_model(self, step: Step, batch: Tensors) -> tuple[State, Tensors]:
        config, valid = self.config, batch["valid"]
        inputs = self.preprocess(batch)
        rewards = tf.tanh(batch["reward"]) if config.clip_rewards == "tanh" else batch["reward"]

        states, posterior, prior = self.observe(batch, inputs, step.noise)
        features = states.features
        decoders = {"image": self.decoder, "state": self.state_decoder}
        losses = {
            f"{name}_loss": step.mean(gaussian_loss(decoder(features), inputs[name]), valid)
            for name, decoder in decoders.items()
            if decoder
        }
        reward_loss = step.mean(gaussian_loss(self.reward(features), rewards), valid)
        losses["reward_loss"] = config.reward_loss_scale * reward_loss
        if self.pcont:
            continues = tfp.distributions.Bernoulli(logits=self.pcont(features), dtype=tf.float32)
            surprise = -continues.log_prob(config.discount * batch["discount"])
            losses["pcont_loss"] = config.pcont_scale * step.mean(surprise, valid)
        losses |= self._mask_term(step, features, batch) | self._extra_term(step, features, batch)
        kl = step.mean(divergence(posterior, prior, config.kl_balance), valid)
        step.signs.posterior(kl)
        div = tf.where(kl < config.free_nats, config.free_nats, kl)  # tf.maximum can hide a NaN.
        loss = step.minimize(self.model_optimizer, losses | {"div": config.kl_scale * div})

        return states, {
            "prior_ent": step.mean(prior.distribution.entropy(), valid),
            "post_ent": step.mean(posterior.distribution.entropy(), valid),
            **losses,
            "div": div,
            "model_loss": loss,
        }

    def _learn_behaviour(self, step: Step, batch: Tensors, states: State) -> Tensors:
        config = self.config
        # With pcont, the original starts no rollout from a sequence's last row.
        length = batch["valid"].shape[1] - config.pcont
        starts = State(*(as_rows(part[:, :length]) for part in states))
        alive = step.detach(as_rows((batch["valid"] & ~batch["is_terminal"])[:, :length]))  # [N]
        masks = as_rows(batch[MASK][:, :length]) if self.mask else None

        imagined = self.imagine(starts, masks, step.noise)
        values = (self.slow_value or self.value)(tf.stack(imagined))  # [H, N]
        features = tf.stack(imagined[:-1])  # Of the last state, only the value counts.
        rewards = self.reward(features)
        if self.pcont:
            discounts = tf.sigmoid(self.pcont(features))
        else:
            discounts = tf.fill(tf.shape(rewards), config.discount)
        returns = lambda_returns(rewards, values, discounts, config.disclam)
        weights = survival_weights(discounts)

        actor_loss = -step.mean(weights * returns, alive)
        # The target is held still, or the value head would also move it towards its own output.
        estimates = self.value(features) if self.slow_value else values[:-1]
        value_errors = gaussian_loss(estimates, tf.stop_gradient(returns))
        value_loss = step.mean(weights * value_errors, alive)
        step.minimize(self.value_optimizer, {"value_loss": value_loss})
        terms, cloned = {"actor_loss": actor_loss}, {}
        if weight := config.cloning_weight:
            error = self._cloning_error(step, states.features, batch["action"], batch["valid"])
            cloned["cloning_loss"] = error
            terms["cloning_loss"] = weight * step.magnitude(returns, alive) * error
        step.minimize(self.actor_optimizer, cloned if config.imitates else terms)
        if self.slow_value:
            is_due = (self.value_optimizer.count + 1) % _SLOW_VALUE_UPDATES == 0
            step.follow(self._slow_pairs(), tf.cast(is_due, tf.float32))

        choices = self.actor.distribution(as_rows(states.features), self.mask_in(batch))
        entropy = choices.entropy(step.noise)
        step.signs.policy(choices)
        step.signs.values(values, batch["reward"], config.discount)
        return {
            "value_loss": value_loss,
            "actor_loss": actor_loss,
            "action_ent": step.mean(entropy, as_rows(batch["valid"])),
            **cloned,
        }

    def imagine(self, state: State, mask: tf.Tensor | None, noise: Noise) -> list[tf.Tensor]:
        """Features `[N, F]` of the `horizon` states that follow `state` and its observed `mask`.

        Unrolled, so that TensorFlow can drop the gradients of the dynamics' own weights.
        """
        features = [state.features]
        for time in range(self.config.horizon):
            # Gradients reach earlier actions through the dynamics, not through the actor's input.
            latents = tf.stop_gradient(features[-1])
            allowed = self.allowed(latents, None if time else mask)
            action = self.actor.distribution(latents, allowed).sample(noise)
            state = self.rssm.imagine(state, action, noise)
            features.append(state.features)
        return features[1:]

    def preprocess(self, observation: Mapping[str, tf.Tensor]) -> Tensors:
        """Centres the `image` in [-0.5, 0.5], and scales the `state` to about unit size."""
        inputs = {"image": self.fields.pixels(observation) - 0.5} if self.fields.images else {}
        if self.scaler:
            inputs["state"] = self.scaler(self.fields.state(observation))
        return inputs

    def embed(self, inputs: Tensors) -> tf.Tensor:
        if self.own_encoder:
            return self.own_encoder({k: x + 0.5 if k == "image" else x for k, x in inputs.items()})
        encoders = {"image": self.encoder, "state": self.state_encoder}
        parts = [encoder(inputs[name]) for name, encoder in encoders.items() if encoder]
        return tf.concat([tf.cast(part, parts[-1].dtype) for part in parts], axis=-1)

    def observe(
        self, batch: Tensors, inputs: Tensors, noise: Noise
    ) -> tuple[State, Belief, Belief]:
        start = self.rssm.split(tf.zeros([batch["action"].shape[0], self.latent_size]))
        return self.rssm.observe(start, batch["action"], self.embed(inputs), noise)

    def reconstruct(self, latents: tf.Tensor) -> Tensors:
        joined = {"image": self.decoder(latents) + 0.5} if self.decoder else {}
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
        return {"reward": reward, "continue": goes_on, "value": self.value(latents)}

    def _slow_pairs(self) -> list[tuple[keras.Variable, keras.Variable]]:
        slow = self.slow_value.weights if self.slow_value else []
        return list(zip(slow, self.value.weights, strict=False))

    def _optimizer(self, name: str, modules: list[Watched], learning_rate: float) -> Optimizer:
        return Optimizer(
            name,
            weights_of(modules),
            learning_rate,
            clip=self.config.grad_clip,
            decay=self.config.weight_decay,
            decay_pattern=self.config.weight_decay_pattern,
            float16=runtime.is_float16(),
        )


def gaussian_loss(mean: tf.Tensor, target: tf.Tensor) -> tf.Tensor:
    """Negative log-likelihood under a unit-variance Gaussian, summed over all but two axes.

    In closed form, because TFP's general one takes five more passes over a batch of images.
    """
    event_size = math.prod(mean.shape[2:])
    errors = tf.reshape(mean - target, [-1, mean.shape[1], event_size])
    return half_sum_of_squares(errors) + 0.5 * event_size * math.log(2 * math.pi)


def survival_weights(discounts: tf.Tensor) -> tf.Tensor:
    """w_0 = 1 and w_t = c_0 … c_t-1, `[H - 1, N]`. Constant, or losses would shrink them."""
    return tf.stop_gradient(tf.math.cumprod(discounts, axis=0, exclusive=True))
