"""DreamerV3's update: one loss and one optimiser for the world model, the actor and the critic."""

from collections.abc import Iterable, Mapping, Sequence

import tensorflow as tf

from dreamer_tf import seeds
from dreamer_tf.agents.dreamer.agent import Rollout, WorldModelAgent, binary_loss, lambda_returns
from dreamer_tf.agents.dreamer.v3 import losses
from dreamer_tf.agents.dreamer.v3.behavior import Behavior, Estimates
from dreamer_tf.agents.dreamer.v3.config import DreamerV3Config
from dreamer_tf.agents.dreamer.v3.networks import MLP, Decoder, Encoder
from dreamer_tf.agents.dreamer.v3.rssm import RSSM, State
from dreamer_tf.agents.features import flat, symexp, symlog
from dreamer_tf.envs.spec import Spec
from dreamer_tf.guard.update.learner import Tensors
from dreamer_tf.guard.update.step import Step
from dreamer_tf.guard.update.watched import Watched, present, weights_of
from dreamer_tf.numerics import rules, runtime
from dreamer_tf.numerics.layers import as_rows, swap_batch_and_time
from dreamer_tf.numerics.noise import Noise
from dreamer_tf.numerics.optimizer import Optimizer


class DreamerV3(WorldModelAgent):
    """The networks, their optimiser and the update, in the current Keras precision."""

    rssm: RSSM
    behavior: Behavior
    explorer: Behavior | None

    def __init__(self, config: DreamerV3Config, spec: Spec) -> None:
        super().__init__(config, spec, config.deter_size + config.stoch_size * config.classes)
        self.config, fields, own = config, self.fields, self.own_encoder
        self.two_hot = losses.TwoHot(config.bins)
        rng = seeds.generator(config.seed, "weights")
        depth, width = config.mlp_layers, config.num_units
        self.encoder = self.decoder = self.state_encoder = self.state_decoder = self.explorer = None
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
        self.behavior = behavior = Behavior(config, self.actions, self.latent_size, rng)
        self._build_shared([width] * depth)
        predictors = present(self.decoder, self.state_decoder, self.reward, self.pcont, self.mask)
        for module in predictors:
            module(tf.zeros([1, self.latent_size]))

        encoders = [own.module] if own else present(self.state_encoder, self.encoder)
        world_model = [*encoders, self.rssm, *predictors, *self.hooks.of_the_model]
        self.optimizer = self._optimizer("model", [*world_model, behavior.actor, behavior.value])
        self.modules = [*world_model, *self.bonuses, *behavior.modules]
        self.optimizers = [self.optimizer, *self.bonus_optimizers]
        if config.has_explorer:
            self.explorer = explorer = Behavior(
                config, self.actions, self.latent_size, rng, "expl_"
            )
            self._explorer_optimizer = self._optimizer("explorer", [explorer.actor, explorer.value])
            self.modules += explorer.modules
            self.optimizers += [self._explorer_optimizer]

    def update(self, step: Step, batch: Tensors) -> Tensors:
        """Stages one update from sequences `[B, T, ...]` that follow their context.

        Returns the metrics, and under `latents` each row's new context.
        """
        config, recorded = self.config, (batch["action"], ~batch["is_first"])
        states, terms, metrics = self._model_losses(step, batch)
        rollout, latents, actions, continues = self._imagined(self.behavior, step, batch, states)
        rewards = self.predicted_reward(latents[1:]) + (bonus := self._own_bonus(latents, actions))
        estimates = self.behavior.estimate(step, rollout, rewards, continues, self.hooks.actor_loss)
        step.signs.policy(*estimates.choices.parts)
        largest = tf.abs(batch["reward"]) + tf.reduce_max(tf.abs(bonus))
        step.signs.values(estimates.values, largest, config.discount)
        terms |= estimates.losses
        terms["repval_loss"] = step.mean(self._replay_value_loss(batch, states, estimates))
        if config.cloning_weight:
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
        self.behavior.follow(step, estimates, step.proposals[self.optimizer].gradient_finite)
        metrics |= terms | {"model_loss": loss} | estimates.metrics

        metrics |= self._learn_bonuses(step, states.features, *recorded)
        if explorer := self.explorer:
            rollout, latents, actions, continues = self._imagined(explorer, step, batch, states)
            rewards = self._exploration_rewards(latents, actions)
            estimates = explorer.estimate(step, rollout, rewards, continues)
            step.minimize(optimizer := self._explorer_optimizer, estimates.losses)
            explorer.follow(step, estimates, step.proposals[optimizer].gradient_finite)
            metrics |= estimates.losses | estimates.metrics
        return metrics | {"latents": step.gather(self.rssm.packed(states))}

    def _model_losses(self, step: Step, batch: Tensors) -> tuple[State, Tensors, Tensors]:
        config, embeddings = self.config, self.embed(inputs := self.preprocess(batch))
        states, posterior, prior = self.observe(batch, embeddings, step.noise)
        features, rows = states.features, {}
        if self.decoder:
            outputs = self.decoder(self._for_decoders(features))
            rows["image_loss"] = losses.image_loss(outputs, inputs["image"])
        if self.state_decoder:
            outputs = self.state_decoder(self._for_decoders(features))
            rows["state_loss"] = losses.state_loss(self.fields, outputs, inputs["state"])
        rewards, continues = self.reward(self._for_rewards(features)), self.pcont(features)[..., 0]
        rows |= {
            "reward_loss": self.two_hot.loss(rewards, batch["reward"]),
            "pcont_loss": binary_loss(continues, config.discount * batch["discount"]),
            "dyn_loss": losses.floored_kl(tf.stop_gradient(posterior), prior, config.free_nats),
            "rep_loss": losses.floored_kl(posterior, tf.stop_gradient(prior), config.free_nats),
        }
        step.signs.posterior(tf.reduce_mean(losses.floored_kl(posterior, prior, 0.0)))
        entropies = {"prior_ent": losses.entropy(prior), "post_ent": losses.entropy(posterior)}
        terms, metrics = ({k: step.mean(v) for k, v in x.items()} for x in (rows, entropies))
        terms |= self._mask_term(step, features, batch)
        return states, terms | self.hooks.model_terms(step, features, embeddings, batch), metrics

    def _imagined(
        self, behavior: Behavior, step: Step, batch: Tensors, states: State
    ) -> tuple[Rollout, tf.Tensor, tf.Tensor, tf.Tensor]:
        """A rollout from every replayed state, with its stacked latents, actions and continues."""
        starts, mask = State(*(tf.stop_gradient(as_rows(x)) for x in states)), self.mask_in(batch)
        rollout = self.imagine(behavior.actor, starts, mask, self.config.horizon, step.noise)
        latents, actions = tf.stack(rollout.latents), tf.stack(rollout.actions)
        # A probability, which already holds the discount. A mode would be undefined at 1/2.
        return rollout, latents, actions, tf.sigmoid(self.pcont(latents)[..., 0])

    def _replay_value_loss(self, batch: Tensors, states: State, imagined: Estimates) -> tf.Tensor:
        """The critic's loss `[T - 1, B]` on replayed rows, which also trains the world model.

        Its returns bootstrap from the `imagined` ones.
        """
        config, latents = self.config, swap_batch_and_time(states.features)
        rewards, discounts, is_last, actions = (
            swap_batch_and_time(batch[name]) for name in ("reward", "discount", "is_last", "action")
        )
        values, slow_values = (
            tf.transpose(tf.reshape(x[0], batch["reward"].shape))
            for x in (imagined.returns, imagined.slow_values)
        )
        rewards = rewards[1:] + self._own_bonus(latents, actions[1:])
        goes_on = tf.cast(~is_last, tf.float32)
        returns = lambda_returns(
            rewards, values, config.discount * discounts[1:], config.disclam * goes_on[1:]
        )
        logits = self.behavior.value(self._for_rewards(latents[:-1]))
        return goes_on[:-1] * self.two_hot.loss(logits, returns, slow_values[:-1])

    def predicted_reward(self, latents: tf.Tensor) -> tf.Tensor:
        return self.two_hot.mean(self.reward(latents))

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
        self, batch: Tensors, embeddings: tf.Tensor, noise: Noise
    ) -> tuple[State, tf.Tensor, tf.Tensor]:
        start = self.rssm.unpacked(batch["replay/context"])
        return self.rssm.observe(start, batch["action"], embeddings, batch["is_first"], noise)

    def reconstruct(self, latents: tf.Tensor) -> Tensors:
        joined = {"image": tf.sigmoid(self.decoder(latents))} if self.decoder else {}
        if self.state_decoder:
            joined["state"] = symexp(self.state_decoder(latents))
        return joined

    def outcomes(self, latents: tf.Tensor) -> Tensors:
        discounted = tf.sigmoid(self.pcont(latents)[:, 0])
        return {
            "reward": self.predicted_reward(latents),
            "continue": tf.minimum(discounted / (self.config.discount or 1), 1),
            "value": self.two_hot.mean(self.behavior.value(latents)),
        }

    def _optimizer(self, name: str, modules: Sequence[Watched]) -> Optimizer:
        config, weights = self.config, weights_of(modules)
        rule = rules.LaProp(config.agc, config.warmup, self._fused_heads(weights))
        return Optimizer(name, weights, config.model_lr, rule=rule, float16=runtime.is_float16())

    def _fused_heads(self, names: Iterable[str]) -> dict[int, Sequence[int]]:
        """The widths of the heads in each fused weight, by its position in `names`.

        The official code has a layer for each head, and so clips each one's gradient by itself.
        """
        widths: dict[str, Sequence[int]] = {
            **dict.fromkeys(("actor/hout", "expl_actor/hout"), self.behavior.actor.heads),
            "state_decoder/hout": [each.size for each in self.fields.others.values()],
        }
        layers = (name.rpartition("/")[0] for name in names)
        return {index: widths[layer] for index, layer in enumerate(layers) if layer in widths}
