"""The parts of a Dreamer's update that a user's code adds to or replaces."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from dreamer_tf import seeds
from dreamer_tf.agents.dreamer.config import WorldModelConfig
from dreamer_tf.agents.features import Fields
from dreamer_tf.errors import UsageError
from dreamer_tf.guard.update.learner import Tensors
from dreamer_tf.guard.update.own import OwnFunction
from dreamer_tf.guard.update.step import Step
from dreamer_tf.guard.update.watched import present

_ROWS = (2, 3)  # Of the examples on which a hook is tried, and its weights are made.


class Imagined(NamedTuple):
    """What `--actor_loss` gets, as a dictionary. Each part is `[H, N, ...]`, by action."""

    latents: tf.Tensor
    actions: tf.Tensor
    log_probs: tf.Tensor
    entropy: tf.Tensor
    returns: tf.Tensor
    values: tf.Tensor
    weights: tf.Tensor


class Hooks:
    """Holds the user's function for each hook, or None."""

    def __init__(
        self, config: WorldModelConfig, fields: Fields, latent: int, embedding: int, action: int
    ) -> None:
        """Takes the sizes of a latent, an embedding and an action."""

        def hook(setting: str, rows: tuple[int, ...], **example: Any) -> OwnFunction | None:
            if not (source := getattr(config, setting)):
                return None
            rng = seeds.generator(config.seed, "own loss" if setting == "extra_loss" else setting)
            return OwnFunction(setting, source, example, rows, rng, setting == "reward_bonus")

        latents, embeddings, actions = (tf.zeros([*_ROWS, n]) for n in (latent, embedding, action))
        steps = {"action": actions, "reward": tf.zeros(_ROWS), "is_first": tf.zeros(_ROWS, bool)}
        batch = fields.blank(*_ROWS) | steps | {"valid": tf.ones(_ROWS, bool)}
        self._keys = list(batch)
        self.extra_loss = hook("extra_loss", _ROWS, latents=latents, batch=batch)
        self.reconstruction_loss = hook(
            "reconstruction_loss", _ROWS, latents=latents, embeddings=embeddings, batch=batch
        )
        imagined = Imagined(latents, actions, *[tf.zeros(_ROWS)] * 5)
        self.actor_loss = hook("actor_loss", _ROWS, imagined=imagined._asdict())
        if self.actor_loss and self.actor_loss.trainable_weights:
            raise UsageError(f"--actor_loss {config.actor_loss} has weights, which nothing trains.")
        self.reward_bonus = hook(
            "reward_bonus",
            _ROWS[1:],
            latents=latents[0],
            actions=actions[0],
            next_latents=latents[0],
        )
        self.of_the_model = present(self.extra_loss, self.reconstruction_loss)

    def model_terms(
        self, step: Step, latents: tf.Tensor, embeddings: tf.Tensor, batch: Mapping[str, tf.Tensor]
    ) -> Tensors:
        """Returns the user's terms of the world model's loss, as means over unpadded steps."""
        terms, batch = {}, {"valid": tf.ones_like(batch["reward"], bool), **batch}
        given = {name: batch[name] for name in self._keys if name in batch}
        if self.reconstruction_loss:
            wide = tf.cast(embeddings, tf.float32)
            terms["reconstruction_loss"] = self.reconstruction_loss(latents, wide, given)
        if self.extra_loss:
            terms["extra_loss"] = self.extra_loss(latents, given)
        return {name: mean_of(step, x, batch["valid"]) for name, x in terms.items()}


def mean_of(step: Step, values: tf.Tensor, mask: tf.Tensor | bool = True) -> tf.Tensor:
    """The mean of a hook's rows where `mask` holds. A hook may also return a scalar."""
    return step.mean(values, mask if values.shape.rank else True)
