"""Dreamer's update: learn a world model from replay, then behaviour from its imagination."""

from collections.abc import Mapping

import keras
import tensorflow as tf
import tensorflow_probability as tfp

from dreamer_tf import seeds
from dreamer_tf.agents.dreamer import own_parts
from dreamer_tf.agents.dreamer.returns import lambda_returns
from dreamer_tf.agents.dreamer.v1.beliefs import divergence
from dreamer_tf.agents.dreamer.v1.config import DreamerConfig
from dreamer_tf.agents.dreamer.v1.losses import gaussian_loss, survival_weights
from dreamer_tf.agents.dreamer.v1.networks import Actor, Decoder, Encoder, Head
from dreamer_tf.agents.dreamer.v1.preprocessing import Preprocessor
from dreamer_tf.agents.dreamer.v1.rssm import RSSM, State
from dreamer_tf.envs.spec import Spec
from dreamer_tf.errors import UsageError
from dreamer_tf.guard.update.learner import Tensors
from dreamer_tf.guard.update.step import Step
from dreamer_tf.guard.update.watched import Watched, present, weights_of
from dreamer_tf.numerics import cloning, runtime
from dreamer_tf.numerics.layers import as_rows
from dreamer_tf.numerics.noise import Noise
from dreamer_tf.numerics.optimizer import Optimizer

_SLOW_VALUE_UPDATES = 100


class Dreamer:
    """The networks, their three optimisers and the update, in the current Keras precision."""

    def __init__(self, config: DreamerConfig, spaces: Spec) -> None:
        self.config, self.actions = config, spaces.actions
        self.senses = senses = Preprocessor(spaces)
        rng = seeds.generator(config.seed, "weights")
        self.own_encoder = own = own_parts.encoder_from(config.encoder, senses.fields, config.seed)
        self.encoder = Encoder(config, rng) if senses.channels and not own else None
        self.rssm = RSSM(config, rng)
        self.decoder = Decoder(config, senses.channels, rng) if senses.channels else None
        self.reward = Head("reward", 2, config, rng)
        self.pcont = Head("pcont", 3, config, rng) if config.pcont else None
        self.actor = Actor(config, self.actions, rng)
        self.value = Head("value", 3, config, rng)
        self.slow_value = Head("slow_value", 3, config, rng) if config.slow_value else None
        self.state_encoder = self.state_decoder = None
        if senses.features and not own:
            self.state_encoder = Head("state_encoder", 2, config, rng, (config.num_units,))
        if senses.features:
            self.state_decoder = Head("state_decoder", 2, config, rng, (senses.features,))
        predictors = present(self.decoder, self.state_decoder, self.reward, self.pcont)
        sizes = self.rssm.stoch_size + self.rssm.deter_size, self.actions.size
        self.extra_loss = own_parts.loss_from(config.extra_loss, senses.fields, *sizes, config.seed)
        encoders = [own.module] if own else present(self.encoder, self.state_encoder)
        world_model = present(*encoders, self.rssm, *predictors, self.extra_loss)
        self.modules = present(senses.scaler, *world_model, self.actor, self.value, self.slow_value)

        embedding = self.embed(
            {k: tf.zeros([1, *shape]) for k, shape in senses.fields.shapes.items()}
        )
        self.rssm.build_for(embedding.shape[1], self.actions.size)
        for module in present(*predictors, self.actor, self.value, self.slow_value):
            module(self.rssm.initial(1).features)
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

    def embed(self, sensed: Mapping[str, tf.Tensor]) -> tf.Tensor:
        """What `senses` gives, to embeddings `[..., E]`."""
        if self.own_encoder:
            return self.own_encoder({k: x + 0.5 if k == "image" else x for k, x in sensed.items()})
        encoders = {"image": self.encoder, "state": self.state_encoder}
        parts = [encoder(sensed[name]) for name, encoder in encoders.items() if encoder]
        return tf.concat([tf.cast(part, parts[-1].dtype) for part in parts], axis=-1)

    def _learn_model(self, step: Step, batch: Tensors) -> tuple[State, Tensors]:
        config, valid = self.config, batch["valid"]
        sensed = self.senses(batch)
        rewards = tf.tanh(batch["reward"]) if config.clip_rewards == "tanh" else batch["reward"]

        states, posterior, prior = self.rssm.observe(
            self.rssm.initial(valid.shape[0]), batch["action"], self.embed(sensed), step.noise
        )
        features = states.features
        decoders = {"image": self.decoder, "state": self.state_decoder}
        losses = {
            f"{name}_loss": step.mean(gaussian_loss(decoder(features), sensed[name]), valid)
            for name, decoder in decoders.items()
            if decoder
        }
        reward_loss = step.mean(gaussian_loss(self.reward(features), rewards), valid)
        losses["reward_loss"] = config.reward_loss_scale * reward_loss
        if self.pcont:
            continues = tfp.distributions.Bernoulli(logits=self.pcont(features), dtype=tf.float32)
            surprise = -continues.log_prob(config.discount * batch["discount"])
            losses["pcont_loss"] = config.pcont_scale * step.mean(surprise, valid)
        losses |= own_parts.extra_term(self.extra_loss, self.senses.fields, step, features, batch)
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

        imagined = self.imagine(starts, step.noise)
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
            cloned["cloning_loss"] = error = self._cloning_error(step, batch, states)
            terms["cloning_loss"] = weight * step.magnitude(returns, alive) * error
        step.minimize(self.actor_optimizer, terms)
        if self.slow_value:
            is_due = (self.value_optimizer.count + 1) % _SLOW_VALUE_UPDATES == 0
            step.follow(self._slow_pairs(), tf.cast(is_due, tf.float32))

        choices = self.actor.distribution(as_rows(states.features))
        entropy = choices.entropy(step.noise)
        step.signs.policy(choices)
        step.signs.values(values, batch["reward"], config.discount)
        return {
            "value_loss": value_loss,
            "actor_loss": actor_loss,
            "action_ent": step.mean(entropy, as_rows(batch["valid"])),
            **cloned,
        }

    def _cloning_error(self, step: Step, batch: Tensors, states: State) -> tf.Tensor:
        """Row t + 1 holds the action that was taken in the state of row t."""
        choices = self.actor.distribution(as_rows(states.features[:, :-1]))
        errors = cloning.errors(choices, as_rows(batch["action"][:, 1:]), step.noise)
        return step.mean(errors, as_rows(batch["valid"][:, 1:]))

    def imagine(self, state: State, noise: Noise) -> list[tf.Tensor]:
        """Features `[N, F]` of the `horizon` states that follow `state` under the actor.

        Unrolled, so that TensorFlow can drop the gradients of the dynamics' own weights.
        """
        features = [state.features]
        for _ in range(self.config.horizon):
            # Gradients reach earlier actions through the dynamics, not through the actor's input.
            action = self.actor.distribution(tf.stop_gradient(features[-1])).sample(noise)
            state = self.rssm.imagine(state, action, noise)
            features.append(state.features)
        return features[1:]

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
