"""Holds back what Keras layers write in their forward pass, such as batch norm's statistics."""

from collections.abc import Iterable

import keras
import tensorflow as tf


class HeldWrites:
    """The writes of one update's forward passes, which wait for its commit.

    Args:
        trained: The weights that optimisers own.

    Attributes:
        latest: Each variable that was written, with its last value, by the variable's `id`.
    """

    def __init__(self, trained: Iterable[keras.Variable]) -> None:
        self._trained = set(map(id, trained))
        self._graph = tf.compat.v1.get_default_graph()
        self.latest: dict[int, tuple[keras.Variable, tf.Tensor]] = {}

    def scope(
        self, staged: Iterable[tuple[keras.Variable, tf.Tensor]] = ()
    ) -> keras.StatelessScope:
        """Returns a scope that holds writes. Layers read `staged`, or else what is held."""
        return _Scope(self, staged)

    def hold(self, variable: keras.Variable, value: tf.Tensor) -> None:
        if id(variable) in self._trained:
            raise ValueError(
                f"The update writes {variable.path} directly, but an optimiser trains that weight. "
                "Compute the changed value in the layer, and do not assign it."
            )
        if tf.compat.v1.get_default_graph() is not self._graph:
            raise ValueError(
                f"The update writes {variable.path} within a TensorFlow loop, branch or function, "
                "where the guard cannot hold it back. Call that layer outside, or unroll the loop."
            )
        # Reading a variable passes no gradient to what was written, so neither may this.
        self.latest[id(variable)] = variable, tf.stop_gradient(value)

    def read(self, variable: keras.Variable) -> tf.Tensor | tf.Variable:
        """Returns the held value of `variable`, or else its own."""
        if id(variable) in self.latest:
            return self.latest[id(variable)][1]
        own = variable._value  # Its public `value` would ask the scope again.
        if own is None:
            raise ValueError(
                f"The update creates {variable.path}, which would be neither trained nor saved. "
                "Call each network once before making the optimisers."
            )
        return own


class _Scope(keras.StatelessScope):
    """Sends writes to `held`. It answers every read, since Keras' regularisers expect that."""

    def __init__(
        self, held: HeldWrites, staged: Iterable[tuple[keras.Variable, tf.Tensor]]
    ) -> None:
        super().__init__(list(staged), collect_losses=True)
        self._held = held

    def add_update(self, update: tuple[keras.Variable, tf.Tensor]) -> None:
        self._held.hold(*update)
        self.state_mapping.pop(id(update[0]), None)

    def get_current_value(self, variable: keras.Variable) -> tf.Tensor | tf.Variable:
        staged = super().get_current_value(variable)
        return self._held.read(variable) if staged is None else staged
