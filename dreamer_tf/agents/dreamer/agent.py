"""What both Dreamers' agents share. Their networks and losses are in `v1/` and `v3/`."""

import abc
import functools
import math
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from dreamer_tf import seeds
from dreamer_tf.agents.dreamer.config import WorldModelConfig
from dreamer_tf.agents.features import Fields
from dreamer_tf.envs.spec import MASK, Spec
from dreamer_tf.guard.update.learner import Tensors
from dreamer_tf.guard.update.own import OwnEncoder, OwnLoss
from dreamer_tf.guard.update.step import Step
from dreamer_tf.guard.update.watched import Watched
from dreamer_tf.numerics.distributions import Hybrid, OneHot, one_hot_argmax, squared_errors
from dreamer_tf.numerics.layers import as_rows
from dreamer_tf.numerics.noise import Noise


class WorldModelAgent(abc.ABC):
    """Holds a user's own encoder and loss, and serves the world model as `Dynamics`.

    A latent is the `features` of a state of the `rssm`, whose `split` gives that state back.

    Attributes:
        mask: The head that predicts which choices are allowed, if the environment has a mask.
    """

    rssm: Any
    actor: Any
    mask: Watched | None

    def __init__(self, config: WorldModelConfig, spec: Spec, latent_size: int) -> None:
        self.actions, self.fields, self.latent_size = spec.actions, Fields(spec), latent_size
        self.mask_size = sum(self.actions.counts) if spec.has_mask else 0
        self.own_encoder = self.extra_loss = None
        if source := config.encoder:
            rng = seeds.generator(config.seed, "own encoder")
            self.own_encoder = OwnEncoder("encoder", "encoder", source, self.fields.shapes, rng)
        if source := config.extra_loss:
            rows, rng = (2, 3), seeds.generator(config.seed, "own loss")
            steps = {"action": tf.zeros([*rows, self.actions.size]), "reward": tf.zeros(rows)}
            batch = self.fields.blank(*rows) | steps | {"is_first": tf.zeros(rows, bool)}
            self.extra_loss = OwnLoss(source, tf.zeros([*rows, latent_size]), batch, rng)

    @abc.abstractmethod
    def preprocess(self, observation: Mapping[str, tf.Tensor]) -> Tensors:
        """Returns the `image` and the `state`, where observed, as the networks take them."""

    @abc.abstractmethod
    def embed(self, inputs: Tensors) -> tf.Tensor:
        """Encodes preprocessed observations as embeddings `[..., E]`."""

    @abc.abstractmethod
    def observe(self, batch: Tensors, inputs: Tensors, noise: Noise) -> tuple[Any, Any, Any]:
        """Filters a batch and its preprocessed `inputs`. Returns states, posterior and prior."""

    @abc.abstractmethod
    def reconstruct(self, latents: tf.Tensor) -> Tensors:
        """Decodes latents `[..., F]` to what `Fields.joined` makes of an observation."""

    def filter(
        self,
        latents: tf.Tensor,
        actions: tf.Tensor,
        observation: Mapping[str, tf.Tensor],
        noise: Noise,
    ) -> tf.Tensor:
        embedding = self.embed(self.preprocess(observation))
        return self.rssm.filter(self.rssm.split(latents), actions, embedding, noise).features

    def advance(self, latents: tf.Tensor, actions: tf.Tensor, noise: Noise) -> tf.Tensor:
        return self.rssm.imagine(self.rssm.split(latents), actions, noise).features

    def choose(self, latents: tf.Tensor, mask: tf.Tensor | None, noise: Noise) -> tf.Tensor:
        # Only V3's samples leave [-1, 1]. Its RSSM bounds them alike, so replay loses nothing.
        return tf.clip_by_value(self.actor.distribution(latents, mask).sample(noise), -1, 1)

    def allowed(self, latents: tf.Tensor, observed: tf.Tensor | None = None) -> tf.Tensor | None:
        """The mask `[N, choices]` in imagination: the `observed` one, or else the predicted one.

        A branch that would allow nothing allows its likeliest choice. Without masks, it is None.
        """
        if not self.mask:
            return None
        logits = tf.stop_gradient(self.mask(latents))
        is_allowed = (logits if observed is None else observed) > 0
        likeliest = one_hot_argmax(tf.where(is_allowed, math.inf, logits), self.actions.counts)
        return tf.where(is_allowed, 1.0, likeliest)

    def mask_in(self, observation: Mapping[str, tf.Tensor]) -> tf.Tensor | None:
        """The mask of observations or of a batch, as rows `[N, choices]`; or None without masks."""
        return tf.reshape(observation[MASK], [-1, self.mask_size]) if self.mask else None

    def decode(self, latents: tf.Tensor) -> Tensors:
        return self.fields.split(self.reconstruct(latents))

    def _build_rssm(self) -> None:
        """Creates the weights of the encoders and of the RSSM."""
        blank = {kind: tf.zeros([1, *shape]) for kind, shape in self.fields.shapes.items()}
        self.rssm.build_for(self.embed(blank).shape[1], self.actions.size)

    def _extra_term(self, step: Step, latents: tf.Tensor, batch: Tensors) -> Tensors:
        """Returns `{"extra_loss": mean}` of the user's loss over unpadded steps, if it exists."""
        if not self.extra_loss:
            return {}
        names = *self.fields.names, "action", "reward", "is_first"
        values = self.extra_loss(latents, {name: batch[name] for name in names})
        mask = batch.get("valid", True) if values.shape.rank else True
        return {"extra_loss": step.mean(tf.cast(values, tf.float32), mask)}

    def _mask_term(self, step: Step, latents: tf.Tensor, batch: Tensors) -> Tensors:
        """Returns `{"mask_loss": mean}`, the predicted mask's cross-entropy, if there is one."""
        if not self.mask:
            return {}
        errors = tf.reduce_sum(binary_loss(self.mask(latents), batch[MASK]), axis=-1)
        return {"mask_loss": step.mean(errors, batch.get("valid", True))}

    def _cloning_error(
        self, step: Step, latents: tf.Tensor, actions: tf.Tensor, follows: tf.Tensor
    ) -> tf.Tensor:
        """The actor's mean error on recorded actions.

        Args:
            follows: `[B, T]`: whether a row's action was taken in the state of the row before.
        """
        choices = self.actor.distribution(tf.stop_gradient(as_rows(latents[:, :-1])))
        errors = _imitation_errors(choices, as_rows(actions[:, 1:]), step.noise)
        return step.mean(errors, as_rows(follows[:, 1:]))


