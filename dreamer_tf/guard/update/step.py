"""`Step`, on which an agent's update stages every change, and which commits all or none."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping

import keras
import tensorflow as tf

from dreamer_tf.guard.update.checks import Checks, Site
from dreamer_tf.guard.update.signs import Signs
from dreamer_tf.numerics import kernels
from dreamer_tf.numerics.noise import Noise
from dreamer_tf.numerics.optimizer import Optimizer, Proposal, Write
from dreamer_tf.numerics.replicas import Shard, in_stretches
from dreamer_tf.numerics.rules import sum_is_finite


class Step:
    """One replica's update while it is traced. Until `commit`, every variable keeps its value.

    Args:
        limits: The largest allowed gradient norm, by optimiser.
        tape: Records an update that runs eagerly.

    Attributes:
        noise: The update's only source of random numbers.
        proposals: The staged step of each optimiser.
        signs: Takes the tensors that a checkup should measure.
    """

    def __init__(
        self,
        noise: Noise,
        checks: Checks,
        shard: Shard,
        limits: Mapping[Optimizer, tf.Tensor],
        tape: tf.GradientTape | None = None,
    ) -> None:
        self.noise = noise
        self.signs = checks if isinstance(checks, Signs) else Signs()
        self._only_looks = isinstance(checks, Signs)  # A checkup need not trace any learning.
        self.proposals: dict[Optimizer, Proposal] = {}
        self._checks, self._shard, self._limits, self._tape = checks, shard, limits, tape
        self._assignments: list[tuple[keras.Variable, tf.Tensor]] = []
        self._held = _HeldWrites(w for optimizer in limits for w in optimizer.weights.values())

    def mean(self, values: tf.Tensor, mask: tf.Tensor | bool = True) -> tf.Tensor:
        """Returns the mean of `values` over the whole batch where `mask` is true, or else 0.

        `mask` is broadcast to `values`. Every replica gets the same number, so what follows need
        not be linear. The gradient is that of the replica's own rows.
        """
        if mask is True and self._shard.is_whole:
            return tf.reduce_mean(values)
        mask = tf.broadcast_to(mask, tf.shape(values))
        count = tf.maximum(self._shard.total(tf.reduce_sum(tf.cast(mask, tf.float32))), 1.0)
        share = tf.reduce_sum(tf.where(mask, values, 0.0)) / count
        if self._shard.is_whole:
            return share
        return self._shard.total(tf.stop_gradient(share)) + (share - tf.stop_gradient(share))

    def magnitude(self, values: tf.Tensor, mask: tf.Tensor | bool = True) -> tf.Tensor:
        """Returns the mean of the absolute `values`, without a gradient."""
        return tf.stop_gradient(self.mean(tf.abs(values), mask))

    def gather(self, rows: tf.Tensor) -> tf.Tensor:
        """Joins all replicas' `rows`, without their gradient. The first axis is as for `Noise`."""
        shard, rows = self._shard, tf.stop_gradient(rows)
        if shard.is_whole:
            return rows
        each = rows.shape[0] // shard.rows
        margins = [each * shard.start, each * (shard.batch_size - shard.start - shard.rows)]
        return shard.total(tf.pad(rows, [margins, *[[0, 0]] * (rows.shape.rank - 1)]))

    def minimize(
        self, optimizer: Optimizer, terms: Mapping[str, tf.Tensor], rate: tf.Tensor | None = None
    ) -> tf.Tensor:
        """Stages a step on the sum of the named scalar `terms`, and returns that sum.

        Only the optimiser's own weights are trained, whatever else the terms depend on.

        Args:
            rate: A learning rate to use in place of the optimiser's.
        """
        checks, name = self._checks, optimizer.name
        parts = [checks.leaving(Site(k, "loss", f"the loss term {k}"), v) for k, v in terms.items()]
        loss = tf.reduce_sum(tf.stack(parts))  # `add_n` sums in an order that depends on timing.
        if self._only_looks:
            self.proposals[optimizer] = optimizer.no_proposal()
            return loss
        with checks.differentiating(optimizer, terms):
            proposal = optimizer.propose(loss, self._shard, self._tape, rate)
            self.proposals[optimizer] = proposal
            checks.weight_gradients(proposal.gradients)
            checks.require(
                Site(name, "gradient", f"the gradient of the {name} optimiser"),
                proposal.gradient_finite | optimizer.loss_scale.can_shrink(),
            )
            checks.require(
                Site(name, "norm", f"the gradient norm of the {name} optimiser"),
                ~proposal.gradient_finite | (proposal.norm <= self._limits[optimizer]),
            )
        checks.require(
            Site(name, "step", f"the step of the {name} optimiser"),
            sum_is_finite(*proposal.moments, proposal.weights),
        )
        return loss

    def detach(self, values: tf.Tensor) -> tf.Tensor:
        """Hands `values` to the next stage of the update, without their gradient.

        That stage then waits for the gradients staged so far, so that the activations of the two
        are never in memory together.
        """
        with tf.control_dependencies([proposal.norm for proposal in self.proposals.values()]):
            return tf.stop_gradient(values)

    def assign(self, variable: keras.Variable, value: tf.Tensor) -> None:
        """Stages a change that no optimiser makes, such as that of a running mean."""
        self._require_finite(variable.path, value)
        self._assignments.append((variable, value))

    def follow(
        self, pairs: Iterable[tuple[keras.Variable, keras.Variable]], rate: tf.Tensor | float
    ) -> None:
        """Stages θ̄ ← τθ + (1 - τ)θ̄ for each (θ̄, θ), with θ as staged. Exact for τ of 0 and 1."""
        with self.staged():
            for target, source in () if self._only_looks else pairs:
                self.assign(target, rate * source.value + (1 - rate) * target.value)

    def staged(self) -> keras.StatelessScope:
        """Returns a scope in which networks read the staged weights, not their present ones."""
        writes = list(self._assignments)
        for optimizer, proposal in () if self._only_looks else self.proposals.items():
            writes += optimizer.weight_writes(proposal)
        return _Scope(self._held, writes)

    @contextlib.contextmanager
    def holding_writes(self, weights: Mapping[str, keras.Variable]) -> Iterator[None]:
        """Holds back what layers write during the whole update, and stages it at the end.

        Args:
            weights: All weights, by the names to use in messages.
        """
        with _Scope(self._held, []):
            yield
        names, shard = {id(weight): name for name, weight in weights.items()}, self._shard
        writes = []
        for variable, value in self._held.latest.values():
            if value.dtype.is_floating:
                self._require_finite(names.get(id(variable), variable.path), value)
                if not shard.is_whole:  # Each replica saw other rows, yet their copies must agree.
                    value = shard.total(value * (shard.rows / shard.batch_size))
            writes.append((variable, value))
        self._assignments[:0] = writes  # First, so that an explicit `assign` has the last word.

    def commit(self, flags: tf.Tensor) -> None:
        """Writes all that was staged if `flags` hold on every replica, and otherwise nothing."""
        writes: list[Write] = list(self._assignments)
        for optimizer, proposal in self.proposals.items():
            writes += optimizer.weight_writes(proposal) + optimizer.state_writes(proposal)

        def write() -> None:
            for variable, value in writes:
                variable.assign(value)

        if not flags.shape[0]:
            return write()
        accepted = self._shard.total(tf.cast(~tf.reduce_all(flags), tf.float32)) == 0
        # A branch, unlike `tf.where`, copies nothing. Traced under this setting it stays one
        # operation; otherwise it becomes switches, which slow down the whole graph's executor.
        whole = tf.inside_function() and (in_stretches() or not kernels.on_gpu())
        with tf.experimental.function_executor_type("SINGLE_THREADED_EXECUTOR" if whole else ""):
            tf.cond(accepted, write, lambda: None)

    def _require_finite(self, name: str, value: tf.Tensor) -> None:
        site = Site(name.partition("/")[0], "step", f"the new value of {name}")
        self._checks.require(site, sum_is_finite(value))


