"""Compiled functions, such as updates and policies, that can be refused and then run again."""

import json
import re
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context, execute
from tensorflow.python.framework import ops

from dreamer_tf.errors import NumericalFault
from dreamer_tf.guard.update.checks import Site, Tap, Taps
from dreamer_tf.numerics import cuda

_HOST = "/job:localhost/replica:0/task:0/device:CPU:0"
_all_compiled: weakref.WeakSet["Compiled"] = weakref.WeakSet()


class Program(Protocol):
    """A compiled function whose result follows from its inputs and the learner's state.

    Attributes:
        name: `update`, or that of a policy.
        probe: Runs it on the inputs of a `Refused`, changing nothing.
        consequence: What the guard's message says after a skip, such as `Skipped the batch`.
    """

    name: str
    consequence: str
    probe: "Probe"


class Refused(NumericalFault):
    """A check has failed, and nothing has changed.

    Attributes:
        site: The check. The cause may lie earlier.
        replicas: The replicas on which it failed, as far as is known.
        inputs: The program's arguments, by name.
        advice: What to do instead, if neither a skip nor a rollback can help.
    """

    advice = ""

    def __init__(
        self, program: Program, site: Site, replicas: Sequence[int], inputs: Mapping[str, Any]
    ) -> None:
        problem = "has diverged" if site.tensor == "norm" else "is not finite"
        super().__init__(f"Refused the {program.name}: {site.label} {problem}.")
        self.program, self.site, self.replicas, self.inputs = program, site, replicas, inputs


def refusal(
    program: Program, error: tf.errors.InvalidArgumentError, inputs: Mapping[str, Any]
) -> Exception:
    """Returns `error` as a `Refused` if a check of the mode `strict` raised it, or else itself."""
    found = re.search(r"<<(.*?)\|(.*?)\|(.*?)>>", error.message)
    return Refused(program, Site(*found.groups()), [], inputs) if found else error


def require(
    program: Program, sites: Sequence[Site], flags: np.ndarray, inputs: Mapping[str, Any]
) -> None:
    """Raises `Refused` for the first site at which one of `flags` `[replicas, sites]` is false."""
    if not flags.all():
        first = int(np.argmin(flags.all(axis=0)))
        raise Refused(program, sites[first], np.flatnonzero(~flags[:, first]).tolist(), inputs)


class Compiled:
    """Compiles `trace` as a function of nested arrays, whose structure changes only with `kind`.

    It calls the graph directly. `tf.function` would spend longer on choosing it, and `tf.constant`
    on its arguments, than a small policy takes to run.
    """

    def __init__(
        self, trace: Callable[..., Any], *, xla: bool = False, eager: bool = False
    ) -> None:
        self._trace, self._xla, self._eager = trace, xla, eager
        self._graphs: dict[Hashable, tuple[Any, list[tf.Tensor]]] = {}  # With what each captured.
        _all_compiled.add(self)

    @property
    def traces(self) -> int:
        return len(self._graphs)

    def reads(self, variable: tf.Variable) -> bool:
        """Whether a graph that has been traced so far reads the variable."""
        return any(x is variable.handle for _, captured in self._graphs.values() for x in captured)

    def __call__(self, *arguments: Any, kind: Hashable = None) -> Sequence[tf.Tensor]:
        """Returns the results as one flat sequence."""
        arrays = tf.nest.flatten(arguments)
        # Copies, since a tensor may share its array's memory.
        tensors = [
            x if isinstance(x, tf.Tensor) else ops.EagerTensor(x.copy(), _HOST) for x in arrays
        ]
        if self._eager:
            return tf.nest.flatten(self._trace(*tf.nest.pack_sequence_as(arguments, tensors)))
        (graph, captured), state = self._traced(arguments, arrays, kind), context.context()
        config = state.function_call_options.config_proto_serialized
        name, options = graph.name.decode(), ("executor_type", "", "config_proto", config)
        try:
            return execute.execute(name, len(graph.outputs), tensors + captured, options, state)
        except (tf.errors.DataLossError, tf.errors.OutOfRangeError):
            if not cuda.forget_programs():  # One of them may be damaged.
                raise
        self._graphs.clear()  # XLA remembers the failure.
        return self(*arguments, kind=kind)

    def function(self, *arguments: Any, kind: Hashable = None) -> Any:
        """Returns what such a call runs, as a concrete function of the flattened arguments."""
        return self._traced(arguments, tf.nest.flatten(arguments), kind)[0]

    def _traced(
        self, arguments: Any, arrays: Sequence[Any], kind: Hashable
    ) -> tuple[Any, list[tf.Tensor]]:
        def trace(*flat: tf.Tensor) -> Any:
            return self._trace(*tf.nest.pack_sequence_as(arguments, flat))

        shapes = kind, *[tuple(array.shape) for array in arrays]
        if shapes not in self._graphs:
            function = tf.function(trace, autograph=False, jit_compile=self._xla)
            specs = (tf.TensorSpec(array.shape, array.dtype) for array in arrays)
            graph = function.get_concrete_function(*specs)
            self._graphs[shapes] = graph, graph.captured_inputs
        return self._graphs[shapes]


