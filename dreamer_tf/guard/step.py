"""What an agent's update is written against. It stages every change, and commits all or none."""

from collections.abc import Mapping

import keras
import tensorflow as tf

from dreamer_tf.guard.watched import Checks
from dreamer_tf.numerics.noise import Noise
from dreamer_tf.numerics.optimizer import Optimizer, Proposal, Write
from dreamer_tf.numerics.rules import all_finite


class Step:
    """One update while it is traced. Until `commit`, every variable keeps its value.

    Attributes:
        noise: The update's only source of random numbers.
        proposals: By optimiser.
    """

    def __init__(self, noise: Noise, checks: Checks) -> None:
        self.noise = noise
        self.proposals: dict[Optimizer, Proposal] = {}
        self._checks = checks
        self._assignments: list[tuple[keras.Variable, tf.Tensor]] = []

    def minimize(self, optimizer: Optimizer, terms: Mapping[str, tf.Tensor]) -> tf.Tensor:
        """Stages a step on the sum of the named scalar `terms`, and returns that sum.

        Only the optimiser's own weights are trained, whatever else the terms depend on.
        """
        for name, term in terms.items():
            self._checks.require_finite(name, term)
        loss = tf.add_n(list(terms.values()))
        proposal = self.proposals[optimizer] = optimizer.propose(loss)
        overflow = ~proposal.gradient_finite & optimizer.loss_scale.can_shrink()
        owner = f"the {optimizer.name} optimiser"
        self._checks.require(f"the gradient of {owner}", proposal.gradient_finite | overflow)
        for moment in proposal.moments:
            self._checks.require(f"a moment of {owner}", all_finite(moment) | overflow)
        self._checks.require(f"a new weight of {owner}", all_finite(proposal.weights) | overflow)
        return loss

    def detach(self, values: tf.Tensor) -> tf.Tensor:
        """Hands `values` to the next stage of the update, without their gradient.

        That stage then waits for the gradients staged so far, so that the activations of the two
        are never in memory together.
        """
        with tf.control_dependencies([proposal.norm for proposal in self.proposals.values()]):
            return tf.stop_gradient(values)

    def assign(self, variable: keras.Variable, value: tf.Tensor) -> None:
        """Stages a change that no optimiser makes, such as that of a target network."""
        self._checks.require_finite(f"the new value of {variable.path}", value)
        self._assignments.append((variable, value))

    def staged(self) -> keras.StatelessScope:
        """A block in which networks read what has been staged so far, not their present weights."""
        writes = list(self._assignments)
        for optimizer, proposal in self.proposals.items():
            writes += optimizer.weight_writes(proposal, accepted=tf.constant(True))
        return keras.StatelessScope(writes)

    def commit(self) -> None:
        """Writes all that was staged if every check passed, and otherwise nothing."""
        accepted = tf.reduce_all(self._checks.flags())
        writes: list[Write] = [
            (variable, tf.where(accepted, value, variable.value))
            for variable, value in self._assignments
        ]
        for optimizer, proposal in self.proposals.items():
            writes += optimizer.weight_writes(proposal, accepted)
            writes += optimizer.state_writes(proposal, accepted)
        for variable, value in writes:
            variable.assign(value)
