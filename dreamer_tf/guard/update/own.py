"""A user's own Keras models, as networks that the guard watches."""

import contextlib
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from dreamer_tf import own_code
from dreamer_tf.errors import UsageError
from dreamer_tf.guard.update.watched import Watched, is_learning
from dreamer_tf.numerics import runtime


class Own(Watched):
    """Calls any layer or model, and widens what it returns to float32."""

    def __init__(self, name: str, layer: keras.Layer) -> None:
        super().__init__(name)
        self.layer, self.built = layer, True

    def call(self, *inputs: Any, training: bool = False) -> Any:
        def widened(values: tf.Tensor) -> tf.Tensor:
            return tf.cast(values, tf.float32) if values.dtype.is_floating else values

        return tf.nest.map_structure(widened, self.layer(*inputs, training=training))


class OwnEncoder:
    """Builds the user's network that a setting names, from `image` and `state` to features.

    Args:
        shapes: The shape of one row, for each kind of input.
    """

    def __init__(
        self,
        name: str,
        setting: str,
        source: str,
        shapes: Mapping[str, tuple[int, ...]],
        rng: np.random.Generator,
    ) -> None:
        self._shapes = shapes
        own_code.require_callable(setting, source, make := own_code.load(setting, source), ())
        with seeding(rng):
            if not isinstance(layer := make(), keras.Layer):
                raise UsageError(f"--{setting} {source} should return a Keras model or layer.")
            self.module = Own(name, layer)
            features = self.module(as_given({k: tf.zeros([2, *s]) for k, s in shapes.items()}))
        if not (tf.is_tensor(features) and features.shape.rank == 2 and features.shape[0] == 2):
            found = tf.nest.map_structure(lambda part: tuple(part.shape), features)
            raise UsageError(
                f"--{setting} {source} should give [rows, features], but for 2 rows it gives "
                f"{found}."
            )
        self.size = features.shape[1]

    def __call__(self, inputs: Mapping[str, tf.Tensor]) -> tf.Tensor:
        """Maps images in [0, 1] and states, with any leading axes, to `[..., size]`."""
        rows = {kind: tf.reshape(inputs[kind], [-1, *s]) for kind, s in self._shapes.items()}
        features = self.module(as_given(rows), training=is_learning())
        kind, shape = next(iter(self._shapes.items()))
        return tf.reshape(features, [-1, *inputs[kind].shape[1 : -len(shape)], self.size])


class OwnLoss(Watched):
    """A user's loss term on latents `[B, T, F]` and their batch: a function, or a layer's class."""

    def __init__(
        self, source: str, latents: tf.Tensor, batch: Mapping[str, Any], rng: np.random.Generator
    ) -> None:
        """Creates its weights, in float32, from an example of its inputs."""
        super().__init__("extra_loss")
        term = own_code.load("extra_loss", source)
        with runtime.in_float32(), seeding(rng):
            is_class = isinstance(term, type)
            arguments = () if is_class else ("latents", "batch")
            own_code.require_callable("extra_loss", source, term, arguments)
            self.term: Callable[..., Any] = term() if is_class else term
            self.built = True
            values = self(latents, batch)
        if not (tf.is_tensor(values) and values.shape in ((), latents.shape[:2])):
            raise UsageError(
                f"--extra_loss {source} should give a scalar tensor or [batch, time], but for "
                f"latents {latents.shape} it gives {getattr(values, 'shape', values)}."
            )

    def call(self, latents: tf.Tensor, batch: Mapping[str, tf.Tensor]) -> tf.Tensor:
        options = {"training": is_learning()} if isinstance(self.term, keras.Layer) else {}
        return self.term(latents, dict(batch), **options)


def as_given(inputs: Mapping[str, Any]) -> Any:
    """Returns a user's network's input: the `image` or the `state`, or a dictionary of both."""
    return dict(inputs) if len(inputs) > 1 else next(iter(inputs.values()))


@contextlib.contextmanager
def seeding(rng: np.random.Generator) -> Iterator[None]:
    """Seeds from `rng` the layers that are made in this block without a seed."""
    before = random.getstate()  # Keras draws its default seeds from there.
    random.seed(int(rng.integers(2**31)))
    try:
        yield
    finally:
        random.setstate(before)
