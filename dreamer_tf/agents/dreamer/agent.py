"""What both Dreamers' agents share. Their networks and losses are in `v1/` and `v3/`."""

import abc
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from dreamer_tf import seeds
from dreamer_tf.agents.dreamer.config import WorldModelConfig
from dreamer_tf.agents.dreamer.disagreement import Disagreement
from dreamer_tf.agents.dreamer.hooks import Hooks
from dreamer_tf.agents.features import Fields
from dreamer_tf.envs.spec import MASK, Spec
from dreamer_tf.errors import UsageError
from dreamer_tf.guard.update.learner import Tensors
from dreamer_tf.guard.update.own import OwnEncoder
from dreamer_tf.guard.update.step import Step
from dreamer_tf.guard.update.watched import Watched, present, weights_of
from dreamer_tf.numerics import runtime
from dreamer_tf.numerics.distributions import Hybrid, OneHot, one_hot_argmax, squared_errors
from dreamer_tf.numerics.layers import as_rows
from dreamer_tf.numerics.noise import Noise
from dreamer_tf.numerics.optimizer import Optimizer


class Rollout(NamedTuple):
    """`H` imagined steps of `N` rows. Action t is taken in latent t, and leads to latent t + 1.

    Attributes:
        latents: The start, and then each step's.
        choices: The distributions from which the actions were drawn.
        masks: What those allowed, or None for each step.
    """

    latents: list[tf.Tensor]
    actions: list[tf.Tensor]
    choices: list[Any]
    masks: list[tf.Tensor | None]


