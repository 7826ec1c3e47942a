"""Networks that report whether their outputs are finite.

Checking only losses is not enough: a tanh, ReLU or argmax downstream can hide an infinity.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import keras
import tensorflow as tf

from dreamer_tf.numerics.rules import all_finite

_Method = TypeVar("_Method", bound=Callable[..., Any])
_active: contextvars.ContextVar["Checks | None"] = contextvars.ContextVar("checks", default=None)


class Checks:
    """Collects finite flags while a compiled function is traced, in the order of computation."""

    def __init__(self) -> None:
        self.labels: list[str] = []
        self._flags: list[tf.Tensor] = []

    def require(self, label: str, flag: tf.Tensor) -> None:
        """Adds a scalar flag. `label` completes the sentence "… is not finite"."""
        self.labels.append(label)
        self._flags.append(flag)

    def require_finite(self, label: str, values: Any) -> None:
        """Adds a flag for each float tensor in the structure `values`."""
        for tensor in tf.nest.flatten(values):
            if tensor.dtype.is_floating:
                self.require(label, all_finite(tensor))

    def flags(self) -> tf.Tensor:
        """bool `[len(labels)]`."""
        return tf.stack(self._flags)

    def first_failure(self, flags: Sequence[bool]) -> str | None:
        """The label of the first false entry in a computed value of `flags()`."""
        return next((label for label, ok in zip(self.labels, flags, strict=True) if not ok), None)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Within this block, every `Watched` network reports here."""
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)


def watch(method: _Method) -> _Method:
    """Makes a method of a `Watched` network report the tensors that it returns."""

    @functools.wraps(method)
    def reporting(self: "Watched", *args: Any, **kwargs: Any) -> Any:
        outputs = method(self, *args, **kwargs)
        if checks := _active.get():
            checks.require_finite(f"the output of {self.name}", outputs)
        return outputs

    return cast(_Method, reporting)


class Watched(keras.Model):
    """A Keras model that reports its outputs under its `name`.

    Its inputs keep their dtype. The layers inside cast them as they need.
    """

    def __init__(self, name: str) -> None:
        super().__init__(name=name, autocast=False)

    @watch
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(*args, **kwargs)


def weights_of(modules: Sequence[Watched]) -> dict[str, keras.Variable]:
    """By `<module>/<layer>/<weight>`, the names under which they are stored."""
    return {
        f"{module.name}/{layer.name}/{weight.name}": weight
        for module in modules
        for layer in module.layers
        for weight in layer.trainable_weights
    }
