"""Several devices that share each batch, through `tf.distribute`."""

import contextlib
import contextvars
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dreamer_tf.errors import RunError
from dreamer_tf.numerics.runtime import scoped

Batch = Mapping[str, Any]  # Arrays or tensors, with a row for each example.
_IN_STRETCHES = contextvars.ContextVar("in_stretches", default=False)


@dataclasses.dataclass(frozen=True)
class Shard:
    """One replica's rows of the batch: `rows` of them from `start`, out of `batch_size`."""

    start: int
    rows: int
    batch_size: int

    @property
    def is_whole(self) -> bool:
        return self.rows == self.batch_size

    def total(self, values: tf.Tensor) -> tf.Tensor:
        """The sum over all replicas. Every replica must ask for it, outside control flow."""
        if self.is_whole:
            return values
        return tf.distribute.get_replica_context().all_reduce("sum", values)


WHOLE = Shard(0, 1, 1)


class Replicas:
    """The devices that share a batch. With fewer than two, work runs on TensorFlow's default.

    Raises:
        RunError: A tensor changes on its way from one device to another.
    """

    def __init__(self, devices: Sequence[str] = ()) -> None:
        self.count = max(1, len(devices))
        self._devices = devices if self.count > 1 else [None]
        self._strategy = None
        if self.count > 1:
            _check_copies(devices)
            # Plain copies, which have just been tried. NCCL would take a path of its own.
            reduction = tf.distribute.ReductionToOneDevice()
            self._strategy = tf.distribute.MirroredStrategy(list(devices), reduction)

    def scope(self) -> contextlib.AbstractContextManager[Any]:
        """Variables made in this block have a copy on each device."""
        return self._strategy.scope() if self._strategy else contextlib.nullcontext()

    def copies(self, variable: tf.Variable) -> Sequence[tf.Variable]:
        return self._strategy.experimental_local_results(variable) if self._strategy else [variable]

    def split(self, batch: Batch) -> list[Batch]:
        """Cuts a batch into each replica's rows. 50 on four become 12, 13, 12 and 13."""
        if not self._strategy:
            return [batch]
        size = next(iter(batch.values())).shape[0]
        edges = itertools.pairwise(size * index // self.count for index in range(self.count + 1))
        return [{key: rows[start:stop] for key, rows in batch.items()} for start, stop in edges]

    def send(self, batch: Mapping[str, np.ndarray]) -> list[dict[str, tf.Tensor]]:
        """Splits a batch, and copies each part to its device. Images stay uint8."""
        parts = []
        for device, part in zip(self._devices, self.split(batch), strict=True):
            with tf.device(device):
                parts.append({key: tf.identity(rows) for key, rows in part.items()})
        return parts

    def run(
        self, work: Callable[[int, Shard], Any], parts: Sequence[Batch], xla: bool = False
    ) -> list[Any]:
        """Traces `work(index, shard)` for each of the `parts` of a batch, on its device.

        Args:
            xla: Whether to compile the stretches between reductions, if there are several replicas.
        """
        if not self._strategy:
            return [work(0, WHOLE)]
        sizes = [next(iter(part.values())).shape[0] for part in parts]
        results: dict[int, Any] = {}

        @tf.autograph.experimental.do_not_convert
        def on_replica(index: int) -> None:
            with _compiling() if xla else contextlib.nullcontext():
                results[index] = work(index, Shard(sum(sizes[:index]), sizes[index], sum(sizes)))

        indices = self._strategy.experimental_distribute_values_from_function(
            lambda context: context.replica_id_in_sync_group
        )
        self._strategy.run(on_replica, (indices,))
        return [results[index] for index in range(self.count)]


def in_stretches() -> bool:
    """Whether XLA will compile what is being traced, in the stretches between reductions."""
    return _IN_STRETCHES.get()


def scan(step: Callable[[Any, Any], Any], rows: Sequence[tf.Tensor], first: Any) -> Any:
    """`tf.scan`, unrolled for a single row, so that a policy holds no loop for a converter.

    It is unrolled in stretches too, since a loop's record cannot reach its gradient in another.
    """
    if not in_stretches() and rows[0].shape[0] != 1:
        return tf.scan(step, rows, first)
    by_time = zip(*map(tf.unstack, rows), strict=True)
    _, *results = itertools.accumulate(by_time, step, initial=first)
    return tf.nest.map_structure(lambda *parts: tf.stack(parts), *results)


@contextlib.contextmanager
def _compiling() -> Iterator[None]:
    """Marks operations for XLA, which takes them in the largest clusters on one device."""
    with scoped(_IN_STRETCHES, True), tf.xla.experimental.jit_scope():
        yield


def _check_copies(devices: Sequence[str]) -> None:
    pattern = np.random.default_rng(0).normal(size=2**20).astype(np.float32)
    for source, target in itertools.permutations(devices, 2):
        if not np.array_equal(_copied(pattern, source, target), pattern):
            raise RunError(
                f"A tensor copied from {source} to {target} arrived changed, so this machine "
                "cannot train on both. Use one with --devices 0. On Linux, an IOMMU or PCIe ACS "
                "that is switched on is a known cause."
            )


def _copied(values: np.ndarray, source: str, target: str) -> np.ndarray:
    with tf.device(source):
        sent = tf.negative(values)  # Computed there, so that it does live there.
    with tf.device(target):
        return tf.negative(sent).numpy()