def _imitation_errors(choices: Any, recorded: tf.Tensor, noise: Noise) -> tf.Tensor:
    """The squared error `[N]` of continuous entries, plus the cross-entropy of discrete ones."""
    if isinstance(choices, Hybrid):
        errors = (_imitation_errors(part, x, noise) for part, x in choices.split(recorded))
        return functools.reduce(tf.add, errors)
    if isinstance(choices, OneHot):
        return -choices.log_prob(recorded)
    return squared_errors(choices.sample(noise), recorded)


def binary_loss(logits: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """Cross-entropy against soft targets."""
    return targets * tf.nn.softplus(-logits) + (1 - targets) * tf.nn.softplus(logits)


def lambda_returns(
    rewards: tf.Tensor, values: tf.Tensor, discounts: tf.Tensor, mixing: tf.Tensor | float
) -> tf.Tensor:
    """R_t = r_t + c_t ((1 - λ_t) v_t+1 + λ_t R_t+1), from R_H-1 = v_H-1.

    `values` are `[H, N]`. The result and the others, which describe the step from t to t + 1, are
    `[H - 1, N]`.
    """
    one_step = rewards + discounts * (1 - mixing) * values[1:]
    returns = [values[-1]]
    for known, carried in zip(
        tf.unstack(one_step)[::-1], tf.unstack(mixing * discounts)[::-1], strict=True
    ):
        returns.append(known + carried * returns[-1])
    return tf.stack(returns[:0:-1])