def forget_graphs() -> None:
    """Drops all traced graphs, which hold precisions and learning rates as constants."""
    for compiled in list(_all_compiled):
        compiled._graphs.clear()


class Nested:
    """Compiles `trace` for occasional use, and returns arrays nested as `trace` nests its tensors.

    Results that are not tensors come back as they were at the time of tracing.
    """

    def __init__(self, trace: Callable[..., Any]) -> None:
        self._trace, self._compiled = trace, Compiled(self._trace_tensors)
        self._results: dict[str, Any] = {}  # As traced, by the inputs' names and shapes.

    def __call__(self, **inputs: Any) -> Any:
        tensors = iter(self._compiled(inputs, kind=(kind := _outline(inputs))))
        return tf.nest.map_structure(
            lambda x: next(tensors).numpy() if tf.is_tensor(x) else x, self._results[kind]
        )

    def _trace_tensors(self, inputs: Mapping[str, Any]) -> list[tf.Tensor]:
        results = self._results[_outline(inputs)] = self._trace(**inputs)
        return list(filter(tf.is_tensor, tf.nest.flatten(results)))


def _outline(inputs: Mapping[str, Any]) -> str:
    return json.dumps(tf.nest.map_structure(lambda x: list(x.shape), inputs), sort_keys=True)


class Reading(NamedTuple):
    """The statistics of one site, on all replicas together.

    Attributes:
        size: The largest finite magnitude, without the loss scale.
        failed: The replicas on which it is not finite, except for routine float16 overflow.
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
    """Summarises `copies`, which holds each replica's floats, or whether a condition holds."""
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
    """Runs a program without XLA, and measures every tensor at its boundaries.

    It is compiled at its first use, which a healthy run never makes.

    Args:
        trace: Traces the program on its arguments without committing anything, and returns each
            replica's taps.
    """

    def __init__(self, trace: Callable[..., Sequence[Taps]]) -> None:
        self._trace, self._run = trace, Nested(self._trace_values)
        self._taps: list[list[Tap]] = []  # Each replica's, in the last call.

    def __call__(self, inputs: Mapping[str, Any]) -> list[Reading]:
        """Returns every site's reading, in the order of computation."""
        self._taps, values = self._run(**inputs)
        readings = []
        for tap, *replicas in zip(self._taps[0], *values, strict=True):
            copies, excused, scales = zip(*replicas, strict=True)
            reading = measure(tap.site, copies, bool(excused[0]), float(scales[0]))
            readings.append(reading._replace(optimizer=tap.optimizer, hint=tap.hint))
        return readings

    def sources(self, index: int) -> list[int]:
        """Returns the readings from which reading `index` is computed, with no other in between."""
        tapped = {tap.values.ref(): n for taps in self._taps for n, tap in enumerate(taps[:index])}
        pending = [taps[index].values.op for taps in self._taps]
        seen, found = set(pending), set()
        while pending:
            for tensor in pending.pop().inputs:
                if tensor.ref() in tapped:
                    found.add(tapped[tensor.ref()])
                elif tensor.op not in seen:
                    seen.add(tensor.op)
                    pending.append(tensor.op)
        return sorted(found)

    def _trace_values(self, **inputs: Any) -> tuple[list[list[Tap]], list[Any]]:
        with keras.StatelessScope():  # It drops what a policy's layers write in their forward pass.
            replicas = [replica.taps for replica in self._trace(**inputs)]
        return replicas, [[(t.values, t.excused, t.scale) for t in taps] for taps in replicas]
