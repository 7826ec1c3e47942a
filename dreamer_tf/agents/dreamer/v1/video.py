"""Dreamer's open-loop video."""

from collections.abc import Mapping

import tensorflow as tf

from dreamer_tf.agents.dreamer import video
from dreamer_tf.agents.dreamer.v1.agent import Dreamer
from dreamer_tf.numerics.noise import Noise


def open_loop_video(agent: Dreamer, batch: Mapping[str, tf.Tensor], key: tf.Tensor) -> tf.Tensor:
    assert agent.decoder
    sensed, actions = agent.senses(batch), batch["action"]
    seen, _, _ = agent.rssm.observe(
        agent.rssm.initial(actions.shape[0]),
        actions[:, : video.SEEN],
        agent.embed({name: rows[:, : video.SEEN] for name, rows in sensed.items()}),
        Noise(key),
    )
    features = video.continued(seen, agent.rssm.imagine, actions, key)
    return video.panels(sensed["image"] + 0.5, agent.decoder(features) + 0.5)
