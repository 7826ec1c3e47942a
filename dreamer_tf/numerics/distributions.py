"""Action distributions. All are float32 and take their randomness from a `Noise`.

They are closed forms, since TensorFlow Probability takes seconds to import and is slow to trace.
"""

import functools
import math
from collections.abc import Callable, Sequence

import tensorflow as tf

from dreamer_tf.numerics.noise import Noise, ZeroNoise

_BELOW_ONE = 0.99999997  # Rounds to the largest float32 below 1, whose atanh is 8.66.
_EDGE = 1e-6
_SAMPLES = 100  # For statistics that have no closed form.
_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
_FORBIDDEN = -1e18  # Far below any logit, yet its square and its product with 0 are finite.


class ClippedTanh:
    """The tanh bijector, with an inverse and a log-Jacobian that stay finite at saturation."""

    def forward(self, x: tf.Tensor) -> tf.Tensor:
        return tf.tanh(x)

    def inverse(self, y: tf.Tensor) -> tf.Tensor:
        wide = tf.cast(y, tf.float32)  # In 16 bits the bound itself would round to 1.
        # Values beyond ±1 are no outputs of tanh: they stay unclipped, and show up as NaN.
        clipped = tf.where(tf.abs(wide) <= 1, tf.clip_by_value(wide, -_BELOW_ONE, _BELOW_ONE), wide)
        return tf.cast(tf.atanh(clipped), y.dtype)

    def forward_log_det_jacobian(self, x: tf.Tensor) -> tf.Tensor:
        return 2 * (math.log(2) - x - tf.nn.softplus(-2 * x))  # ln(1 - tanh² x), without the 1 - 1.


