"""How Dreamer acts and explores."""

import math
from collections.abc import Mapping

import tensorflow as tf

from dreamer_tf.agents.dreamer.v1.agent import Dreamer
from dreamer_tf.agents.dreamer.v1.config import DreamerConfig
from dreamer_tf.agents.dreamer.v1.rssm import State
from dreamer_tf.envs.spec import Actions
from dreamer_tf.numerics.distributions import one_hot_argmax
from dreamer_tf.numerics.noise import Noise


class DreamerPolicy:
    """One posterior step, the actor's choice, then noise. The state is [stoch, deter, action].

    Args:
        sample: Whether to sample the actor, or else take its mode.
        amount: Of exploration noise; None for none at all.
    """

    def __init__(self, agent: Dreamer, *, sample: bool, amount: tf.Variable | float | None) -> None:
        self.inputs = agent.senses.fields.names
        self._agent, self._sample, self._amount = agent, sample, amount
        self._sizes = [agent.rssm.stoch_size, agent.rssm.deter_size, agent.actions.size]

    def initial_state(self, batch_size: int) -> tf.Tensor:
        return tf.zeros([batch_size, sum(self._sizes)])

    def __call__(
        self, observation: Mapping[str, tf.Tensor], state: tf.Tensor, noise: Noise
    ) -> tuple[tf.Tensor, tf.Tensor]:
        agent = self._agent
        stoch, deter, action = tf.split(state, self._sizes, axis=1)
        embedding = agent.embed(agent.senses(observation))
        states, _, _ = agent.rssm.observe(
            State(stoch, deter), action[:, None], embedding[:, None], noise
        )
        features = states.features[:, 0]
        choices = agent.actor.distribution(features)
        action = choices.sample(noise) if self._sample else choices.mode(noise)
        if self._amount is not None:
            action = explore(agent.config.expl, action, self._amount, noise, agent.actions)
        return action, tf.concat([features, action], axis=1)


def explore(
    kind: str, actions: tf.Tensor, amount: tf.Variable | float, noise: Noise, space: Actions
) -> tf.Tensor:
    """Disturbs each row of `actions` (`[N, A]`) on its own, and each of its one-hot parts."""
    shape = tf.shape(actions)
    if kind == "additive_gaussian":
        return tf.clip_by_value(actions + amount * noise.normal(shape), -1, 1)
    draws = noise.uniform(shape)
    if kind == "completely_random":
        return one_hot_argmax(draws, space.counts) if space.discrete else 2 * draws - 1
    counts = space.counts or (space.size,)
    replaced = tf.repeat(noise.uniform([shape[0], len(counts)]) < amount, counts, axis=1)
    return tf.where(replaced, one_hot_argmax(draws, counts), actions)


def exploration_amount(config: DreamerConfig, step: int) -> float:
    decay = math.pow(0.5, step / config.expl_decay) if config.expl_decay else 1.0
    return max(config.expl_min, config.expl_amount * decay)