class WorldModelAgent(abc.ABC):
    """Imagines, pays the bonuses, holds a user's hooks, and serves the world model as `Dynamics`.

    A latent is the `features` of a state of the `rssm`, whose `split` gives that state back.

    Attributes:
        behavior, explorer: The actor and critic for the task, and those of Plan2Explore.
        mask: The head that predicts which choices are allowed, if the environment has a mask.
    """

    rssm: Any
    behavior: Any
    explorer: Any
    mask: Watched | None

    def __init__(self, config: WorldModelConfig, spec: Spec, latent_size: int) -> None:
        self.actions, self.fields, self.latent_size = spec.actions, Fields(spec), latent_size
        self.mask_size = sum(self.actions.counts) if spec.has_mask else 0
        self._config, self.own_encoder = config, None
        if source := config.encoder:
            rng = seeds.generator(config.seed, "own encoder")
            self.own_encoder = OwnEncoder("encoder", "encoder", source, self.fields.shapes, rng)
        self._reconstruction_scales = {
            f"{name}_loss": config.rec_scale * (config.rec_entries or entries) / entries
            for name, shape in self.fields.shapes.items()
            if (entries := math.prod(shape))
        }

    @abc.abstractmethod
    def preprocess(self, observation: Mapping[str, tf.Tensor]) -> Tensors:
        """Returns the `image` and the `state`, where observed, as the networks take them."""

    @abc.abstractmethod
    def embed(self, inputs: Tensors) -> tf.Tensor:
        """Encodes preprocessed observations as embeddings `[..., E]`."""

    @abc.abstractmethod
    def observe(self, batch: Tensors, embeddings: tf.Tensor, noise: Noise) -> tuple[Any, Any, Any]:
        """Filters a batch and its `embeddings`. Returns the states, the posterior and the prior."""

    @abc.abstractmethod
    def predicted_reward(self, latents: tf.Tensor) -> tf.Tensor:
        """Maps latents `[..., F]` to the rewards `[...]` that the task's actor learns from."""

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
        return sampled(self.behavior.actor, latents, mask, noise)

    def imagine(
        self, actor: Any, state: Any, mask: tf.Tensor | None, horizon: int, noise: Noise
    ) -> Rollout:
        """Follows the `actor` from `state` and its observed `mask`.

        Unrolled, so that TensorFlow can drop the gradients of the dynamics' own weights.
        """
        latents, actions, choices, masks = rollout = Rollout([state.features], [], [], [])
        for time in range(horizon):
            # Gradients reach earlier actions through the dynamics, not through the actor's input.
            seen = tf.stop_gradient(latents[-1])
            masks.append(self.allowed(seen, None if time else mask))
            choices.append(actor.distribution(seen, masks[-1]))
            actions.append(choices[-1].sample(noise))
            state = self.rssm.imagine(state, actions[-1], noise)
            latents.append(state.features)
        return rollout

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

    def _build_shared(self, hidden_sizes: Sequence[int]) -> None:
        """Creates the weights of the encoders and the RSSM, and then the hooks and the bonuses.

        Args:
            hidden_sizes: Of each member of Plan2Explore's ensemble.
        """
        config, action_size = self._config, self.actions.size
        blank = {kind: tf.zeros([1, *shape]) for kind, shape in self.fields.shapes.items()}
        self.rssm.build_for(embedding_size := self.embed(blank).shape[1], action_size)
        self.hooks = Hooks(config, self.fields, self.latent_size, embedding_size, action_size)
        self.disagreement = None
        if config.has_explorer:
            sizes = self.latent_size + action_size, *hidden_sizes, self.rssm.stoch_size
            rng = seeds.generator(config.seed, "disagreement")
            self.disagreement = Disagreement(
                config.disag_models, sizes, lambda latents: self.rssm.split(latents).stoch, rng
            )
        self.bonuses = present(self.disagreement, self.hooks.reward_bonus)
        self.bonus_optimizers, weights = list[Optimizer](), weights_of(self.bonuses)
        if any(weight.trainable for weight in weights.values()):
            options: dict[str, Any] = {"clip": 100, "decay": 1e-6, "float16": runtime.is_float16()}
            self.bonus_optimizers = [Optimizer("bonus", weights, config.bonus_lr, **options)]
        elif config.bonus_lr != type(config).model_fields["bonus_lr"].default:
            raise UsageError(
                f"--bonus_lr has no effect, since {config.reward_bonus} has no weights."
            )

    def _learn_bonuses(
        self, step: Step, latents: tf.Tensor, actions: tf.Tensor, follows: tf.Tensor
    ) -> Tensors:
        """Stages their step on replayed latents `[B, T, F]`, and returns their means and losses.

        Args:
            follows: `[B, T]`: whether a row's action was taken in the state of the row before.
        """
        losses, metrics, still = Tensors(), Tensors(), tf.stop_gradient(latents)
        for module in self.bonuses:
            rows = as_rows(still[:, :-1]), as_rows(actions[:, 1:]), as_rows(still[:, 1:])
            outputs, counts = tf.nest.flatten(module(*rows)), as_rows(follows[:, 1:])
            metrics[module.name], *loss = (step.mean(values, counts) for values in outputs)
            losses |= {f"{module.name}_loss": value for value in loss}
        for optimizer in self.bonus_optimizers:
            step.minimize(optimizer, losses)
        return metrics | losses

    def _own_bonus(self, latents: tf.Tensor, actions: tf.Tensor) -> tf.Tensor | float:
        """The user's bonus for each of `actions` `[T, N, A]`, or 0."""
        module = self.hooks.reward_bonus
        return _bonus(module, latents, actions) if module else 0.0

    def _exploration_rewards(self, latents: tf.Tensor, actions: tf.Tensor) -> tf.Tensor:
        """The explorer's reward for each of `actions` `[T, N, A]`."""
        assert self.disagreement
        rewards = self._config.expl_intr_scale * _bonus(self.disagreement, latents, actions)
        if scale := self._config.expl_extr_scale:
            rewards += scale * self.predicted_reward(latents[1:])
        return rewards

    def _for_decoders(self, latents: tf.Tensor) -> tf.Tensor:
        """Under a user's loss they still learn, for videos and `imagine`, but shape no latent."""
        return tf.stop_gradient(latents) if self.hooks.reconstruction_loss else latents

    def _for_rewards(self, latents: tf.Tensor) -> tf.Tensor:
        return latents if self._config.reward_grad else tf.stop_gradient(latents)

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
        choices = self.behavior.actor.distribution(tf.stop_gradient(as_rows(latents[:, :-1])))
        errors = _imitation_errors(choices, as_rows(actions[:, 1:]), step.noise)
        return step.mean(errors, as_rows(follows[:, 1:]))


def sampled(actor: Any, latents: tf.Tensor, mask: tf.Tensor | None, noise: Noise) -> tf.Tensor:
    """Samples actions for the environment."""
    # Only V3's samples leave [-1, 1]. Its RSSM bounds them alike, so replay loses nothing.
    return tf.clip_by_value(actor.distribution(latents, mask).sample(noise), -1, 1)


def least_spread(prefix: str) -> float:
    """The floor on the scale of returns. Only an explorer has a prefix, and tiny rewards."""
    return 1e-3 if prefix else 1.0


def _bonus(module: Watched, latents: tf.Tensor, actions: tf.Tensor) -> tf.Tensor:
    """The bonus `[T, N]` for each of `actions`, which lead along `latents` `[T + 1, N, F]`."""
    rows = as_rows(latents[:-1]), as_rows(tf.clip_by_value(actions, -1, 1)), as_rows(latents[1:])
    return tf.reshape(tf.nest.flatten(module(*rows, training=False))[0], actions.shape[:2])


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
