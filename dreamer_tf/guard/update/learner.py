"""Compiles an agent's update and runs it, refusing any that is not finite."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from dreamer_tf import seeds
from dreamer_tf.guard.config import Mode
from dreamer_tf.guard.update import loops, program
from dreamer_tf.guard.update.checks import MODES, Checks, Site, Taps
from dreamer_tf.guard.update.loops import Arrays
from dreamer_tf.guard.update.signs import Examination
from dreamer_tf.guard.update.step import Step
from dreamer_tf.guard.update.watched import Watched, learning, reporting_to, weights_of
from dreamer_tf.numerics import kernels
from dreamer_tf.numerics.noise import Noise
from dreamer_tf.numerics.optimizer import Optimizer
from dreamer_tf.numerics.replicas import Batch, Replicas, Shard

Tensors = dict[str, tf.Tensor]
BATCH = "the batch's "  # Before a key, in the label of its site.


class Trainable(Protocol):
    """An agent's networks, optimisers and update, which a `Learner` trains."""

    @property
    def modules(self) -> Sequence[Watched]: ...

    @property
    def optimizers(self) -> Sequence[Optimizer]: ...

    def update(self, step: Step, batch: Tensors) -> Tensors:
        """Stages one update on `step`, and returns float32 metrics.

        The batch's keys may choose among several kinds of update, each with its own optimisers.
        """


class _Layout(NamedTuple):
    """The parts of the one vector that a kind of update returns: metrics, norms, then flags."""

    sites: list[Site]
    metrics: list[str]
    slices: list[tuple[int, int, tuple[int, ...]]]  # Each part's start, stop and shape.


class _Uploaded(dict[str, np.ndarray]):
    """A batch, with each replica's rows of it already on that replica's device."""

    parts: list[Tensors]


