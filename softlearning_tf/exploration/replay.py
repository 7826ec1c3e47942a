"""The planner's replay. It stays on the device, and is allocated once."""

import numpy as np
import tensorflow as tf

from dreamer_tf.envs.spec import Spec
from dreamer_tf.guard.update.learner import Tensors
from dreamer_tf.guard.update.program import Compiled
from dreamer_tf.numerics.noise import Noise


def as_rows(
    states: tf.Tensor, actions: tf.Tensor, following: tf.Tensor, rewards: tf.Tensor, ends: tf.Tensor
) -> tf.Tensor:
    """Packs transitions, whose states are normalised, into rows `[N, width]`."""
    scalars = tf.stack([rewards, tf.cast(ends, tf.float32)], axis=1)
    return tf.concat([states, actions, following, scalars], axis=1)


class DeviceReplay:
    """A ring from which a `Learner` draws uniformly. Every batch also carries the attributes.

    Attributes:
        alpha: The temperature.
        in_sample: Whether values may rest only on the stored actions.
        largest_reward: The largest magnitude of a reward since the replay was cleared.
    """

    def __init__(self, capacity: int, spec: Spec, batch_size: int, most_updates: int) -> None:
        self.most_updates, self._batch_size, self._capacity = most_updates, batch_size, capacity
        self._columns = [spec.state_size, spec.actions.size, spec.state_size, 1, 1]
        self._rows = tf.Variable(tf.zeros([capacity, sum(self._columns)]), trainable=False)
        self._added, self._size = 0, tf.Variable(0, dtype=tf.int64, trainable=False)
        self.alpha = tf.Variable(0.0, trainable=False)
        self.in_sample = tf.Variable(False, trainable=False)
        self.largest_reward = tf.Variable(0.0, trainable=False)
        self._add = Compiled(self._trace_add)

    @property
    def is_empty(self) -> bool:
        return not self._added

    def clear(self) -> None:
        self._added = 0
        self._size.assign(0)
        self.largest_reward.assign(0.0)

    def add(self, rows: tf.Tensor, valid: tf.Tensor) -> None:
        """Adds those of `rows` `[..., width]` that are `valid`."""
        [kept] = self._add(rows, valid, np.array(self._added % self._capacity, np.int32))
        self._added += kept.shape[0]
        self._size.assign(min(self._added, self._capacity))

    def draw(self, noise: Noise) -> Tensors:
        size = tf.cast(self._size, tf.int32)
        rows = self._rows.sparse_read(noise.integers([self._batch_size], size))
        states, actions, following, rewards, ends = tf.split(rows, self._columns, axis=1)
        return {
            "states": states,
            "actions": actions,
            "following": following,
            "rewards": rewards[:, 0],
            "ends": ends[:, 0] > 0,
            "alpha": self.alpha.read_value(),
            "in_sample": self.in_sample.read_value(),
            "largest_reward": self.largest_reward.read_value(),
        }

    def _trace_add(self, rows: tf.Tensor, valid: tf.Tensor, start: tf.Tensor) -> tf.Tensor:
        rows = tf.boolean_mask(rows, valid)[-self._capacity :]
        count = tf.shape(rows)[0]
        room = tf.minimum(count, self._capacity - start)
        # By slices. With deterministic kernels, a scatter takes the whole ring through the host.
        self._rows[start : start + room].assign(rows[:room])
        self._rows[: count - room].assign(rows[room:])
        return rows
