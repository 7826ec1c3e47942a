"""How DreamerV3 acts: it always samples, and adds no noise."""

from collections.abc import Mapping

import tensorflow as tf

from dreamer_tf.agents.dreamer.v3 import preprocessing
from dreamer_tf.agents.dreamer.v3.agent import DreamerV3
from dreamer_tf.numerics.noise import Noise


class DreamerV3Policy:
    """The state is the RSSM's, packed, then the action."""

    def __init__(self, agent: DreamerV3) -> None:
        self.inputs, self._agent = agent.fields.names, agent
        self._sizes = [agent.config.deter_size + agent.config.stoch_size, agent.actions.size]

    def initial_state(self, batch_size: int) -> tf.Tensor:
        return tf.zeros([batch_size, sum(self._sizes)])

    def __call__(
        self, observation: Mapping[str, tf.Tensor], state: tf.Tensor, noise: Noise
    ) -> tuple[tf.Tensor, tf.Tensor]:
        agent, rssm = self._agent, self._agent.rssm
        packed, action = tf.split(state, self._sizes, axis=1)
        embedding = agent.embed(preprocessing.sensed(agent.fields, observation))
        belief = rssm.filter(rssm.unpacked(packed), action, embedding, noise)
        # Replay loses nothing by the clip, since the RSSM bounds each action alike.
        action = tf.clip_by_value(agent.actor.distribution(belief.features).sample(noise), -1, 1)
        return action, tf.concat([rssm.packed(belief), action], axis=1)
