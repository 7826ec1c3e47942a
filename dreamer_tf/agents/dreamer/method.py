"""What both Dreamers' `Method`s share: acting on the filtered state, and the open-loop video."""

import math
from collections.abc import Callable, Mapping

import numpy as np
import tensorflow as tf

from dreamer_tf.agents.dreamer.agent import WorldModelAgent, sampled
from dreamer_tf.agents.dreamer.config import WorldModelConfig
from dreamer_tf.engine.loop.method import Batch, Method
from dreamer_tf.envs.images import viewable
from dreamer_tf.guard.update.learner import Tensors
from dreamer_tf.guard.update.program import Compiled
from dreamer_tf.numerics.layers import swap_batch_and_time
from dreamer_tf.numerics.noise import Noise

_SEEN, _SEQUENCES = 5, 6  # In the video: the frames that the model sees, and the columns.

_Choose = Callable[[tf.Tensor, tf.Tensor | None, Noise], tf.Tensor]


class LatentPolicy:
    """Takes one posterior step, then acts. Its state is the RSSM's, packed, and then the action.

    Args:
        choose: Maps latents and their mask to actions. By default it samples the actor.
    """

    def __init__(self, agent: WorldModelAgent, choose: _Choose | None = None) -> None:
        self.inputs, self._agent, self._choose = agent.fields.names, agent, choose or agent.choose
        self._sizes = [agent.rssm.packed_size, agent.actions.size]

    def initial_state(self, batch_size: int) -> tf.Tensor:
        return tf.zeros([batch_size, sum(self._sizes)])

    def __call__(
        self, observation: Mapping[str, tf.Tensor], state: tf.Tensor, noise: Noise
    ) -> tuple[tf.Tensor, tf.Tensor]:
        agent, rssm = self._agent, self._agent.rssm
        packed, action = tf.split(state, self._sizes, axis=1)
        embedding = agent.embed(agent.preprocess(observation))
        posterior = rssm.filter(rssm.unpacked(packed), action, embedding, noise)
        action = self._choose(posterior.features, agent.mask_in(observation), noise)
        return action, tf.concat([rssm.packed(posterior), action], axis=1)


class WorldModelMethod(Method):
    """The part of a `Method` that follows from its agent alone."""

    def __init__(self, agent: WorldModelAgent, config: WorldModelConfig) -> None:
        self._agent, self._expl_until = agent, config.expl_until or math.inf
        self.sampling_policy = LatentPolicy(agent)
        self.training_policy = LatentPolicy(agent, self._collecting)
        self._is_exploring = tf.Variable(True, trainable=False)
        self._video = Compiled(self._open_loop)

    def explore(self, step: int) -> Mapping[str, float]:
        if not self._agent.explorer:
            return {}
        self._is_exploring.assign(step < self._expl_until, read_value=False)
        return {"expl_share": float(step < self._expl_until)}

    def videos(self, batch: Batch, key: np.ndarray) -> dict[str, np.ndarray]:
        if not self._agent.fields.images:
            return {}
        shown = {name: rows[:_SEQUENCES] for name, rows in batch.items()}
        return {"openl": viewable(self._video(shown, key)[0].numpy())}

    def _collecting(self, latents: tf.Tensor, mask: tf.Tensor | None, noise: Noise) -> tf.Tensor:
        """Samples the explorer while it has its turn, and otherwise the task's actor."""
        actions = self._agent.choose(latents, mask, noise)
        if not (explorer := self._agent.explorer):
            return actions
        return tf.where(self._is_exploring, sampled(explorer.actor, latents, mask, noise), actions)

    def _open_loop(self, batch: Tensors, key: tf.Tensor) -> tf.Tensor:
        """Returns truth, model and their difference, as uint8 `[T, 3 H, B W, C]`.

        The model sees the first frames, and then predicts from the actions alone.
        """
        agent, length = self._agent, batch["action"].shape[1]
        # What a replay adds under its own name is no sequence.
        start = {k: x if k.startswith("replay/") else x[:, :_SEEN] for k, x in batch.items()}
        latents = agent.observe(start, agent.embed(agent.preprocess(start)), Noise(key))[0].features
        if length > _SEEN:
            actions = swap_batch_and_time(batch["action"][:, _SEEN:])
            predicted = tf.scan(
                lambda last, row: agent.advance(last, row[0], Noise(key + row[1])),
                (actions, tf.range(_SEEN, length, dtype=tf.int64)),
                latents[:, -1],
            )
            latents = tf.concat([latents, swap_batch_and_time(predicted)], axis=1)
        truth, model = agent.fields.pixels(batch), agent.reconstruct(latents)["image"]
        rows = tf.concat([truth, model, (model - truth + 1) / 2], axis=2)
        return tf.saturate_cast(tf.round(255 * tf.concat(tf.unstack(rows), axis=2)), tf.uint8)
