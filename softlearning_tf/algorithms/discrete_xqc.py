"""XQC for discrete actions. Its critics read the one-hots, as they would a continuous action.

The policy's loss sums over choices, as in discrete SAC (Christodoulou, 2019). With several branches
it does so for each in turn while the others keep a sample, as in COMA (Foerster et al., 2018).
"""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from dreamer_tf.envs.actions import Actions
from dreamer_tf.envs.spec import MASK
from dreamer_tf.guard.update.step import Step
from dreamer_tf.numerics.distributions import OneHot
from dreamer_tf.numerics.noise import Noise, ZeroNoise
from softlearning_tf.algorithms.actor_critic import Blueprint
from softlearning_tf.algorithms.networks import Observations, Statistics
from softlearning_tf.algorithms.xqc import XQC, NormedNetwork

_ENTROPY_SHARE = 0.5  # Of a uniform policy's. Discrete SAC's 0.98 would force nearly random play.


class Choices(OneHot):
    """A masked categorical distribution for each branch, with the methods that XQC calls.

    Args:
        mask: A branch that allows nothing, as a last observation's may, counts as allowing all.

    Attributes:
        siblings: `[A, A]`: 1 where two choices belong to the same branch, and otherwise 0.
    """

    def __init__(self, logits: tf.Tensor, counts: Sequence[int], mask: tf.Tensor | None) -> None:
        branches = np.repeat(np.arange(len(counts)), counts)
        self.siblings = np.float32(branches[:, None] == branches)
        if mask is not None:
            mask = tf.where(tf.matmul(mask, self.siblings) > 0, mask, tf.ones_like(mask))
        super().__init__(logits, counts, mask)
        self._mask = mask

    def median(self) -> tf.Tensor:
        return self.mode(ZeroNoise())

    def sample_with_log_prob(self, noise: Noise) -> tuple[tf.Tensor, tf.Tensor]:
        actions = tf.stop_gradient(self.sample(noise))
        return actions, self.log_prob(actions)

    def most_entropy(self) -> tf.Tensor:
        """Returns the entropy `[N]` of choosing uniformly among what is allowed."""
        return OneHot(tf.zeros_like(self.logits), self._counts, self._mask).entropy(ZeroNoise())


class ChoicePolicy(NormedNetwork):
    """A categorical policy with batch norm, which obeys any mask among its observations."""

    def __init__(self, name: str, blueprint: Blueprint) -> None:
        super().__init__(name, blueprint)
        self._counts = blueprint.spec.actions.counts

    def __call__(self, observations: Observations, statistics: Statistics = "running") -> Choices:
        logits = self.head(self.features(observations), statistics=statistics)
        return Choices(logits, self._counts, observations.get(MASK))

    def _outputs(self, actions: Actions) -> int:
        return actions.size


class DiscreteXQC(XQC):
    """Averages the critics, since their minimum underestimates here (Zhou et al., 2022)."""

    POLICY = ChoicePolicy

    def cloning_errors(
        self, choices: Choices, actions: tf.Tensor, recorded: tf.Tensor
    ) -> tf.Tensor:
        return -choices.log_prob(recorded)

    def _future(self, masses: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(masses, axis=1)

    def _value_and_log_prob(
        self, observations: Observations, choices: Choices, actions: tf.Tensor, log_probs: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        size = self.action_size
        # `[N, A, A]`: the sample with each choice in turn, in place of that branch's own.
        variants = actions[:, None] * (1 - choices.siblings) + tf.eye(size)
        values = [Q(observations, tf.reshape(variants, [-1, size]), size) for Q in self.critics]
        values = tf.stop_gradient(tf.reshape(tf.reduce_mean(values, axis=0), [-1, size]))
        sampled = tf.reduce_sum(actions * values, axis=1) / tf.reduce_sum(actions, axis=1)
        gains = tf.reduce_sum(choices.probs() * (values - sampled[:, None]), axis=1)
        return sampled + gains, -choices.entropy(ZeroNoise())

    def _alpha_loss(
        self, step: Step, choices: Choices, alpha: tf.Tensor, entropy: tf.Tensor
    ) -> tf.Tensor:
        # The target follows the masks, since one that they put out of reach would drive α up.
        most, given = step.mean(choices.most_entropy()), self.config.target_entropy
        wanted = _ENTROPY_SHARE * most if given == "auto" else tf.minimum(given, most)
        # With α as the factor, it falls ever more slowly. While no reward tells the choices apart,
        # the policy would then stay uniform, which explores worse than any habit.
        return tf.math.log(alpha) * (entropy - wanted)