class Normal:
    """A diagonal Gaussian. `loc` is `[N, A]`, and `scale` is broadcast to that."""

    def __init__(self, loc: tf.Tensor, scale: tf.Tensor) -> None:
        self.loc, self.scale = loc, scale

    def median(self) -> tf.Tensor:
        return self.loc

    def sample(self, noise: Noise) -> tf.Tensor:
        return self.loc + self.scale * noise.normal(tf.shape(self.loc))

    def mode(self, noise: Noise) -> tf.Tensor:
        return self.loc

    def log_probs(self, values: tf.Tensor) -> tf.Tensor:
        """The log-density of each entry, `[N, A]`."""
        squares = tf.math.squared_difference(values / self.scale, self.loc / self.scale)
        return -0.5 * squares - (_HALF_LOG_2PI + tf.math.log(self.scale))

    def log_prob(self, values: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(self.log_probs(values), axis=-1)

    def entropy(self, noise: Noise) -> tf.Tensor:
        each = 0.5 + (_HALF_LOG_2PI + tf.math.log(self.scale))
        return tf.reduce_sum(each * tf.ones_like(self.loc), axis=-1)

    def sample_with_log_prob(self, noise: Noise) -> tuple[tf.Tensor, tf.Tensor]:
        """Reparameterised samples `[N, A]`, and their log-probabilities `[N]`."""
        draws = noise.normal(tf.shape(self.loc))
        log_probs = -0.5 * (tf.square(draws) + math.log(2 * math.pi)) - tf.math.log(self.scale)
        return self.loc + self.scale * draws, tf.reduce_sum(log_probs, axis=-1)


class TanhNormal:
    """tanh of a diagonal Gaussian with `loc` and `scale` of shape `[N, A]`."""

    def __init__(self, loc: tf.Tensor, scale: tf.Tensor) -> None:
        self.loc, self.scale = loc, scale
        self._squash = ClippedTanh()

    def sample(self, noise: Noise) -> tf.Tensor:
        """Reparameterised actions `[N, A]`."""
        return self._squash.forward(self.loc + self.scale * noise.normal(tf.shape(self.loc)))

    def sample_with_log_prob(self, noise: Noise) -> tuple[tf.Tensor, tf.Tensor]:
        """Samples and their log-probabilities `[N]`, from before the tanh, so gradients live on."""
        raw, log_prob = Normal(self.loc, self.scale).sample_with_log_prob(noise)
        stretch = self._squash.forward_log_det_jacobian(raw)
        return self._squash.forward(raw), log_prob - tf.reduce_sum(stretch, axis=-1)

    def median(self) -> tf.Tensor:
        return self._squash.forward(self.loc)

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
        stretch = self._squash.forward_log_det_jacobian(raw)
        return tf.reduce_sum(normal.log_probs(raw) - stretch, axis=-1)


class TruncatedNormal:
    """A diagonal Gaussian that is cut to [-1, 1], within which `loc` must lie."""

    def __init__(self, loc: tf.Tensor, scale: tf.Tensor) -> None:
        self.loc, self.scale = loc, scale

    def sample(self, noise: Noise) -> tf.Tensor:
        """Reparameterised actions `[N, A]`. TFP's would neither follow `noise` nor compile."""
        if isinstance(noise, ZeroNoise):  # The median needs erfinv, which ONNX and LiteRT lack.
            return self.mode(noise)
        low, high = self._shares_below_the_ends()
        shares = low + (high - low) * noise.uniform(tf.shape(self.loc))
        raw = self.loc + self.scale * tf.math.ndtri(tf.clip_by_value(shares, _EDGE, 1 - _EDGE))
        return raw + tf.stop_gradient(tf.clip_by_value(raw, _EDGE - 1, 1 - _EDGE) - raw)

    def mode(self, noise: Noise) -> tf.Tensor:
        return self.loc

    def entropy(self, noise: Noise) -> tf.Tensor:
        low, high = self._shares_below_the_ends()
        start, end = ((x - self.loc) / self.scale for x in (-1, 1))
        tails = start * tf.exp(-0.5 * start**2) - end * tf.exp(-0.5 * end**2)
        cut = tf.math.log(high - low) + 0.5 * math.exp(-_HALF_LOG_2PI) * tails / (high - low)
        return Normal(self.loc, self.scale).entropy(noise) + tf.reduce_sum(cut, axis=-1)

    def log_prob(self, actions: tf.Tensor) -> tf.Tensor:
        low, high = self._shares_below_the_ends()
        uncut = Normal(self.loc, self.scale).log_probs(actions)
        return tf.reduce_sum(uncut - tf.math.log(high - low), axis=-1)

    def _shares_below_the_ends(self) -> list[tf.Tensor]:
        return [0.5 * tf.math.erfc((self.loc - x) / (self.scale * 2**0.5)) for x in (-1, 1)]


class OneHot:
    """Independent categorical choices, as one-hot parts of a vector. `logits` are `[N, A]`.

    Args:
        counts: The size of each part; by default there is one.
        mask: Numbers `[N, A]`. A choice with 0 has no probability, entropy or gradient. A part
            that allows nothing has equal probabilities and no gradient.
    """

    def __init__(
        self, logits: tf.Tensor, counts: Sequence[int] = (), mask: tf.Tensor | None = None
    ) -> None:
        self.logits, self._counts = tf.cast(logits, tf.float32), counts
        if mask is not None:  # Filled, since Unity's runtimes do not broadcast a selection.
            self.logits = tf.where(mask > 0, self.logits, tf.fill(tf.shape(logits), _FORBIDDEN))

    def probs(self) -> tf.Tensor:
        return _by_part(tf.nn.softmax, self.logits, self._counts)

    def log_probs(self) -> tf.Tensor:
        """The logarithms of `probs`, `[N, A]`. They are finite, even for a forbidden choice."""
        return _by_part(tf.nn.log_softmax, self.logits, self._counts)

    def sample(self, noise: Noise) -> tf.Tensor:
        """One-hot actions `[N, A]` with the gradient of the probabilities."""
        gumbel = -tf.math.log(-tf.math.log(noise.uniform(tf.shape(self.logits))))
        probs = self.probs()
        choices = one_hot_argmax(self.logits + gumbel, self._counts)
        # The brackets make the second term exactly 0, or NaN if a logit is.
        return choices + (probs - tf.stop_gradient(probs))

    def log_prob(self, choices: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(choices * self.log_probs(), axis=1)

    def mode(self, noise: Noise) -> tf.Tensor:
        return one_hot_argmax(self.logits, self._counts)

    def entropy(self, noise: Noise) -> tf.Tensor:
        def of_part(logits: tf.Tensor) -> tf.Tensor:
            logs = tf.nn.log_softmax(logits)
            return -tf.reduce_sum(logs * tf.exp(logs), axis=1, keepdims=True)

        return tf.reduce_sum(_by_part(of_part, self.logits, self._counts), axis=1)


class Hybrid:
    """A whole flat action: a Gaussian's entries, then the one-hots. One of the two may be None.

    Attributes:
        parts: Those of the two that are there.
    """

    def __init__(self, continuous: Normal | None, discrete: OneHot | None) -> None:
        self.continuous, self.discrete = continuous, discrete
        self.parts = [part for part in (continuous, discrete) if part]

    def sample(self, noise: Noise) -> tf.Tensor:
        """Actions `[N, A]`, whose continuous entries are not clipped."""
        return tf.concat([part.sample(noise) for part in self.parts], axis=1)

    def mode(self, noise: Noise) -> tf.Tensor:
        return tf.concat([part.mode(noise) for part in self.parts], axis=1)

    def split(self, actions: tf.Tensor) -> list[tuple[Normal | OneHot, tf.Tensor]]:
        """Pairs each of the `parts` with its columns of `actions`."""
        columns = [actions]
        if self.continuous and self.discrete:
            columns = tf.split(actions, [self.continuous.loc.shape[1], -1], axis=1)
        return list(zip(self.parts, columns, strict=True))

    def log_prob(self, actions: tf.Tensor) -> tf.Tensor:
        return functools.reduce(tf.add, (part.log_prob(x) for part, x in self.split(actions)))

    def entropy(self, noise: Noise) -> tf.Tensor:
        return functools.reduce(tf.add, (part.entropy(noise) for part in self.parts))


def squared_errors(actions: tf.Tensor, recorded: tf.Tensor) -> tf.Tensor:
    """TD3+BC's behaviour-cloning term (Fujimoto and Gu, 2021), `[..., A]` to its mean `[...]`."""
    return tf.reduce_mean(tf.square(actions - recorded), axis=-1)


def straight_through(probs: tf.Tensor, draws: tf.Tensor) -> tf.Tensor:
    """One-hot samples along the last axis, with the gradient of `probs`.

    By the Gumbel trick, so that equal uniform `draws` give the mode.
    """
    choices = tf.one_hot(tf.argmax(probs / -tf.math.log(draws), axis=-1), probs.shape[-1])
    # The brackets make the second term exactly 0, or NaN if a probability is.
    return choices + (probs - tf.stop_gradient(probs))


def one_hot_argmax(scores: tf.Tensor, counts: Sequence[int] = ()) -> tf.Tensor:
    """The one-hot argmax of each part of `scores` (`[N, A]`)."""
    return _by_part(lambda part: tf.one_hot(tf.argmax(part, axis=1), part.shape[1]), scores, counts)


def _by_part(
    function: Callable[[tf.Tensor], tf.Tensor], values: tf.Tensor, counts: Sequence[int]
) -> tf.Tensor:
    if len(counts) < 2:
        return function(values)
    return tf.concat([function(part) for part in tf.split(values, list(counts), axis=1)], axis=1)
