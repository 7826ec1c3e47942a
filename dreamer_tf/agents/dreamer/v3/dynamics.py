"""DreamerV3's world model, one step at a time. A latent is [deter, one-hot stoch]."""

from collections.abc import Mapping

import tensorflow as tf

from dreamer_tf.agents.dreamer.v3 import preprocessing
from dreamer_tf.agents.dreamer.v3.agent import DreamerV3
from dreamer_tf.agents.dreamer.v3.rssm import State
from dreamer_tf.agents.features import symexp
from dreamer_tf.numerics.noise import Noise


class DreamerV3Dynamics:
    """Implements `Dynamics`."""

    def __init__(self, agent: DreamerV3) -> None:
        config = agent.config
        self._agent, self._sizes = agent, [config.deter_size, config.stoch_size * config.classes]
        self.latent_size = sum(self._sizes)

    def filter(
        self,
        latents: tf.Tensor,
        actions: tf.Tensor,
        observation: Mapping[str, tf.Tensor],
        noise: Noise,
    ) -> tf.Tensor:
        embedding = self._agent.embed(preprocessing.sensed(self._agent.fields, observation))
        return self._agent.rssm.filter(self._state(latents), actions, embedding, noise).features

    def advance(self, latents: tf.Tensor, actions: tf.Tensor, noise: Noise) -> tf.Tensor:
        return self._agent.rssm.imagine(self._state(latents), actions, noise).features

    def choose(self, latents: tf.Tensor, noise: Noise) -> tf.Tensor:
        return tf.clip_by_value(self._agent.actor.distribution(latents).sample(noise), -1, 1)

    def outcomes(self, latents: tf.Tensor) -> dict[str, tf.Tensor]:
        agent = self._agent
        discounted = tf.sigmoid(agent.pcont(latents)[:, 0])
        return {
            "reward": agent.two_hot.mean(agent.reward(latents)),
            "continue": tf.minimum(discounted / (agent.config.discount or 1), 1),
            "value": agent.two_hot.mean(agent.value(latents)),
        }

    def decode(self, latents: tf.Tensor) -> dict[str, tf.Tensor]:
        agent = self._agent
        joined = {"image": tf.sigmoid(agent.decoder(latents))} if agent.decoder else {}
        if agent.state_decoder:
            joined["state"] = symexp(agent.state_decoder(latents))
        return agent.fields.split(joined)

    def _state(self, latents: tf.Tensor) -> State:
        return State(*tf.split(latents, self._sizes, axis=1))
