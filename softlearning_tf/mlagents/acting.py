"""Runs a policy for however many agents ask, with a few graphs, and keeps their memories."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from dreamer_tf.engine.collector import Trajectory
from dreamer_tf.guard.config import Mode
from dreamer_tf.guard.update.acting import PolicyRunner
from dreamer_tf.numerics.noise import Noise, ZeroNoise
from dreamer_tf.replay.bounds import OutlierBounds
from softlearning_tf.algorithms.parts.pool import Arrays
from softlearning_tf.mlagents.behavior import Entry
from softlearning_tf.mlagents.policy import Policy
from softlearning_tf.mlagents.rows import DRAWS, ENTROPIES, LOG_PROBS, MEMORIES, masks_of, stacked


class _WithExtras:
    """A policy whose action is followed by what its trainer must know of the decision.

    Attributes:
        widths: Those of the extras, in their order.
    """

    def __init__(self, policy: Policy, deterministic: bool) -> None:
        self._policy, self._deterministic = policy, deterministic
        self.inputs, self.initial_state = policy.inputs, policy.initial_state
        count, branches = policy.behavior.continuous, policy.behavior.branches
        widths = {ENTROPIES: 1, MEMORIES: policy.memory_size}
        widths |= {} if policy.is_sac else {DRAWS: count, LOG_PROBS: count + len(branches)}
        self.widths = {key: width for key, width in widths.items() if width}

    def __call__(
        self, observation: Mapping[str, tf.Tensor], state: tf.Tensor, noise: Noise
    ) -> tuple[tf.Tensor, tf.Tensor]:
        choices, following = self._policy.decide(observation, state)
        drawn = choices.draw(ZeroNoise() if self._deterministic else noise)
        extras = {ENTROPIES: choices.entropy()[:, None], MEMORIES: state, DRAWS: drawn[0]}
        if LOG_PROBS in self.widths:
            extras[LOG_PROBS] = choices.separate_log_probs(*drawn)
        return tf.concat([choices.action(*drawn), *map(extras.get, self.widths)], 1), following


class Acting:
    """Agents are padded to a power of two. Each episode's memory starts from zeros."""

    def __init__(
        self,
        policy: Policy,
        deterministic: bool,
        mode: Mode = "guard",
        bounds: OutlierBounds | None = None,
    ) -> None:
        self._bounds = bounds or OutlierBounds(0)
        self.policy, self._noting = policy, _WithExtras(policy, deterministic)
        self.runner_for = functools.cache(lambda size: PolicyRunner(self._noting, size, mode=mode))
        self._memories: dict[int, np.ndarray] = {}  # By episode.
        self._blank = np.zeros(policy.memory_size, np.float32)

    def __call__(self, trajectories: Sequence[Trajectory[Entry]], key: np.ndarray) -> np.ndarray:
        """Returns the actions, and appends to each trajectory's `extras`.

        Raises:
            Refused: An action rests on a number that is not finite.
        """
        size = 1 << (len(trajectories) - 1).bit_length()
        padded = [*trajectories, *[trajectories[0]] * (size - len(trajectories))]
        runner, entries = self.runner_for(size), [trajectory.steps[-1] for trajectory in padded]
        if self.policy.memory_size:
            runner.state = np.array([self._memories.get(t.episode, self._blank) for t in padded])
        rows = runner(
            self._bounds.apply(stacked(entries)) | masks_of(entries), np.zeros(size, bool), key
        )
        if self.policy.memory_size:
            episodes = (trajectory.episode for trajectory in trajectories)
            self._memories.update(zip(episodes, runner.state.numpy(), strict=False))
        width = self.policy.behavior.action_size
        for trajectory, extras in zip(trajectories, rows[:, width:], strict=False):
            trajectory.extras.append(extras)
        return rows[: len(trajectories), :width]

    def extras_of(self, trajectory: Trajectory[Entry]) -> Arrays:
        """A row for each of its actions, by column."""
        rows, widths = np.array(trajectory.extras[: len(trajectory.actions)]), self._noting.widths
        return dict(zip(widths, np.split(rows, np.cumsum([*widths.values()]), 1), strict=False))

    def forget(self, episode: int) -> None:
        self._memories.pop(episode, None)