class _HeldWrites:
    """Holds what Keras layers write in forward passes, such as batch norm's statistics.

    Args:
        trained: The weights that optimisers own.

    Attributes:
        latest: Each variable that was written, with its last value, by the variable's `id`.
    """

    def __init__(self, trained: Iterable[keras.Variable]) -> None:
        self._trained = set(map(id, trained))
        self._graph = tf.compat.v1.get_default_graph()
        self.latest: dict[int, tuple[keras.Variable, tf.Tensor]] = {}

    def hold(self, variable: keras.Variable, value: tf.Tensor) -> None:
        if id(variable) in self._trained:
            raise ValueError(
                f"The update writes {variable.path} directly, but an optimiser trains that weight. "
                "Compute the changed value in the layer, and do not assign it."
            )
        if tf.compat.v1.get_default_graph() is not self._graph:
            raise ValueError(
                f"The update writes {variable.path} within a TensorFlow loop, branch or function, "
                "where the guard cannot hold it back. Call that layer outside, or unroll the loop."
            )
        # Reading a variable passes no gradient to what was written, so neither may this.
        self.latest[id(variable)] = variable, tf.stop_gradient(value)

    def read(self, variable: keras.Variable) -> tf.Tensor | tf.Variable:
        """Returns the held value of `variable`, or else its own."""
        if id(variable) in self.latest:
            return self.latest[id(variable)][1]
        own = variable._value  # Its public `value` would ask the scope again.
        if own is None:
            raise ValueError(
                f"The update creates {variable.path}, which would be neither trained nor saved. "
                "Call each network once before making the optimisers."
            )
        return own


class _Scope(keras.StatelessScope):
    """Sends writes to `held`. Layers read `staged`, or else what is held.

    It answers every read, since Keras' regularisers expect that.
    """

    def __init__(self, held: _HeldWrites, staged: list[Write]) -> None:
        super().__init__(staged, collect_losses=True)
        self._held = held

    def add_update(self, update: tuple[keras.Variable, tf.Tensor]) -> None:
        self._held.hold(*update)
        self.state_mapping.pop(id(update[0]), None)

    def get_current_value(self, variable: keras.Variable) -> tf.Tensor | tf.Variable:
        staged = super().get_current_value(variable)
        return self._held.read(variable) if staged is None else staged
