"""How Dreamer takes observations in, and what it must reconstruct of them."""

from collections.abc import Iterable, Mapping

import tensorflow as tf

from dreamer_tf.agents.features import Fields
from dreamer_tf.agents.scaler import Scaler
from dreamer_tf.envs.spec import Spec
from dreamer_tf.replay.episode_files import Episode


class Preprocessor:
    """Joins all images along their channels, and all else into one vector.

    Attributes:
        scaler: None if there is no such vector.
    """

    def __init__(self, spaces: Spec) -> None:
        self.fields = fields = Fields(spaces)
        self.channels, self.features = fields.channels, fields.features
        self.scaler = Scaler(fields) if self.features else None

    def __call__(self, observation: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        """The networks' inputs, where observed: `image`, `[..., 64, 64, channels]` in [-0.5, 0.5],
        and `state`, `[..., features]` of about unit size."""
        sensed = {}
        if self.channels:
            sensed["image"] = self.fields.pixels(observation) - 0.5
        if self.scaler:
            sensed["state"] = self.scaler(self.fields.state(observation))
        return sensed

    def calibrate(self, episodes: Iterable[Episode]) -> None:
        if self.scaler:
            self.scaler.calibrate(episodes)