class Learner:
    """Owns an agent's learning state: weights, optimisers and the count of updates.

    Args:
        xla: Whether to compile with XLA, as is faster on a GPU. The mode `strict` rules it out.
            With replicas, it compiles the parts between their reductions.
        eager: Whether to run updates line by line, for a debugger.
        together: Whether several updates should share a call, as small ones on a GPU should.
        plain_updates: The number of first updates that run one by one without XLA, since compiling
            would slow a short run down. With `together`, later single updates also run without it.
        replicas: The replicas in whose scope the agent was made.
        noise: Makes an update's random numbers from its key.

    Attributes:
        updates: The count of updates tried, refused ones included. It decides the random numbers.
        norms_and_scales: `[2, optimizers]`: the gradient norms and the loss scales of the last
            update tried. Both are NaN for an optimiser that had no part in it.
    """

    name, consequence = "update", "Skipped the batch"

    def __init__(
        self,
        agent: Trainable,
        seed: int,
        *,
        mode: Mode = "guard",
        xla: bool = False,
        eager: bool = False,
        together: bool = False,
        plain_updates: int = 0,
        replicas: Replicas | None = None,
        noise: Callable[[tf.Tensor, Shard], Noise] = Noise,
    ) -> None:
        self.agent = agent
        self.replicas = replicas or Replicas()
        self.updates = 0
        self.weights = weights_of(agent.modules)
        self.norms_and_scales = np.full((2, len(agent.optimizers)), np.nan)
        self._seed, self._noise, self._mode = seed, noise, mode
        self._one_by_one = eager or mode == "strict"  # A failed check would not say in which.
        self._stays_on_host = self.replicas.count == 1 and not kernels.on_gpu()
        self._no_limits = np.full(len(agent.optimizers), np.inf, np.float32)
        self._layouts: dict[Any, _Layout] = {}  # By the batch's keys, or by its `Source`.
        xla = xla and mode != "strict" and not eager
        self._in_stretches, xla = xla and self.replicas.count > 1, xla and self.replicas.count == 1
        self.compiled = program.Compiled(
            self._trace_update, xla=xla and not plain_updates, eager=eager
        )
        is_late = xla and plain_updates and not together
        self._later = program.Compiled(self._trace_update, xla=True) if is_late else self.compiled
        self._is_looped = together and not self._one_by_one and self.replicas.count == 1
        self._plain_updates, self._stacks = plain_updates, loops.Stacks()
        self._loop_over: Callable[..., program.Compiled] = functools.cache(
            lambda source: program.Compiled(functools.partial(self._trace_loop, source), xla=xla)
        )
        self.probe = program.Probe(lambda **inputs: self._trace_dry_run(Taps, **inputs)[0])
        self._measures = program.Nested(
            lambda **inputs: self._trace_dry_run(Examination, **inputs)[0][0].measures
        )
        self._metrics = program.Nested(lambda **inputs: self._trace_dry_run(Checks, **inputs)[1][0])

    @property
    def most_together(self) -> int:
        """The largest number of batches that `update_all` takes."""
        is_looped = self._is_looped and self.updates >= self._plain_updates
        return loops.MOST_TOGETHER if is_looped else 1

    def upload(self, batch: Arrays) -> dict[str, np.ndarray]:
        """Copies `batch` to the devices. Another thread may call it while an update runs."""
        if self._stays_on_host:
            return dict(batch)
        uploaded = _Uploaded(batch)
        uploaded.parts = self.replicas.send(batch)
        return uploaded

    def update(self, batch: Arrays, limits: np.ndarray | None = None) -> dict[str, Any]:
        """Trains on one batch and returns the metrics.

        An optimiser whose float16 gradient overflowed is skipped, and its norm is not finite.

        Args:
            limits: float32: the largest gradient norm that each optimiser may have.

        Raises:
            Refused: Some other value was not finite, or a norm too large. No variable has changed.
        """
        key = seeds.key(self._seed, "update", self.updates)
        limits = self._no_limits if limits is None else limits
        inputs = {"batch": dict(batch), "key": key, "limits": limits}
        parts = batch.parts if isinstance(batch, _Uploaded) else self.replicas.split(batch)
        kind = frozenset(batch)
        compiled = self.compiled if self.updates < self._plain_updates else self._later
        self.updates += 1
        try:
            [results] = compiled(parts, key, limits, kind=kind)
        except tf.errors.InvalidArgumentError as error:
            self.norms_and_scales = np.full_like(self.norms_and_scales, np.nan)
            raise program.refusal(self, error, inputs) from None
        return self._read(kind, results.numpy(), lambda: inputs)

    def update_all(
        self, batches: Sequence[Arrays], limits: np.ndarray | None = None
    ) -> Iterator[dict[str, Any]]:
        """Trains on up to `most_together` batches in one call, then yields each one's metrics.

        Raises:
            Refused: In place of the metrics of a refused update. None has run after it.
        """
        if len(batches) == 1:
            yield self.update(batches[0], limits)
            return
        stacks, kinds = self._stacks.of(batches)
        keys, limits = self._next_keys(len(kinds)), self._no_limits if limits is None else limits
        for stack in stacks if self._plain_updates and not self._loop_over(None).traces else ():
            self.graph_for({name: rows[0] for name, rows in stack.items()})  # Not within the loop.
        [rows] = self._loop_over(None)(keys, np.int32(len(batches)), limits, stacks, kinds)
        for batch, key, row in zip(batches, keys, rows.numpy(), strict=False):
            self.updates += 1
            inputs = {"batch": dict(batch), "key": key, "limits": limits}
            yield self._read(frozenset(batch), row, inputs.copy)

    def repeat(
        self, source: loops.Source, count: int, limits: np.ndarray | None = None
    ) -> Iterator[dict[str, Any]]:
        """Runs up to `source.most_updates` updates in one call, then yields each one's metrics.

        Raises:
            Refused: As in `update_all`.
        """
        keys = self._next_keys(source.most_updates)
        limits = self._no_limits if limits is None else limits

        def inputs(key: np.ndarray) -> dict[str, Any]:
            batch = {name: values.numpy() for name, values in loops.batch_for(source, key).items()}
            return {"batch": batch, "key": key, "limits": limits}

        if self._one_by_one:
            yield from (self.update(inputs(key)["batch"], limits) for key in keys[:count])
            return
        [rows] = self._loop_over(source)(keys, np.int32(count), limits)
        for key, row in zip(keys[:count], rows.numpy(), strict=False):
            self.updates += 1
            yield self._read(source, row, functools.partial(inputs, key))

    def examine(self, batch: Arrays) -> dict[str, float]:
        """Returns what an `Examination` measures on the first replica's rows. Changes nothing."""
        key = seeds.key(self._seed, "examination", self.updates)
        measures = self._measures(batch=dict(batch), key=key, limits=self._no_limits)
        return {name: float(value) for name, value in measures.items()}

    def metrics_on(self, batch: Arrays, key: np.ndarray) -> dict[str, Any]:
        """Returns the metrics that an update on `batch` would have. Changes nothing."""
        return self._metrics(batch=dict(batch), key=key, limits=self._no_limits)

    def graph_for(self, batch: Arrays) -> tf.Graph:
        """Traces the update on batches of this form, and runs nothing."""
        arguments = self.replicas.split(batch), seeds.key(0, "form"), self._no_limits
        return self.compiled.function(*arguments, kind=frozenset(batch)).graph

    def warm_up(self, batches: Sequence[Arrays]) -> None:
        """Compiles all that training on such batches will run. Changes nothing."""
        # Other programs take over after `plain_updates`.
        counts = sorted({self.updates, max(self.updates, self._plain_updates)})
        with self.rolled_back_to(self.state()):
            for count, batch in itertools.product(counts, batches):
                self.updates = count
                with contextlib.suppress(program.Refused):
                    self.update(batch)
                self.examine(batch)
            with contextlib.suppress(program.Refused):
                list(self.update_all(([*batches] * self.most_together)[: self.most_together]))

    def optimizer_of(self, module: str) -> str | None:
        """Returns the name of the first optimiser that trains the module, or has that name."""
        for optimizer in self.agent.optimizers:
            if module in (optimizer.name, *(name.partition("/")[0] for name in optimizer.weights)):
                return optimizer.name
        return None

    def restart(self, seed: int, weights: Arrays) -> None:
        """Resets the learner in place. Loss scales, and weights that are not given, are kept."""
        self._seed, self.updates = seed, 0
        self.load_some_weights(weights)
        for optimizer in self.agent.optimizers:
            optimizer.reset()

    def scaling_metrics(self) -> dict[str, float]:
        """Returns each float16 optimiser's loss scale, and the updates that it has skipped."""
        metrics = {}
        for optimizer in self.agent.optimizers:
            if optimizer.loss_scale.dynamic:
                metrics[f"{optimizer.name}_loss_scale"] = float(optimizer.loss_scale.scale.numpy())
                metrics[f"{optimizer.name}_overflows"] = int(optimizer.loss_scale.overflows.numpy())
        return metrics

    def state(self) -> dict[str, Any]:
        weights = {name: weight.numpy() for name, weight in self.weights.items()}
        optimizers = {optimizer.name: optimizer.state() for optimizer in self.agent.optimizers}
        return {"updates": self.updates, "weights": weights, "optimizers": optimizers}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.updates = state["updates"]
        self.load_weights(state["weights"])
        for optimizer in self.agent.optimizers:
            optimizer.restore(state["optimizers"][optimizer.name])

    def roll_back(self, state: Mapping[str, Any]) -> None:
        """Restores a state but not its counts, so that what follows has new random numbers."""
        optimizers = {
            o.name: state["optimizers"][o.name] | {"overflows": o.loss_scale.overflows.numpy()}
            for o in self.agent.optimizers
        }
        self.restore({**state, "updates": self.updates, "optimizers": optimizers})

    @contextlib.contextmanager
    def rolled_back_to(self, state: Mapping[str, Any]) -> Iterator[None]:
        """Rolls back to `state` for the length of the block."""
        present = self.state()
        try:
            self.roll_back(state)
            yield
        finally:
            self.restore(present)

    def load_weights(self, weights: Arrays) -> None:
        self.load_some_weights({name: weights[name] for name in self.weights})

    def load_some_weights(self, weights: Arrays) -> None:
        for name, values in weights.items():
            self.weights[name].assign(values)

    def _next_keys(self, count: int) -> np.ndarray:
        return np.stack([seeds.key(self._seed, "update", self.updates + n) for n in range(count)])

    def _read(
        self, kind: Any, values: np.ndarray, inputs: Callable[[], Mapping[str, Any]]
    ) -> dict[str, Any]:
        """Returns the metrics in an update's vector, or raises `Refused` if a check failed."""
        layout = self._layouts[kind]
        *metrics, self.norms_and_scales, flags = (
            values[start:stop].reshape(shape)[()] for start, stop, shape in layout.slices
        )
        if not (flags == 1).all():
            program.require(self, layout.sites, flags == 1, inputs())
        return dict(zip(layout.metrics, metrics, strict=True))

    def _trace_loop(
        self,
        source: loops.Source | None,
        keys: tf.Tensor,
        count: tf.Tensor,
        limits: tf.Tensor,
        stacks: Sequence[Tensors] = ({},),
        kinds: tf.Tensor | None = None,
    ) -> tf.Tensor:
        """Traces `count` updates on batches from `source`, or else from `stacks`."""

        def update(stack: Tensors, index: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            stacked = {name: rows[index] for name, rows in stack.items()}
            batch = loops.batch_for(source, keys[index]) if source else stacked
            arguments = [batch], keys[index], limits
            if self._plain_updates and not source:  # They have traced it already.
                function = self.compiled.function(*arguments, kind=frozenset(batch))
                row = function(*tf.nest.flatten(arguments))
            else:
                row = self._trace_update(*arguments, source)
            first_flag = self._layouts[source or frozenset(batch)].slices[-1][0]
            return row, tf.reduce_all(row[first_flag:] == 1)

        kinds = tf.zeros(keys.shape[:1], tf.int32) if kinds is None else kinds
        return loops.until_refused([functools.partial(update, s) for s in stacks], kinds, count)

    def _trace_update(
        self, parts: list[Tensors], key: tf.Tensor, limits: tf.Tensor, source: Any = None
    ) -> tf.Tensor:
        """Returns one vector, since each tensor that is read back makes the host wait for a GPU."""
        layout = self._layouts[source or frozenset(parts[0])] = _Layout([], [], [])

        def work(index: int, shard: Shard) -> tuple[list[tf.Tensor], tf.Tensor, tf.Tensor]:
            checks = MODES[self._mode]()
            step, metrics = self._stage(checks, parts[index], shard, key, limits)
            proposals = map(step.proposals.get, self.agent.optimizers)
            norms = tf.stack([[p.norm, p.scale] if p else [np.nan] * 2 for p in proposals], axis=1)
            flags = checks.flags()
            step.commit(flags)
            metrics = {f"{o.name}_grad_norm": p.norm for o, p in step.proposals.items()} | metrics
            layout.sites[:], layout.metrics[:] = checks.sites, list(metrics)
            return list(metrics.values()), norms, flags

        by_replica = self.replicas.run(work, parts, self._in_stretches)
        metrics, norms, flags = zip(*by_replica, strict=True)
        results = [*metrics[0], norms[0], tf.stack(flags)]
        edges = itertools.pairwise(np.cumsum([0, *(x.shape.num_elements() for x in results)]))
        layout.slices[:] = [(*edge, tuple(x.shape)) for edge, x in zip(edges, results, strict=True)]
        return tf.concat([tf.cast(tf.reshape(x, [-1]), tf.float32) for x in results], axis=0)

    def _trace_dry_run(
        self, kind: type[Checks], batch: Tensors, key: tf.Tensor, limits: tf.Tensor
    ) -> list[Any]:
        """Stages an update and commits nothing. Returns the replicas' checks, and their metrics."""
        parts = self.replicas.split(batch)

        def work(index: int, shard: Shard) -> tuple[Checks, Tensors]:
            checks = kind()
            with checks.watching_layers():
                return checks, self._stage(checks, parts[index], shard, key, limits)[1]

        return list(zip(*self.replicas.run(work, parts), strict=True))

    def _stage(
        self, checks: Checks, batch: Batch, shard: Shard, key: tf.Tensor, limits: tf.Tensor
    ) -> tuple[Step, Tensors]:
        for name, values in batch.items():
            checks.require_finite(Site("batch", "data", BATCH + name), values)
        by_optimizer = dict(zip(self.agent.optimizers, tf.unstack(limits), strict=True))
        tape = tf.GradientTape(persistent=True) if tf.executing_eagerly() else None
        step = Step(self._noise(key, shard), checks, shard, by_optimizer, tape)
        recording = tape or contextlib.nullcontext()
        with step.holding_writes(self.weights), reporting_to(checks), learning(), recording:
            return step, self.agent.update(step, dict(batch))
