"""Dreamer's world model, one step at a time. A latent is [stoch, deter]."""

from collections.abc import Mapping

import tensorflow as tf

from dreamer_tf.agents.dreamer.v1.agent import Dreamer
from dreamer_tf.agents.dreamer.v1.rssm import State
from dreamer_tf.numerics.noise import Noise


class DreamerDynamics:
    """Implements `Dynamics`."""

    def __init__(self, agent: Dreamer) -> None:
        self._agent, self._sizes = agent, [agent.rssm.stoch_size, agent.rssm.deter_size]
        self.latent_size = sum(self._sizes)

    def filter(
        self,
        latents: tf.Tensor,
        actions: tf.Tensor,
        observation: Mapping[str, tf.Tensor],
        noise: Noise,
    ) -> tf.Tensor:
        embedding = self._agent.embed(self._agent.senses(observation))
        rows = actions[:, None], embedding[:, None]
        return self._agent.rssm.observe(self._state(latents), *rows, noise)[0].features[:, 0]

    def advance(self, latents: tf.Tensor, actions: tf.Tensor, noise: Noise) -> tf.Tensor:
        return self._agent.rssm.imagine(self._state(latents), actions, noise).features

    def choose(self, latents: tf.Tensor, noise: Noise) -> tf.Tensor:
        return self._agent.actor.distribution(latents).sample(noise)

    def outcomes(self, latents: tf.Tensor) -> dict[str, tf.Tensor]:
        agent, reward = self._agent, self._agent.reward(latents)
        if agent.config.clip_rewards == "tanh":
            reward = tf.atanh(tf.clip_by_value(reward, -1 + 1e-6, 1 - 1e-6))
        goes_on = tf.ones_like(reward)
        if agent.pcont and agent.config.discount:  # It has learnt their product.
            goes_on = tf.minimum(tf.sigmoid(agent.pcont(latents)) / agent.config.discount, 1)
        return {"reward": reward, "continue": goes_on, "value": agent.value(latents)}

    def decode(self, latents: tf.Tensor) -> dict[str, tf.Tensor]:
        agent, scaler = self._agent, self._agent.senses.scaler
        joined = {"image": agent.decoder(latents) + 0.5} if agent.decoder else {}
        if agent.state_decoder and scaler:
            joined["state"] = scaler.inverse(agent.state_decoder(latents))
        return agent.senses.fields.split(joined)

    def _state(self, latents: tf.Tensor) -> State:
        return State(*tf.split(latents, self._sizes, axis=1))
