"""Runs a program again without XLA, and measures every tensor at its boundaries."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from dreamer_tf.guard.update.checks import Site, Taps
from dreamer_tf.guard.update.graphs import Graphs


@dataclasses.dataclass(frozen=True)
class Reading:
    """One site, on all replicas together.

    Attributes:
        size: The largest finite magnitude, without the loss scale.
        failed: The replicas on which it is not finite, routine overflow apart.
        optimizer, hint: As in `Tap`.
    """

    site: Site
    size: float
    entries: int
    nans: int
    infinities: int
    failed: tuple[int, ...]
    optimizer: str | None = None
    hint: bool = False


def measure(site: Site, copies: Sequence[Any], excused: bool = False, scale: float = 1) -> Reading:
    """`copies` holds each replica's values: floats, or whether a condition holds."""
    arrays = [np.asarray(copy) for copy in copies]
    failed = tuple(i for i, array in enumerate(arrays) if not (excused or _is_sound(array)))
    if arrays[0].dtype == bool:
        return Reading(site, 0, 0, 0, 0, failed)
    values = np.concatenate([np.ravel(array).astype(np.float32) for array in arrays])
    size = float(np.abs(values).max(initial=0, where=np.isfinite(values))) / scale
    nans, infinities = int(np.isnan(values).sum()), int(np.isinf(values).sum())
    return Reading(site, size, values.size, nans, infinities, failed)


def _is_sound(values: np.ndarray) -> bool:
    if values.dtype == bool:
        return bool(values)
    try:
        with tf.device("CPU"):
            tf.debugging.check_numerics(values.astype(np.float32), "")
    except tf.errors.InvalidArgumentError:
        return False
    return True


class Probe:
    """Compiled at its first use, which a healthy run never makes.

    Args:
        trace: Traces the program on its arguments without committing anything, and returns each
            replica's taps.
    """

    def __init__(self, trace: Callable[..., Sequence[Taps]]) -> None:
        self._trace = trace
        self._replicas: Sequence[Taps] = []
        self._programs = Graphs()  # Each with its taps, by their inputs' shapes.

    def __call__(self, inputs: Mapping[str, Any]) -> list[Reading]:
        """Every site's reading, in the order of computation."""
        inputs = tf.nest.map_structure(tf.convert_to_tensor, inputs)
        kind = repr(tf.nest.map_structure(lambda tensor: tensor.shape, inputs))
        if kind not in self._programs:
            graph = tf.function(self._tapped, autograph=False).get_concrete_function(inputs)
            self._programs[kind] = graph, self._replicas
        graph, self._replicas = self._programs[kind]
        results = zip(*graph(inputs), strict=True)
        readings = []
        for tap, copies in zip(self._replicas[0].taps, results, strict=True):
            _, excused, scale = copies[0]
            reading = measure(tap.site, [copy[0] for copy in copies], bool(excused), float(scale))
            optimizer = tap.optimizer.name if tap.optimizer else None
            readings.append(dataclasses.replace(reading, optimizer=optimizer, hint=tap.hint))
        return readings

    def sources(self, index: int) -> list[int]:
        """The readings from which reading `index` is computed, with no other in between."""
        tapped = {
            tap.values.ref(): number
            for replica in self._replicas
            for number, tap in enumerate(replica.taps[:index])
        }
        pending = [replica.taps[index].values.op for replica in self._replicas]
        seen, found = set(pending), set()
        while pending:
            for tensor in pending.pop().inputs:
                if tensor.ref() in tapped:
                    found.add(tapped[tensor.ref()])
                elif tensor.op not in seen:
                    seen.add(tensor.op)
                    pending.append(tensor.op)
        return sorted(found)

    def _tapped(self, inputs: Mapping[str, Any]) -> list[Any]:
        with keras.StatelessScope():  # It drops what a policy's layers write in their forward pass.
            self._replicas = self._trace(**inputs)
        return [
            [[tap.values, tap.excused, tap.scale] for tap in replica.taps]
            for replica in self._replicas
        ]
