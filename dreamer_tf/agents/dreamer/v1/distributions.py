"""Dreamer's distribution of continuous actions, and the clipped tanh bijector behind it."""

import tensorflow as tf
import tensorflow_probability as tfp

from dreamer_tf.numerics.distributions import Normal, TanhNormal, tanh_log_slope
from dreamer_tf.numerics.noise import Noise

_BELOW_ONE = 0.99999997  # Rounds to the largest float32 below 1, whose atanh is 8.66.
_SAMPLES = 100  # For statistics that have no closed form.


class ClippedTanh(tfp.bijectors.Bijector):
    """tanh, with an inverse and a log-Jacobian that stay finite at saturation."""

    def __init__(self, name: str = "clipped_tanh") -> None:
        super().__init__(forward_min_event_ndims=0, parameters={"name": name}, name=name)

    def _forward(self, x: tf.Tensor) -> tf.Tensor:
        return tf.tanh(x)

    def _inverse(self, y: tf.Tensor) -> tf.Tensor:
        wide = tf.cast(y, tf.float32)  # In 16 bits the bound itself would round to 1.
        # Values beyond ±1 are no outputs of tanh: they stay unclipped, and show up as NaN.
        clipped = tf.where(tf.abs(wide) <= 1, tf.clip_by_value(wide, -_BELOW_ONE, _BELOW_ONE), wide)
        return tf.cast(tf.atanh(clipped), y.dtype)

    def _forward_log_det_jacobian(self, x: tf.Tensor) -> tf.Tensor:
        return tanh_log_slope(x)


class SampledTanhNormal(TanhNormal):
    """A `TanhNormal` with a density, and with a mode and an entropy that come from samples."""

    _squash = ClippedTanh()

    def log_prob(self, actions: tf.Tensor) -> tf.Tensor:
        """The log-probabilities `[N]` of actions from elsewhere. They are finite at exactly ±1."""
        return self._log_prob_before_tanh(self._squash.inverse(actions)[:, None])[:, 0]

    def mode(self, noise: Noise) -> tf.Tensor:
        """Each row's likeliest of 100 samples, `[N, A]`."""
        raw = self._many_before_tanh(noise)
        likeliest = tf.argmax(self._log_prob_before_tanh(raw), axis=1)
        return self._squash.forward(tf.gather(raw, likeliest, batch_dims=1))

    def entropy(self, noise: Noise) -> tf.Tensor:
        """Estimates the entropy `[N]` from 100 samples."""
        return -tf.reduce_mean(self._log_prob_before_tanh(self._many_before_tanh(noise)), axis=1)

    def _many_before_tanh(self, noise: Noise) -> tf.Tensor:
        draws = noise.normal([tf.shape(self.loc)[0], _SAMPLES, self.loc.shape[1]])
        return self.loc[:, None] + self.scale[:, None] * draws

    def _log_prob_before_tanh(self, raw: tf.Tensor) -> tf.Tensor:
        """Scores `[N, S, A]` as `[N, S]`. It skips the inverse, whose clip has no gradient."""
        normal = Normal(self.loc[:, None], self.scale[:, None])
        stretch = self._squash.forward_log_det_jacobian(raw, event_ndims=0)
        return tf.reduce_sum(normal.log_probs(raw) - stretch, axis=-1)
