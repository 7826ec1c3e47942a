"""Runs a policy for however many agents ask, with a few graphs, and keeps their memories."""

import functools
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from dreamer_tf.envs.steps import Steps, grown
from dreamer_tf.guard.config import Mode
from dreamer_tf.guard.update.acting import PolicyRunner
from dreamer_tf.numerics.noise import Noise, ZeroNoise
from dreamer_tf.replay.bounds import OutlierBounds
from softlearning_tf.mlagents.policy import Policy
from softlearning_tf.mlagents.rows import DRAWS, ENTROPIES, LOG_PROBS, MEMORIES, masks_of


class Acting:
    """Decides for any number of agents, padded to a power of two. Memories start from zeros.

    It is also the guard's `Policy`, whose action is followed by what a trainer must know of it.

    Attributes:
        extras: By name, the columns that follow the action in a decision.
    """

    def __init__(
        self,
        policy: Policy,
        deterministic: bool,
        mode: Mode = "guard",
        bounds: OutlierBounds | None = None,
    ) -> None:
        self.policy, self._deterministic = policy, deterministic
        self.inputs, self.initial_state = policy.inputs, policy.initial_state
        self.runner_for = functools.cache(lambda size: PolicyRunner(self, size, mode=mode))
        self._bounds = bounds or OutlierBounds(0)
        self._memories = np.zeros((0, policy.memory_size), np.float32)  # By id.
        actions, widths = policy.spec.actions, {ENTROPIES: 1, MEMORIES: policy.memory_size}
        if not policy.is_sac:
            widths |= {DRAWS: actions.continuous, LOG_PROBS: len(actions.low)}
        ends = zip(widths.items(), actions.size + np.cumsum([*widths.values()]), strict=True)
        self.extras = {key: slice(end - width, end) for (key, width), end in ends if width}

    def decide(self, steps: Steps, key: np.ndarray) -> np.ndarray:
        """Returns each row's action, followed by its `extras`.

        Raises:
            Refused: An action rests on a number that is not finite.
        """
        count, size = len(steps), 1 << (len(steps) - 1).bit_length()
        runner, rows = self.runner_for(size), np.arange(size)
        rows[count:] = 0
        seen = self._bounds.apply(steps.observation) | masks_of(steps)
        if self.policy.memory_size:
            self._memories = grown(self._memories, steps.id.max() + 1)
            runner.state = self._memories[steps.id[rows]]
        decisions = runner({k: x[rows] for k, x in seen.items()}, steps.is_first[rows], key)
        if self.policy.memory_size:
            self._memories[steps.id] = runner.state.numpy()[:count]
        return decisions[:count]

    def __call__(
        self, observation: Mapping[str, tf.Tensor], state: tf.Tensor, noise: Noise
    ) -> tuple[tf.Tensor, tf.Tensor]:
        choices, following = self.policy.decide(observation, state)
        drawn = choices.draw(ZeroNoise() if self._deterministic else noise)
        extras = {ENTROPIES: choices.entropy()[:, None], MEMORIES: state, DRAWS: drawn[0]}
        if LOG_PROBS in self.extras:
            extras[LOG_PROBS] = choices.separate_log_probs(*drawn)
        return tf.concat([choices.action(*drawn), *map(extras.get, self.extras)], 1), following
