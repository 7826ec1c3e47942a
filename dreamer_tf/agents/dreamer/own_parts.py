"""The encoder and the loss term that a user may bring to either Dreamer."""

import tensorflow as tf

from dreamer_tf import seeds
from dreamer_tf.agents.features import Fields
from dreamer_tf.guard.update.learner import Tensors
from dreamer_tf.guard.update.own import OwnEncoder, OwnLoss
from dreamer_tf.guard.update.step import Step


def encoder_from(source: str | None, fields: Fields, seed: int) -> OwnEncoder | None:
    rng = seeds.generator(seed, "own encoder")
    return OwnEncoder("encoder", "encoder", source, fields.shapes, rng) if source else None


def loss_from(
    source: str | None, fields: Fields, latent_size: int, action_size: int, seed: int
) -> OwnLoss | None:
    if not source:
        return None
    rows = 2, 3
    steps = {"action": tf.zeros([*rows, action_size]), "reward": tf.zeros(rows)}
    batch = fields.blank(*rows) | steps | {"is_first": tf.zeros(rows, bool)}
    return OwnLoss(source, tf.zeros([*rows, latent_size]), batch, seeds.generator(seed, "own loss"))


def extra_term(
    loss: OwnLoss | None, fields: Fields, step: Step, latents: tf.Tensor, batch: Tensors
) -> Tensors:
    """Its mean over the rows that are no padding, by name; or nothing."""
    if not loss:
        return {}
    values = loss(latents, {k: batch[k] for k in (*fields.names, "action", "reward", "is_first")})
    mask = batch.get("valid", True) if values.shape.rank else True
    return {"extra_loss": step.mean(tf.cast(values, tf.float32), mask)}
