"""The recurrent state-space model."""

from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf
import tensorflow_probability as tfp

from dreamer_tf.agents.v1.config import DreamerConfig
from dreamer_tf.guard.watched import Watched, watch
from dreamer_tf.numerics.kernels import elu
from dreamer_tf.numerics.layers import GRU, Dense, seeded, swap_batch_and_time
from dreamer_tf.numerics.noise import Noise


class State(NamedTuple):
    """A model state in float32: `stoch` is `[..., stoch_size]`, `deter` `[..., deter_size]`."""

    stoch: tf.Tensor
    deter: tf.Tensor

    @property
    def features(self) -> tf.Tensor:
        return tf.concat([self.stoch, self.deter], axis=-1)


class Gaussian(NamedTuple):
    """A belief about `stoch`, in float32."""

    mean: tf.Tensor
    std: tf.Tensor

    @classmethod
    def from_outputs(cls, outputs: tf.Tensor) -> "Gaussian":
        mean, spread = tf.split(outputs, 2, axis=-1)
        return cls(mean, tf.nn.softplus(spread) + 0.1)  # The floor bounds the KL divergence.

    def sample(self, draws: tf.Tensor) -> tf.Tensor:
        return self.mean + self.std * draws

    @property
    def distribution(self) -> tfp.distributions.Distribution:
        return tfp.distributions.Independent(tfp.distributions.Normal(self.mean, self.std), 1)


class RSSM(Watched):
    """Filters observed sequences, and predicts the next state from an action."""

    def __init__(self, config: DreamerConfig, rng: np.random.Generator) -> None:
        super().__init__("rssm")
        self.stoch_size, self.deter_size = config.stoch_size, config.deter_size
        orthogonal = keras.initializers.Orthogonal(seed=int(rng.integers(2**31)))
        self.img1 = Dense(self.deter_size, activation=elu, **seeded("img1", rng))
        self.gru = GRU(self.deter_size, recurrent_initializer=orthogonal, **seeded("gru", rng))
        self.img2 = Dense(self.deter_size, activation=elu, **seeded("img2", rng))
        self.img3 = Dense(2 * self.stoch_size, dtype="float32", **seeded("img3", rng))
        self.obs1 = Dense(self.deter_size, activation=elu, **seeded("obs1", rng))
        self.obs2 = Dense(2 * self.stoch_size, dtype="float32", **seeded("obs2", rng))

    def build_for(self, embedding_size: int, action_size: int) -> None:
        """Creates the weights."""
        self.img1.build((None, self.stoch_size + action_size))
        self.obs1.build((None, self.deter_size + embedding_size))
        for layer in (self.gru, self.img2, self.img3, self.obs2):
            layer.build((None, self.deter_size))
        self.built = True

    def initial(self, batch_size: int | tf.Tensor) -> State:
        return State(
            tf.zeros([batch_size, self.stoch_size]), tf.zeros([batch_size, self.deter_size])
        )

    @watch
    def observe(
        self, state: State, actions: tf.Tensor, embeddings: tf.Tensor, noise: Noise
    ) -> tuple[State, Gaussian, Gaussian]:
        """Filters sequences, starting from `state` (`[B, ...]`).

        Args:
            actions: `[B, T, A]`; each led to the observation in its row.
            embeddings: `[B, T, E]`.

        Returns:
            Sampled posterior states, the posterior and the prior, all `[B, T, ...]`.
        """
        length = actions.shape[1]
        draws = noise.normal([tf.shape(actions)[0], length, self.stoch_size])
        obs1, shares = self.obs1.split_input(swap_batch_and_time(embeddings))

        def filtered(last: tuple[State, Gaussian], row: list[tf.Tensor]) -> tuple[State, Gaussian]:
            action, share, draw = row
            deter = self._advance(last[0], action)
            posterior = Gaussian.from_outputs(self.obs2(obs1(deter, share)))
            return State(posterior.sample(draw), deter), posterior

        # A real loop: unrolled, it would double the time that the update takes to compile.
        rows = [swap_batch_and_time(actions), shares, swap_batch_and_time(draws)]
        history = tf.scan(filtered, rows, (state, Gaussian(state.stoch, state.stoch)))
        states, posteriors = tf.nest.map_structure(swap_batch_and_time, history)
        # No later step reads the prior, so it is taken for all times at once.
        prior = self._prior_outputs(tf.reshape(states.deter, [-1, self.deter_size]))
        priors = Gaussian.from_outputs(tf.reshape(prior, [-1, length, 2 * self.stoch_size]))
        return states, posteriors, priors

    @watch
    def imagine(self, state: State, action: tf.Tensor, noise: Noise) -> State:
        """Samples the state `[N, ...]` that follows `action` (`[N, A]`), from the prior."""
        deter = self._advance(state, action)
        prior = Gaussian.from_outputs(self._prior_outputs(deter))
        return State(prior.sample(noise.normal(tf.shape(prior.mean))), deter)

    def _advance(self, state: State, action: tf.Tensor) -> tf.Tensor:
        inputs = self.img1(tf.concat([state.stoch, action], axis=-1))
        return tf.cast(self.gru(inputs, state.deter), tf.float32)

    def _prior_outputs(self, deter: tf.Tensor) -> tf.Tensor:
        return self.img3(self.img2(deter))
