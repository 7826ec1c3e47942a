"""The recurrent state-space model, and its float32 beliefs about the stochastic state."""

from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from dreamer_tf.agents.dreamer.v1.config import DreamerConfig
from dreamer_tf.guard.update.watched import Watched, watch
from dreamer_tf.numerics.distributions import straight_through
from dreamer_tf.numerics.kernels import elu
from dreamer_tf.numerics.layers import GRU, Dense, NormedGRU, seeded, swap_batch_and_time
from dreamer_tf.numerics.noise import Noise
from dreamer_tf.numerics.replicas import scan


class Gaussian(NamedTuple):
    """Dreamer's belief. Both parts are `[..., stoch_size]`."""

    mean: tf.Tensor
    std: tf.Tensor

    @classmethod
    def from_outputs(cls, outputs: tf.Tensor) -> "Gaussian":
        mean, spread = tf.split(outputs, 2, axis=-1)
        return cls(mean, tf.nn.softplus(spread) + 0.1)  # The floor bounds the KL divergence.

    def sample(self, draws: tf.Tensor) -> tf.Tensor:
        """Samples the state, from standard normal `draws`."""
        return self.mean + self.std * draws

    @property
    def distribution(self) -> tfp.distributions.Distribution:
        return tfp.distributions.Independent(tfp.distributions.Normal(self.mean, self.std), 1)


class Categorical(NamedTuple):
    """DreamerV2's belief. `logits` are `[..., variables, classes]`."""

    logits: tf.Tensor

    @classmethod
    def from_outputs(cls, outputs: tf.Tensor, classes: int) -> "Categorical":
        variables = outputs.shape[-1] // classes
        return cls(tf.reshape(outputs, [-1, *outputs.shape[1:-1], variables, classes]))

    def sample(self, draws: tf.Tensor) -> tf.Tensor:
        """Samples one-hots, in the flat shape of the uniform `draws`."""
        probs = tf.nn.softmax(self.logits)
        choices = straight_through(probs, tf.reshape(draws, tf.shape(probs)))
        return tf.reshape(choices, [-1, *draws.shape[1:]])

    @property
    def distribution(self) -> tfp.distributions.Distribution:
        return tfp.distributions.Independent(tfp.distributions.Categorical(self.logits), 1)


Belief = Gaussian | Categorical


def divergence(posterior: Belief, prior: Belief, balance: float | None) -> tf.Tensor:
    """KL(posterior ‖ prior). With `balance`, the prior gets that share of its usual gradient, and
    the posterior the rest of its own."""
    if balance is not None:
        posterior, prior = _damped(posterior, 1 - balance), _damped(prior, balance)
    return posterior.distribution.kl_divergence(prior.distribution)


def _damped(belief: Belief, share: float) -> Belief:
    held = [tf.stop_gradient(part) for part in belief]
    return type(belief)(*(h + share * (part - h) for part, h in zip(belief, held, strict=True)))


class State(NamedTuple):
    """A model state in float32: `stoch` is `[..., stoch_size]`, `deter` `[..., deter_size]`."""

    stoch: tf.Tensor
    deter: tf.Tensor

    @property
    def features(self) -> tf.Tensor:
        return tf.concat([self.stoch, self.deter], axis=-1)


