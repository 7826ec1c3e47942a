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
        return tf.nest.map_structure(_widened, self.layer(*inputs, training=training))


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


class OwnFunction(Watched):
    """The user's function that a setting names, or a layer of the class that it names.

    Args:
        example: Its arguments by name, from which it makes its weights, in float32.
        rows: The shape of its result. A loss may also be a scalar.
        is_bonus: Whether it gives a bonus, and with weights a second tensor as their loss.
    """

    def __init__(
        self,
        setting: str,
        source: str,
        example: Mapping[str, Any],
        rows: tuple[int, ...],
        rng: np.random.Generator,
        is_bonus: bool = False,
    ) -> None:
        super().__init__(setting)
        term = own_code.load(setting, source)
        with runtime.in_float32(), seeding(rng):
            is_class = isinstance(term, type)
            own_code.require_callable(setting, source, term, () if is_class else list(example))
            self.term: Callable[..., Any] = term() if is_class else term
            own_code.require_callable(
                setting, source, getattr(self.term, "call", self.term), list(example)
            )
            self.built = True
            values = self(*example.values())
        found = tf.nest.map_structure(lambda x: list(x.shape) if tf.is_tensor(x) else x, values)
        allowed: list[object] = [[], list(rows)]
        wanted = f"a scalar tensor or one of shape {list(rows)}"
        if is_bonus:
            allowed = [(list(rows),) * 2] if self.trainable_weights else [list(rows)]
            wanted = (
                f"a bonus{' and a loss, each' * bool(self.trainable_weights)} of shape [{rows[0]}]"
            )
        if any(isinstance(x, np.ndarray | np.generic) for x in tf.nest.flatten(values)):
            raise UsageError(f"--{setting} {source} must use TensorFlow's operations, not NumPy's.")
        if not (all(map(tf.is_tensor, tf.nest.flatten(values))) and found in allowed):
            raise UsageError(f"--{setting} {source} should give {wanted}, but it gives {found}.")

    def call(self, *inputs: Any, training: bool | None = None) -> Any:
        is_training = is_learning() if training is None else training
        options = {"training": is_training} if isinstance(self.term, keras.Layer) else {}
        return tf.nest.map_structure(_widened, self.term(*inputs, **options))


def own_schedule(source: str) -> Callable[[tf.Tensor], tf.Tensor]:
    """Loads `--lr_schedule`. A factor below 0, as of a decay that is over, counts as 0."""
    function = own_code.load("lr_schedule", source)
    own_code.require_callable("lr_schedule", source, function, ["updates"])

    def schedule(count: tf.Tensor) -> tf.Tensor:
        factor = tf.cast(function(tf.cast(count, tf.float32)), tf.float32)
        return tf.where(factor < 0, 0.0, factor)

    try:  # Under XLA, as on a GPU, or on a CPU from some update on.
        first = tf.function(schedule, autograph=False, jit_compile=True)(tf.constant(0))
    except tf.errors.InvalidArgumentError:
        raise UsageError(
            f"--lr_schedule {source} has an operation that XLA cannot compile, such as "
            "tf.numpy_function. Use TensorFlow's arithmetic."
        ) from None
    except (TypeError, ValueError, NotImplementedError) as error:
        reason = str(error).strip().splitlines()[0]
        raise UsageError(
            f"--lr_schedule {source} gets a tensor, so it must use TensorFlow's functions, such as "
            f"tf.where in place of if: {reason}"
        ) from None
    if first.shape.rank or not np.isfinite(first):
        raise UsageError(f"--lr_schedule {source} should give one finite factor.")
    return schedule


def _widened(values: Any) -> Any:
    is_float = tf.is_tensor(values) and values.dtype.is_floating
    return tf.cast(values, tf.float32) if is_float else values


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
