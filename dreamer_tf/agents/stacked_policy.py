"""Acting on frame stacks, whose earlier frames are the policy's state."""

import math
from collections.abc import Mapping

import tensorflow as tf

from dreamer_tf.agents.frames import FrameStack
from dreamer_tf.guard.update.acting import Policy
from dreamer_tf.numerics.noise import Noise


class StackedPolicy:
    """Shows stacks of single frames to a `policy` that has no state of its own.

    The state holds each earlier pixel plus 1, so that zeros stand for the start of an episode. If
    nothing is stacked, it is empty.
    """

    def __init__(self, policy: Policy, frames: FrameStack) -> None:
        self.inputs, self._policy, self._count = policy.inputs, policy, frames.count
        self._shapes = {key: shape for key, shape in frames.shapes.items() if key in policy.inputs}

    def initial_state(self, batch_size: int) -> tf.Tensor:
        pixels = sum(map(math.prod, self._shapes.values()))
        return tf.zeros([batch_size, (self._count - 1) * pixels])

    def __call__(
        self, observation: Mapping[str, tf.Tensor], state: tf.Tensor, noise: Noise
    ) -> tuple[tf.Tensor, tf.Tensor]:
        seen, kept, start = dict(observation), [], 0
        for key, shape in self._shapes.items():
            size, frames = math.prod(shape), []
            newest = tf.cast(tf.reshape(observation[key], [-1, size]), tf.float32)
            for _ in range(self._count - 1):
                stored, start = state[:, start : start + size], start + size
                frames.append(tf.where(stored > 0, stored - 1, newest))
            frames.append(newest)
            kept += [frame + 1 for frame in frames[1:]]
            stack = tf.concat([tf.reshape(frame, [-1, *shape]) for frame in frames], axis=-1)
            seen[key] = tf.cast(stack, tf.uint8)
        actions, _ = self._policy(seen, state[:, :0] if kept else state, noise)
        return actions, tf.concat(kept, axis=1) if kept else state