class RSSM(Watched):
    """Filters observed sequences, and predicts the next state from an action."""

    def __init__(self, config: DreamerConfig, rng: np.random.Generator) -> None:
        super().__init__("rssm")
        self.classes, self.deter_size = config.stoch_classes, config.deter_size
        self.stoch_size = config.stoch_size * (self.classes or 1)
        self.packed_size = self.stoch_size + self.deter_size
        outputs = self.stoch_size * (1 if self.classes else 2)
        orthogonal = keras.initializers.Orthogonal(seed=int(rng.integers(2**31)))
        self.img1 = Dense(self.deter_size, activation=elu, **seeded("img1", rng))
        self.gru = (
            NormedGRU(self.deter_size, **seeded("gru", rng))
            if config.gru_norm
            else GRU(self.deter_size, recurrent_initializer=orthogonal, **seeded("gru", rng))
        )
        self.img2 = Dense(self.deter_size, activation=elu, **seeded("img2", rng))
        self.img3 = Dense(outputs, dtype="float32", **seeded("img3", rng))
        self.obs1 = Dense(self.deter_size, activation=elu, **seeded("obs1", rng))
        self.obs2 = Dense(outputs, dtype="float32", **seeded("obs2", rng))

    def build_for(self, embedding_size: int, action_size: int) -> None:
        """Creates the weights."""
        self.img1.build((None, self.stoch_size + action_size))
        self.obs1.build((None, self.deter_size + embedding_size))
        for layer in (self.gru, self.img2, self.img3, self.obs2):
            layer.build((None, self.deter_size))
        self.built = True

    def split(self, features: tf.Tensor) -> State:
        """Returns the state that has these `features`, `[N, F]`."""
        return State(*tf.split(features, [self.stoch_size, self.deter_size], axis=1))

    unpacked = split  # A policy carries the features as they are.

    def packed(self, state: State) -> tf.Tensor:
        return state.features

    @watch
    def observe(
        self, state: State, actions: tf.Tensor, embeddings: tf.Tensor, noise: Noise
    ) -> tuple[State, Belief, Belief]:
        """Filters sequences, starting from `state` (`[B, ...]`).

        Args:
            actions: `[B, T, A]`; each led to the observation in its row.
            embeddings: `[B, T, E]`.

        Returns:
            Sampled posterior states, the posterior and the prior, all `[B, T, ...]`.
        """
        length = actions.shape[1]
        draws = self._draws([tf.shape(actions)[0], length], noise)
        obs1, shares = self.obs1.split_input(swap_batch_and_time(embeddings))

        def filtered(last: tuple[State, Belief], row: list[tf.Tensor]) -> tuple[State, Belief]:
            action, share, draw = row
            deter = self._advance(last[0], action)
            posterior = self._belief(self.obs2(obs1(deter, share)))
            return State(posterior.sample(draw), deter), posterior

        # A real loop: unrolled, it would double the time that the update takes to compile.
        rows = [swap_batch_and_time(actions), shares, swap_batch_and_time(draws)]
        blank = self._belief(tf.zeros([tf.shape(actions)[0], self.obs2.units]))
        history = scan(filtered, rows, (state, blank))
        states, posteriors = tf.nest.map_structure(swap_batch_and_time, history)
        # No later step reads the prior, so it is taken for all times at once.
        prior = self._prior_outputs(tf.reshape(states.deter, [-1, self.deter_size]))
        priors = self._belief(tf.reshape(prior, [-1, length, self.img3.units]))
        return states, posteriors, priors

    def filter(self, state: State, action: tf.Tensor, embedding: tf.Tensor, noise: Noise) -> State:
        """Takes one step of `observe`, on `[N, ...]`."""
        states, _, _ = self.observe(state, action[:, None], embedding[:, None], noise)
        return State(*(part[:, 0] for part in states))

    @watch
    def imagine(self, state: State, action: tf.Tensor, noise: Noise) -> State:
        """Samples the state `[N, ...]` that follows `action` (`[N, A]`), from the prior."""
        deter = self._advance(state, action)
        prior = self._belief(self._prior_outputs(deter))
        return State(prior.sample(self._draws([tf.shape(deter)[0]], noise)), deter)

    def _belief(self, outputs: tf.Tensor) -> Belief:
        if self.classes:
            return Categorical.from_outputs(outputs, self.classes)
        return Gaussian.from_outputs(outputs)

    def _draws(self, rows: list[tf.Tensor | int], noise: Noise) -> tf.Tensor:
        """Draws the noise that a belief's `sample` takes."""
        return (noise.uniform if self.classes else noise.normal)([*rows, self.stoch_size])

    def _advance(self, state: State, action: tf.Tensor) -> tf.Tensor:
        inputs = self.img1(tf.concat([state.stoch, action], axis=-1))
        return tf.cast(self.gru(inputs, state.deter), tf.float32)

    def _prior_outputs(self, deter: tf.Tensor) -> tf.Tensor:
        return self.img3(self.img2(deter))
