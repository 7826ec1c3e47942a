"""What updates and policies have in common: they can be refused, and then be run again."""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from dreamer_tf.errors import NumericalFault
from dreamer_tf.guard.update.checks import Site
from dreamer_tf.guard.update.graphs import Graphs
from dreamer_tf.guard.update.probe import Probe
from dreamer_tf.numerics import cuda


class Program(Protocol):
    """A compiled function whose result follows from its inputs and the learner's state.

    Attributes:
        name: `update`, or that of a policy.
        probe: Runs it on the inputs of a `Refused`, changing nothing.
        consequence: What a message says was done about one refusal.
    """

    name: str
    consequence: str
    probe: Probe


class Refused(NumericalFault):
    """A check failed, and nothing has changed.

    Attributes:
        site: The check. The cause may lie earlier.
        replicas: Those on which it failed, as far as is known.
        inputs: The program's arguments, by name.
        remedy: Set where neither a skip nor a rollback can help. It says what would.
    """

    remedy: str | None = None

    def __init__(
        self, program: Program, site: Site, replicas: Sequence[int], inputs: Mapping[str, Any]
    ) -> None:
        problem = "has diverged" if site.tensor == "norm" else "is not finite"
        super().__init__(f"Refused the {program.name}: {site.label} {problem}.")
        self.program, self.site, self.replicas, self.inputs = program, site, replicas, inputs


class Compiled:
    """`trace` as a function of nested arrays, whose structure changes only with their `kind`.

    It calls the graph directly. `tf.function` would spend longer on choosing it than a small policy
    takes to run.
    """

    def __init__(
        self, trace: Callable[..., Any], *, xla: bool = False, eager: bool = False
    ) -> None:
        self._trace, self._xla, self._eager = trace, xla, eager
        self._graphs = Graphs()

    @property
    def traces(self) -> int:
        return len(self._graphs)

    def reads(self, variable: tf.Variable) -> bool:
        """Whether a graph that has been traced so far does."""
        return any(x is variable.handle for _, captured in self._graphs.values() for x in captured)

    def __call__(self, *arguments: Any, kind: Hashable = None) -> Sequence[tf.Tensor]:
        """Returns the results as one flat sequence."""
        arrays = tf.nest.flatten(arguments)
        with tf.device("CPU:0"):  # Or each array would go through an operation of its own.
            tensors = [x if isinstance(x, tf.Tensor) else tf.constant(x) for x in arrays]

        def trace(*flat: tf.Tensor) -> Any:
            return self._trace(*tf.nest.pack_sequence_as(arguments, flat))

        if self._eager:
            return tf.nest.flatten(trace(*tensors))
        shapes = kind, *(tuple(array.shape) for array in arrays)
        if shapes not in self._graphs:
            function = tf.function(trace, autograph=False, jit_compile=self._xla)
            graph = function.get_concrete_function(*tensors)
            self._graphs[shapes] = graph, graph.captured_inputs
        graph, captured = self._graphs[shapes]
        try:
            return graph.inference_fn.call_flat(*tensors, *captured)
        except (tf.errors.DataLossError, tf.errors.OutOfRangeError):
            if not cuda.forget_programs():  # One of them may be damaged.
                raise
        del self._graphs[shapes]  # XLA remembers the failure.
        return self(*arguments, kind=kind)


def refusal(
    program: Program, error: tf.errors.InvalidArgumentError, inputs: Mapping[str, Any]
) -> Exception:
    """`error` as a `Refused`, if a check of the mode `strict` raised it, and otherwise itself."""
    found = re.search(r"<<(.*?)\|(.*?)\|(.*?)>>", error.message)
    return Refused(program, Site(*found.groups()), [], inputs) if found else error


def require(
    program: Program, sites: Sequence[Site], flags: np.ndarray, inputs: Mapping[str, Any]
) -> None:
    """Raises `Refused` for the first site at which one of `flags` `[replicas, sites]` is false."""
    if not flags.all():
        first = int(np.argmin(flags.all(axis=0)))
        raise Refused(program, sites[first], np.flatnonzero(~flags[:, first]).tolist(), inputs)
