"""DreamerV3's update: one loss and one optimiser for the world model, the actor and the critic."""

import math
from collections.abc import Iterable, Mapping, Sequence

import tensorflow as tf

from dreamer_tf import seeds
from dreamer_tf.agents.dreamer.agent import WorldModelAgent, binary_loss, lambda_returns
from dreamer_tf.agents.dreamer.v3 import losses
from dreamer_tf.agents.dreamer.v3.config import DreamerV3Config
from dreamer_tf.agents.dreamer.v3.networks import MLP, Actor, Decoder, Encoder, ReturnRange
from dreamer_tf.agents.dreamer.v3.rssm import RSSM, State
from dreamer_tf.agents.features import flat, symexp, symlog
from dreamer_tf.envs.spec import Spec
from dreamer_tf.guard.update.learner import Tensors
from dreamer_tf.guard.update.step import Step
from dreamer_tf.guard.update.watched import present, weights_of
from dreamer_tf.numerics import rules, runtime
from dreamer_tf.numerics.layers import as_rows, swap_batch_and_time
from dreamer_tf.numerics.noise import Noise
from dreamer_tf.numerics.optimizer import Optimizer

_SLOW_RATE = 0.02


class DreamerV3(WorldModelAgent):
    """The networks, their optimiser and the update, in the current Keras precision."""

    rssm: RSSM
    actor: Actor

    def __init__(self, config: DreamerV3Config, spec: Spec) -> None:
        super().__init__(config, spec, config.deter_size + config.stoch_size * config.classes)
        self.config, fields, own = config, self.fields, self.own_encoder
        self.two_hot = losses.TwoHot(config.bins)
        rng = seeds.generator(config.seed, "weights")
        depth, width = config.mlp_layers, config.num_units
        self._reconstruction_scales = {
            f"{name}_loss": config.rec_scale * (config.rec_entries or entries) / entries
            for name, shape in fields.shapes.items()
            if (entries := math.prod(shape))
        }

        self.encoder = self.decoder = self.state_encoder = self.state_decoder = None
        if fields.images:
            self.encoder = None if own else Encoder(config, rng)
            self.decoder = Decoder(config, (*spec.image_sides, fields.channels), rng)
        if fields.others:
            self.state_encoder = None if own else MLP("state_encoder", depth, width, rng)
            self.state_decoder = MLP("state_decoder", depth, width, rng, fields.features)
        self.rssm = RSSM(config, rng)
        self.reward = MLP("reward", 1, width, rng, config.bins, outscale=0)
        self.pcont = MLP("pcont", 1, width, rng, 1)
        self.mask = MLP("mask", 1, width, rng, self.mask_size) if spec.has_mask else None
        self.actor = Actor(config, self.actions, rng)
        self.value = MLP("value", depth, width, rng, config.bins, outscale=0)
        self.slow_value = MLP("slow_value", depth, width, rng, config.bins)
        self.return_range = ReturnRange()
        predictors = self.decoder, self.state_decoder, self.reward, self.pcont, self.mask
        heads = present(*predictors, self.actor, self.value)
        encoders = [own.module] if own else [self.state_encoder, self.encoder]
        trained = present(*encoders, self.rssm, *heads, self.extra_loss)
        self.modules = [*trained, self.slow_value, self.return_range]

        self._build_rssm()
        for module in (*heads, self.slow_value):
            module(tf.zeros([1, self.latent_size]))
        self.slow_value.set_weights(self.value.get_weights())

        weights = weights_of(trained)
        rule = rules.LaProp(config.agc, config.warmup, self._fused_heads(weights))
        self.optimizer = Optimizer(
            "model", weights, config.model_lr, rule=rule, float16=runtime.is_float16()
        )
        self.optimizers = [self.optimizer]

    def update(self, step: Step, batch: Tensors) -> Tensors:
        """Stages one update from sequences `[B, T, ...]` that follow their context.

        Returns the metrics, and under `latents` each row's new context.
        """
        config = self.config
        states, model_losses, model_metrics = self._model_losses(step, batch)
        bounds, behaviour_losses, metrics = self._behaviour_losses(step, batch, states)
        terms = {name: step.mean(rows) for name, rows in (model_losses | behaviour_losses).items()}
        terms |= self._mask_term(step, states.features, batch)
        terms |= self._extra_term(step, states.features, batch)
        if config.cloning_weight:
            recorded = batch["action"], ~batch["is_first"]
            terms["cloning_loss"] = self._cloning_error(step, states.features, *recorded)
        scales = {
            **self._reconstruction_scales,
            "dyn_loss": config.dyn_scale,
            "rep_loss": config.rep_scale,
            "repval_loss": config.repval_scale,
            "actor_loss": 0 if config.imitates else 1,
            "cloning_loss": config.cloning_weight,  # The actor's loss is normalised already.
        }
        loss = step.minimize(self.optimizer, {k: scales.get(k, 1) * v for k, v in terms.items()})

        stepped = step.proposals[self.optimizer].gradient_finite  # Or float16 has overflowed.
        old_bounds = self.return_range.running.bounds
        step.assign(old_bounds, tf.where(stepped, bounds, old_bounds.value))
        rate = _SLOW_RATE * tf.cast(stepped, tf.float32)
        step.follow(zip(self.slow_value.weights, self.value.weights, strict=True), rate)

        latents = step.gather(self.rssm.packed(states))
        return model_metrics | terms | {"model_loss": loss} | metrics | {"latents": latents}

    def _model_losses(self, step: Step, batch: Tensors) -> tuple[State, Tensors, Tensors]:
        config, inputs = self.config, self.preprocess(batch)
        states, posterior, prior = self.observe(batch, inputs, step.noise)
        features, rows = states.features, {}
        if self.decoder:
            rows["image_loss"] = losses.image_loss(self.decoder(features), inputs["image"])
        if self.state_decoder:
            outputs = self.state_decoder(features)
            rows["state_loss"] = losses.state_loss(self.fields, outputs, inputs["state"])
        continues = config.discount * batch["discount"]
        rows |= {
            "reward_loss": self.two_hot.loss(self.reward(features), batch["reward"]),
            "pcont_loss": binary_loss(self.pcont(features)[..., 0], continues),
            "dyn_loss": losses.floored_kl(tf.stop_gradient(posterior), prior, config.free_nats),
            "rep_loss": losses.floored_kl(posterior, tf.stop_gradient(prior), config.free_nats),
        }
        step.signs.posterior(tf.reduce_mean(losses.floored_kl(posterior, prior, 0.0)))
        entropies = {"prior_ent": losses.entropy(prior), "post_ent": losses.entropy(posterior)}
        return states, rows, {name: step.mean(values) for name, values in entropies.items()}

    def _behaviour_losses(
        self, step: Step, batch: Tensors, states: State
    ) -> tuple[tf.Tensor, Tensors, Tensors]:
        """Returns the return range's next bounds, the losses and the metrics."""
        config, two_hot, still = self.config, self.two_hot, tf.stop_gradient
        starts = State(*(still(as_rows(x)) for x in states))
        features, actions, masks = self.imagine(starts, self.mask_in(batch), step.noise)
        rewards = still(two_hot.mean(self.reward(features)))  # [H + 1, N]
        # A probability, which already holds the discount. A mode would be undefined at 1/2.
        continues = still(tf.sigmoid(self.pcont(features)[..., 0]))
        logits = self.value(features)
        values = still(two_hot.mean(logits))
        slow_values = still(two_hot.mean(self.slow_value(features[:-1])))  # [H, N]
        returns = lambda_returns(rewards[1:], values, continues[1:], config.disclam)
        weights = tf.math.cumprod(continues[:-1], axis=0)

        all_returns = step.gather(tf.transpose(returns))
        bounds = self.return_range(losses.percentiles(all_returns, (0.05, 0.95)))
        scale = still(tf.maximum(bounds[1] - bounds[0], 1))
        choices = self.actor.distribution(as_rows(features[:-1]), masks)
        log_probs = tf.reshape(choices.log_prob(as_rows(actions)), returns.shape)
        entropy = tf.reshape(choices.entropy(step.noise), returns.shape)
        gains = log_probs * (returns - values[:-1]) / scale + config.actent * entropy
        step.signs.policy(*choices.parts)
        step.signs.values(values, batch["reward"], config.discount)

        by_time = [
            tf.transpose(tf.reshape(x[0], batch["reward"].shape)) for x in (returns, slow_values)
        ]
        rows = {
            "actor_loss": -weights * gains,
            "value_loss": weights * two_hot.loss(logits[:-1], returns, slow_values),
            "repval_loss": self._replay_value_loss(batch, states, *by_time),
        }
        metrics = {"action_ent": step.mean(entropy), "imagined_return": step.mean(returns)}
        return bounds, rows, metrics | {"return_scale": scale}

    def _replay_value_loss(
        self, batch: Tensors, states: State, imagined: tf.Tensor, slow_values: tf.Tensor
    ) -> tf.Tensor:
        """The critic's loss `[T - 1, B]` on replayed rows, which also trains the world model.

        Its returns bootstrap from the `imagined` ones, `[T, B]`.
        """
        config = self.config
        rewards, discounts, is_last = (
            tf.transpose(batch[name]) for name in ("reward", "discount", "is_last")
        )
        goes_on = tf.cast(~is_last, tf.float32)
        returns = lambda_returns(
            rewards[1:], imagined, config.discount * discounts[1:], config.disclam * goes_on[1:]
        )
        logits = self.value(swap_batch_and_time(states.features)[:-1])
        return goes_on[:-1] * self.two_hot.loss(logits, returns, slow_values[:-1])

    def imagine(
        self, state: State, mask: tf.Tensor | None, noise: Noise
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor | None]:
        """Follows the actor from `state` and its observed `mask`, with no gradient.

        Returns:
            Features `[H + 1, N, F]`, actions `[H, N, A]`, and any masks that those obeyed, as rows.
        """
        features, actions, masks = [state.features], [], []
        for time in range(self.config.horizon):
            masks.append(self.allowed(features[-1], None if time else mask))
            actions.append(self.actor.distribution(features[-1], masks[-1]).sample(noise))
            state = self.rssm.imagine(state, actions[-1], noise)
            features.append(state.features)
        obeyed = tf.concat(masks, axis=0) if self.mask else None
        return tf.stop_gradient(tf.stack(features)), tf.stop_gradient(tf.stack(actions)), obeyed

    def preprocess(self, observation: Mapping[str, tf.Tensor]) -> Tensors:
        """Returns the `image` in [0, 1], and the `state` as symlogs and one-hots."""
        inputs = {"image": self.fields.pixels(observation)} if self.fields.images else {}
        if self.fields.others:
            parts = ((flat(observation[name], s), s) for name, s in self.fields.others.items())
            inputs["state"] = tf.concat([x if s.counts else symlog(x) for x, s in parts], axis=-1)
        return inputs

    def embed(self, inputs: Tensors) -> tf.Tensor:
        if self.own_encoder:
            return self.own_encoder(inputs)
        encoders = {"state": self.state_encoder, "image": self.encoder}
        return tf.concat([net(inputs[name]) for name, net in encoders.items() if net], axis=-1)

    def observe(
        self, batch: Tensors, inputs: Tensors, noise: Noise
    ) -> tuple[State, tf.Tensor, tf.Tensor]:
        start, embeddings = self.rssm.unpacked(batch["replay/context"]), self.embed(inputs)
        return self.rssm.observe(start, batch["action"], embeddings, batch["is_first"], noise)

    def reconstruct(self, latents: tf.Tensor) -> Tensors:
        joined = {"image": tf.sigmoid(self.decoder(latents))} if self.decoder else {}
        if self.state_decoder:
            joined["state"] = symexp(self.state_decoder(latents))
        return joined

    def outcomes(self, latents: tf.Tensor) -> Tensors:
        discounted = tf.sigmoid(self.pcont(latents)[:, 0])
        return {
            "reward": self.two_hot.mean(self.reward(latents)),
            "continue": tf.minimum(discounted / (self.config.discount or 1), 1),
            "value": self.two_hot.mean(self.value(latents)),
        }

    def _fused_heads(self, names: Iterable[str]) -> dict[int, Sequence[int]]:
        """The widths of the heads in each fused weight, by its position in `names`.

        The official code has a layer for each head, and so clips each one's gradient by itself.
        """
        widths: dict[str, Sequence[int]] = {
            "actor/hout": self.actor.heads,
            "state_decoder/hout": [each.size for each in self.fields.others.values()],
        }
        layers = (name.rpartition("/")[0] for name in names)
        return {index: widths[layer] for index, layer in enumerate(layers) if layer in widths}
