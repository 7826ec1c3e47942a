from typing import Any

from dreamer_tf.replay import episode_files


def episode_of(trajectory: Any) -> episode_files.Episode:
    return episode_files.episode_of(trajectory.steps)
