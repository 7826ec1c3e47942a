"""SAC's temperature, learnt as its logarithm."""

import math

import keras
import tensorflow as tf

from dreamer_tf.guard.update.watched import Watched, watch, weights_of
from dreamer_tf.numerics.optimizer import Optimizer
from dreamer_tf.numerics.rules import Rule, adam

# Under an entropy target that cannot be met, the logarithm would drift until exp gave 0 or inf.
BOUNDS = LOWEST, HIGHEST = 1e-8, 1e3


class _Scale(keras.Layer):
    """Multiplies by a positive factor."""

    def __init__(self, shape: tuple[int, ...], first: float) -> None:
        super().__init__(name="alpha", dtype="float32")
        initializer = keras.initializers.Constant(math.log(first))
        self.log = self.add_weight(shape=shape, initializer=initializer, name="log")

    def call(self, values: tf.Tensor) -> tf.Tensor:
        return values * tf.exp(self.log)


class Temperature(Watched):
    """The temperature α in float32, or several of them. Each starts at `first`."""

    def __init__(self, shape: tuple[int, ...] = (), first: float = 1.0) -> None:
        super().__init__("temperature")
        self.alpha = _Scale(shape, first)
        self.value()

    @watch
    def value(self) -> tf.Tensor:
        return self.alpha(tf.ones([]))

    def new_optimizer(self, name: str, learning_rate: float, rule: Rule = adam) -> Optimizer:
        """An optimiser that keeps α within its bounds. No float16 lies on its gradient's way."""
        bounds = (math.log(LOWEST), math.log(HIGHEST))
        return Optimizer(name, weights_of([self]), learning_rate, rule=rule, bounds=bounds)
