"""Dynamic loss scaling, which keeps float16 gradients from underflowing."""

import tensorflow as tf

INITIAL = 2.0**15
# Without a floor, endless overflow would halve the scale to 0 and turn the weights into NaN.
FLOOR = 2.0**-10
CEILING = 2.0**24
GROWTH_INTERVAL = 2000


class LossScale:
    """Halves on overflow, and doubles after 2000 updates without one.

    Args:
        dynamic: Whether the networks compute in float16. Otherwise the loss is not scaled, and no
            non-finite gradient counts as overflow.
    """

    def __init__(self, dynamic: bool) -> None:
        self.dynamic = dynamic
        self.scale = tf.Variable(INITIAL, trainable=False)
        self.clean_updates = tf.Variable(0, dtype=tf.int64, trainable=False)
        self.overflows = tf.Variable(0, dtype=tf.int64, trainable=False)

    def variables(self) -> dict[str, tf.Variable]:
        """The scale's variables, by the names under which they are stored."""
        return {
            "scale": self.scale,
            "clean_updates": self.clean_updates,
            "overflows": self.overflows,
        }

    def factor(self) -> tf.Tensor:
        return self.scale.read_value() if self.dynamic else tf.constant(1.0)

    def can_shrink(self) -> tf.Tensor:
        """Whether a non-finite gradient is routine overflow rather than a fault."""
        return self.scale > FLOOR if self.dynamic else tf.constant(False)

    def adjusted(self, gradient_finite: tf.Tensor) -> list[tuple[tf.Variable, tf.Tensor]]:
        """The next value of each variable."""
        if not self.dynamic:
            return []
        clean = tf.where(gradient_finite, self.clean_updates + 1, 0)
        change = tf.where(gradient_finite, tf.where(clean >= GROWTH_INTERVAL, 2.0, 1.0), 0.5)
        return [
            (self.scale, tf.clip_by_value(self.scale * change, FLOOR, CEILING)),
            (self.clean_updates, clean % GROWTH_INTERVAL),
            (self.overflows, self.overflows + tf.cast(~gradient_finite, tf.int64)),
        ]
