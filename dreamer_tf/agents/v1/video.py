"""The open-loop video, which shows how well the world model predicts."""

from collections.abc import Mapping

import tensorflow as tf

from dreamer_tf.agents.v1.agent import Dreamer
from dreamer_tf.agents.v1.rssm import State, swap_batch_and_time
from dreamer_tf.numerics.noise import Noise

SEQUENCES = 6
_SEEN_FRAMES = 5


def open_loop_video(agent: Dreamer, batch: Mapping[str, tf.Tensor], key: tf.Tensor) -> tf.Tensor:
    """The model sees five frames of each sequence, then predicts from the actions alone.

    Returns:
        uint8 `[T, 3 * 64, B * 64, C]`: the truth, the model and their difference, top to bottom.
    """
    assert agent.decoder
    noise, sensed, actions = Noise(key), agent.senses(batch), batch["action"]
    truth = sensed["image"]
    seen, _, _ = agent.rssm.observe(
        agent.rssm.initial(truth.shape[0]),
        actions[:, :_SEEN_FRAMES],
        agent.embed({name: rows[:, :_SEEN_FRAMES] for name, rows in sensed.items()}),
        noise,
    )
    features = seen.features
    if truth.shape[1] > _SEEN_FRAMES:
        predicted = tf.scan(
            lambda state, step: agent.rssm.imagine(state, step[0], Noise(key + step[1])),
            (
                swap_batch_and_time(actions[:, _SEEN_FRAMES:]),
                tf.range(_SEEN_FRAMES, truth.shape[1], dtype=tf.int64),
            ),
            State(*(part[:, -1] for part in seen)),
        )
        features = tf.concat([features, swap_batch_and_time(predicted.features)], axis=1)
    model = agent.decoder(features)
    panels = tf.concat([truth, model, (model - truth) / 2], axis=2) + 0.5
    return tf.saturate_cast(tf.round(255 * tf.concat(tf.unstack(panels), axis=2)), tf.uint8)
