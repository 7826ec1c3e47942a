"""The recurrent state-space model: a block GRU, and categorical latents."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from dreamer_tf.agents.dreamer.v3.config import DreamerV3Config
from dreamer_tf.agents.dreamer.v3.networks import BlockDense, seeded, units
from dreamer_tf.guard.update.watched import Watched, watch
from dreamer_tf.numerics.distributions import straight_through
from dreamer_tf.numerics.layers import Dense, NormSilu, chained, gated, on_rows, swap_batch_and_time
from dreamer_tf.numerics.noise import Noise
from dreamer_tf.numerics.replicas import scan


class State(NamedTuple):
    """The float32 latent. `stoch` is `[..., stoch_size * classes]`: one-hots, or 0 at a start."""

    deter: tf.Tensor
    stoch: tf.Tensor

    @property
    def features(self) -> tf.Tensor:
        return tf.concat([self.deter, self.stoch], axis=-1)


class RSSM(Watched):
    """Filters observed sequences, and predicts the next state from an action.

    Distributions are probabilities `[..., stoch_size, classes]`, with their uniform share.
    """

    def __init__(self, config: DreamerV3Config, rng: np.random.Generator) -> None:
        super().__init__("rssm")
        self.deter_size, self.blocks, self.unimix = config.deter_size, config.blocks, config.unimix
        self.latent = (config.stoch_size, config.classes)
        self.stoch_size = logits = config.stoch_size * config.classes
        self.packed_size, width = config.deter_size + config.stoch_size, config.hidden_size
        self.from_deter, self.from_stoch, self.from_action = (
            units(name, 1, width, rng) for name in ("deter", "stoch", "action")
        )
        self.core = BlockDense(config.deter_size, **seeded("core", rng))
        self.core_norm = NormSilu("core")
        self.gates = BlockDense(3 * config.deter_size, **seeded("gates", rng))
        self.prior, self.posterior = (
            [*units(name, depth, width, rng), Dense(logits, dtype="float32", **seeded(name, rng))]
            for name, depth in (("prior", 2), ("posterior", 1))
        )

    def build_for(self, embedding_size: int, action_size: int) -> None:
        """Creates the weights."""
        start = self.unpacked(tf.zeros([1, self.packed_size]))
        action, noise = tf.zeros([1, action_size]), Noise(tf.zeros([2], tf.int64))
        self.filter(
            self.imagine(start, action, noise), action, tf.zeros([1, embedding_size]), noise
        )
        self.built = True

    def split(self, features: tf.Tensor) -> State:
        """Returns the state that has these `features`, `[N, F]`."""
        return State(*tf.split(features, [self.deter_size, self.stoch_size], axis=1))

    def packed(self, state: State) -> tf.Tensor:
        """Packs a state as `[..., packed_size]`, with each class as its number from 1."""
        parts = tf.reshape(state.stoch, [-1, *state.stoch.shape[1:-1], *self.latent])
        return tf.concat([state.deter, tf.cast(tf.argmax(parts, axis=-1) + 1, tf.float32)], axis=-1)

    def unpacked(self, packed: tf.Tensor) -> State:
        """Returns the state that was packed as `[N, packed_size]`. Zeros give that of a start."""
        deter, numbers = tf.split(packed, [self.deter_size, self.latent[0]], axis=1)
        # Not `one_hot`, since ONNX would read the -1 of a start as the last class.
        is_chosen = numbers[..., None] == np.arange(1, self.latent[1] + 1, dtype=np.float32)
        return State(deter, self._flat(tf.cast(is_chosen, tf.float32)))

    @watch
    def observe(
        self,
        state: State,
        actions: tf.Tensor,
        embeddings: tf.Tensor,
        is_first: tf.Tensor,
        noise: Noise,
    ) -> tuple[State, tf.Tensor, tf.Tensor]:
        """Filters sequences `[B, T, ...]` from `state`. Each action led to the row that it is in.

        Returns:
            Sampled posterior states, the posterior and the prior.
        """
        draws = noise.uniform([*is_first.shape, *self.latent])
        actions = tf.where(is_first[..., None], 0.0, actions)
        actions = on_rows(
            [self._encoded], actions, actions.shape[-1:], (self.from_action[0].units,)
        )
        first_layer, shares = self.posterior[0].split_input(swap_batch_and_time(embeddings))

        def filtered(
            last: tuple[State, tf.Tensor], row: list[tf.Tensor]
        ) -> tuple[State, tf.Tensor]:
            share, action, starts, draw = row
            before = State(*(tf.where(starts[:, None], 0.0, part) for part in last[0]))
            deter = self._advance(before, action)
            probs = self._probs(chained(self.posterior[1:])(first_layer(deter, share)))
            return State(deter, self._sample(probs, draw)), probs

        rows = [shares, *map(swap_batch_and_time, (actions, is_first, draws))]
        history = scan(filtered, rows, (state, tf.zeros_like(draws[:, 0])))
        states, posterior = tf.nest.map_structure(swap_batch_and_time, history)
        prior = on_rows([*self.prior, self._probs], states.deter, (self.deter_size,), self.latent)
        return states, posterior, prior

    @watch
    def filter(self, state: State, action: tf.Tensor, embedding: tf.Tensor, noise: Noise) -> State:
        """Takes one step of `observe`, on `[N, ...]`."""
        deter = self._advance(state, self._encoded(action))
        both = tf.concat([deter, tf.cast(embedding, tf.float32)], axis=1)
        probs = self._probs(chained(self.posterior)(both))
        return State(deter, self._sample(probs, noise.uniform(tf.shape(probs))))

    @watch
    def imagine(self, state: State, action: tf.Tensor, noise: Noise) -> State:
        """Samples the state `[N, ...]` that follows `action`, from the prior."""
        deter = self._advance(state, self._encoded(action))
        probs = self._probs(chained(self.prior)(deter))
        return State(deter, self._sample(probs, noise.uniform(tf.shape(probs))))

    def _encoded(self, action: tf.Tensor) -> tf.Tensor:
        return chained(self.from_action)(action / tf.stop_gradient(tf.maximum(tf.abs(action), 1)))

    def _advance(self, state: State, action: tf.Tensor) -> tf.Tensor:
        by_block = [-1, self.blocks, self.deter_size // self.blocks]
        parts = chained(self.from_deter)(state.deter), chained(self.from_stoch)(state.stoch), action
        shared = tf.tile(tf.concat(parts, axis=1)[:, None], [1, self.blocks, 1])
        before = tf.reshape(state.deter, by_block)
        hidden = self.core(tf.concat([tf.cast(before, shared.dtype), shared], axis=2))
        hidden = self.core_norm(tf.reshape(hidden, [-1, self.deter_size]))  # Across all blocks.
        gates = tf.cast(self.gates(tf.reshape(hidden, by_block)), tf.float32)
        return tf.reshape(gated(before, gates), [-1, self.deter_size])

    def _probs(self, logits: tf.Tensor) -> tf.Tensor:
        softmax = tf.nn.softmax(tf.reshape(logits, [-1, *self.latent]))
        return (1 - self.unimix) * softmax + self.unimix / self.latent[1]

    def _sample(self, probs: tf.Tensor, draws: tf.Tensor) -> tf.Tensor:
        return self._flat(straight_through(probs, draws))

    def _flat(self, parts: tf.Tensor) -> tf.Tensor:
        return tf.reshape(parts, [-1, self.stoch_size])
